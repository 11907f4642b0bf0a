//! When the kernel acknowledges what a link has read.
//!
//! An incoming connection has no replies for acknowledgements to ride on, so Linux would send one
//! for each message, which makes a short message take up to half as long again.

use std::net::TcpStream;

use socket2::SockRef;

/// Fewer than the ten packets that a sender starts with. One whose window has shrunk is answered
/// when we come to wait for it.
const MOST_OWED: u32 = 8;

/// How many frames have been read since the last acknowledgement that we asked for.
#[derive(Default)]
pub(super) struct Owed(u32);

impl Owed {
    pub fn add_frame(&mut self) {
        self.0 += 1;
    }

    pub fn is_any(&self) -> bool {
        self.0 > 0
    }

    pub fn is_due(&self) -> bool {
        self.0 >= MOST_OWED
    }

    /// Sends what the kernel holds back, and has it hold back again, which it stops doing whenever
    /// its own timer has had to send one.
    pub fn pay(&mut self, incoming: &TcpStream) {
        self.0 = 0;
        let socket = SockRef::from(incoming);
        // A failure costs only time.
        let _ = socket.set_tcp_quickack(true).and_then(|()| socket.set_tcp_quickack(false));
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpListener};

    use super::*;

    #[test]
    fn paying_leaves_the_kernel_holding_acknowledgements_back() {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let _outgoing = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (incoming, mut owed) = (listener.accept().unwrap().0, Owed::default());
        (0..MOST_OWED).for_each(|_| owed.add_frame());
        assert!(owed.is_due() && SockRef::from(&incoming).tcp_quickack().unwrap());
        owed.pay(&incoming);
        assert!(!owed.is_any() && !SockRef::from(&incoming).tcp_quickack().unwrap());
    }
}

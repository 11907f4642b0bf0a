//! The TCP connections that carry messages. None blocks.

use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use socket2::{Domain, Socket};

use super::fork::Descriptor;
use super::span::{Span, SpanMut};
use super::stream;

pub(crate) struct Connection(Descriptor<Socket>);

impl Connection {
    /// A socket for a connection to `peer`.
    pub fn new(peer: SocketAddr) -> io::Result<Self> {
        let connection = Self(stream::open(Domain::for_address(peer))?.into());
        avoid_bbr(&connection.0);
        connection.keep_icmp_errors(peer, true);
        Ok(connection)
    }

    /// Starts connecting.
    pub fn connect(&self, peer: SocketAddr) -> io::Result<()> {
        stream::start_connecting(&self.0, peer)
    }

    /// The next connection that is waiting at a listener that does not block.
    pub fn accept(listener: &TcpListener) -> io::Result<Option<Self>> {
        Ok(stream::accept(listener)?.map(|socket| Self(socket.into())))
    }

    /// Tells how many bytes the kernel took, which is 0 if it has no room.
    pub fn write(&self, spans: &[Span<'_>]) -> io::Result<usize> {
        // SAFETY: zeroes are a valid header. `Span` has the layout of an `iovec`, and the caller of
        // its unsafe constructor keeps its bytes readable.
        transferred(unsafe {
            let mut header: libc::msghdr = std::mem::zeroed();
            header.msg_iov = spans.as_ptr().cast_mut().cast();
            header.msg_iovlen = spans.len() as _;
            libc::sendmsg(self.0.as_raw_fd(), &header, libc::MSG_NOSIGNAL)
        })
    }

    /// Tells how many bytes had come, which may be 0. The end of the stream is an error.
    pub fn read(&self, spans: &[SpanMut<'_>]) -> io::Result<usize> {
        // SAFETY: `Span` has the layout of an `iovec`, and the caller of its unsafe constructor keeps
        // it writable.
        let status = unsafe {
            match spans {
                [span] => libc::recv(self.0.as_raw_fd(), span.start().cast(), span.len(), 0),
                _ => libc::readv(self.0.as_raw_fd(), spans.as_ptr().cast(), spans.len() as _),
            }
        };
        if status == 0 { Err(ErrorKind::UnexpectedEof.into()) } else { transferred(status) }
    }

    /// Why a connection on which nothing is expected has ended, if it has.
    pub fn end(&self) -> Option<io::Error> {
        let peeked = self.0.peek(&mut [MaybeUninit::uninit()]);
        let error = peeked.err().unwrap_or(ErrorKind::BrokenPipe.into());
        (error.kind() != ErrorKind::WouldBlock).then_some(error)
    }

    /// Sends the acknowledgements that the kernel holds back, and has it hold back again, which it
    /// stops doing whenever its own timer has had to send one.
    pub fn acknowledge(&self) {
        // A failure costs only time.
        let _ = self.0.set_tcp_quickack(true).and_then(|()| self.0.set_tcp_quickack(false));
    }

    /// Only while it connects: afterwards this would let any stray ICMP message end it.
    pub fn keep_icmp_errors(&self, peer: SocketAddr, keep: bool) {
        let (level, name) = match peer {
            SocketAddr::V4(_) => (libc::IPPROTO_IP, libc::IP_RECVERR),
            SocketAddr::V6(_) => (libc::IPPROTO_IPV6, libc::IPV6_RECVERR),
        };
        let (value, len) = (libc::c_int::from(keep), size_of::<libc::c_int>() as libc::socklen_t);
        // SAFETY: the kernel reads `len` bytes, which is the size of the local `value`.
        unsafe {
            libc::setsockopt(self.0.as_raw_fd(), level, name, (&raw const value).cast(), len)
        };
    }

    /// Whether `ECONNREFUSED` came from a firewall. A server answers with a reset, and a firewall's
    /// `REJECT` with ICMP, which Linux puts in the socket's error queue from 5.8 on.
    pub fn has_icmp_error(&self) -> bool {
        self.0.recv_with_flags(&mut [], libc::MSG_ERRQUEUE).is_ok()
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn transferred(status: isize) -> io::Result<usize> {
    usize::try_from(status).or_else(|_| match io::Error::last_os_error() {
        error if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EINTR)) => Ok(0),
        error => Err(error),
    })
}

/// BBR paces a connection at the rate that it last measured. A collective's connections take turns
/// on a link, so that rate is mostly too low. Any other default, such as DCTCP, is left alone.
fn avoid_bbr(socket: &Socket) {
    if socket.tcp_congestion().is_ok_and(|name| name.starts_with(b"bbr")) {
        // Without privileges, only Reno is sure to be allowed. If neither is, BBR still works.
        let _ = socket.set_tcp_congestion(b"cubic").or_else(|_| socket.set_tcp_congestion(b"reno"));
    }
}

#[test]
fn only_bbr_is_replaced() {
    let after = |default: &str| {
        let socket = stream::open(Domain::IPV4).unwrap();
        socket.set_tcp_congestion(default.as_bytes()).ok()?;
        avoid_bbr(&socket);
        let name = String::from_utf8(socket.tcp_congestion().unwrap()).unwrap();
        Some(name.trim_end_matches('\0').to_owned())
    };
    assert_eq!(after("reno").unwrap(), "reno");
    match after("bbr") {
        Some(name) => assert!(name == "cubic" || name == "reno", "{name}"),
        None => test_skip::skip_on_this_machine("its kernel does not offer BBR"),
    }
}

#[test]
fn acknowledging_leaves_the_kernel_holding_back() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let _outgoing = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let incoming = Connection::accept(&listener).unwrap().unwrap();
    assert!(incoming.0.tcp_quickack().unwrap());
    incoming.acknowledge();
    assert!(!incoming.0.tcp_quickack().unwrap());
}

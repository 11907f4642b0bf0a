//! The TCP connections that carry messages. None blocks.

use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use socket2::{Domain, Socket, TcpKeepalive};

use super::fork::Descriptor;
use super::span::{Span, SpanMut};
use super::stream;

const SECOND: Duration = Duration::from_secs(1);

pub(crate) struct Connection(Descriptor<Socket>);

/// What the kernel knows of the other end's kernel.
pub(crate) struct Answers {
    pub silent_for: Duration,
    /// Whether a packet or a probe has yet to be acknowledged.
    pub is_awaited: bool,
    /// How many of the bytes written, sent or not.
    pub unacknowledged: usize,
    /// How many bytes it has acknowledged, if more wait that it has room for. Linux 5.4 tells this.
    pub stuck_at: Option<u64>,
}

impl Connection {
    /// A socket for a connection to `peer`.
    pub fn new(peer: SocketAddr) -> io::Result<Self> {
        let connection = Self(stream::open(Domain::for_address(peer))?.into());
        avoid_bbr(&connection.0);
        connection.keep_icmp_errors(peer, true);
        Ok(connection)
    }

    /// Starts connecting, from a `source` and with a largest `segment` unless the kernel is to choose.
    pub fn connect(
        &self,
        source: Option<IpAddr>,
        peer: SocketAddr,
        segment: Option<u32>,
    ) -> io::Result<()> {
        if let Some(source) = source {
            // Else every connection from it would need a port of its own, whatever its peer.
            self.set_flag((libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT), true);
            self.0.bind(&SocketAddr::new(source, 0).into())?;
        }
        segment.map_or(Ok(()), |bytes| self.0.set_tcp_mss(bytes))?;
        stream::start_connecting(&self.0, peer)
    }

    /// The other end's address, once it is connected.
    pub fn peer(&self) -> Option<IpAddr> {
        Some(self.0.peer_addr().ok()?.as_socket()?.ip().to_canonical())
    }

    /// Whether its packets to `peer` leave this server. Ask once it has started connecting.
    pub fn leaves_machine(&self, peer: IpAddr) -> bool {
        let own = self.0.local_addr().ok().and_then(|it| it.as_socket());
        own.is_none_or(|own| stream::leaves_machine(peer, own.ip()))
    }

    /// Has the kernel probe the connection when it is idle, and end it after about this `silence`.
    pub fn keep_alive(&self, silence: Duration) -> io::Result<()> {
        // Linux counts whole seconds up to 32,767, and at most 127 probes.
        let silence = silence.as_secs().clamp(2, 100 * 32_767);
        let (idle, interval) = ((silence / 2).min(3), silence.div_ceil(100));
        let probes = TcpKeepalive::new()
            .with_time(Duration::from_secs(idle))
            .with_interval(Duration::from_secs(interval))
            .with_retries(((silence - idle) / interval) as u32);
        self.0.set_tcp_keepalive(&probes)
    }

    /// Has the kernel probe it as soon as it has been idle for a second.
    pub fn probe_soon(&self) {
        // A failure costs only time.
        let _ = self.0.set_tcp_keepalive(&TcpKeepalive::new().with_time(SECOND));
    }

    pub fn answers(&self) -> Option<Answers> {
        let (file, mut queued) = (self.0.as_raw_fd(), 0 as libc::c_int);
        let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
        // SAFETY: zeroes are a valid `tcp_info`, of which the kernel writes at most `len` bytes.
        // `TIOCOUTQ` writes one `int`.
        let info = unsafe {
            let mut info: libc::tcp_info = std::mem::zeroed();
            let into = (&raw mut info).cast();
            (libc::getsockopt(file, libc::IPPROTO_TCP, libc::TCP_INFO, into, &mut len) == 0
                && libc::ioctl(file, libc::TIOCOUTQ, &mut queued) == 0)
                .then_some(info)?
        };
        Some(Answers {
            silent_for: Duration::from_millis(info.tcpi_last_ack_recv.into()),
            is_awaited: info.tcpi_unacked > 0 || info.tcpi_probes > 0 || info.tcpi_retransmits > 0,
            unacknowledged: queued as usize,
            stuck_at: (queued > 0 && info.tcpi_snd_wnd > 0).then_some(info.tcpi_bytes_acked),
        })
    }

    /// Makes closing it throw away what has yet to be sent.
    pub fn reset_on_close(&self) {
        // If this fails, the peer drops those bytes as repeats.
        let _ = self.0.set_linger(Some(Duration::ZERO));
    }

    /// The next connection that is waiting at a listener that does not block.
    pub fn accept(listener: &TcpListener) -> io::Result<Option<Self>> {
        Ok(stream::accept(listener)?.map(|socket| Self(socket.into())))
    }

    /// The two ends of a stream within this server. The second is for [`adopt`](Self::adopt).
    pub fn pair() -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = UnixStream::pair()?;
        Ok((Self::adopt(ours.into())?, theirs.into()))
    }

    /// Takes a stream socket that is connected already.
    pub fn adopt(file: OwnedFd) -> io::Result<Self> {
        let socket = Socket::from(file);
        socket.set_nonblocking(true).map(|()| Self(socket.into()))
    }

    /// Tells how many bytes the kernel took, which is 0 if it has no room.
    pub fn write(&self, spans: &[Span<'_>]) -> io::Result<usize> {
        // SAFETY: zeroes are a valid header. `Span` has the layout of an `iovec`, and the caller of
        // its unsafe constructor keeps its bytes readable.
        transferred(unsafe {
            let (file, mut header) = (self.0.as_raw_fd(), std::mem::zeroed::<libc::msghdr>());
            header.msg_iov = spans.as_ptr().cast_mut().cast();
            header.msg_iovlen = spans.len() as _;
            match spans {
                [span] => libc::send(file, span.start().cast(), span.len(), libc::MSG_NOSIGNAL),
                _ => libc::sendmsg(file, &header, libc::MSG_NOSIGNAL),
            }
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
        received(status)
    }

    /// As [`read`](Self::read), but leaves the bytes to be read again.
    pub fn peek(&self, into: SpanMut<'_>) -> io::Result<usize> {
        // SAFETY: the caller of the span's unsafe constructor keeps it writable.
        received(unsafe {
            libc::recv(self.0.as_raw_fd(), into.start().cast(), into.len(), libc::MSG_PEEK)
        })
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
        let option = match peer {
            SocketAddr::V4(_) => (libc::IPPROTO_IP, libc::IP_RECVERR),
            SocketAddr::V6(_) => (libc::IPPROTO_IPV6, libc::IPV6_RECVERR),
        };
        self.set_flag(option, keep);
    }

    /// For options that it can do without.
    fn set_flag(&self, (level, name): (libc::c_int, libc::c_int), is_on: bool) {
        let (value, len) = (libc::c_int::from(is_on), size_of::<libc::c_int>() as libc::socklen_t);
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

fn received(status: isize) -> io::Result<usize> {
    if status == 0 { Err(ErrorKind::UnexpectedEof.into()) } else { transferred(status) }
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

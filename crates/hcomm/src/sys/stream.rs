//! Stream sockets, over TCP or an abstract Unix name. None blocks.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
pub(crate) use socket2::Socket as Stream;
use socket2::{Domain, SockAddr, SockRef, Type};

use super::fork::Descriptor;
use super::interface::Interface;
use super::socket::is_this_user;

pub(super) fn open(domain: Domain) -> io::Result<Stream> {
    Stream::new(domain, Type::STREAM.nonblocking(), None)
}

/// A listener at `address`, and the address that it got. One of IPv6 takes IPv4 too.
pub(crate) fn listen_tcp(address: SocketAddr) -> io::Result<(Stream, SocketAddr)> {
    let socket = open(Domain::for_address(address))?;
    // The connections of an earlier job linger on a fixed port for a minute.
    socket.set_reuse_address(address.port() != 0)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    socket.listen(i32::MAX)?;
    let bound = socket.local_addr()?.as_socket().unwrap_or(address);
    Ok((socket, bound))
}

pub(crate) fn listen_unix(name: &str) -> io::Result<Stream> {
    let socket = open(Domain::UNIX)?;
    socket.bind(&SockAddr::unix(format!("\0{name}"))?)?;
    socket.listen(i32::MAX).map(|()| socket)
}

/// Starts connecting, from `source` if this server has that address.
pub(crate) fn connect_tcp(peer: SocketAddr, source: Option<IpAddr>) -> io::Result<Stream> {
    let socket = open(Domain::for_address(peer))?;
    source.inspect(|&ip| _ = socket.bind(&SocketAddr::new(ip, 0).into()));
    start_connecting(&socket, peer).map(|()| socket)
}

pub(super) fn start_connecting(socket: &Stream, peer: SocketAddr) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    match socket.connect(&peer.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(()),
    }
}

/// Another user's listener counts as none.
pub(crate) fn connect_unix(name: &str) -> io::Result<Stream> {
    let socket = open(Domain::UNIX)?;
    socket.connect(&SockAddr::unix(format!("\0{name}"))?)?;
    is_this_user(&socket).then_some(socket).ok_or(ErrorKind::ConnectionRefused.into())
}

/// The next connection that is waiting at a listener that does not block.
pub(crate) fn accept(listener: &impl AsFd) -> io::Result<Option<Stream>> {
    loop {
        match SockRef::from(listener).accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) {
            Ok((socket, _)) => return Ok(Some(socket)),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
            Err(error)
                if matches!(error.raw_os_error(), Some(libc::EINTR | libc::ECONNABORTED)) => {}
            Err(error) => return Err(error),
        }
    }
}

/// A closed connection gives an error, not `SIGPIPE`.
pub(crate) fn send(socket: &Stream, bytes: &[u8]) -> io::Result<usize> {
    socket.send_with_flags(bytes, libc::MSG_NOSIGNAL)
}

/// The two ends of a TCP connection.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    pub local: IpAddr,
    pub remote: IpAddr,
}

/// `None` unless the connection is by TCP.
pub(crate) fn route_of(socket: &Stream) -> Option<Route> {
    let ip = |address: io::Result<SockAddr>| Some(address.ok()?.as_socket()?.ip().to_canonical());
    Some(Route { local: ip(socket.local_addr())?, remote: ip(socket.peer_addr())? })
}

/// Whether a connection from this server's address `source` may cross a network. Unless a socket is
/// bound, the kernel dials one of the server's own addresses from that same address.
pub(crate) fn leaves_machine(peer: IpAddr, source: IpAddr) -> bool {
    let peer = peer.to_canonical();
    !peer.is_loopback() && peer != source.to_canonical()
}

/// Waits until a source has input or has ended, or has room if its flag is set. Tells which are
/// ready. Unlike a [`Poller`](super::poller::Poller), it takes no descriptor.
pub(crate) fn wait_for<'a>(
    sources: impl IntoIterator<Item = (BorrowedFd<'a>, bool)>,
    timeout: Duration,
) -> io::Result<Vec<bool>> {
    let watch = |(source, wants_room)| {
        let room = if wants_room { PollFlags::OUT } else { PollFlags::empty() };
        PollFd::from_borrowed_fd(source, PollFlags::IN | room)
    };
    let mut watched: Vec<_> = sources.into_iter().map(watch).collect();
    let timeout = Timespec::try_from(timeout.min(Duration::from_secs(3600))).ok();
    match poll(&mut watched, timeout.as_ref()) {
        Ok(_) | Err(rustix::io::Errno::INTR) => {}
        Err(error) => return Err(error.into()),
    }
    Ok(watched.iter().map(|it| !it.revents().is_empty()).collect())
}

/// A source for [`wait_for`], which has input from a [`wake`](Self::wake) until the next reset.
pub(crate) struct Waker(Descriptor);

impl Waker {
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?.into()))
    }

    pub fn wake(&self) {
        // It fails only once the counter has reached 2^64.
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    pub fn reset(&self) {
        // It fails only if there was no wake.
        let _ = rustix::io::read(&self.0, &mut [0_u8; 8]);
    }
}

impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Whether `source` has input or has ended.
pub(crate) fn is_readable(source: impl AsFd) -> bool {
    wait_for([(source.as_fd(), false)], Duration::ZERO).is_ok_and(|ready| ready[0])
}

/// Whether descriptors or memory have run out.
pub(crate) fn is_exhaustion(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS))
}

/// Each address of this server, with its interface's name.
pub(crate) fn interfaces() -> Vec<(String, IpAddr)> {
    Interface::all().into_iter().map(|it| (it.name, it.ip)).collect()
}

#[test]
fn only_loopback_and_the_own_address_stay_on_the_machine() {
    let leaves = |peer: &str| leaves_machine(peer.parse().unwrap(), [192, 0, 2, 1].into());
    assert!(["192.0.2.2", "2001:db8::1", "::ffff:192.0.2.2"].into_iter().all(leaves));
    assert!(!["192.0.2.1", "::ffff:192.0.2.1", "127.0.0.2", "::1"].into_iter().any(leaves));
}

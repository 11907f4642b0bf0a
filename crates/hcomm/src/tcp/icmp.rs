//! Telling a firewall's refusal from that of a server on which the peer no longer listens.
//!
//! Both fail a connection with `ECONNREFUSED`. But a server answers with a reset, and a firewall's
//! `REJECT` with ICMP, which Linux puts in the socket's error queue from 5.8 on.

use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsRawFd;

use rustix::net::{RecvFlags, recv};

/// Only while it connects: afterwards this would let any stray ICMP message end the connection.
pub(super) fn keep_errors(stream: &TcpStream, peer: SocketAddr, keep: bool) {
    let (level, name) = match peer {
        SocketAddr::V4(_) => (libc::IPPROTO_IP, libc::IP_RECVERR),
        SocketAddr::V6(_) => (libc::IPPROTO_IPV6, libc::IPV6_RECVERR),
    };
    let (value, len) = (libc::c_int::from(keep), size_of::<libc::c_int>() as libc::socklen_t);
    // SAFETY: the kernel reads `len` bytes of a local. If it refuses, no error is queued.
    unsafe { libc::setsockopt(stream.as_raw_fd(), level, name, (&raw const value).cast(), len) };
}

pub(super) fn has_error(stream: &TcpStream) -> bool {
    recv(stream, &mut [0_u8; 0], RecvFlags::ERRQUEUE).is_ok()
}

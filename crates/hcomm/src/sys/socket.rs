//! Packets between this user's processes, over abstract Unix sockets, which leave no file behind.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::fork::Descriptor;
use super::machine::random;
use crate::error::{Result, failed_to};

/// The most descriptors that one packet carries.
const MAX_FILES: usize = 2;

/// The name that a listener is found by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Address(pub [u8; 16]);

impl Address {
    fn resolve(self) -> Result<SocketAddrUnix, Errno> {
        let name = format!("hccl-{:032x}", u128::from_be_bytes(self.0));
        SocketAddrUnix::new_abstract_name(name.as_bytes())
    }
}

fn open() -> Result<Descriptor, Errno> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None).map(Descriptor::from)
}

/// The process at the other end of a connected Unix socket.
pub(crate) fn peer_of(socket: RawFd) -> Option<libc::ucred> {
    // Not rustix's call: its type cannot hold the id 0 of a process in another namespace.
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes to `peer`, and refuses a bad descriptor.
    let status = unsafe {
        let into = (&raw mut peer).cast();
        libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, into, &mut len)
    };
    (status == 0).then_some(peer)
}

/// Whether the other end of a connected Unix socket is a process of this user.
pub(crate) fn is_this_user(socket: &impl AsFd) -> bool {
    peer_of(socket.as_fd().as_raw_fd()).is_some_and(|peer| peer.uid == super::process::user())
}

pub(crate) struct Listener(Descriptor);

impl Listener {
    /// Listens at a new address, which is too long to be taken or guessed.
    pub fn bind_anywhere() -> Result<(Self, Address)> {
        let address = Address(random()?);
        let bound = open().and_then(|socket| {
            net::bind(&socket, &address.resolve()?)?;
            net::listen(&socket, i32::MAX).map(|()| socket)
        });
        Ok((Self(bound.map_err(failed_to("listen for peers"))?), address))
    }

    /// The next waiting connection. Other users are turned away.
    pub fn accept(&self) -> Result<Option<Socket>> {
        loop {
            match net::accept_with(&self.0, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
                Ok(socket) if is_this_user(&socket) => return Ok(Some(Socket(socket.into()))),
                Ok(_) | Err(Errno::INTR | Errno::CONNABORTED) => {}
                Err(Errno::AGAIN) => return Ok(None),
                Err(error) => return Err(failed_to("accept a peer's connection")(error)),
            }
        }
    }
}

/// How an attempt to reach a peer ended.
pub(crate) enum Attempt<T> {
    Done(T),
    /// The peer has a backlog; try again later.
    Busy,
    /// Nobody is there.
    Closed,
}

impl<T> Attempt<T> {
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Attempt<U> {
        match self {
            Self::Done(value) => Attempt::Done(convert(value)),
            Self::Busy => Attempt::Busy,
            Self::Closed => Attempt::Closed,
        }
    }
}

/// One end of a connection. Nothing on it blocks.
pub(crate) struct Socket(Descriptor);

impl Socket {
    pub fn connect(address: Address) -> Result<Attempt<Self>> {
        let failed = failed_to("connect to a peer");
        let socket = open().map_err(&failed)?;
        match address.resolve().and_then(|address| net::connect(&socket, &address)) {
            Ok(()) if is_this_user(&socket) => Ok(Attempt::Done(Self(socket))),
            Ok(()) | Err(Errno::CONNREFUSED) => Ok(Attempt::Closed),
            Err(Errno::AGAIN | Errno::INTR) => Ok(Attempt::Busy),
            Err(error) => Err(failed(error)),
        }
    }

    /// The id of the process that has connected, if it has one in our namespace.
    pub fn process(&self) -> Option<i32> {
        peer_of(self.0.as_raw_fd()).map(|peer| peer.pid).filter(|&id| id > 0)
    }

    pub fn send(&self, packet: &impl Serialize, files: &[BorrowedFd<'_>]) -> Result<Attempt<()>> {
        let failed = failed_to("send to a peer");
        let bytes = postcard::to_stdvec(packet).map_err(|_| failed(Errno::INVAL))?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() && !control.push(SendAncillaryMessage::ScmRights(files)) {
            return Err(failed(Errno::INVAL));
        }
        match net::sendmsg(&self.0, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL) {
            Ok(_) => Ok(Attempt::Done(())),
            // The last: this user has too many descriptors in flight, until peers take theirs.
            Err(Errno::AGAIN | Errno::INTR | Errno::TOOMANYREFS) => Ok(Attempt::Busy),
            Err(Errno::PIPE | Errno::CONNRESET) => Ok(Attempt::Closed),
            Err(error) => Err(failed(error)),
        }
    }

    /// Whether a connection on which nothing is expected has ended.
    pub fn is_closed(&self) -> bool {
        net::recv(&self.0, &mut [0; 1], RecvFlags::PEEK).err() != Some(Errno::AGAIN)
    }

    /// The next packet, which must fit `buffer`. One that makes no sense closes the connection.
    pub fn receive<T: DeserializeOwned>(
        &self,
        buffer: &mut [u8],
    ) -> Result<Attempt<(T, Vec<OwnedFd>)>> {
        let failed = failed_to("receive from a peer");
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let got = loop {
            let into = &mut [IoSliceMut::new(buffer)];
            match net::recvmsg(&self.0, into, &mut control, RecvFlags::CMSG_CLOEXEC) {
                Ok(got) => break got,
                // A reset is reported once, ahead of the packets that are still queued.
                Err(Errno::INTR | Errno::CONNRESET) => {}
                Err(Errno::AGAIN) => return Ok(Attempt::Busy),
                Err(error) => return Err(failed(error)),
            }
        };
        let mut files = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(received) = message {
                files.extend(received);
            }
        }
        if got.flags.contains(ReturnFlags::CTRUNC) && files.len() < MAX_FILES {
            return Err(failed(Errno::MFILE));
        }
        Ok(match postcard::from_bytes(&buffer[..got.bytes]) {
            Ok(packet) if got.bytes > 0 => Attempt::Done((packet, files)),
            _ => Attempt::Closed,
        })
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

//! The handshake, on a connection that does not block.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use crate::secure::{Ciphers, CloseReason, Input, Name, Session};
use crate::sys::tcp::Connection;

/// Why a connection has ended before it opened.
pub(crate) enum Failure {
    Io(io::Error),
    /// The other end is not the rank that was meant.
    Stranger(CloseReason),
}

pub(crate) struct Opening {
    pub connection: Connection,
    pub session: Session,
    /// At a listener, who the dialler says it is.
    pub name: Name,
}

impl Opening {
    pub fn new(connection: Connection, session: Session) -> Self {
        Self { connection, session, name: Name::default() }
    }

    pub fn has_output(&self) -> bool {
        !self.session.output.is_empty()
    }

    /// Reads and writes what it can, and tells whether the handshake is over.
    pub fn advance(&mut self) -> Result<bool, Failure> {
        let heard = self.read();
        let output = &mut self.session.output;
        let written = match output.is_empty() {
            true => Ok(0),
            false => self.connection.write(&[output[..].into()]),
        };
        output.drain(..heard.and(written.map_err(Failure::Io))?);
        Ok(self.session.is_open() && !self.has_output())
    }

    /// No frame has been read with the handshake, since a dialler waits for its end.
    pub fn finish(self) -> (Connection, Option<Ciphers>) {
        (self.connection, self.session.into_ciphers())
    }

    /// Reads once, so that a flood on one connection does not starve the others.
    fn read(&mut self) -> Result<(), Failure> {
        let mut chunk = [0; 2048];
        let count = self.connection.read(&[(&mut chunk[..]).into()]).map_err(Failure::Io)?;
        self.session.input.extend(&chunk[..count]);
        while !self.session.is_open()
            && let Some(input) = self.session.receive::<()>().map_err(Failure::Stranger)?
        {
            if let Input::Named(name) = input {
                self.name = name;
            }
        }
        Ok(())
    }
}

impl AsFd for Opening {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.connection.as_fd()
    }
}

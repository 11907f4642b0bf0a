//! Turns one connection's bytes into messages, once both ends have proved that they hold the
//! secret.

use std::sync::Arc;

use super::io::CloseReason;
use super::message::Message;
use crate::secure::{Credential, Failure, Handshake, Name, Nonce, Secret, Step};
use crate::wire::{put_record, take_record};

/// The longest messages from below in the tree, and from above.
const MAX_FROM_DIALLER: usize = 64 << 10;
const MAX_FROM_LISTENER: usize = 8 << 20;

/// Finds a bootstrap's secret by its name.
pub(super) type Directory = Arc<dyn Fn(&Name) -> Option<Secret> + Send + Sync>;

pub(super) fn directory_of(credential: Credential) -> Directory {
    Arc::new(move |name| (*name == credential.name).then_some(credential.secret))
}

#[derive(Debug)]
pub(super) enum Input {
    Handshake(Step),
    Message(Message),
}

pub(super) struct Channel {
    pub handshake: Handshake,
    /// Only a listener has one.
    directory: Option<Directory>,
    pub input: Vec<u8>,
    pub output: Vec<u8>,
    /// What was sent before the channel opened.
    held: Vec<u8>,
}

impl Channel {
    pub fn accepting(directory: Directory, nonce: Nonce) -> Self {
        let [input, output, held] = Default::default();
        Self {
            handshake: Handshake::accept(nonce),
            directory: Some(directory),
            input,
            output,
            held,
        }
    }

    pub fn dialling(credential: Credential, nonce: Nonce) -> Self {
        let [input, mut output, held] = Default::default();
        let handshake = Handshake::dial(credential, nonce, &mut output);
        Self { handshake, directory: None, input, output, held }
    }

    pub fn is_open(&self) -> bool {
        self.handshake.is_complete()
    }

    /// Whether a message is still to be written.
    pub fn has_unsent(&self) -> bool {
        !self.held.is_empty() || self.is_open() && !self.output.is_empty()
    }

    pub fn send(&mut self, message: &Message) {
        put_record(if self.is_open() { &mut self.output } else { &mut self.held }, message);
    }

    /// The next thing in `input`. After an error, write the `output` and close.
    pub fn receive(&mut self) -> Result<Option<Input>, CloseReason> {
        if self.is_open() {
            let limit = if self.directory.is_some() { MAX_FROM_DIALLER } else { MAX_FROM_LISTENER };
            let message = take_record(&mut self.input, limit).map_err(|_| CloseReason::Dropped)?;
            return Ok(message.map(Input::Message));
        }
        let find = |name: &Name| self.directory.as_ref()?(name);
        let step = self.handshake.receive(&mut self.input, &mut self.output, find);
        if self.is_open() {
            self.output.append(&mut self.held);
        }
        step.map(|step| step.map(Input::Handshake)).map_err(|failure| match failure {
            Failure::UnknownName => CloseReason::Absent,
            Failure::Protocol(theirs) => CloseReason::Protocol(theirs),
            Failure::WrongSecret => CloseReason::WrongSecret,
            Failure::Malformed => CloseReason::Dropped,
        })
    }
}

#[test]
fn a_message_passes_only_between_holders_of_one_credential() {
    let ours = Credential { name: [3; 16], secret: [5; 32] };
    // Hands over one byte at a time, and returns the last thing that `to` made of them.
    let pass = |from: &mut Channel, to: &mut Channel| {
        std::mem::take(&mut from.output).into_iter().try_fold(None, |last, byte| {
            to.input.push(byte);
            Ok(to.receive()?.or(last))
        })
    };
    for (theirs, reason) in [
        (ours, None),
        (Credential { secret: [9; 32], ..ours }, Some(CloseReason::WrongSecret)),
        (Credential { name: [9; 16], ..ours }, Some(CloseReason::Absent)),
    ] {
        let mut dialler = Channel::dialling(theirs, [1; 16]);
        let mut listener = Channel::accepting(directory_of(ours), [2; 16]);
        dialler.send(&Message::Done);
        let _ = pass(&mut dialler, &mut listener);
        assert_eq!(pass(&mut listener, &mut dialler).err(), reason);
        let heard = pass(&mut dialler, &mut listener);
        assert_eq!(matches!(heard, Ok(Some(Input::Message(Message::Done)))), reason.is_none());
    }
}

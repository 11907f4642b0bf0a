//! Turns one connection's bytes into messages, once both ends have proved that they hold the secret.

use std::sync::Arc;

use hmac::{Hmac, Mac};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use super::message::Message;
use super::party::Miss;
use super::{PROTOCOL, Secret};
use crate::socket::Address;

/// The longest frames from anybody, from below in the tree, and from above.
const MAX_GREETING: usize = 128;
const MAX_FROM_DIALLER: usize = 64 << 10;
const MAX_FROM_LISTENER: usize = 8 << 20;

pub(super) type Nonce = [u8; 16];

/// What the parties to one meeting share.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Key {
    /// Sent openly. It tells a meeting from others on the same ports.
    pub meeting: [u8; 16],
    pub secret: Secret,
}

impl Key {
    /// The Unix socket of the meeting's host, which meetings share if their names start alike.
    /// Each user has one of their own, so that equal jobs do not clash.
    pub fn nearby(&self) -> Address {
        let mut address = self.meeting;
        let user = u64::from(rustix::process::geteuid().as_raw());
        address[8..].copy_from_slice(&user.to_le_bytes());
        Address(address)
    }

    fn mac(&self, parts: &[&[u8]]) -> Hmac<Sha256> {
        let mut mac = Hmac::new_from_slice(&self.secret).expect("HMAC takes keys of any length");
        parts.iter().for_each(|part| Mac::update(&mut mac, part));
        mac
    }

    /// Another secret, which only holders of this one can work out.
    pub fn derive(&self, salt: &Secret) -> Secret {
        self.mac(&[b"links", salt]).finalize().into_bytes().into()
    }
}

/// Finds a meeting's key by its name.
pub(super) type Directory = Arc<dyn Fn(&[u8; 16]) -> Option<Key> + Send + Sync>;

/// The layout never changes, so that any two versions can tell that they differ.
#[derive(Serialize, Deserialize)]
enum Greeting {
    Hello { protocol: u16, meeting: [u8; 16], nonce: Nonce },
    OtherMeeting,
    OtherProtocol(u16),
    Challenge { nonce: Nonce, proof: [u8; 32] },
    Proof([u8; 32]),
}

enum State {
    AwaitingHello,
    AwaitingChallenge,
    AwaitingProof { theirs: Nonce },
    Open,
}

#[derive(Debug)]
pub(super) enum Input {
    /// The one who dialled knows the meeting's name.
    Hailed,
    /// The one who was dialled has proved itself.
    Opened,
    Message(Message),
}

pub(super) struct Channel {
    key: Key,
    /// If there is one, the greeting chooses the key from it.
    pub directory: Option<Directory>,
    nonce: Nonce,
    state: State,
    longest_message: usize,
    pub input: Vec<u8>,
    pub output: Vec<u8>,
    /// What was sent before the channel opened.
    held: Vec<u8>,
}

impl Channel {
    pub fn accepting(key: Key, nonce: Nonce) -> Self {
        let (state, [input, output, held]) = (State::AwaitingHello, Default::default());
        let longest_message = MAX_FROM_DIALLER;
        Self { key, directory: None, nonce, state, longest_message, input, output, held }
    }

    pub fn dialling(key: Key, nonce: Nonce) -> Self {
        let (state, longest_message) = (State::AwaitingChallenge, MAX_FROM_LISTENER);
        let mut channel = Self { state, longest_message, ..Self::accepting(key, nonce) };
        let hello = Greeting::Hello { protocol: PROTOCOL, meeting: key.meeting, nonce };
        put_frame(&mut channel.output, &hello);
        channel
    }

    pub fn meeting(&self) -> [u8; 16] {
        self.key.meeting
    }

    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open)
    }

    /// Whether it was accepted, and has yet to hear the meeting's name.
    pub fn is_mute(&self) -> bool {
        matches!(self.state, State::AwaitingHello)
    }

    /// Whether a message is still to be written.
    pub fn has_unsent(&self) -> bool {
        !self.held.is_empty() || self.is_open() && !self.output.is_empty()
    }

    pub fn send(&mut self, message: &Message) {
        put_frame(if self.is_open() { &mut self.output } else { &mut self.held }, message);
    }

    /// The next thing in `input`. After an error, write the `output` and hang up.
    pub fn receive(&mut self) -> Result<Option<Input>, Miss> {
        while !self.is_open() {
            let Some(greeting) = take_frame(&mut self.input, MAX_GREETING)? else {
                return Ok(None);
            };
            if let Some(input) = self.greet(greeting)? {
                return Ok(Some(input));
            }
        }
        Ok(take_frame(&mut self.input, self.longest_message)?.map(Input::Message))
    }

    fn greet(&mut self, greeting: Greeting) -> Result<Option<Input>, Miss> {
        let mut is_known = true;
        if let (true, Greeting::Hello { meeting, .. }) = (self.is_mute(), &greeting) {
            let key = self.directory.as_ref().map_or(Some(self.key), |find| find(meeting));
            is_known = key.is_some_and(|key| key.meeting == *meeting);
            self.key = key.unwrap_or(self.key);
        }
        // Each proof names its side and covers both nonces, so none can be replayed or reflected.
        let (key, ours) = (self.key, self.nonce);
        let prove = |side: &[u8], theirs: &Nonce| {
            key.mac(&[side, &ours, theirs]).finalize().into_bytes().into()
        };
        let check = |side: &[u8], theirs: &Nonce, proof: &[u8]| {
            key.mac(&[side, theirs, &ours]).verify_slice(proof).map_err(|_| Miss::WrongSecret)
        };
        match (&self.state, greeting) {
            (State::AwaitingHello, Greeting::Hello { .. }) if !is_known => {
                put_frame(&mut self.output, &Greeting::OtherMeeting);
                Err(Miss::Absent)
            }
            (State::AwaitingHello, Greeting::Hello { protocol: PROTOCOL, nonce, .. }) => {
                let proof = prove(b"listener", &nonce);
                put_frame(&mut self.output, &Greeting::Challenge { nonce: ours, proof });
                self.state = State::AwaitingProof { theirs: nonce };
                Ok(Some(Input::Hailed))
            }
            (State::AwaitingHello, Greeting::Hello { protocol, .. }) => {
                put_frame(&mut self.output, &Greeting::OtherProtocol(PROTOCOL));
                Err(Miss::Protocol(protocol))
            }
            (State::AwaitingChallenge, Greeting::Challenge { nonce, proof }) => {
                // A proof that is plainly wrong lets the listener, too, say why they did not meet.
                check(b"listener", &nonce, &proof)
                    .inspect_err(|_| put_frame(&mut self.output, &Greeting::Proof([0; 32])))?;
                put_frame(&mut self.output, &Greeting::Proof(prove(b"dialler", &nonce)));
                self.output.append(&mut self.held);
                self.state = State::Open;
                Ok(Some(Input::Opened))
            }
            (State::AwaitingChallenge, Greeting::OtherMeeting) => Err(Miss::Absent),
            (State::AwaitingChallenge, Greeting::OtherProtocol(theirs)) => {
                Err(Miss::Protocol(theirs))
            }
            (State::AwaitingProof { theirs }, Greeting::Proof(proof)) => {
                check(b"dialler", theirs, &proof)?;
                self.state = State::Open;
                Ok(None)
            }
            _ => Err(Miss::Dropped),
        }
    }
}

fn put_frame(bytes: &mut Vec<u8>, contents: &impl Serialize) {
    let body = postcard::to_stdvec(contents).unwrap_or_default();
    bytes.extend((body.len() as u32).to_le_bytes());
    bytes.extend(body);
}

fn take_frame<T: DeserializeOwned>(bytes: &mut Vec<u8>, limit: usize) -> Result<Option<T>, Miss> {
    let Some((length, rest)) = bytes.split_first_chunk() else { return Ok(None) };
    let length = u32::from_le_bytes(*length) as usize;
    if length > limit {
        return Err(Miss::Dropped);
    }
    let Some(body) = rest.get(..length) else { return Ok(None) };
    let contents = postcard::from_bytes(body).map_err(|_| Miss::Dropped)?;
    bytes.drain(..size_of::<u32>() + length);
    Ok(Some(contents))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bootstrap::simulation::KEY;

    /// Hands over one byte at a time, and returns the last thing that `to` made of them.
    fn pass(from: &mut Channel, to: &mut Channel) -> Result<Option<Input>, Miss> {
        std::mem::take(&mut from.output).into_iter().try_fold(None, |last, byte| {
            to.input.push(byte);
            Ok(to.receive()?.or(last))
        })
    }

    #[test]
    fn the_handshake_is_as_recorded() {
        test_golden::postcard::<Greeting>("greeting");
        let mut ends = [Channel::dialling(KEY, [1; 16]), Channel::accepting(KEY, [2; 16])];
        let turns = [("hello", 0), ("challenge", 1), ("proof", 0)].map(|(label, from)| {
            let bytes = std::mem::take(&mut ends[from].output);
            ends[1 - from].input.extend(&bytes);
            ends[1 - from].receive().unwrap();
            (label, bytes)
        });
        let derived = ("the links' secret", KEY.derive(&[3; 32]).into());
        test_golden::bytes("handshake", turns.into_iter().chain([derived]));
    }

    #[test]
    fn a_message_passes_only_between_holders_of_one_key() {
        for (key, miss) in [
            (KEY, None),
            (Key { secret: [9; 32], ..KEY }, Some(Miss::WrongSecret)),
            (Key { meeting: [9; 16], ..KEY }, Some(Miss::Absent)),
        ] {
            let (mut dialler, mut listener) =
                (Channel::dialling(key, [1; 16]), Channel::accepting(KEY, [2; 16]));
            dialler.send(&Message::Done);
            let _ = pass(&mut dialler, &mut listener);
            assert_eq!(pass(&mut listener, &mut dialler).err(), miss);
            let heard = pass(&mut dialler, &mut listener);
            assert_eq!(matches!(heard, Ok(Some(Input::Message(Message::Done)))), miss.is_none());
        }
    }

    #[test]
    fn a_recorded_proof_is_useless() {
        let (mut dialler, mut listener) =
            (Channel::dialling(KEY, [1; 16]), Channel::accepting(KEY, [2; 16]));
        let mut later = Channel::accepting(KEY, [3; 16]);
        later.input.extend(&dialler.output);
        pass(&mut dialler, &mut listener).unwrap();
        pass(&mut listener, &mut dialler).unwrap();
        assert_eq!(pass(&mut dialler, &mut later).err(), Some(Miss::WrongSecret));
    }

    #[test]
    fn another_version_is_told_so() {
        let (mut dialler, mut listener) =
            (Channel::dialling(KEY, [1; 16]), Channel::accepting(KEY, [2; 16]));
        let hello = Greeting::Hello { protocol: 999, meeting: KEY.meeting, nonce: [1; 16] };
        put_frame(&mut listener.input, &hello);
        assert_eq!(listener.receive().err(), Some(Miss::Protocol(999)));
        assert_eq!(pass(&mut listener, &mut dialler).err(), Some(Miss::Protocol(PROTOCOL)));
    }
}

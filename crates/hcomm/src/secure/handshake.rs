//! The handshake, and the session that it opens: bytes in, bytes out.
//!
//! | From | Says | And if the dialler encrypts |
//! |---|---|---|
//! | dialler | the secret's name, and a nonce | TLS's `ClientHello` |
//! | listener | a nonce | TLS's answer |
//! | dialler | its proof | TLS's `Finished` |
//! | listener | its proof, which admits the dialler | |
//!
//! A proof is an HMAC of the prover's role, the name, both nonces and a secret that TLS exports. So
//! it can be neither reflected, replayed, nor passed on by somebody who runs TLS with each end, or
//! with only one.

use hmac::{Hmac, Mac};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use super::record::Ciphers;
use super::secret::{Credential, Directory, Name, Secret, mac};
use super::tls::Tls;
use crate::wire::{PROTOCOL, put_record, take_record};

/// The longest records: the first, the handshake's others, and then a dialler's and a listener's.
const MAX_HELLO: usize = 128;
pub(super) const MAX_GREETING: usize = 1024;
const MAX_FROM_DIALLER: usize = 64 << 10;
pub const MAX_FROM_LISTENER: usize = 16 << 20;

/// Random bytes, new for each connection.
type Nonce = [u8; 16];

type Proof = [u8; 32];

/// The layout of the first three never changes, so that any two versions can tell that they differ.
/// A `flight` is TLS's, and empty without it.
#[derive(Serialize, Deserialize)]
pub(super) enum Greeting {
    Hello {
        protocol: u16,
        name: Name,
        nonce: Nonce,
    },
    UnknownName,
    OtherProtocol(u16),
    /// It follows `Hello` at once.
    Offer {
        flight: Vec<u8>,
    },
    Challenge {
        nonce: Nonce,
        flight: Vec<u8>,
    },
    Response {
        proof: Proof,
        flight: Vec<u8>,
    },
    Admission {
        proof: Proof,
    },
    WrongSecret,
}

/// Turns one connection's bytes into messages, once both ends have proved that they hold the
/// secret.
#[derive(Default)]
pub(crate) struct Session {
    state: State,
    basis: Basis,
    /// Only a listener has one.
    directory: Option<Directory>,
    /// Whether this listener is to prove that it wants no more of the dialler.
    pub has_given_up: bool,
    ciphers: Option<Box<Ciphers>>,
    pub input: Vec<u8>,
    pub output: Vec<u8>,
    /// What was sent before the session opened.
    held: Vec<u8>,
    /// What has been decrypted, and is not a whole message yet.
    opened: Vec<u8>,
}

#[derive(Default)]
enum State {
    AwaitingHello,
    AwaitingOffer,
    AwaitingChallenge(Option<Tls>),
    AwaitingResponse(Option<Tls>),
    AwaitingAdmission,
    Open,
    #[default]
    Failed,
}

/// What the proofs are made from, as far as it is known.
#[derive(Default)]
struct Basis {
    credential: Credential,
    diallers_nonce: Nonce,
    listeners_nonce: Nonce,
    /// From TLS.
    binding: Option<Secret>,
}

impl Basis {
    fn mac(&self, role: &[u8]) -> Hmac<Sha256> {
        let Credential { name, secret } = &self.credential;
        let binding = self.binding.as_slice().as_flattened();
        mac(secret, &[role, name, &self.diallers_nonce, &self.listeners_nonce, binding])
    }

    fn prove(&self, role: &[u8]) -> Proof {
        self.mac(role).finalize().into_bytes().into()
    }

    /// In constant time.
    fn check(&self, role: &[u8], proof: &Proof) -> Result<(), CloseReason> {
        self.mac(role).verify_slice(proof).or(Err(CloseReason::WrongSecret))
    }
}

/// What has come over a session.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Input<M> {
    /// The dialler has named a secret that this listener holds, and has proved nothing yet.
    Named(Name),
    /// The listener has proved the secret to this dialler.
    ListenerProved,
    /// The dialler has proved the secret to this listener.
    DiallerProved,
    Message(M),
}

/// Why a connection ended, or never opened.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum CloseReason {
    #[error("nobody of this job listens")]
    Absent,
    #[error("the connection was dropped")]
    Dropped,
    #[error("no answer")]
    Silent,
    #[error("it has given this link up")]
    GivenUp,
    #[error("{0}")]
    Unreachable(String),
    #[error("it holds another secret, so give every rank the same HCCL_TOKEN or ~/.hccl_key")]
    WrongSecret,
    #[error("it speaks protocol {0}, so use the same version of hccl on every rank")]
    Protocol(u16),
}

impl Session {
    /// The dialler alone chooses whether the session `encrypts`.
    pub fn dialling(credential: Credential, nonce: Nonce, encrypts: bool) -> Self {
        let basis = Basis { credential, diallers_nonce: nonce, ..Basis::default() };
        let mut session = Self { basis, ..Self::default() };
        // TLS fails to start only for lack of random bytes. `receive` then reports the failure.
        if let Ok(mut tls) = encrypts.then(Tls::dialling).transpose()
            && let Ok(flight) = answer_flight(&mut tls, &[])
        {
            session.say(Greeting::Hello { protocol: PROTOCOL, name: credential.name, nonce });
            session.say(Greeting::Offer { flight });
            session.state = State::AwaitingChallenge(tls);
        }
        session
    }

    pub fn accepting(directory: Directory, nonce: Nonce) -> Self {
        let basis = Basis { listeners_nonce: nonce, ..Basis::default() };
        Self { state: State::AwaitingHello, basis, directory: Some(directory), ..Self::default() }
    }

    /// Whether the other end has proved the secret.
    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open)
    }

    /// Whether this is a listener that has yet to report a name.
    pub fn awaits_hello(&self) -> bool {
        matches!(self.state, State::AwaitingHello | State::AwaitingOffer)
    }

    /// Whether a message is still to be written.
    pub fn has_unsent(&self) -> bool {
        !self.held.is_empty() || self.is_open() && !self.output.is_empty()
    }

    pub fn send(&mut self, message: &impl Serialize) {
        put_record(&mut self.held, message);
        self.release();
    }

    /// The next thing in `input`, if it is whole. There may be `output` even if there is none.
    /// After an error, write the `output` and close.
    pub fn receive<M: DeserializeOwned>(&mut self) -> Result<Option<Input<M>>, CloseReason> {
        self.next().inspect_err(|_| self.state = State::Failed)
    }

    /// The keys of an open session that encrypts, for a caller that goes on with records of its
    /// own. It must first take what is left in `input` and `output`.
    pub fn into_ciphers(self) -> Option<Ciphers> {
        let is_open = self.is_open();
        self.ciphers.filter(|_| is_open).map(|ciphers| *ciphers)
    }

    fn next<M: DeserializeOwned>(&mut self) -> Result<Option<Input<M>>, CloseReason> {
        loop {
            let limit = match self.state {
                State::Failed => return Err(CloseReason::Dropped),
                State::Open => return Ok(self.next_message()?.map(Input::Message)),
                State::AwaitingHello => MAX_HELLO,
                _ => MAX_GREETING,
            };
            let Some(greeting) = take(&mut self.input, limit)? else { return Ok(None) };
            if let Some(step) = self.answer(greeting)? {
                self.release();
                return Ok(Some(step));
            }
        }
    }

    fn next_message<M: DeserializeOwned>(&mut self) -> Result<Option<M>, CloseReason> {
        let limit = if self.directory.is_some() { MAX_FROM_DIALLER } else { MAX_FROM_LISTENER };
        let Some(ciphers) = &mut self.ciphers else { return take(&mut self.input, limit) };
        loop {
            if let Some(message) = take(&mut self.opened, limit)? {
                return Ok(Some(message));
            }
            let opened = ciphers.receiving.open_onto(&mut self.opened, &mut self.input);
            if !opened.or(Err(CloseReason::Dropped))? {
                return Ok(None);
            }
        }
    }

    /// Moves what is held to the output, if the session is open.
    fn release(&mut self) {
        if self.is_open() {
            let held = std::mem::take(&mut self.held);
            match &mut self.ciphers {
                Some(ciphers) => ciphers.sending.seal_onto(&mut self.output, &held),
                None => self.output.extend(held),
            }
        }
    }

    fn say(&mut self, greeting: Greeting) {
        put_record(&mut self.output, &greeting);
    }

    /// Takes the handshake one step on.
    fn answer<M>(&mut self, greeting: Greeting) -> Result<Option<Input<M>>, CloseReason> {
        let step;
        (self.state, step) = match (std::mem::take(&mut self.state), greeting) {
            (State::AwaitingHello, Greeting::Hello { protocol, name, nonce }) => {
                let Some(secret) = self.directory.as_ref().and_then(|find| find(&name)) else {
                    self.say(Greeting::UnknownName);
                    return Err(CloseReason::Absent);
                };
                if protocol != PROTOCOL {
                    self.say(Greeting::OtherProtocol(PROTOCOL));
                    return Err(CloseReason::Protocol(protocol));
                }
                self.basis.credential = Credential { name, secret };
                self.basis.diallers_nonce = nonce;
                (State::AwaitingOffer, None)
            }
            (State::AwaitingOffer, Greeting::Offer { flight }) => {
                let tls = (!flight.is_empty()).then(Tls::accepting).transpose();
                let mut tls = tls.or(Err(CloseReason::Dropped))?;
                let flight = answer_flight(&mut tls, &flight)?;
                if tls.is_some() && flight.is_empty() {
                    return Err(CloseReason::Dropped);
                }
                self.say(Greeting::Challenge { nonce: self.basis.listeners_nonce, flight });
                (State::AwaitingResponse(tls), Some(Input::Named(self.basis.credential.name)))
            }
            (State::AwaitingChallenge(tls), Greeting::Challenge { nonce, flight }) => {
                self.basis.listeners_nonce = nonce;
                let flight = self.finish(tls, &flight)?;
                self.say(Greeting::Response { proof: self.basis.prove(b"dialler"), flight });
                (State::AwaitingAdmission, None)
            }
            (State::AwaitingChallenge(_), Greeting::UnknownName) => Err(CloseReason::Absent)?,
            (State::AwaitingChallenge(_), Greeting::OtherProtocol(theirs)) => {
                Err(CloseReason::Protocol(theirs))?
            }
            (State::AwaitingResponse(tls), Greeting::Response { proof, flight }) => {
                self.finish(tls, &flight)?;
                let checked = self.basis.check(b"dialler", &proof);
                checked.inspect_err(|_| self.say(Greeting::WrongSecret))?;
                let role = if self.has_given_up { b"given up" } else { b"listener" };
                self.say(Greeting::Admission { proof: self.basis.prove(role) });
                (State::Open, Some(Input::DiallerProved))
            }
            (State::AwaitingAdmission, Greeting::Admission { proof }) => {
                if self.basis.check(b"given up", &proof).is_ok() {
                    return Err(CloseReason::GivenUp);
                }
                self.basis.check(b"listener", &proof)?;
                (State::Open, Some(Input::ListenerProved))
            }
            (State::AwaitingAdmission, Greeting::WrongSecret) => Err(CloseReason::WrongSecret)?,
            // No version of this library sends it at this point.
            _ => Err(CloseReason::Dropped)?,
        };
        Ok(step)
    }

    /// Takes the other end's last flight, which must complete TLS's handshake, and gives the answer.
    fn finish(&mut self, mut tls: Option<Tls>, flight: &[u8]) -> Result<Vec<u8>, CloseReason> {
        let answer = answer_flight(&mut tls, flight)?;
        if let Some(tls) = tls {
            let exported = tls.export().ok_or(CloseReason::Dropped)?;
            (self.basis.binding, self.ciphers) = (Some(exported.binding), Some(exported.ciphers));
        }
        Ok(answer)
    }
}

fn answer_flight(tls: &mut Option<Tls>, flight: &[u8]) -> Result<Vec<u8>, CloseReason> {
    let answer = match tls {
        Some(tls) => tls.answer(flight),
        None => flight.is_empty().then(Vec::new),
    };
    answer.ok_or(CloseReason::Dropped)
}

fn take<T: DeserializeOwned>(bytes: &mut Vec<u8>, limit: usize) -> Result<Option<T>, CloseReason> {
    take_record(bytes, limit).or(Err(CloseReason::Dropped))
}

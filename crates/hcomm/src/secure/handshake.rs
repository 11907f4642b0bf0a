//! The handshake, and the channel that it opens: bytes in, bytes out.
//!
//! Each end sends a proof: an HMAC of its role, its own nonce and the other end's. So a proof can
//! be neither reflected nor used between other ends.
//!
//! | Form | Nonces | Messages | For |
//! |---|---|---|---|
//! | [`Channel`] | random | hello, challenge with proof, proof | a secret that outlives a connection |
//! | [`prove_link`] | the two ranks | the proofs alone | a link's first connection |
//!
//! A link cannot wait for a challenge, since what a rank sends must arrive even if it exits before
//! its peer next runs. It needs none: its secret is [derived](Credential::derive) afresh for each
//! endpoint, and a rank admits each peer only once. A link that admits a peer again must use the
//! full form.

use hmac::Mac;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::secret::{Credential, Directory, Name, Secret, mac};
use crate::wire::{PROTOCOL, put_record, take_record};

/// The longest records: from anybody, and once they have proved the secret, from a dialler and from
/// a listener.
const MAX_GREETING: usize = 128;
const MAX_FROM_DIALLER: usize = 64 << 10;
const MAX_FROM_LISTENER: usize = 8 << 20;

/// The length of [`prove_link`]'s result.
pub const LINK_PROOF_BYTES: usize = 36;

/// Random bytes, new for each connection.
type Nonce = [u8; 16];

type Proof = [u8; 32];

/// The `ends` are the prover's nonce and then the checker's.
fn prove(secret: &Secret, role: &[u8], ends: [&[u8]; 2]) -> Proof {
    mac(secret, &[role, ends[0], ends[1]]).finalize().into_bytes().into()
}

/// In constant time.
fn check(secret: &Secret, role: &[u8], ends: [&[u8]; 2], proof: &[u8]) -> Result<(), CloseReason> {
    mac(secret, &[role, ends[0], ends[1]]).verify_slice(proof).or(Err(CloseReason::WrongSecret))
}

/// The first bytes that rank `from` sends to rank `to`, whichever dialled: its rank and its proof.
pub fn prove_link(secret: &Secret, from: usize, to: usize) -> [u8; LINK_PROOF_BYTES] {
    let [from, to] = [from, to].map(|rank| (rank as u32).to_le_bytes());
    let proof = prove(secret, b"rank", [&from, &to]);
    std::array::from_fn(|at| if at < 4 { from[at] } else { proof[at - 4] })
}

/// Which of the job's `ranks` sent these `bytes` to rank `to`, if any did.
pub fn check_link(secret: &Secret, bytes: &[u8], to: usize, ranks: usize) -> Option<usize> {
    let (from, proof) = bytes.split_first_chunk()?;
    check(secret, b"rank", [from, &(to as u32).to_le_bytes()], proof).ok()?;
    Some(u32::from_le_bytes(*from) as usize).filter(|&from| from < ranks)
}

/// The layout never changes, so that any two versions can tell that they differ.
#[derive(Serialize, Deserialize)]
enum Greeting {
    Hello { protocol: u16, name: Name, nonce: Nonce },
    UnknownName,
    OtherProtocol(u16),
    Challenge { nonce: Nonce, proof: Proof },
    Proof(Proof),
}

/// Turns one connection's bytes into messages, once both ends have proved that they hold the
/// secret.
#[derive(Default)]
pub(crate) struct Channel {
    nonce: Nonce,
    state: State,
    /// Only a listener has one.
    directory: Option<Directory>,
    pub input: Vec<u8>,
    pub output: Vec<u8>,
    /// What was sent before the channel opened.
    held: Vec<u8>,
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    AwaitingHello,
    AwaitingChallenge(Secret),
    /// With the dialler's nonce.
    AwaitingProof(Secret, Nonce),
    Open,
}

/// What has come over a channel.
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
    #[error("{0}")]
    Unreachable(String),
    #[error("it holds another secret, so give every rank the same HCCL_TOKEN or ~/.hccl_key")]
    WrongSecret,
    #[error("it speaks protocol {0}, so use the same version of hccl on every rank")]
    Protocol(u16),
}

impl Channel {
    pub fn dialling(Credential { name, secret }: Credential, nonce: Nonce) -> Self {
        let mut output = Vec::new();
        put_record(&mut output, &Greeting::Hello { protocol: PROTOCOL, name, nonce });
        Self { nonce, state: State::AwaitingChallenge(secret), output, ..Self::default() }
    }

    pub fn accepting(directory: Directory, nonce: Nonce) -> Self {
        Self { nonce, directory: Some(directory), ..Self::default() }
    }

    /// Whether the other end has proved the secret.
    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open)
    }

    /// Whether this is a listener that has yet to hear a name.
    pub fn awaits_hello(&self) -> bool {
        matches!(self.state, State::AwaitingHello)
    }

    /// Whether a message is still to be written.
    pub fn has_unsent(&self) -> bool {
        !self.held.is_empty() || self.is_open() && !self.output.is_empty()
    }

    pub fn send(&mut self, message: &impl Serialize) {
        put_record(if self.is_open() { &mut self.output } else { &mut self.held }, message);
    }

    /// The next thing in `input`, if it is whole. After an error, write the `output` and close.
    pub fn receive<M: DeserializeOwned>(&mut self) -> Result<Option<Input<M>>, CloseReason> {
        if !self.is_open() {
            return self.take(MAX_GREETING)?.map(|greeting| self.answer(greeting)).transpose();
        }
        let limit = if self.directory.is_some() { MAX_FROM_DIALLER } else { MAX_FROM_LISTENER };
        Ok(self.take(limit)?.map(Input::Message))
    }

    fn take<T: DeserializeOwned>(&mut self, limit: usize) -> Result<Option<T>, CloseReason> {
        take_record(&mut self.input, limit).or(Err(CloseReason::Dropped))
    }

    /// Takes the handshake one step on.
    fn answer<M>(&mut self, greeting: Greeting) -> Result<Input<M>, CloseReason> {
        let (ours, mut answer) = (self.nonce, |greeting| put_record(&mut self.output, &greeting));
        let step = match (self.state, greeting) {
            (State::AwaitingHello, Greeting::Hello { protocol, name, nonce }) => {
                let Some(secret) = self.directory.as_ref().and_then(|find| find(&name)) else {
                    answer(Greeting::UnknownName);
                    return Err(CloseReason::Absent);
                };
                if protocol != PROTOCOL {
                    answer(Greeting::OtherProtocol(PROTOCOL));
                    return Err(CloseReason::Protocol(protocol));
                }
                let proof = prove(&secret, b"listener", [&ours, &nonce]);
                answer(Greeting::Challenge { nonce: ours, proof });
                self.state = State::AwaitingProof(secret, nonce);
                return Ok(Input::Named(name));
            }
            (State::AwaitingChallenge(secret), Greeting::Challenge { nonce, proof }) => {
                // A proof that is plainly wrong lets the listener, too, say why this failed.
                check(&secret, b"listener", [&nonce, &ours], &proof)
                    .inspect_err(|_| answer(Greeting::Proof([0; 32])))?;
                answer(Greeting::Proof(prove(&secret, b"dialler", [&ours, &nonce])));
                Input::ListenerProved
            }
            (State::AwaitingChallenge(_), Greeting::UnknownName) => Err(CloseReason::Absent)?,
            (State::AwaitingChallenge(_), Greeting::OtherProtocol(theirs)) => {
                Err(CloseReason::Protocol(theirs))?
            }
            (State::AwaitingProof(secret, theirs), Greeting::Proof(proof)) => {
                check(&secret, b"dialler", [&theirs, &ours], &proof)?;
                Input::DiallerProved
            }
            // No version of this library sends it at this point.
            _ => Err(CloseReason::Dropped)?,
        };
        self.state = State::Open;
        self.output.append(&mut self.held);
        Ok(step)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OURS: Credential = Credential { name: [3; 16], secret: [5; 32] };

    type Heard = Result<Option<Input<char>>, CloseReason>;

    /// With its first message.
    fn dial(credential: Credential) -> (Channel, Vec<u8>) {
        let mut dialler = Channel::dialling(credential, [1; 16]);
        let hello = std::mem::take(&mut dialler.output);
        (dialler, hello)
    }

    fn accept(nonce: u8) -> Channel {
        Channel::accepting(OURS.directory(), [nonce; 16])
    }

    /// Hands over one byte at a time. Returns the last thing that `end` made of them, and its answer.
    fn hand(end: &mut Channel, bytes: &[u8]) -> (Heard, Vec<u8>) {
        let heard = bytes.iter().try_fold(None, |_, &byte| {
            end.input.push(byte);
            end.receive()
        });
        (heard, std::mem::take(&mut end.output))
    }

    #[test]
    fn the_handshake_is_as_recorded() {
        test_golden::postcard::<Greeting>("greeting");
        let (mut dialler, hello) = dial(OURS);
        let challenge = hand(&mut accept(2), &hello).1;
        let proof = hand(&mut dialler, &challenge).1;
        let (derived, link) = (OURS.derive(&[3; 32]).into(), prove_link(&[7; 32], 1, 2).into());
        let labels = ["hello", "challenge", "proof", "the links' secret", "a link's proof"];
        let samples = [hello, challenge, proof, derived, link];
        test_golden::bytes("handshake", labels.into_iter().zip(samples));
    }

    #[test]
    fn a_message_passes_only_between_holders_of_one_credential() {
        for (credential, failure) in [
            (OURS, None),
            (Credential { secret: [9; 32], ..OURS }, Some(CloseReason::WrongSecret)),
            (Credential { name: [9; 16], ..OURS }, Some(CloseReason::Absent)),
        ] {
            let ((mut dialler, hello), mut listener) = (dial(credential), accept(2));
            dialler.send(&'x');
            let (step, proof) = hand(&mut dialler, &hand(&mut listener, &hello).1);
            assert_eq!(step.err(), failure);
            let heard = hand(&mut listener, &proof).0;
            assert_eq!(heard == Ok(Some(Input::Message('x'))), failure.is_none());
            assert_eq!([dialler.is_open(), listener.is_open()], [failure.is_none(); 2]);
        }
    }

    #[test]
    fn a_recorded_proof_is_useless() {
        let (mut dialler, hello) = dial(OURS);
        let proof = hand(&mut dialler, &hand(&mut accept(2), &hello).1).1;
        let later = &mut accept(3);
        assert_eq!(hand(later, &[hello, proof].concat()).0, Err(CloseReason::WrongSecret));
    }

    #[test]
    fn another_version_is_told_so() {
        let mut hello = Vec::new();
        put_record(&mut hello, &Greeting::Hello { protocol: 999, name: OURS.name, nonce: [1; 16] });
        let (step, answer) = hand(&mut accept(2), &hello);
        assert_eq!(step, Err(CloseReason::Protocol(999)));
        assert_eq!(hand(&mut dial(OURS).0, &answer).0, Err(CloseReason::Protocol(PROTOCOL)));
    }

    #[test]
    fn a_links_proof_is_good_for_one_direction_of_one_pair() {
        let (secret, proof) = (&OURS.secret, prove_link(&OURS.secret, 1, 2));
        assert_eq!([0, 1, 2].map(|to| check_link(secret, &proof, to, 3)), [None, None, Some(1)]);
        assert_eq!(check_link(secret, &proof, 2, 1), None);
        assert_eq!(check_link(&[9; 32], &proof, 2, 3), None);
        for index in 0..LINK_PROOF_BYTES {
            let mut damaged = proof;
            damaged[index] ^= 1;
            assert_eq!(check_link(secret, &damaged, 2, usize::MAX), None);
            assert_eq!(check_link(secret, &proof[..index], 2, 3), None);
        }
    }
}

//! The handshake: bytes in, bytes out.
//!
//! Each end sends a proof: an HMAC of its role, its own nonce and the other end's. So a proof can
//! be neither reflected nor used between other ends.
//!
//! | Form | Nonces | Messages | For |
//! |---|---|---|---|
//! | [`Handshake`] | random | hello, challenge with proof, proof | a secret that outlives a connection |
//! | [`prove_link`] | the two ranks | the proofs alone | a link's first connection |
//!
//! A link cannot wait for a challenge, since what a rank sends must arrive even if it exits before
//! its peer next runs. It needs none: its secret is [derived](Credential::derive) afresh for each
//! endpoint, and a rank admits each peer only once. A link that admits a peer again must use the
//! full form.

use hmac::Mac;
use serde::{Deserialize, Serialize};

use super::secret::{Credential, Name, Secret, mac};
use crate::wire::{PROTOCOL, put_record, take_record};

/// The longest record that anybody may send.
const MAX_GREETING: usize = 128;

/// The length of [`prove_link`]'s result.
pub const LINK_PROOF_BYTES: usize = 36;

/// Random bytes, new for each connection.
pub type Nonce = [u8; 16];

type Proof = [u8; 32];

/// The `ends` are the prover's nonce and then the checker's.
fn prove(secret: &Secret, role: &[u8], ends: [&[u8]; 2]) -> Proof {
    mac(secret, &[role, ends[0], ends[1]]).finalize().into_bytes().into()
}

/// In constant time.
fn check(secret: &Secret, role: &[u8], ends: [&[u8]; 2], proof: &[u8]) -> Result<(), Failure> {
    mac(secret, &[role, ends[0], ends[1]]).verify_slice(proof).map_err(|_| Failure::WrongSecret)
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

/// One end's part in the full form.
pub struct Handshake {
    nonce: Nonce,
    state: State,
}

#[derive(Clone, Copy)]
enum State {
    AwaitingHello,
    AwaitingChallenge { secret: Secret },
    AwaitingProof { secret: Secret, theirs: Nonce },
    Complete,
}

/// How far a handshake has come.
#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    /// The dialler has named a secret that this listener holds, and has proved nothing yet.
    Named(Name),
    /// The listener has proved the secret to this dialler.
    ListenerProved,
    /// The dialler has proved the secret to this listener.
    DiallerProved,
}

/// Why a handshake has ended.
#[derive(Debug, PartialEq, Eq)]
pub enum Failure {
    /// The listener holds no secret of that name.
    UnknownName,
    /// The other end speaks this protocol.
    Protocol(u16),
    /// The other end holds another secret.
    WrongSecret,
    /// No version of this library sends such bytes.
    Malformed,
}

impl Handshake {
    /// The dialler's part, whose first message goes to `output`.
    pub fn dial(
        Credential { name, secret }: Credential,
        nonce: Nonce,
        output: &mut Vec<u8>,
    ) -> Self {
        put_record(output, &Greeting::Hello { protocol: PROTOCOL, name, nonce });
        Self { nonce, state: State::AwaitingChallenge { secret } }
    }

    /// The listener's part.
    pub fn accept(nonce: Nonce) -> Self {
        Self { nonce, state: State::AwaitingHello }
    }

    /// Whether the other end has proved the secret. The rest of the input is then the caller's.
    pub fn is_complete(&self) -> bool {
        matches!(self.state, State::Complete)
    }

    /// Whether this is a listener that has yet to hear a name.
    pub fn awaits_hello(&self) -> bool {
        matches!(self.state, State::AwaitingHello)
    }

    /// Takes the next message from `input`, if it is whole, and adds any answer to `output`. A
    /// listener asks `find` for the secret. After a failure, send the output and close.
    pub fn receive(
        &mut self,
        input: &mut Vec<u8>,
        output: &mut Vec<u8>,
        find: impl FnOnce(&Name) -> Option<Secret>,
    ) -> Result<Option<Step>, Failure> {
        let greeting = take_record(input, MAX_GREETING).map_err(|_| Failure::Malformed)?;
        let Some(greeting) = greeting else { return Ok(None) };
        let (ours, mut answer) = (self.nonce, |greeting| put_record(output, &greeting));
        let step;
        (step, self.state) = match (self.state, greeting) {
            (State::AwaitingHello, Greeting::Hello { protocol, name, nonce }) => {
                let Some(secret) = find(&name) else {
                    answer(Greeting::UnknownName);
                    return Err(Failure::UnknownName);
                };
                if protocol != PROTOCOL {
                    answer(Greeting::OtherProtocol(PROTOCOL));
                    return Err(Failure::Protocol(protocol));
                }
                let proof = prove(&secret, b"listener", [&ours, &nonce]);
                answer(Greeting::Challenge { nonce: ours, proof });
                (Step::Named(name), State::AwaitingProof { secret, theirs: nonce })
            }
            (State::AwaitingChallenge { secret }, Greeting::Challenge { nonce, proof }) => {
                // A proof that is plainly wrong lets the listener, too, say why this failed.
                check(&secret, b"listener", [&nonce, &ours], &proof)
                    .inspect_err(|_| answer(Greeting::Proof([0; 32])))?;
                answer(Greeting::Proof(prove(&secret, b"dialler", [&ours, &nonce])));
                (Step::ListenerProved, State::Complete)
            }
            (State::AwaitingChallenge { .. }, Greeting::UnknownName) => Err(Failure::UnknownName)?,
            (State::AwaitingChallenge { .. }, Greeting::OtherProtocol(theirs)) => {
                Err(Failure::Protocol(theirs))?
            }
            (State::AwaitingProof { secret, theirs }, Greeting::Proof(proof)) => {
                check(&secret, b"dialler", [&theirs, &ours], &proof)?;
                (Step::DiallerProved, State::Complete)
            }
            _ => Err(Failure::Malformed)?,
        };
        Ok(Some(step))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OURS: Credential = Credential { name: [3; 16], secret: [5; 32] };

    fn dial(credential: Credential) -> (Handshake, Vec<u8>) {
        let mut hello = Vec::new();
        (Handshake::dial(credential, [1; 16], &mut hello), hello)
    }

    /// Hands over one byte at a time. Returns the last step, and the answer.
    fn hand(end: &mut Handshake, bytes: &[u8]) -> (Result<Option<Step>, Failure>, Vec<u8>) {
        let (mut input, mut output) = (Vec::new(), Vec::new());
        let find = |name: &Name| (*name == OURS.name).then_some(OURS.secret);
        let step = bytes.iter().try_fold(None, |_, &byte| {
            input.push(byte);
            end.receive(&mut input, &mut output, find)
        });
        (step, output)
    }

    #[test]
    fn the_handshake_is_as_recorded() {
        test_golden::postcard::<Greeting>("greeting");
        let (mut dialler, hello) = dial(OURS);
        let challenge = hand(&mut Handshake::accept([2; 16]), &hello).1;
        let proof = hand(&mut dialler, &challenge).1;
        let (derived, link) = (OURS.derive(&[3; 32]).into(), prove_link(&[7; 32], 1, 2).into());
        let labels = ["hello", "challenge", "proof", "the links' secret", "a link's proof"];
        let samples = [hello, challenge, proof, derived, link];
        test_golden::bytes("handshake", labels.into_iter().zip(samples));
    }

    #[test]
    fn it_completes_only_between_holders_of_one_credential() {
        for (credential, failure) in [
            (OURS, None),
            (Credential { secret: [9; 32], ..OURS }, Some(Failure::WrongSecret)),
            (Credential { name: [9; 16], ..OURS }, Some(Failure::UnknownName)),
        ] {
            let ((mut dialler, hello), mut listener) =
                (dial(credential), Handshake::accept([2; 16]));
            let (step, proof) = hand(&mut dialler, &hand(&mut listener, &hello).1);
            assert_eq!(step.err(), failure);
            let _ = hand(&mut listener, &proof);
            assert_eq!([dialler.is_complete(), listener.is_complete()], [failure.is_none(); 2]);
        }
    }

    #[test]
    fn a_recorded_proof_is_useless() {
        let (mut dialler, hello) = dial(OURS);
        let proof = hand(&mut dialler, &hand(&mut Handshake::accept([2; 16]), &hello).1).1;
        let later = &mut Handshake::accept([3; 16]);
        assert_eq!(hand(later, &[hello, proof].concat()).0, Err(Failure::WrongSecret));
    }

    #[test]
    fn another_version_is_told_so() {
        let mut hello = Vec::new();
        put_record(&mut hello, &Greeting::Hello { protocol: 999, name: OURS.name, nonce: [1; 16] });
        let (step, answer) = hand(&mut Handshake::accept([2; 16]), &hello);
        assert_eq!(step, Err(Failure::Protocol(999)));
        assert_eq!(hand(&mut dial(OURS).0, &answer).0, Err(Failure::Protocol(PROTOCOL)));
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

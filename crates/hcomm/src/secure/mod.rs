//! Secrets, and how the two ends of a connection prove that they hold one.

mod handshake;
mod secret;
mod unauthenticated;

pub use handshake::{Failure, Handshake, LINK_PROOF_BYTES, Nonce, Step, check_link, prove_link};
pub use secret::{Credential, Name, Secret};
pub(crate) use unauthenticated::Unauthenticated;

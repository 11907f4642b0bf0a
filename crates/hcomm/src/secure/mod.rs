//! Secrets, and how the two ends of a connection prove that they hold one.

mod handshake;
mod key_file;
mod secret;
mod unauthenticated;

pub(crate) use handshake::{Channel, CloseReason, Input, LINK_PROOF_BYTES, check_link, prove_link};
pub(crate) use key_file::users_key;
pub(crate) use secret::{Credential, Directory, Name, Secret};
pub(crate) use unauthenticated::Unauthenticated;

//! Secrets, how the two ends of a connection prove that they hold one, and their encryption.

#[cfg(test)]
mod fuzz;
mod handshake;
mod key_file;
#[allow(dead_code)]
mod links;
pub(crate) mod record;
mod secret;
#[cfg(test)]
mod tests;
mod tls;
mod unauthenticated;

#[cfg(test)]
pub(crate) use handshake::MAX_FROM_LISTENER;
pub(crate) use handshake::{CloseReason, Input, LINK_PROOF_BYTES, Session, check_link, prove_link};
pub(crate) use key_file::users_key;
#[allow(unused_imports)]
pub(crate) use links::{link_credential, link_dialler, link_directory};
#[allow(unused_imports)]
pub(crate) use record::{Cipher, Ciphers, Tampered};
pub(crate) use secret::{Credential, Directory, Name, Secret};
pub(crate) use unauthenticated::Unauthenticated;

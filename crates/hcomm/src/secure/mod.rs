//! Secrets, how the two ends of a connection prove that they hold one, and their encryption.

#[cfg(test)]
mod fuzz;
mod handshake;
mod key_file;
mod links;
pub(crate) mod record;
mod secret;
#[cfg(test)]
mod tests;
mod tls;
mod unauthenticated;

#[cfg(test)]
pub(crate) use handshake::MAX_FROM_LISTENER;
pub(crate) use handshake::{CloseReason, Input, Session};
pub(crate) use key_file::users_key;
pub(crate) use links::{
    OBSERVER, link_credential, link_dialler, link_directory, observer_credential,
};
pub(crate) use record::{Cipher, Ciphers};
pub(crate) use secret::{Credential, Directory, Name, Secret};
pub(crate) use unauthenticated::Unauthenticated;

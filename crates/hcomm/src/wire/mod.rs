//! What processes must agree on to talk: how messages are named, and the hashes in them.

mod hash;
mod message;

pub use hash::{hash_of, hash_words};
pub use message::{Envelope, Fingerprint, Key, MAX_MESSAGE};
pub(crate) use message::{MAX_CONTROL, Wanted};

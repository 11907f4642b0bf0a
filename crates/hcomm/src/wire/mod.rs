//! What processes must agree on to talk: the protocol's version, how messages are named, the
//! hashes in them, and the reasons for which a bootstrap fails.

mod hash;
mod host_name;
mod message;
mod record;
mod refusal;

pub use hash::{hash_of, hash_words};
pub use host_name::HostName;
pub use message::{Envelope, Fingerprint, Key, MAX_MESSAGE};
pub(crate) use message::{MAX_CONTROL, Wanted};
pub(crate) use record::{put_record, take_record};
pub(crate) use refusal::SHOWN;
pub use refusal::{Member, Refusal};

/// Changes with every change to what ranks send one another, here or on a link.
pub(crate) const PROTOCOL: u16 = 7;
pub(crate) use refusal::name_ranks;

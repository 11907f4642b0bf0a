//! Where to meet, as the bytes that users carry from rank to rank.

use std::time::Duration;

use sha2::{Digest, Sha256};

use super::{PROTOCOL, Refusal, Secret, host};
use crate::error::Result;
use crate::socket::{Address, Listener, random};

/// Some clients keep only this much of a root info.
pub const INVITATION_BYTES: usize = 256;

/// With a NUL, since some clients read a root info as a C string.
const MAGIC: [u8; 8] = *b"hccl-rs\0";
const CHECKSUM_BYTES: usize = 8;

/// A host's address and the secret that it asks for. Good for one meeting.
#[derive(Clone, PartialEq, Eq)]
pub struct Invitation {
    pub(super) address: Address,
    pub(super) secret: Secret,
    /// A launcher starts ranks in any order, but a root info is made by a running host.
    pub(super) host_may_be_late: bool,
}

impl Invitation {
    /// Starts a host in this process. It gives up if nobody has joined after `timeout`.
    pub fn host(timeout: Duration) -> Result<Self> {
        let (listener, address) = Listener::bind_anywhere()?;
        let secret = random()?;
        host::start(listener, secret, timeout)?;
        Ok(Self { address, secret, host_may_be_late: false })
    }

    /// The magic, the protocol, the address and the secret; then zeroes, and a checksum.
    pub fn to_bytes(&self) -> [u8; INVITATION_BYTES] {
        let fields = [&MAGIC[..], &PROTOCOL.to_le_bytes(), &self.address.0, &self.secret].concat();
        let mut bytes = [0; INVITATION_BYTES];
        let (body, checksum) = bytes.split_at_mut(INVITATION_BYTES - CHECKSUM_BYTES);
        body[..fields.len()].copy_from_slice(&fields);
        checksum.copy_from_slice(&Sha256::digest(body)[..CHECKSUM_BYTES]);
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote, ignoring anything after it.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Refusal> {
        let fields = || {
            let bytes = bytes.get(..INVITATION_BYTES)?;
            let (body, checksum) = bytes.split_last_chunk::<CHECKSUM_BYTES>()?;
            let (protocol, rest) = body.strip_prefix(&MAGIC)?.split_first_chunk()?;
            let (address, rest) = rest.split_first_chunk()?;
            let fields = (u16::from_le_bytes(*protocol), Address(*address), *rest.first_chunk()?);
            Sha256::digest(body).starts_with(checksum).then_some(fields)
        };
        match fields().ok_or(Refusal::Damaged)? {
            (PROTOCOL, address, secret) => Ok(Self { address, secret, host_may_be_late: false }),
            (theirs, ..) => Err(Refusal::Protocol { theirs }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_damage_is_noticed() {
        let invitation =
            Invitation { address: Address([3; 16]), secret: [5; 32], host_may_be_late: false };
        let bytes = invitation.to_bytes();
        assert!(Invitation::from_bytes(&bytes) == Ok(invitation));
        for index in 0..INVITATION_BYTES {
            let mut damaged = bytes;
            damaged[index] ^= 1;
            assert!(Invitation::from_bytes(&damaged) == Err(Refusal::Damaged));
            assert!(Invitation::from_bytes(&bytes[..index]) == Err(Refusal::Damaged));
        }
    }
}

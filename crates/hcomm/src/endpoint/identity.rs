//! Telling one job's endpoints from another's.

use sha2::{Digest, Sha256};

use super::Endpoint;

impl Endpoint {
    /// A number that these ranks share, and no other job has. It is no secret.
    pub fn job(&self) -> u64 {
        let hash = Sha256::digest(self.roster.addresses[0].0);
        u64::from_le_bytes(std::array::from_fn(|index| hash[index]))
    }
}

//! What the ranks of a job share, and never send.

use std::sync::Arc;

use hmac::{Hmac, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

/// The key of every proof.
pub type Secret = [u8; 32];

/// Tells a listener which secret a dialler means. It is sent openly.
pub type Name = [u8; 16];

/// Finds a secret by its name.
pub type Directory = Arc<dyn Fn(&Name) -> Option<Secret> + Send + Sync>;

/// A secret, with its name.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credential {
    pub name: Name,
    pub secret: Secret,
}

impl Credential {
    /// A directory with nothing else in it.
    pub fn directory(self) -> Directory {
        Arc::new(move |name| (*name == self.name).then_some(self.secret))
    }

    /// One that also needs the user's `token`, unless that is empty.
    pub fn with_token(self, token: &str) -> Self {
        let secret =
            mac(&self.secret, &[b"token", token.as_bytes()]).finalize().into_bytes().into();
        if token.is_empty() { self } else { Self { secret, ..self } }
    }

    /// Hides the secret from all who lack the `key`, or brings it back. The name must be random,
    /// since it is the nonce.
    pub fn masked(self, key: &Secret) -> Self {
        let pad: Secret = mac(key, &[b"mask", &self.name]).finalize().into_bytes().into();
        Self { secret: std::array::from_fn(|index| self.secret[index] ^ pad[index]), ..self }
    }

    /// The links' secret, which only holders of this one can work out from the `salt`.
    pub fn derive(&self, salt: &Secret) -> Secret {
        mac(&self.secret, &[b"links", salt]).finalize().into_bytes().into()
    }
}

/// HMAC-SHA256 of the `parts`, of which the first says what it is for.
pub(super) fn mac(secret: &Secret, parts: &[&[u8]]) -> Hmac<Sha256> {
    let mut mac = Hmac::new_from_slice(secret).expect("HMAC takes keys of any length");
    parts.iter().for_each(|part| Mac::update(&mut mac, part));
    mac
}

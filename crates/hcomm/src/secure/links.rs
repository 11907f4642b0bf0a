//! The names under which ranks dial one another's links.
//!
//! A name holds the dialler's rank, the number of its path, and a tag over those and the listener's
//! rank. So a dial that reaches another rank or job is told at once, and only somebody who holds
//! the secret or has overheard a name can make a listener do public-key work.

use std::sync::Arc;

use hmac::{Hmac, Mac};
use sha2::Sha256;

use super::secret::{Credential, Directory, Name, Secret, mac};

const TAG_AT: usize = 5;

/// In place of a rank, in an observer's name.
pub const OBSERVER: usize = u32::MAX as usize;

fn tag(secret: &Secret, dialler: &[u8], to: usize) -> Hmac<Sha256> {
    mac(secret, &[b"name", dialler, &(to as u32).to_le_bytes()])
}

/// What rank `from` dials rank `to` with.
pub fn link_credential(secret: &Secret, from: usize, to: usize, path: u8) -> Credential {
    let mut name = Name::default();
    let (dialler, rest) = name.split_at_mut(TAG_AT);
    dialler[..4].copy_from_slice(&(from as u32).to_le_bytes());
    dialler[4] = path;
    rest.copy_from_slice(&tag(secret, dialler, to).finalize().into_bytes()[..rest.len()]);
    Credential { name, secret: *secret }
}

/// What an observer dials any rank with. Its secret opens no link.
pub fn observer_credential(secret: &Secret) -> Credential {
    link_credential(&mac(secret, &[b"observer"]).finalize().into_bytes().into(), OBSERVER, 0, 0)
}

/// Knows the names under which an observer, or any other of the job's `ranks`, dials rank `to`.
pub fn link_directory(secret: &Secret, to: usize, ranks: usize) -> Directory {
    let (secret, observer) = (*secret, observer_credential(secret));
    Arc::new(move |name| {
        if *name == observer.name {
            return Some(observer.secret);
        }
        let ((dialler, rest), (from, _)) = (name.split_at(TAG_AT), link_dialler(name));
        tag(&secret, dialler, to).verify_truncated_left(rest).ok()?;
        (from < ranks && from != to).then_some(secret)
    })
}

/// The rank and the path in a name. They are a mere claim until the dialler has proved the secret.
pub fn link_dialler(&[a, b, c, d, path, ..]: &Name) -> (usize, u8) {
    (u32::from_le_bytes([a, b, c, d]) as usize, path)
}

#[test]
fn a_name_is_known_only_to_its_listener() {
    let (secret, knows) = (&[5; 32], |directory: Directory, name| directory(&name).is_some());
    let name = link_credential(secret, 258, 2, 7).name;
    assert_eq!(link_dialler(&name), (258, 7));
    let listeners = [1, 2, 258].map(|to| knows(link_directory(secret, to, 259), name));
    assert_eq!(listeners, [false, true, false]);
    assert!(!knows(link_directory(secret, 2, 258), name));
    assert!(!knows(link_directory(&[9; 32], 2, 259), name));
    assert!(!knows(link_directory(secret, 2, 259), link_credential(secret, 2, 2, 0).name));
    for index in 0..name.len() {
        let mut changed = name;
        changed[index] ^= 1;
        assert!(!knows(link_directory(secret, 2, usize::MAX), changed));
    }
}

//! Encrypted records: the payload's length and its complement, the payload, and a tag.
//!
//! This follows TLS 1.3's record layer, but works in place and takes longer records. A record's
//! nonce comes from its number, so it opens only at its own place in its own stream.
//!
//! The cipher is AEGIS-128X2, which is made of AES rounds. On Zen 3 it seals 28 GB/s and AES-GCM
//! 7.6, with which a fast link loses half its rate. Its key never needs changing.

use aegis::aegis128x2::{Aegis128X2, Key, Nonce};
use ring::hkdf::{HKDF_SHA256, Prk};

use super::secret::Secret;
use crate::sys::span::Span;

pub const HEADER_BYTES: usize = 4;
pub const TAG_BYTES: usize = 16;
pub const MAX_PAYLOAD: usize = u16::MAX as usize;

// From the crate's `libaegis`. Its own functions take slices, which must not cover memory that a
// peer may be writing, and copying the payload first costs as much as sealing it.
unsafe extern "C" {
    fn aegis128x2_encrypt_detached(
        sealed: *mut u8,
        tag: *mut u8,
        tag_bytes: usize,
        plain: *const u8,
        bytes: usize,
        header: *const u8,
        header_bytes: usize,
        nonce: *const u8,
        key: *const u8,
    ) -> std::ffi::c_int;
}

/// A record is not the next one that the other end sealed. The connection is of no more use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("its bytes were changed on the way")]
pub struct Tampered;

/// One end's keys.
pub struct Ciphers {
    pub sending: Cipher,
    pub receiving: Cipher,
}

/// Seals or opens the records of one direction, in order.
pub struct Cipher {
    key: Key,
    iv: u128,
    records: u64,
}

impl Cipher {
    /// The `secret` must serve no other stream.
    pub(super) fn new(secret: &Secret) -> Self {
        let (secret, mut bytes) = (Prk::new_less_safe(HKDF_SHA256, secret), [[0; 16]; 2]);
        let expanded = secret.expand(&[b"key and iv"], HKDF_SHA256);
        expanded.and_then(|it| it.fill(bytes.as_flattened_mut())).expect("as long as the hash");
        // The first one has the library choose its instructions.
        Aegis128X2::<TAG_BYTES>::new(&bytes[0], &bytes[1]);
        Self { key: bytes[0], iv: u128::from_le_bytes(bytes[1]), records: 0 }
    }

    fn next_nonce(&mut self) -> Nonce {
        self.records += 1;
        (self.iv ^ u128::from(self.records)).to_le_bytes()
    }

    /// Makes a record of a `source`'s first bytes, or else of those at
    /// `HEADER_BYTES..record.len() - TAG_BYTES`.
    ///
    /// # Panics
    /// If there is no room for the header and the tag, the payload is over [`MAX_PAYLOAD`], or the
    /// `source` is shorter than that room.
    pub fn seal(&mut self, record: &mut [u8], source: Option<Span<'_>>) {
        let (header, rest) = record.split_at_mut(HEADER_BYTES);
        let (payload, tag) = rest.split_at_mut(rest.len() - TAG_BYTES);
        let (len, sealed) = (payload.len(), payload.as_mut_ptr());
        assert!(len <= MAX_PAYLOAD && source.is_none_or(|it| it.len() >= len));
        header.copy_from_slice(&header_for(len));
        let (plain, nonce) = (source.map_or(sealed, Span::start), self.next_nonce());
        // SAFETY: each length is its slice's. A span's maker keeps it readable, and it cannot
        // overlap the record, which is borrowed. The library allows `plain` to be `sealed`.
        let status = unsafe {
            aegis128x2_encrypt_detached(
                sealed,
                tag.as_mut_ptr(),
                TAG_BYTES,
                plain,
                len,
                header.as_ptr(),
                HEADER_BYTES,
                nonce.as_ptr(),
                self.key.as_ptr(),
            )
        };
        assert_eq!(status, 0, "the tag's length is one that the cipher has");
    }

    /// Opens the first record in `bytes`, if it is whole, and gives its payload's length. The
    /// payload then lies after the header, and the next record after the tag.
    pub fn open(&mut self, bytes: &mut [u8]) -> Result<Option<usize>, Tampered> {
        let Some((header, rest)) = bytes.split_first_chunk_mut() else { return Ok(None) };
        let length = usize::from(u32::from_le_bytes(*header) as u16);
        if *header != header_for(length) {
            return Err(Tampered);
        }
        let sealed = rest.get_mut(..length + TAG_BYTES).and_then(<[u8]>::split_last_chunk_mut);
        let Some((payload, tag)) = sealed else { return Ok(None) };
        let nonce = self.next_nonce();
        Aegis128X2::<TAG_BYTES>::new(&self.key, &nonce)
            .decrypt_in_place(payload, tag, header)
            .or(Err(Tampered))?;
        Ok(Some(length))
    }

    /// Appends `plain` to `output`, in as many records as it takes.
    pub(super) fn seal_onto(&mut self, output: &mut Vec<u8>, plain: &[u8]) {
        for payload in plain.chunks(MAX_PAYLOAD) {
            let start = output.len();
            output.extend([0; HEADER_BYTES]);
            output.extend(payload);
            output.extend([0; TAG_BYTES]);
            self.seal(&mut output[start..], None);
        }
    }

    /// Moves the first record's payload from `input` to `plain`. Tells whether it was whole.
    pub(super) fn open_onto(
        &mut self,
        plain: &mut Vec<u8>,
        input: &mut Vec<u8>,
    ) -> Result<bool, Tampered> {
        let Some(length) = self.open(input)? else { return Ok(false) };
        plain.extend(&input[HEADER_BYTES..][..length]);
        input.drain(..HEADER_BYTES + length + TAG_BYTES);
        Ok(true)
    }
}

/// Without the complement, a changed length would have the reader wait for bytes that never come.
fn header_for(length: usize) -> [u8; HEADER_BYTES] {
    (length as u32 | !(length as u32) << 16).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cipher() -> Cipher {
        Cipher::new(&[7; 32])
    }

    fn seal(cipher: &mut Cipher, payload: &[u8]) -> Vec<u8> {
        let mut record = [&[0; HEADER_BYTES], payload, &[0; TAG_BYTES]].concat();
        cipher.seal(&mut record, None);
        record
    }

    #[test]
    fn a_record_opens_in_place_once_it_is_whole() {
        let (mut sender, mut receiver) = (cipher(), cipher());
        for length in [0, 1, 100, MAX_PAYLOAD] {
            let payload = vec![b'x'; length];
            let mut record = seal(&mut sender, &payload);
            assert!(!record.windows(8).any(|it| it == b"xxxxxxxx"));
            for end in 0..record.len() {
                assert_eq!(receiver.open(&mut record[..end]), Ok(None));
            }
            record.extend(b"next");
            assert_eq!(receiver.open(&mut record), Ok(Some(length)));
            assert!(record[HEADER_BYTES..].starts_with(&payload) && record.ends_with(b"next"));
        }
    }

    #[test]
    fn a_payload_that_lies_elsewhere_gives_the_same_record() {
        let (payload, mut record) = ([3; 1000], [0; HEADER_BYTES + 999 + TAG_BYTES]);
        cipher().seal(&mut record, Some(payload[..].into()));
        assert_eq!(record[..], seal(&mut cipher(), &payload[..999]));
    }

    #[test]
    fn every_bit_of_a_record_is_checked() {
        let record = seal(&mut cipher(), b"payload");
        for bit in 0..8 * record.len() {
            let mut changed = record.clone();
            changed[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(cipher().open(&mut changed), Err(Tampered), "{bit}");
        }
    }

    #[test]
    fn a_record_opens_only_at_its_own_place() {
        let mut sender = cipher();
        let records = [(); 2].map(|()| seal(&mut sender, b"payload"));
        assert_ne!(records[0], records[1]);
        assert_eq!(cipher().open(&mut records[1].clone()), Err(Tampered));
        test_golden::bytes("record", ["the first", "the second"].into_iter().zip(records));
    }
}

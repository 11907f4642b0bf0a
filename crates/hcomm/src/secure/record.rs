//! Encrypted records: the payload's length in four bytes, little-endian, the payload, and a tag.
//!
//! This follows TLS 1.3's record layer, with AES-128-GCM, but works in place and takes longer
//! records. A record's nonce comes from its number, so it opens only at its own place in its own
//! stream.

use ring::aead::{AES_128_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hkdf::{HKDF_SHA256, Prk};

use super::secret::Secret;

pub const HEADER_BYTES: usize = 4;
pub const TAG_BYTES: usize = 16;
pub const MAX_PAYLOAD: usize = 64 << 10;

/// At most 2^36 bytes. TLS 1.3 allows an AES-GCM key 2^24.5 records of 2^14 bytes.
const RECORDS_PER_KEY: u64 = 1 << 20;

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
    key: LessSafeKey,
    iv: [u8; NONCE_LEN],
    /// How many records the key has had.
    records: u64,
    next_secret: Secret,
}

impl Cipher {
    /// The `secret` must serve no other stream.
    pub(super) fn new(secret: &Secret) -> Self {
        let secret = Prk::new_less_safe(HKDF_SHA256, secret);
        let expand = |label: &[u8]| {
            let mut bytes = Secret::default();
            let filled = secret.expand(&[label], HKDF_SHA256).and_then(|it| it.fill(&mut bytes));
            filled.map(|()| bytes).expect("a secret is as long as the hash")
        };
        let (key, iv) = (expand(b"key"), expand(b"iv"));
        let key = UnboundKey::new(&AES_128_GCM, &key[..AES_128_GCM.key_len()]);
        Self {
            key: LessSafeKey::new(key.expect("the key has the cipher's length")),
            iv: std::array::from_fn(|at| iv[at]),
            records: 0,
            next_secret: expand(b"next"),
        }
    }

    /// Changes the key first, if that is due.
    fn next_nonce(&mut self) -> Nonce {
        if self.records == RECORDS_PER_KEY {
            *self = Self::new(&self.next_secret);
        }
        let mut nonce = self.iv;
        nonce.iter_mut().zip(self.records.to_le_bytes()).for_each(|(byte, count)| *byte ^= count);
        self.records += 1;
        Nonce::assume_unique_for_key(nonce)
    }

    /// Makes a record of the payload at `HEADER_BYTES..record.len() - TAG_BYTES`.
    ///
    /// # Panics
    /// If there is no room for the header and the tag, or the payload is over [`MAX_PAYLOAD`].
    pub fn seal(&mut self, record: &mut [u8]) {
        let (header, rest) = record.split_at_mut(HEADER_BYTES);
        let (payload, tag) = rest.split_at_mut(rest.len() - TAG_BYTES);
        assert!(payload.len() <= MAX_PAYLOAD);
        header.copy_from_slice(&(payload.len() as u32).to_le_bytes());
        let nonce = self.next_nonce();
        let sealed = self.key.seal_in_place_separate_tag(nonce, Aad::from(header), payload);
        tag.copy_from_slice(sealed.expect("AES-GCM takes far longer payloads").as_ref());
    }

    /// Opens the first record in `bytes`, if it is whole, and gives its payload's length. The
    /// payload then lies after the header, and the next record after the tag.
    pub fn open(&mut self, bytes: &mut [u8]) -> Result<Option<usize>, Tampered> {
        let Some((header, rest)) = bytes.split_first_chunk_mut() else { return Ok(None) };
        let length = u32::from_le_bytes(*header) as usize;
        if length > MAX_PAYLOAD {
            return Err(Tampered);
        }
        let Some(sealed) = rest.get_mut(..length + TAG_BYTES) else { return Ok(None) };
        let nonce = self.next_nonce();
        self.key.open_in_place(nonce, Aad::from(header), sealed).or(Err(Tampered))?;
        Ok(Some(length))
    }

    /// Appends `plain` to `output`, in as many records as it takes.
    pub(super) fn seal_onto(&mut self, output: &mut Vec<u8>, plain: &[u8]) {
        for payload in plain.chunks(MAX_PAYLOAD) {
            let start = output.len();
            output.extend([0; HEADER_BYTES]);
            output.extend(payload);
            output.extend([0; TAG_BYTES]);
            self.seal(&mut output[start..]);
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

#[cfg(test)]
mod tests {
    use super::*;

    fn cipher() -> Cipher {
        Cipher::new(&[7; 32])
    }

    fn seal(cipher: &mut Cipher, payload: &[u8]) -> Vec<u8> {
        let mut record = [&[0; HEADER_BYTES], payload, &[0; TAG_BYTES]].concat();
        cipher.seal(&mut record);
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
        assert_eq!(receiver.open(&mut (MAX_PAYLOAD as u32 + 1).to_le_bytes()), Err(Tampered));
    }

    #[test]
    fn every_bit_of_a_record_is_checked() {
        let record = seal(&mut cipher(), b"payload");
        for bit in 0..8 * record.len() {
            let mut changed = record.clone();
            changed[bit / 8] ^= 1 << (bit % 8);
            changed.resize(2 * MAX_PAYLOAD, 0);
            assert_eq!(cipher().open(&mut changed), Err(Tampered), "{bit}");
        }
    }

    #[test]
    fn both_ends_change_the_key_after_the_same_record() {
        let worn = || Cipher { records: RECORDS_PER_KEY - 1, ..cipher() };
        let (mut sender, mut receiver) = (worn(), worn());
        let records = [(); 3].map(|()| seal(&mut sender, b"payload"));
        assert_eq!(sender.records, 2);
        assert_eq!(records[1], seal(&mut Cipher::new(&cipher().next_secret), b"payload"));
        assert_eq!(cipher().open(&mut records[1].clone()), Err(Tampered));
        records.clone().iter_mut().for_each(|it| assert_eq!(receiver.open(it), Ok(Some(7))));
        let labels = ["a key's last", "the next key's first", "its second"];
        test_golden::bytes("record", labels.into_iter().zip(records));
    }
}

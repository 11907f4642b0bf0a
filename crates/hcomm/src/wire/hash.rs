//! Hashes that ranks compare. They are specified here, so that every build gives the same values:
//! those of a hash table's hasher, and of `std::hash::Hash`, may change with any version.

use serde::Serialize;
use sha2::{Digest, Sha256};

/// The first 64 bits of the fractions of pi and of the golden ratio.
const SEED: u64 = 0x243f_6a88_85a3_08d3;
const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

/// A hash that is cheap enough for every call, and detects accidents only.
///
/// Each word is XORed into the state, which becomes the XOR of the two halves of its 128-bit product
/// with a constant.
#[inline(always)]
pub fn hash_words(words: impl IntoIterator<Item = u64>) -> u64 {
    words.into_iter().fold(SEED, |state, word| {
        let product = u128::from(state ^ word) * u128::from(MULTIPLIER);
        product as u64 ^ (product >> 64) as u64
    })
}

/// The first eight bytes, little-endian, of the SHA-256 of a value in the postcard format.
pub fn hash_of(value: &(impl Serialize + ?Sized)) -> u64 {
    let hash = Sha256::digest(postcard::to_stdvec(value).unwrap_or_default());
    u64::from_le_bytes(std::array::from_fn(|index| hash[index]))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The values come from another implementation of the descriptions above.
    #[test]
    fn both_are_as_specified() {
        assert_eq!(hash_words([1, 2, u64::MAX]), 0xd926_b399_d714_86b5);
        assert_eq!(hash_of(&(300_u64, "ab")), 0x42d7_7889_5051_1f21);
    }
}

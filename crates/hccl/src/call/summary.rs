//! A request in a few words, which are enough to number it, and to run it if its like has run.

use hcomm::Fingerprint;

use super::Request;

/// All that decides a call's program and the lengths of its blocks, in words that compare quickly.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Shape {
    /// With flags in place of the digest.
    fingerprint: Fingerprint,
    /// Its [code](super::Pattern::code).
    pub pattern: u64,
}

impl Default for Shape {
    /// That of no call.
    fn default() -> Self {
        Self { fingerprint: [0; 2], pattern: u64::MAX }
    }
}

impl Shape {
    /// As [`Signature::fingerprint`](super::Signature::fingerprint).
    #[inline(always)]
    pub fn fingerprint(&self, digest: u32) -> Fingerprint {
        let [count, kinds] = self.fingerprint;
        [count, u64::from(kinds as u32) | u64::from(digest) << 32]
    }

    #[inline(always)]
    pub fn is_collective(&self) -> bool {
        self.pattern == 0
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Summary {
    pub shape: Shape,
    pub lane: u64,
    pub shared_counts: u64,
    /// The bases of the input and the output.
    pub buffers: [*mut u8; 2],
}

impl Request<'_> {
    #[inline(always)]
    pub fn summary(&self) -> Summary {
        // A gather into blocks has the signature of an even one of as many elements.
        let flags = u32::from(self.in_place)
            | u32::from(self.shared_counts != 0) << 1
            | u32::from(self.has_exact_part) << 2;
        let fingerprint = self.signature.fingerprint(flags);
        Summary {
            shape: Shape { fingerprint, pattern: self.pattern.code() },
            lane: self.lane,
            shared_counts: self.shared_counts,
            buffers: [self.input.base, self.output.base],
        }
    }
}

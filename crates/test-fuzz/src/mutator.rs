//! Damaging samples, the same way on every run.

/// Limits of numbers, as bytes, as variable-length integers and as text; and the marks of syntax.
const TOKENS: [&[u8]; 16] = [
    &[0; 8],
    &[0xff; 8],
    &[0xff, 0xff, 0xff, 0x7f],
    &[0xff, 0xff, 0xff, 0xff, 0x0f],
    &[0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x01],
    b"65536",
    b"4294967295",
    b"18446744073709551615",
    b"-1",
    b"1e999",
    b"null",
    b"[]",
    b"{}",
    b"\"\"",
    b"\\ud800",
    "İ\u{2028}𝟗".as_bytes(),
];

pub struct Mutator<'a> {
    samples: &'a [&'a [u8]],
    state: u64,
}

impl<'a> Mutator<'a> {
    pub fn new(samples: &'a [&'a [u8]]) -> Self {
        Self { samples, state: 1 }
    }

    /// A sample with a few changes, most often one.
    pub fn case(&mut self) -> Vec<u8> {
        let mut bytes = self.sample().to_vec();
        let most = 1 + self.below(4);
        (0..=self.below(most)).for_each(|_| self.change(&mut bytes));
        bytes
    }

    fn change(&mut self, bytes: &mut Vec<u8>) {
        let at = self.below(bytes.len() + 1);
        let old = bytes.get(at).copied().unwrap_or_default();
        let (replaced, new) = match self.below(16) {
            0..3 => (1, vec![old ^ 1 << self.below(8)]),
            3..5 => (1, vec![self.below(256) as u8]),
            5..7 => (1, vec![self.below(8) as u8]),
            7..9 => (1, TOKENS[self.below(TOKENS.len())].to_vec()),
            9..11 => {
                let token = TOKENS[self.below(TOKENS.len())];
                (token.len(), token.to_vec())
            }
            11..13 => (1 + self.below(16), Vec::new()),
            13..15 => {
                let other = self.sample();
                let rest = &other[self.below(other.len() + 1)..];
                (self.below(8), rest[..self.below(rest.len().min(64) + 1)].to_vec())
            }
            _ => (bytes.len(), Vec::new()),
        };
        bytes.splice(at..bytes.len().min(at + replaced), new);
    }

    fn sample(&mut self) -> &'a [u8] {
        self.samples[self.below(self.samples.len())]
    }

    /// By xorshift.
    fn below(&mut self, limit: usize) -> usize {
        self.state ^= self.state << 13;
        self.state ^= self.state >> 7;
        self.state ^= self.state << 17;
        (self.state >> 8) as usize % limit
    }
}

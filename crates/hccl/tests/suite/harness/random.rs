//! A seeded generator, so that all ranks draw the same cases, on every run.

/// SplitMix64.
pub struct Random(u64);

impl Random {
    /// A sequence that depends on every one of `keys`.
    pub fn new(keys: &[usize]) -> Self {
        keys.iter().fold(Self(0), |mut random, &key| Self(random.bits() ^ key as u64))
    }

    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.bits() as usize % limit
    }

    pub fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// The numbers below `len`, in any order.
    pub fn permutation(&mut self, len: usize) -> Vec<usize> {
        let mut numbers: Vec<_> = (0..len).collect();
        (1..len).for_each(|index| numbers.swap(index, self.below(index + 1)));
        numbers
    }
}

//! Seeded inputs that favour the awkward values.

use super::reference::Format;

/// A xorshift generator with a fixed seed.
pub struct Random(u64);

impl Random {
    pub fn new() -> Self {
        Self(0x9e37_79b9_7f4a_7c15)
    }

    pub fn bits(&mut self) -> u64 {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        self.0
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.bits() >> 16) as usize % limit
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// `inputs` lists of `count` elements. Some positions hold only ordinary values, since
    /// otherwise a fold of many inputs would always end in NaN or zero.
    pub fn inputs(&mut self, format: Format, inputs: usize, count: usize) -> Vec<Vec<u64>> {
        let special = special_values(format);
        let mut lists = vec![Vec::with_capacity(count); inputs];
        for _ in 0..count {
            let kinds = self.pick(&[1, 3]);
            for list in &mut lists {
                list.push(match self.below(kinds) {
                    0 => self.ordinary(format),
                    1 => self.bits(),
                    _ => self.pick(&special),
                });
            }
        }
        lists
    }

    /// An odd integer, or a float near 1 or -1, whose sums often tie.
    fn ordinary(&mut self, format: Format) -> u64 {
        let Format::Float(float) = format else { return self.bits() | 1 };
        let exponent = (float.bias() - 2) as u64 + self.below(4) as u64;
        self.bits() & !float.infinity() | exponent << float.mantissa
    }
}

pub fn special_values(format: Format) -> Vec<u64> {
    match format {
        Format::Integer { bits, .. } => {
            let top = 1 << (bits - 1);
            vec![0, 1, 2, top - 1, top, top + 1, u64::MAX - 1, u64::MAX]
        }
        Format::Float(float) => {
            let (least_normal, infinity) = (1 << float.mantissa, float.infinity());
            let one = float.bias() as u64 * least_normal;
            let half_step = |of: u64| of - u64::from(float.mantissa + 1) * least_normal;
            let largest_power = infinity - least_normal;
            [
                &[0, 1, 3, least_normal - 1, least_normal][..],
                &[one - least_normal, one, one + 1],
                // These make ties, the second of which overflows, and their near misses.
                &[half_step(one), half_step(one) + 1, half_step(one) - 1],
                &[half_step(largest_power), half_step(largest_power) - 1],
                &[infinity - 1, infinity],
                &[infinity + 1, float.quiet_nan(), float.sign() - 1],
            ]
            .concat()
            .into_iter()
            .flat_map(|magnitude| [magnitude, magnitude | float.sign()])
            .collect()
        }
    }
}

//! Seeded elements that favour the awkward values.

use hccl::DataType;

pub struct Random(u64);

impl Random {
    pub fn new(seed: usize) -> Self {
        Self((seed as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }

    fn bits(&mut self) -> u64 {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        self.0
    }

    fn pick<const N: usize>(&mut self, choices: [u64; N]) -> u64 {
        choices[(self.bits() >> 16) as usize % N]
    }

    pub fn bytes(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len.next_multiple_of(8)];
        bytes.chunks_exact_mut(8).for_each(|it| it.copy_from_slice(&self.bits().to_le_bytes()));
        bytes.truncate(len);
        bytes
    }

    /// The bytes of `count` elements. Every other one is near 1 or -1, since otherwise a fold of
    /// many would always end in NaN. To an integer, the patterns are the ends of its range.
    pub fn elements(&mut self, data_type: DataType, count: usize) -> Vec<u8> {
        let size = data_type.size();
        let mantissa_bits = match data_type {
            DataType::F16 => 10,
            DataType::Bf16 => 7,
            DataType::F32 => 23,
            DataType::F64 => 52,
            _ => 8 * size - 4,
        };
        let (full, top) = ((1 << mantissa_bits) - 1, (1 << (8 * size - 1 - mantissa_bits)) - 1);
        let mut bytes = Vec::new();
        for index in 0..count {
            let (any, one) = (self.bits(), top / 2);
            let (exponent, mantissa) = match index % 2 {
                0 => (self.pick([one - 1, one, one + 1]), any & full | 1),
                _ => (
                    self.pick([0, 0, 1, one, top - 1, top, any >> 53 & top]),
                    self.pick([0, 0, 1, full, full / 2 + 1, any & full]),
                ),
            };
            let bits = self.pick([0, 1]) << (8 * size - 1) | exponent << mantissa_bits | mantissa;
            bytes.extend(&bits.to_le_bytes()[..size]);
        }
        bytes
    }
}

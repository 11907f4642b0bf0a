//! The inputs, and their reduction one element at a time. An element is its bits in a `u128`.

use hccl::DataType::{self, *};
use hccl::{Reduction, bf16, f16};

use super::Case;
use crate::harness::Random;

/// Data repeats after this many elements, which keeps large cases cheap. No boundary is a multiple.
const PERIOD: usize = 509;

/// Which floats a reduction gets. Integers always have all their bits random, and so overflow.
#[derive(Clone, Copy, Debug)]
pub enum Values {
    /// Those that give the same result in any order.
    Exact,
    /// Those that round at every step.
    Rounding,
}

/// What a block holds.
#[derive(Clone, Copy)]
pub(super) enum Content {
    Input { rank: usize, block: usize },
    Reduced { block: usize },
}

impl Case {
    pub(super) fn fill(&self, bytes: &mut [u8], content: Content) {
        let size = self.data_type.size();
        let element = |index| match content {
            Content::Input { rank, block } => self.input(rank, block, index),
            Content::Reduced { block } => {
                self.reduce((0..self.ranks).map(|rank| self.input(rank, block, index)))
            }
        };
        let indices = 0..PERIOD.min(bytes.len() / size);
        let period: Vec<_> =
            indices.flat_map(|index| element(index).to_le_bytes().into_iter().take(size)).collect();
        for chunk in bytes.chunks_mut(PERIOD * size) {
            chunk.copy_from_slice(&period[..chunk.len()]);
        }
    }

    fn input(&self, rank: usize, block: usize, index: usize) -> u128 {
        let mut random = Random::new(&[self.seed, rank, block, index]);
        if !is_float(self.data_type) || !super::Op::REDUCING.contains(&self.op) {
            // Odd factors keep a long product from wrapping to zero.
            let odd = self.reduction == Reduction::Product && !random.one_in(8 * self.ranks);
            return u128::from(random.bits()) << 64 | u128::from(random.bits()) | u128::from(odd);
        }
        let sign = random.pick(&[-1.0, 1.0]);
        let near_one = 0.5 + random.bits() as f64 / u64::MAX as f64;
        let is_float8 = self.data_type.size() == 1;
        let value = match (self.reduction, self.values) {
            (Reduction::Min | Reduction::Max, _) if random.one_in(8 * self.ranks) => f64::NAN,
            (Reduction::Min | Reduction::Max, _) if index.is_multiple_of(7) => sign * 0.0,
            (Reduction::Min | Reduction::Max, _) => sign * near_one,
            (Reduction::Product, Values::Rounding) => sign * near_one,
            (_, Values::Rounding) => sign * near_one * random.pick(&[0.01, 1.0, 100.0]),
            // These are exact in `f32` but not in 8 bits, so they show any rounding before the last.
            (Reduction::Product, _) if is_float8 && rank < 14 => sign * random.pick(&[0.75, 1.5]),
            (Reduction::Sum | Reduction::Average, _) if is_float8 => {
                sign * near_one * random.pick(&[0.1, 1.0, 20.0])
            }
            // Few enough factors of two for the range of f16, and sums that bf16 holds.
            (Reduction::Product, _) if rank < 14 => sign * random.pick(&[0.5, 1.0, 2.0]),
            (Reduction::Product, _) => sign,
            _ => random.below(9) as f64 - 4.0,
        };
        encode(self.data_type, value)
    }

    /// The left fold.
    fn reduce(&self, inputs: impl Iterator<Item = u128>) -> u128 {
        if is_float(self.data_type) {
            let inputs = inputs.map(|bits| decode(self.data_type, bits));
            encode(self.data_type, self.reduce_floats(inputs))
        } else {
            self.reduce_integers(inputs.map(|bits| bits as i128)) as u128
        }
    }

    fn reduce_floats(&self, inputs: impl Iterator<Item = f64>) -> f64 {
        // An operation in f64, rounded to f32, gives what the operation in f32 does.
        let round = |value: f64| if self.data_type == F64 { value } else { (value as f32).into() };
        let total = inputs.reduce(|a, b| match self.reduction {
            _ if a.is_nan() || b.is_nan() => f64::NAN,
            Reduction::Min => std::cmp::min_by(a, b, f64::total_cmp),
            Reduction::Max => std::cmp::max_by(a, b, f64::total_cmp),
            Reduction::Product => round(a * b),
            _ => round(a + b),
        });
        round(total.unwrap() / self.divisor() as f64)
    }

    fn reduce_integers(&self, inputs: impl Iterator<Item = i128>) -> i128 {
        let spare = 128 - 8 * self.data_type.size();
        let wrap = |value: i128| match self.data_type {
            I8 | I16 | I32 | I64 | I128 => value << spare >> spare,
            _ => ((value as u128) << spare >> spare) as i128,
        };
        if self.reduction == Reduction::Average {
            return mean(inputs.map(wrap), self.ranks as i128);
        }
        let total = inputs.map(wrap).reduce(|a, b| match self.reduction {
            Reduction::Min => a.min(b),
            Reduction::Max => a.max(b),
            Reduction::And => a & b,
            Reduction::Or => a | b,
            Reduction::Xor => a ^ b,
            Reduction::Product => wrap(a.wrapping_mul(b)),
            _ => wrap(a.wrapping_add(b)),
        });
        total.unwrap()
    }

    fn divisor(&self) -> usize {
        if self.reduction == Reduction::Average { self.ranks } else { 1 }
    }
}

/// Truncated toward zero, without a sum that could overflow.
fn mean(terms: impl Iterator<Item = i128>, count: i128) -> i128 {
    let (whole, rest) = terms.fold((0, 0), |sum, it| (sum.0 + it / count, sum.1 + it % count));
    let (whole, rest) = (whole + rest / count, rest % count);
    if whole.signum() * rest.signum() < 0 { whole + rest.signum() } else { whole }
}

fn is_float(data_type: DataType) -> bool {
    matches!(data_type, F8E4M3 | F8E5M2 | F16 | Bf16 | F32 | F64)
}

fn encode(data_type: DataType, value: f64) -> u128 {
    match data_type {
        F8E4M3 => hccl::F8E4M3::from_f32(value as f32).0.into(),
        F8E5M2 => hccl::F8E5M2::from_f32(value as f32).0.into(),
        F16 => f16::from_f32(value as f32).to_bits().into(),
        Bf16 => bf16::from_f32(value as f32).to_bits().into(),
        F32 => (value as f32).to_bits().into(),
        _ => value.to_bits().into(),
    }
}

fn decode(data_type: DataType, bits: u128) -> f64 {
    match data_type {
        F8E4M3 => hccl::F8E4M3(bits as u8).to_f32().into(),
        F8E5M2 => hccl::F8E5M2(bits as u8).to_f32().into(),
        F16 => f16::from_bits(bits as u16).into(),
        Bf16 => bf16::from_bits(bits as u16).into(),
        F32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits as u64),
    }
}

//! Inputs that differ by rank and index, and whose reduction is the same in any order.
//!
//! Integers wrap, so any bits will do. Floats are chosen so that no partial result is rounded.
//! Those of 8-bit floats are kept in `f32`.

use hccl::{DataType, Reduction, bf16, f16};

/// Past this many factors a product could overflow `f16`.
const FACTORS: usize = 8;

#[derive(Clone, Copy)]
enum Number {
    Integer { signed: bool },
    Float { precision: u32 },
}

impl Number {
    fn of(data_type: DataType) -> Option<Self> {
        use DataType::*;
        Some(match data_type {
            I8 | I16 | I32 | I64 | I128 => Self::Integer { signed: true },
            U8 | U16 | U32 | U64 => Self::Integer { signed: false },
            F8E4M3 => Self::Float { precision: 4 },
            F8E5M2 => Self::Float { precision: 3 },
            Bf16 => Self::Float { precision: bf16::MANTISSA_DIGITS },
            F16 => Self::Float { precision: f16::MANTISSA_DIGITS },
            F32 => Self::Float { precision: f32::MANTISSA_DIGITS },
            F64 => Self::Float { precision: f64::MANTISSA_DIGITS },
            _ => return None,
        })
    }
}

pub fn can_reduce(data_type: DataType) -> bool {
    Number::of(data_type).is_some()
}

/// Every rank's input. An element is given as the low bits of a `u128`.
#[derive(Clone, Copy, Debug)]
pub struct Values {
    pub data_type: DataType,
    /// `None` if the data is only moved.
    pub reduction: Option<Reduction>,
    pub ranks: usize,
    pub seed: u64,
}

impl Values {
    pub fn input(&self, rank: usize, index: usize) -> u128 {
        match self.arithmetic() {
            Some((Number::Integer { signed }, reduction)) => {
                self.integer(signed, reduction, rank, index) as u128
            }
            Some((Number::Float { precision }, reduction)) => {
                self.float_bits(self.float(precision, reduction, rank, index))
            }
            None => {
                let low = self.random(rank, index);
                u128::from(mix(low)) << 64 | u128::from(low)
            }
        }
    }

    pub fn reduced(&self, index: usize) -> u128 {
        let ranks = 0..self.ranks;
        match self.arithmetic() {
            Some((Number::Integer { signed }, reduction)) => {
                let inputs = ranks.map(|rank| self.integer(signed, reduction, rank, index));
                (match reduction {
                    Reduction::Product => inputs.fold(1, i128::wrapping_mul),
                    Reduction::Min => inputs.fold(i128::MAX, i128::min),
                    Reduction::Max => inputs.fold(i128::MIN, i128::max),
                    Reduction::And => inputs.fold(-1, |a, b| a & b),
                    Reduction::Or => inputs.fold(0, |a, b| a | b),
                    Reduction::Xor => inputs.fold(0, |a, b| a ^ b),
                    Reduction::Average => inputs.sum::<i128>() / self.ranks as i128,
                    _ => inputs.fold(0, i128::wrapping_add),
                }) as u128
            }
            Some((Number::Float { precision }, reduction)) => {
                let inputs = ranks.map(|rank| self.float(precision, reduction, rank, index));
                self.float_bits(match reduction {
                    Reduction::Product => inputs.product(),
                    Reduction::Min => inputs.fold(f64::INFINITY, f64::min),
                    Reduction::Max => inputs.fold(f64::NEG_INFINITY, f64::max),
                    // The only rounding. Going through a float twice as precise cannot change it.
                    Reduction::Average => inputs.sum::<f64>() / self.ranks as f64,
                    _ => inputs.sum(),
                })
            }
            None => self.input(0, index),
        }
    }

    fn arithmetic(&self) -> Option<(Number, Reduction)> {
        Number::of(self.data_type).zip(self.reduction)
    }

    fn integer(&self, signed: bool, reduction: Reduction, rank: usize, index: usize) -> i128 {
        let random = self.random(rank, index);
        // Each rank has a say in its own bits, or all results would soon be alike.
        let own = (0..64).filter(|bit| (bit + index) % self.ranks == rank);
        let own = || own.fold(0_u64, |mask, bit| mask | 1 << bit);
        let bits = match reduction {
            // Even factors would soon make every product 0.
            Reduction::Product => random | 1,
            Reduction::And => random | !own(),
            Reduction::Or => random & own(),
            _ => random,
        };
        // An average's reference needs room for its sum.
        let spare = if reduction == Reduction::Average { 16 } else { 0 };
        let high = i128::from(bits.rotate_left(32) as i64 >> spare) << 64;
        self.wrap(signed, high | i128::from(bits))
    }

    fn wrap(&self, signed: bool, value: i128) -> i128 {
        let spare = 128 - 8 * self.data_type.size();
        if signed { value << spare >> spare } else { ((value as u128) << spare >> spare) as i128 }
    }

    fn float(&self, precision: u32, reduction: Reduction, rank: usize, index: usize) -> f64 {
        let random = self.random(rank, index);
        let sign = if random & 1 == 0 { 1.0 } else { -1.0 };
        let whole_up_to =
            |limit: usize| sign * (1 + ((u128::from(random) * limit as u128) >> 64) as u64) as f64;
        // Every whole number up to this one is exact.
        let exact = 1_usize << precision;
        // Where ranks are too many for all to contribute to an element, they take turns.
        let turn = (rank + index) % self.ranks;
        let is_float8 = self.data_type.size() == 1;
        match reduction {
            Reduction::Min | Reduction::Max if is_float8 => {
                whole_up_to(exact) * f64::from(1 << ((random >> 1) % 14)) / 512.0
            }
            Reduction::Sum | Reduction::Average if is_float8 => whole_up_to(exact),
            Reduction::Min | Reduction::Max => whole_up_to(exact),
            Reduction::Product => match turn {
                0 => whole_up_to(exact.min(256)),
                1..FACTORS => sign * if random & 2 == 0 { 2.0 } else { 0.5 },
                _ => sign,
            },
            _ => {
                let terms = self.ranks.min(exact / 8);
                if turn < terms { whole_up_to(exact / terms) } else { 0.0 }
            }
        }
    }

    fn float_bits(&self, value: f64) -> u128 {
        match self.data_type {
            DataType::F8E4M3 => hccl::F8E4M3::from_f32(value as f32).0.into(),
            DataType::F8E5M2 => hccl::F8E5M2::from_f32(value as f32).0.into(),
            DataType::Bf16 => bf16::from_f32(value as f32).to_bits().into(),
            DataType::F16 => f16::from_f32(value as f32).to_bits().into(),
            DataType::F32 => (value as f32).to_bits().into(),
            _ => value.to_bits().into(),
        }
    }

    fn random(&self, rank: usize, index: usize) -> u64 {
        mix(mix(self.seed) ^ ((rank as u64) << 32 | index as u64))
    }
}

/// One step of SplitMix64.
fn mix(state: u64) -> u64 {
    let bits = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn decode(data_type: DataType, bits: u128) -> f64 {
        match data_type {
            DataType::Bf16 => bf16::from_bits(bits as u16).into(),
            DataType::F16 => f16::from_bits(bits as u16).into(),
            DataType::F32 => f32::from_bits(bits as u32).into(),
            _ => f64::from_bits(bits as u64),
        }
    }

    #[test]
    fn floats_are_exact_even_in_the_worst_order() {
        let types = [DataType::Bf16, DataType::F16, DataType::F32, DataType::F64];
        for (data_type, ranks) in types.into_iter().flat_map(|t| [2, 7, 33, 4096].map(|n| (t, n))) {
            for reduction in [Reduction::Sum, Reduction::Product] {
                let values = Values { data_type, reduction: Some(reduction), ranks, seed: 1 };
                let combine = |a: f64, b: f64| {
                    let result = if reduction == Reduction::Sum { a + b } else { a * b };
                    assert_eq!(decode(data_type, values.float_bits(result)), result, "{values:?}");
                    result
                };
                for index in 0..200_000 / ranks {
                    let input = |rank| decode(data_type, values.input(rank, index));
                    let mut inputs: Vec<f64> = (0..ranks).map(input).collect();
                    match reduction {
                        Reduction::Sum => inputs.sort_by(f64::total_cmp),
                        _ => inputs.sort_by(|a, b| b.abs().total_cmp(&a.abs())),
                    }
                    let total = inputs.into_iter().reduce(combine).unwrap();
                    assert_eq!(values.float_bits(total), values.reduced(index), "{values:?}");
                }
            }
        }
    }

    #[test]
    fn results_vary_with_the_index_and_are_no_one_ranks_input() {
        for &data_type in DataType::ALL.iter().filter(|&&data_type| can_reduce(data_type)) {
            for &reduction in Reduction::ALL.iter().filter(|r| r.applies_to(data_type)) {
                let values = Values { data_type, reduction: Some(reduction), ranks: 8, seed: 1 };
                let low = |bits: u128| bits << (128 - 8 * data_type.size());
                let results: Vec<_> = (0..200).map(|index| low(values.reduced(index))).collect();
                assert!(results.iter().collect::<HashSet<_>>().len() > 20, "{values:?}");
                for rank in 0..8 {
                    let input = (0..200).map(|index| low(values.input(rank, index)));
                    assert!(input.ne(results.iter().copied()), "{values:?}");
                }
            }
        }
    }
}

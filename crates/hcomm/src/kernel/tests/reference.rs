//! What a fold must produce, worked out in `i128` and `f64` with none of the kernels' code.
//!
//! An `f64` has over twice the precision of an `f32`, so computing in it and then rounding gives
//! the correctly rounded `f32` result.

use crate::kernel::{DataType, Reduction};

#[derive(Clone, Copy)]
pub enum Format {
    Integer { bits: u32, signed: bool },
    Float(Float),
}

impl Format {
    /// `None` for the types that only move, and for the one whose bits do not fit a `u64`.
    pub fn of(data_type: DataType) -> Option<Self> {
        use DataType::*;
        let bits = 8 * data_type.size() as u32;
        Some(match data_type {
            I8 | I16 | I32 | I64 => Self::Integer { bits, signed: true },
            U8 | U16 | U32 | U64 => Self::Integer { bits, signed: false },
            F8E4M3 => Self::Float(Float { exponent: 4, mantissa: 3 }),
            F8E5M2 => Self::Float(Float { exponent: 5, mantissa: 2 }),
            F16 => Self::Float(Float { exponent: 5, mantissa: 10 }),
            Bf16 => Self::Float(Float { exponent: 8, mantissa: 7 }),
            F32 => Self::Float(Float { exponent: 8, mantissa: 23 }),
            F64 => Self::Float(Float { exponent: 11, mantissa: 52 }),
            I128 | HiF8 | F8E8M0 | F8E4M3Fnuz | F8E5M2Fnuz => return None,
        })
    }

    /// Folds one element of each input. Elements are given and returned as bits.
    pub fn fold(
        self,
        reduction: Reduction,
        elements: impl Iterator<Item = u64>,
        ranks: Option<u32>,
    ) -> u64 {
        let divisor = ranks.filter(|_| reduction == Reduction::Average).unwrap_or(1);
        match self {
            Self::Integer { bits, signed } => {
                let wrap = |x: i128| {
                    let unsigned = x & ((1 << bits) - 1);
                    unsigned - (i128::from(signed && unsigned >> (bits - 1) == 1) << bits)
                };
                let total = elements.map(|x| wrap(x.into())).reduce(|a, b| match reduction {
                    Reduction::Average => panic!("for floats"),
                    Reduction::Sum => wrap(a + b),
                    Reduction::Product => wrap(a.wrapping_mul(b)),
                    Reduction::Min => a.min(b),
                    Reduction::Max => a.max(b),
                    Reduction::And => a & b,
                    Reduction::Or => a | b,
                    Reduction::Xor => a ^ b,
                });
                total.unwrap() as u64 & u64::MAX >> (64 - bits)
            }
            Self::Float(float) => {
                let round = |x: f64| if float.mantissa == 52 { x } else { f64::from(x as f32) };
                let total = elements.map(|x| float.decode(x)).reduce(|a, b| match reduction {
                    _ if a.is_nan() || b.is_nan() => f64::NAN,
                    Reduction::Sum | Reduction::Average => round(a + b),
                    Reduction::Product => round(a * b),
                    Reduction::Min => std::cmp::min_by(a, b, f64::total_cmp),
                    Reduction::Max => std::cmp::max_by(a, b, f64::total_cmp),
                    Reduction::And | Reduction::Or | Reduction::Xor => panic!("for integers"),
                });
                float.encode(round(total.unwrap() / round(divisor.into())))
            }
        }
    }
}

/// A binary float, by the widths of its fields.
#[derive(Clone, Copy)]
pub struct Float {
    pub exponent: u32,
    pub mantissa: u32,
}

impl Float {
    pub fn sign(self) -> u64 {
        1 << (self.exponent + self.mantissa)
    }

    pub fn infinity(self) -> u64 {
        ((1 << self.exponent) - 1) << self.mantissa
    }

    /// E4M3 has numbers where others have infinity and all NaNs but the last.
    fn has_infinity(self) -> bool {
        self.exponent != 4
    }

    pub fn quiet_nan(self) -> u64 {
        if !self.has_infinity() {
            return self.sign() - 1;
        }
        self.infinity() | 1 << (self.mantissa - 1)
    }

    pub fn bias(self) -> i32 {
        (1 << (self.exponent - 1)) - 1
    }

    pub fn decode(self, bits: u64) -> f64 {
        if self.mantissa == 52 {
            return f64::from_bits(bits);
        }
        let magnitude = bits & (self.sign() - 1);
        let value = if magnitude == self.quiet_nan()
            || self.has_infinity() && magnitude >= self.infinity()
        {
            if magnitude == self.infinity() { f64::INFINITY } else { f64::NAN }
        } else {
            let binade = (magnitude >> self.mantissa).saturating_sub(1);
            (magnitude - (binade << self.mantissa)) as f64 * self.spacing(binade)
        };
        if bits & self.sign() == 0 { value } else { -value }
    }

    pub fn encode(self, value: f64) -> u64 {
        if value.is_nan() {
            return self.quiet_nan();
        }
        if self.mantissa == 52 {
            return value.to_bits();
        }
        let exponent = (value.abs().to_bits() >> 52) as i32 - 1023;
        let binade = (exponent + self.bias() - 1).max(0) as u64;
        let steps = (value.abs() / self.spacing(binade)).round_ties_even() as u64;
        let limit = if self.has_infinity() { self.infinity() } else { self.quiet_nan() - 1 };
        let magnitude = steps.saturating_add(binade << self.mantissa).min(limit);
        if value.is_sign_negative() { magnitude | self.sign() } else { magnitude }
    }

    /// The gap between neighbours in a binade. Binade 0 has the subnormals and the least normals.
    fn spacing(self, binade: u64) -> f64 {
        let exponent = binade as i32 + 1 - self.bias() - self.mantissa as i32;
        f64::from_bits(((exponent + 1023) as u64) << 52)
    }
}

//! Arithmetic on one number: the meaning that every instruction set must match.

use super::{DataType, Reduction};

/// The ways to combine two numbers. Types rather than values, so each gets a loop of its own.
pub(super) trait Operator {
    const REDUCTION: Reduction;
}

/// The operator for the `Reduction` with this discriminant.
pub(super) struct Reduce<const REDUCTION: u8>;

impl<const REDUCTION: u8> Operator for Reduce<REDUCTION> {
    const REDUCTION: Reduction = Reduction::ALL[REDUCTION as usize];
}

/// A number that processors compute with. Implemented only where every bit pattern is a value.
pub(super) trait Scalar: Copy {
    const TYPE: DataType;

    /// If the result is NaN, it may be any NaN.
    fn combine<O: Operator>(self, other: Self) -> Self;

    /// Divides each of `lanes` by `ranks`, which is not zero.
    fn divide(_lanes: &mut [Self], _ranks: u32) {
        unreachable!("no fold averages integers")
    }

    /// Replaces any NaN with the canonical one.
    #[inline(always)]
    fn canonical(self) -> Self {
        self
    }
}

pub(super) const F16_INFINITY: u16 = 0x7c00;
pub(super) const BF16_INFINITY: u16 = 0x7f80;

// The canonical NaNs: positive, quiet, with no payload.
pub(super) const F16_NAN: u16 = 0x7e00;
pub(super) const BF16_NAN: u16 = 0x7fc0;
pub(super) const F32_NAN: f32 = f32::from_bits(0x7fc0_0000);
pub(super) const F64_NAN: f64 = f64::from_bits(0x7ff8_0000_0000_0000);

macro_rules! integer {
    ($integer:ty, $data_type:ident) => {
        impl Scalar for $integer {
            const TYPE: DataType = DataType::$data_type;

            #[inline(always)]
            fn combine<O: Operator>(self, other: Self) -> Self {
                match O::REDUCTION {
                    Reduction::Sum | Reduction::Average => self.wrapping_add(other),
                    Reduction::Product => self.wrapping_mul(other),
                    Reduction::Min => self.min(other),
                    Reduction::Max => self.max(other),
                    Reduction::And => self & other,
                    Reduction::Or => self | other,
                    Reduction::Xor => self ^ other,
                }
            }
        }
    };
}

integer!(i8, I8);
integer!(u8, U8);
integer!(i16, I16);
integer!(u16, U16);
integer!(i32, I32);
integer!(u32, U32);
integer!(i64, I64);
integer!(u64, U64);

macro_rules! float {
    ($float:ty, $data_type:ident, $nan:expr) => {
        impl Scalar for $float {
            const TYPE: DataType = DataType::$data_type;

            #[inline(always)]
            fn combine<O: Operator>(self, other: Self) -> Self {
                // The two picks differ only for a NaN or for zeros of opposite sign. Setting more
                // bits leaves a NaN a NaN, and makes the zero negative.
                let min = |a: Self, b: Self| {
                    let picks = [if a < b { a } else { b }, if b < a { b } else { a }];
                    Self::from_bits(picks[0].to_bits() | picks[1].to_bits())
                };
                match O::REDUCTION {
                    Reduction::Sum | Reduction::Average => self + other,
                    Reduction::Product => self * other,
                    Reduction::Min => min(self, other),
                    Reduction::Max => -min(-self, -other),
                    Reduction::And | Reduction::Or | Reduction::Xor => unreachable!("for integers"),
                }
            }

            #[inline(always)]
            fn divide(lanes: &mut [Self], ranks: u32) {
                if ranks.is_power_of_two() {
                    // The reciprocal is exact, so this faster way gives the same bits.
                    let reciprocal = 1.0 / ranks as Self;
                    for lane in lanes {
                        *lane *= reciprocal;
                    }
                } else {
                    for lane in lanes {
                        *lane /= ranks as Self;
                    }
                }
            }

            #[inline(always)]
            fn canonical(self) -> Self {
                if self.is_nan() { $nan } else { self }
            }
        }
    };
}

float!(f32, F32, F32_NAN);
float!(f64, F64, F64_NAN);

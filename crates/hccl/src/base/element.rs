//! The types that operations carry.

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use crate::DataType;

mod sealed {
    pub trait Sealed: bytemuck::Pod + Send + Sync {}
}

/// A Rust type that stands for one of the [`DataType`]s.
pub trait Element: sealed::Sealed {
    /// Which one.
    const DATA_TYPE: DataType;
}

macro_rules! elements {
    ($($rust:ty => $variant:ident),* $(,)?) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DATA_TYPE: DataType = DataType::$variant;
        }
    )*};
}

macro_rules! eight_bit_floats {
    ($($name:ident),*) => {$(
        #[doc = concat!("The bits of a [`DataType::", stringify!($name), "`].")]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
        #[repr(transparent)]
        pub struct $name(pub u8);
        elements!($name => $name);
    )*};
}

elements! {
    i8 => I8, u8 => U8, i16 => I16, u16 => U16, i32 => I32, u32 => U32, i64 => I64, u64 => U64,
    f16 => F16, bf16 => Bf16, f32 => F32, f64 => F64, i128 => I128,
}
eight_bit_floats!(HiF8, F8E4M3, F8E5M2, F8E8M0, F8E4M3Fnuz, F8E5M2Fnuz);

impl F8E4M3 {
    /// The nearest one, with ties to even. Anything beyond 448 in size becomes ±448.
    pub fn from_f32(value: f32) -> Self {
        Self(if value.is_nan() { 0x7f } else { round(value, 3, 7, 0x7e) })
    }

    /// Its exact value.
    pub fn to_f32(self) -> f32 {
        let (sign, magnitude) = (u16::from(self.0 & 0x80), u16::from(self.0 & 0x7f));
        // The biases of the exponents differ by 8.
        let value = f16::from_bits(sign << 8 | magnitude << 7).to_f32() * 256.0;
        if magnitude == 0x7f { f32::NAN } else { value }
    }
}

impl F8E5M2 {
    /// The nearest one, with ties to even. From 61,440 in size, that is infinite.
    pub fn from_f32(value: f32) -> Self {
        Self(if value.is_nan() { 0x7e } else { round(value, 2, 15, 0x7c) })
    }

    /// Its exact value.
    pub fn to_f32(self) -> f32 {
        f16::from_bits(u16::from(self.0) << 8).to_f32()
    }
}

/// The bits of the nearest float with this many bits of `mantissa`, up to those of the `largest`.
fn round(value: f32, mantissa: i32, bias: i32, largest: u8) -> u8 {
    let exponent = ((value.abs().to_bits() >> 23) as i32 - 127).max(1 - bias);
    let spacing = f32::from_bits(((exponent - mantissa + 127) as u32) << 23);
    let steps = (value.abs() / spacing).round_ties_even() as i32;
    let magnitude = steps.saturating_add((exponent + bias - 1) << mantissa).min(largest.into());
    magnitude as u8 | u8::from(value.is_sign_negative()) << 7
}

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
        #[doc = concat!("The bits of a [`DataType::", stringify!($name), "`], which can be moved but not reduced.")]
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

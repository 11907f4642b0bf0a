//! The element types and reductions that users name.

use std::fmt;

/// An enum with a list of its values, which display as the given names.
macro_rules! named {
    (
        $(#[$doc:meta])*
        pub enum $name:ident { $($(#[$each:meta])* $value:ident = $text:literal,)* }
    ) => {
        $(#[$doc])*
        #[non_exhaustive]
        #[repr(u8)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $name { $($(#[$each])* $value,)* }

        impl $name {
            /// Every value, in the order of their discriminants.
            pub const ALL: &[$name] = &[$(Self::$value),*];
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$value => $text,)* })
            }
        }
    };
}

named! {
    /// A form with fewer bytes, in which sums of `f32`s may travel between servers.
    pub enum Compression {
        /// Each value is rounded to a `bf16`, which takes half the bytes.
        Bf16 = "bf16",
        /// Each value is rounded to an 8-bit multiple of a scale that 32 neighbours share, which
        /// takes 27% of the bytes.
        Int8 = "int8",
    }
}

named! {
    /// The type of a buffer's elements.
    ///
    /// Every type can be moved. All can also be reduced, except for the 8-bit floats other than
    /// [`F8E4M3`](Self::F8E4M3) and [`F8E5M2`](Self::F8E5M2).
    pub enum DataType {
        /// Signed 8-bit integer.
        I8 = "i8",
        /// Unsigned 8-bit integer.
        U8 = "u8",
        /// Signed 16-bit integer.
        I16 = "i16",
        /// Unsigned 16-bit integer.
        U16 = "u16",
        /// Signed 32-bit integer.
        I32 = "i32",
        /// Unsigned 32-bit integer.
        U32 = "u32",
        /// Signed 64-bit integer.
        I64 = "i64",
        /// Unsigned 64-bit integer.
        U64 = "u64",
        /// IEEE 754 half-precision float. Arithmetic on it is done in `f32`.
        F16 = "f16",
        /// bfloat16, the upper half of an `f32`. Arithmetic on it is done in `f32`.
        Bf16 = "bf16",
        /// IEEE 754 single-precision float.
        F32 = "f32",
        /// IEEE 754 double-precision float.
        F64 = "f64",
        /// Signed 128-bit integer.
        I128 = "i128",
        /// HiFloat8, an 8-bit float of tapered precision. It cannot be reduced.
        HiF8 = "hif8",
        /// 8-bit float with 4 exponent bits and 3 mantissa bits, known as E4M3FN. It is reduced in
        /// `f32` and rounded once. It has no infinity, so a result beyond 448 in size becomes ±448.
        F8E4M3 = "f8e4m3",
        /// 8-bit float with 5 exponent bits and 2 mantissa bits. It is reduced in `f32` and rounded
        /// once, and overflows to infinity.
        F8E5M2 = "f8e5m2",
        /// 8-bit power of two, used as a scale. It cannot be reduced.
        F8E8M0 = "f8e8m0",
        /// The variant of `F8E4M3` with a bias of 8 and no negative zero. It cannot be reduced.
        F8E4M3Fnuz = "f8e4m3fnuz",
        /// The variant of `F8E5M2` with a bias of 16 and no negative zero. It cannot be reduced.
        F8E5M2Fnuz = "f8e5m2fnuz",
    }
}

impl DataType {
    /// The size of one element in bytes.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::HiF8 | Self::F8E4M3 | Self::F8E5M2 | Self::F8E8M0 => 1,
            Self::F8E4M3Fnuz | Self::F8E5M2Fnuz => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
            Self::I128 => 16,
        }
    }
}

named! {
    /// How the ranks' elements are combined into one.
    ///
    /// Integer sums and products wrap. Floats round to nearest even and keep subnormals, whatever
    /// the calling thread's floating-point mode, and a result that is NaN is the positive quiet NaN
    /// with no payload.
    pub enum Reduction {
        /// The sum.
        Sum = "sum",
        /// The product.
        Product = "product",
        /// The least element, or NaN if any is NaN. -0 is less than +0.
        Min = "min",
        /// The greatest element, or NaN if any is NaN. +0 is greater than -0.
        Max = "max",
        /// The sum divided by the number of ranks. For integers it is the true mean, truncated
        /// toward zero, even if the sum would not fit their type.
        Average = "average",
        /// The bits that are set on every rank. For integers only.
        And = "and",
        /// The bits that are set on any rank. For integers only.
        Or = "or",
        /// The bits that are set on an odd number of ranks. For integers only.
        Xor = "xor",
    }
}

impl Reduction {
    /// Whether elements of this type can be reduced in this way.
    #[inline]
    pub const fn applies_to(self, data_type: DataType) -> bool {
        use DataType::*;
        match data_type {
            I8 | U8 | I16 | U16 | I32 | U32 | I64 | U64 | I128 => true,
            F8E4M3 | F8E5M2 | F16 | Bf16 | F32 | F64 => {
                !matches!(self, Self::And | Self::Or | Self::Xor)
            }
            HiF8 | F8E8M0 | F8E4M3Fnuz | F8E5M2Fnuz => false,
        }
    }
}

//! HCCL's enums, which arrive as plain integers since a caller may pass any.

use std::ffi::c_int;

use hccl::{DataType, Reduction};

use crate::failure::{Result, not_in_enum};

#[inline]
pub fn data_type(name: &str, value: c_int) -> Result<DataType> {
    use DataType::*;
    Ok(match value {
        0 => I8,
        1 => I16,
        2 => I32,
        3 => F16,
        4 => F32,
        5 => I64,
        6 => U64,
        7 => U8,
        8 => U16,
        9 => U32,
        10 => F64,
        11 => Bf16,
        12 => I128,
        14 => HiF8,
        15 => F8E4M3,
        16 => F8E5M2,
        17 => F8E8M0,
        _ => return Err(not_in_enum(name, value, "HcclDataType")),
    })
}

#[inline]
pub fn reduction(value: c_int) -> Result<Reduction> {
    Ok(match value {
        0 => Reduction::Sum,
        1 => Reduction::Product,
        2 => Reduction::Max,
        3 => Reduction::Min,
        _ => return Err(not_in_enum("op", value, "HcclReduceOp")),
    })
}

//! The runtime's element types.

use std::ffi::c_int;

use hccl::f16;

#[unsafe(no_mangle)]
pub extern "C" fn aclDataTypeSize(data_type: c_int) -> usize {
    match data_type {
        // The 8-bit integers, bool, the 4-bit and 1-bit integers, and the floats of 8 bits or fewer.
        2 | 4 | 12 | 29 | 30 | 34..=41 => 1,
        // FLOAT16, INT16, UINT16 and BF16.
        1 | 6 | 7 | 27 => 2,
        // FLOAT, INT32, UINT32 and COMPLEX32.
        0 | 3 | 8 | 33 => 4,
        // INT64, UINT64, DOUBLE and COMPLEX64.
        9..=11 | 16 => 8,
        // COMPLEX128.
        17 => 16,
        _ => 0,
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn aclFloat16ToFloat(bits: u16) -> f32 {
    f16::from_bits(bits).to_f32()
}

#[unsafe(no_mangle)]
pub extern "C" fn aclFloatToFloat16(value: f32) -> u16 {
    f16::from_f32(value).to_bits()
}

//! Tensors of numbers in host memory.

use std::ffi::c_int;

use hccl::DataType;

use super::c_api::{self, api};
use crate::error::{Error, Result};

/// A counted reference to a tensor's memory. TensorFlow reuses none that somebody else holds.
pub struct Tensor {
    pub(super) raw: *mut c_api::Tensor,
    data_type: DataType,
}

// SAFETY: the count is atomic, and nothing else of a tensor belongs to a thread.
unsafe impl Send for Tensor {}
// SAFETY: a shared reference only reads.
unsafe impl Sync for Tensor {}

impl Tensor {
    /// # Safety
    /// The tensor is alive, and the caller owns it.
    pub(super) unsafe fn adopt(raw: *mut c_api::Tensor) -> Result<Self> {
        let mut tensor = Self { raw, data_type: DataType::U8 };
        // SAFETY: the caller's.
        tensor.data_type = data_type(unsafe { (api().TF_TensorType)(raw) })?;
        Ok(tensor)
    }

    pub fn data_type(&self) -> DataType {
        self.data_type
    }

    pub fn shape(&self) -> Vec<usize> {
        let (axes, length) = (api().TF_NumDims, api().TF_Dim);
        // SAFETY: the tensor is alive, and has these axes.
        unsafe { (0..axes(self.raw)).map(|axis| length(self.raw, axis) as usize).collect() }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        // SAFETY: the tensor is alive.
        unsafe { (api().TF_TensorByteSize)(self.raw) / self.data_type.size() }
    }

    /// The first element, which may be null if there is none.
    pub fn start(&self) -> *mut u8 {
        // SAFETY: the tensor is alive.
        unsafe { (api().TF_TensorData)(self.raw).cast() }
    }

    /// A copy of an input, in memory that peers can read.
    pub fn to_buffer(&self) -> Result<hccl::Buffer<u8>> {
        Ok(hccl::Buffer::from_slice(self.bytes())?)
    }

    /// The elements of an input of counts or displacements.
    pub fn counts(&self, name: &str) -> Result<Vec<usize>> {
        let count = |bytes: &[u8; 8]| {
            let value = i64::from_ne_bytes(*bytes);
            let refuse = |_| Error::invalid(format!("{name} has {value}; none may be negative"));
            usize::try_from(value).map_err(refuse)
        };
        self.bytes().as_chunks().0.iter().map(count).collect()
    }

    /// Fills an output that has just been allocated with zeroes.
    pub fn clear(&mut self) {
        // SAFETY: the memory is this long, and is the op's alone until it is done.
        unsafe { self.start().write_bytes(0, self.len() * self.data_type.size()) };
    }

    fn bytes(&self) -> &[u8] {
        match self.len() * self.data_type.size() {
            0 => &[],
            // SAFETY: the memory is this long, and an input does not change while its op runs.
            len => unsafe { std::slice::from_raw_parts(self.start(), len) },
        }
    }
}

impl Drop for Tensor {
    fn drop(&mut self) {
        // SAFETY: this owns it.
        unsafe { (api().TF_DeleteTensor)(self.raw) };
    }
}

/// The type that carries a `TF_DataType`.
pub(super) fn data_type(number: c_int) -> Result<DataType> {
    const BOOL: c_int = 10;
    Ok(match number {
        1 => DataType::F32,
        2 => DataType::F64,
        3 => DataType::I32,
        4 | BOOL => DataType::U8,
        5 => DataType::I16,
        6 => DataType::I8,
        9 => DataType::I64,
        14 => DataType::Bf16,
        17 => DataType::U16,
        19 => DataType::F16,
        22 => DataType::U32,
        23 => DataType::U64,
        24 => DataType::F8E5M2,
        25 => DataType::F8E4M3,
        _ => return Err(Error::invalid(format!("type number {number} cannot be sent; cast it"))),
    })
}

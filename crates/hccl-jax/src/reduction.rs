//! MPI's types and operations, and the two collectives that reduce.

use std::ffi::c_int;
use std::ops::{Add, Mul, Sub};
use std::ptr;

use hccl::{Communicator, DataType, Element, Operands, Reduction};

use crate::constants::{self as mpi, Handle};
use crate::error::{Error, Result};

/// Some elements, as the library counts them. A complex number is two.
#[derive(Clone, Copy, PartialEq)]
pub struct Elements {
    count: usize,
    data_type: DataType,
    is_complex: bool,
}

impl Elements {
    pub fn new(count: c_int, datatype: Handle) -> Result<Self> {
        let count = usize::try_from(count).map_err(|_| Error::Count(count))?;
        let data_type = match datatype {
            mpi::INT8_T => DataType::I8,
            mpi::INT16_T => DataType::I16,
            mpi::INT32_T => DataType::I32,
            mpi::INT64_T => DataType::I64,
            mpi::UINT8_T | mpi::BYTE => DataType::U8,
            mpi::UINT16_T => DataType::U16,
            mpi::UINT32_T => DataType::U32,
            mpi::UINT64_T => DataType::U64,
            mpi::FLOAT | mpi::C_COMPLEX => DataType::F32,
            mpi::DOUBLE | mpi::C_DOUBLE_COMPLEX => DataType::F64,
            _ => return Err(Error::Unsupported("this datatype")),
        };
        let is_complex = matches!(datatype, mpi::C_COMPLEX | mpi::C_DOUBLE_COMPLEX);
        Ok(Self { count: if is_complex { 2 * count } else { count }, data_type, is_complex })
    }

    /// # Safety
    /// As for [`Operands::raw`].
    pub unsafe fn at(self, input: *const u8, output: *mut u8) -> Result<Operands<'static>> {
        if input.addr() == mpi::IN_PLACE {
            return Err(Error::Unsupported("MPI_IN_PLACE"));
        }
        // SAFETY: the caller's promise.
        Ok(unsafe { Operands::raw(input, output, self.count, self.data_type, None) })
    }
}

#[derive(Clone, Copy)]
pub enum Collective {
    AllReduce,
    ReduceScatter,
}

/// # Safety
/// `input` and `output` are as the `collective` needs them, if each rank gets these `elements`.
pub unsafe fn reduce(
    communicator: &Communicator,
    collective: Collective,
    (input, output): (*const u8, *mut u8),
    elements: Elements,
    op: Handle,
) -> Result<()> {
    let reduction = match (op, elements.is_complex) {
        (mpi::SUM, _) => Reduction::Sum,
        (mpi::PROD, false) => Reduction::Product,
        (mpi::MIN, false) => Reduction::Min,
        (mpi::MAX, false) => Reduction::Max,
        (mpi::PROD, true) => {
            let multiply = match elements.data_type {
                DataType::F32 => multiply_complex::<f32>,
                _ => multiply_complex::<f64>,
            };
            // SAFETY: the caller's promise, and the type is that of the `elements`.
            return unsafe { multiply(communicator, collective, (input, output), elements) };
        }
        _ => return Err(Error::Unsupported("this reduction")),
    };
    // SAFETY: the caller's promise, and the call blocks.
    let operands = unsafe { elements.at(input, output) }?;
    Ok(match collective {
        Collective::AllReduce => communicator.all_reduce(operands, reduction),
        Collective::ReduceScatter => communicator.reduce_scatter(operands, reduction),
    }?)
}

/// A product mixes real and imaginary parts, so each rank fetches its factors and multiplies them.
///
/// # Safety
/// As for [`reduce`], and the `elements` are of type `T`.
unsafe fn multiply_complex<T>(
    communicator: &Communicator,
    collective: Collective,
    (input, output): (*const u8, *mut u8),
    elements: Elements,
) -> Result<()>
where
    T: Element + Copy + Default + Add<Output = T> + Sub<Output = T> + Mul<Output = T>,
{
    let (numbers, mut factors) = (elements.count / 2, Vec::<[T; 2]>::new());
    if output.is_null() && numbers > 0 {
        return Err(Error::Invalid("the output's address"));
    }
    factors.try_reserve_exact(numbers * communicator.size()).map_err(|_| Error::OutOfMemory)?;
    factors.resize(numbers * communicator.size(), [T::default(); 2]);
    // SAFETY: `factors` has a block for each rank, the caller vouches for `input`, and the call blocks.
    let operands = unsafe { elements.at(input, factors.as_mut_ptr().cast()) }?;
    match collective {
        Collective::AllReduce => communicator.all_gather(operands),
        Collective::ReduceScatter => communicator.all_to_all(operands),
    }?;
    let (products, others) = factors.split_at_mut(numbers);
    for (index, &[c, d]) in others.iter().enumerate() {
        let [a, b] = products[index % numbers];
        products[index % numbers] = [a * c - b * d, a * d + b * c];
    }
    // SAFETY: the caller's promise is that `output` has room for one block.
    unsafe { ptr::copy_nonoverlapping(products.as_ptr().cast(), output, size_of_val(products)) };
    Ok(())
}

//! Loading and launching the kernels of `kernels.cu`.

use std::ffi::CStr;
use std::ptr::null_mut;

use super::device::Context;
use super::ffi::Handle;
use super::{Address, Result, Stream};
use crate::kernel::{DataType, Reduction};

/// The most inputs of one fold.
pub const MAX_INPUTS: usize = 32;

const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");

const THREADS_PER_BLOCK: usize = 256;
const BYTES_PER_THREAD: usize = 16;
/// Enough to fill any GPU. The threads stride over the rest.
const MAX_BLOCKS: usize = 2048;

/// The one argument of every kernel, as `kernels.cu` declares it.
#[repr(C)]
struct Job {
    into: Address,
    inputs: [Address; MAX_INPUTS],
    bytes: u64,
    input_count: u32,
    reduction: u32,
    divisor: u32,
    is_signed: u32,
}

pub(super) struct Kernels {
    copy: Handle,
    /// By the logarithm of their size.
    integers: [Handle; 4],
    f16: Handle,
    bf16: Handle,
    f32: Handle,
    f64: Handle,
}

impl Kernels {
    pub fn load(context: &Context) -> Result<Self> {
        const ACTION: &str = "load the kernels, which need a GPU of compute capability 7.0 or more";
        let mut module = null_mut();
        // SAFETY: the text ends with a zero, and the call writes only to a local.
        context.call(ACTION, |cuda| unsafe {
            (cuda.cuModuleLoadData)(&mut module, PTX.as_ptr().cast())
        })?;
        // Even a driver that loads lazily loads a kernel when it is looked up.
        let find = |name: &CStr| {
            let mut function = null_mut();
            // SAFETY: the module is never unloaded, and the call writes only to a local.
            let found = context.call(ACTION, |cuda| unsafe {
                (cuda.cuModuleGetFunction)(&mut function, module, name.as_ptr())
            });
            found.map(|()| Handle(function))
        };
        Ok(Self {
            copy: find(c"copy")?,
            integers: [find(c"fold_8")?, find(c"fold_16")?, find(c"fold_32")?, find(c"fold_64")?],
            f16: find(c"fold_f16")?,
            bf16: find(c"fold_bf16")?,
            f32: find(c"fold_f32")?,
            f64: find(c"fold_f64")?,
        })
    }
}

impl Job {
    fn new(into: Address, inputs: &[Address], bytes: usize) -> Self {
        let (mut all, bytes, input_count) = ([0; MAX_INPUTS], bytes as u64, inputs.len() as u32);
        all[..inputs.len()].copy_from_slice(inputs);
        Self { into, inputs: all, bytes, input_count, reduction: 0, divisor: 1, is_signed: 0 }
    }
}

impl Stream {
    /// Queues a copy, at any alignment.
    ///
    /// # Safety
    /// This device can reach `bytes` bytes at both addresses until the stream has passed here, and
    /// they do not overlap.
    pub unsafe fn copy(&self, into: Address, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller keeps both ranges reachable and apart, and the kernel touches no more.
        unsafe { self.launch(self.device().kernels().copy, Job::new(into, &[from], bytes)) }
    }

    /// Whether [`fold`](Self::fold) has a kernel for a type that the host can reduce.
    pub fn can_fold(data_type: DataType) -> bool {
        !matches!(data_type, DataType::I128 | DataType::F8E4M3 | DataType::F8E5M2)
    }

    /// Queues what [`Reducer::fold`](crate::kernel::Reducer::fold) does, with the same bits. An
    /// average of floats divides by `divisor`, and one of integers is the mean of the inputs.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy), except that `into` may equal an input. The addresses and
    /// `bytes` are multiples of the type's size.
    ///
    /// # Panics
    /// Unless there are 1 to [`MAX_INPUTS`] inputs, the reduction applies to the type, and there is
    /// [a kernel](Self::can_fold) for that.
    pub unsafe fn fold(
        &self,
        (into, inputs, bytes): (Address, &[Address], usize),
        (data_type, reduction): (DataType, Reduction),
        divisor: u32,
    ) -> Result<()> {
        use DataType::*;
        assert!(!inputs.is_empty() && reduction.applies_to(data_type) && Self::can_fold(data_type));
        let kernels = self.device().kernels();
        let kernel = match data_type {
            F16 => kernels.f16,
            Bf16 => kernels.bf16,
            F32 => kernels.f32,
            F64 => kernels.f64,
            integer => kernels.integers[integer.size().ilog2() as usize],
        };
        let job = Job {
            reduction: reduction as u32,
            divisor: if reduction == Reduction::Average { divisor } else { 1 },
            is_signed: matches!(data_type, I8 | I16 | I32 | I64).into(),
            ..Job::new(into, inputs, bytes)
        };
        // SAFETY: the caller keeps the ranges reachable and aligned, and the kernel is for this
        // type.
        unsafe { self.launch(kernel, job) }
    }

    /// # Safety
    /// The job's memory is as the kernel needs it.
    unsafe fn launch(&self, kernel: Handle, mut job: Job) -> Result<()> {
        if job.bytes == 0 {
            return Ok(());
        }
        let blocks = (job.bytes as usize).div_ceil(THREADS_PER_BLOCK * BYTES_PER_THREAD);
        let (blocks, threads) = (blocks.min(MAX_BLOCKS) as u32, THREADS_PER_BLOCK as u32);
        let (mut arguments, stream) = ([(&raw mut job).cast()], self.handle());
        // SAFETY: every kernel takes one `Job`, which the driver copies before it returns.
        self.device().call("launch a kernel", |cuda| unsafe {
            let (all, extra) = (arguments.as_mut_ptr(), null_mut());
            (cuda.cuLaunchKernel)(kernel.0, blocks, 1, 1, threads, 1, 1, 0, stream, all, extra)
        })
    }
}

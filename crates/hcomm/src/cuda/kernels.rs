//! Loading and launching the kernels of `kernels.cu`.

use std::ffi::CStr;
use std::ptr::null_mut;

use super::device::Context;
use super::ffi::Handle;
use super::{Address, Result, Stream};
use crate::kernel::{DataType, Reduction};

/// The most inputs of one fold, and the most outputs.
pub const MAX_INPUTS: usize = 32;

const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");

const THREADS_PER_BLOCK: usize = 256;
const BYTES_PER_THREAD: usize = 16;
/// Enough to fill any GPU. The threads stride over the rest.
const MAX_BLOCKS: usize = 2048;

/// The one argument of every kernel, as `kernels.cu` declares it.
#[repr(C)]
struct Job {
    outputs: [Address; MAX_INPUTS],
    inputs: [Address; MAX_INPUTS],
    bytes: u64,
    guard: Address,
    output_count: u32,
    input_count: u32,
    reduction: u32,
    divisor: u32,
    is_signed: u32,
}

/// The work of one kernel: each of the `outputs` gets the fold of the `inputs`.
pub struct Fold<'a> {
    /// At most [`MAX_INPUTS`].
    pub outputs: &'a [Address],
    /// From 1 to [`MAX_INPUTS`].
    pub inputs: &'a [Address],
    /// The length of each.
    pub bytes: usize,
    /// With what an average of floats is divided by. Without one, the one input is copied.
    pub reduction: Option<(DataType, Reduction, u32)>,
    /// A word from [`Stream::set_guard`]. Unless that is zero, the kernel touches nothing else.
    pub guard: Option<Address>,
}

pub(super) struct Kernels {
    set_guard: Handle,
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
            set_guard: find(c"set_guard")?,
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
    fn new(outputs: &[Address], inputs: &[Address], bytes: usize) -> Self {
        let padded = |given: &[Address]| {
            let mut all = [0; MAX_INPUTS];
            all[..given.len()].copy_from_slice(given);
            all
        };
        Self {
            outputs: padded(outputs),
            inputs: padded(inputs),
            bytes: bytes as u64,
            guard: 0,
            output_count: outputs.len() as u32,
            input_count: inputs.len() as u32,
            reduction: 0,
            divisor: 1,
            is_signed: 0,
        }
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
        unsafe { self.launch(self.device().kernels().copy, Job::new(&[into], &[from], bytes)) }
    }

    /// Queues setting the word `mark` to 1, and only then copying the word `stop` to `guard`. So a
    /// host that sets `stop` and then finds no mark knows that the guard will be set.
    ///
    /// # Safety
    /// This device can reach all three until the stream has passed here.
    pub unsafe fn set_guard(&self, guard: Address, (mark, stop): (Address, Address)) -> Result<()> {
        let job = Job::new(&[guard, mark], &[stop], size_of::<u32>());
        // SAFETY: the caller keeps the words reachable, and the kernel touches no more.
        unsafe { self.launch(self.device().kernels().set_guard, job) }
    }

    /// Whether [`fold`](Self::fold) has a kernel for a type that the host can reduce.
    pub fn can_fold(data_type: DataType) -> bool {
        !matches!(data_type, DataType::I128 | DataType::F8E4M3 | DataType::F8E5M2)
    }

    /// Queues what [`Reducer::fold`](crate::kernel::Reducer::fold) does, with the same bits. An
    /// average of integers is the mean of the inputs.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy), except that an output may equal an input. In a reduction, the
    /// addresses and `bytes` are multiples of the type's size.
    ///
    /// # Panics
    /// Unless the numbers of inputs and outputs are allowed, the reduction applies to the type, and
    /// there is [a kernel](Self::can_fold) for that.
    pub unsafe fn fold(
        &self,
        Fold { outputs, inputs, bytes, reduction, guard }: Fold<'_>,
    ) -> Result<()> {
        use DataType::*;
        let job = Job { guard: guard.unwrap_or(0), ..Job::new(outputs, inputs, bytes) };
        let kernels = self.device().kernels();
        let Some((data_type, reduction, divisor)) = reduction else {
            assert_eq!(inputs.len(), 1);
            // SAFETY: the caller keeps the ranges reachable.
            return unsafe { self.launch(kernels.copy, job) };
        };
        assert!(!inputs.is_empty() && reduction.applies_to(data_type) && Self::can_fold(data_type));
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
            ..job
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

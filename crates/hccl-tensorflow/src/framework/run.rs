//! One execution of a kernel.

use std::ffi::c_int;
use std::ptr::null_mut;

use super::c_api::{Context, Done, api};
use super::status::{Status, checked};
use super::tensor::{Tensor, data_type};
use crate::error::{Error, Result};

/// TensorFlow aborts the process for a shape with more.
const MOST_AXES: usize = 254;

/// TensorFlow keeps the context alive, and the op unfinished, until [`finish`](Self::finish).
#[must_use]
pub struct Run {
    pub(super) context: *mut Context,
    pub(super) done: *mut Done,
}

// SAFETY: an asynchronous kernel may use its context, and end, on any thread.
unsafe impl Send for Run {}

impl Run {
    /// The instance of the innermost loop, and its iteration. Both are 0 outside loops.
    pub fn frame_and_iteration(&self) -> (u64, u64) {
        // SAFETY: the context is alive.
        unsafe { ((api().TF_GetFrameId)(self.context), (api().TF_GetIterId)(self.context) as u64) }
    }

    pub fn outputs(&self) -> usize {
        // SAFETY: the context is alive.
        unsafe { (api().TF_NumOutputs)(self.context) as usize }
    }

    pub fn input(&self, index: usize) -> Result<Tensor> {
        let (get, mut raw) = (api().TF_GetInput, null_mut());
        // SAFETY: the context is alive, and checks the index.
        checked(|status| unsafe { get(self.context, index as c_int, &mut raw, status) })?;
        // SAFETY: it has succeeded, so the tensor is ours.
        unsafe { Tensor::adopt(raw) }
    }

    /// `index` is below [`outputs`](Self::outputs).
    pub fn output_type(&self, index: usize) -> Result<hccl::DataType> {
        // SAFETY: the context is alive, and checks the index.
        data_type(unsafe { (api().TF_ExpectedOutputDataType)(self.context, index as c_int) })
    }

    fn allocate(&self, index: c_int, shape: &[usize], reusable: &[c_int]) -> Result<Tensor> {
        let element = self.output_type(index as usize)?;
        let multiply = |bytes: i64, &len: &usize| bytes.checked_mul(len.max(1).try_into().ok()?);
        if shape.len() > MOST_AXES || shape.iter().try_fold(element.size() as _, multiply).is_none()
        {
            let message = format!("no tensor can have the shape {shape:?}; check the arguments");
            return Err(Error::invalid(message));
        }
        // SAFETY: each list comes with its length, and each of the shape's fits an `i64`.
        let raw = checked(|status| unsafe {
            (api().TF_ForwardInputOrAllocateOutput)(
                self.context,
                reusable.as_ptr(),
                reusable.len() as c_int,
                index,
                shape.as_ptr().cast(),
                shape.len() as c_int,
                null_mut(),
                status,
            )
        })?;
        // SAFETY: it has succeeded, so the tensor is ours.
        unsafe { Tensor::adopt(raw) }
    }

    /// Lets the ops go on that wait for this one. It may run them here and now.
    pub fn finish(self, result: Result<()>) {
        if let Err(error) = result {
            let status = Status::of(&error);
            // SAFETY: both are alive.
            unsafe { (api().TF_OpKernelContext_Failure)(self.context, status.0) };
        }
        // SAFETY: this is the one call, since it consumes the run.
        unsafe { (api().TF_RunAsyncOpKernelDoneCallback)(self.done) };
    }
}

/// One of a run's outputs, and the inputs that belong to it.
pub struct Port<'a> {
    pub run: &'a Run,
    pub first_input: usize,
    pub output: usize,
}

impl Port<'_> {
    pub fn input(&self, index: usize) -> Result<Tensor> {
        self.run.input(self.first_input + index)
    }

    pub fn output(&self, shape: &[usize]) -> Result<Tensor> {
        self.run.allocate(self.output as c_int, shape, &[])
    }

    /// The output takes over the input's memory if nothing else holds that.
    pub fn output_like_input(&self) -> Result<Tensor> {
        let shape = self.input(0)?.shape();
        self.run.allocate(self.output as c_int, &shape, &[self.first_input as c_int])
    }

    /// Makes the input the output.
    pub fn pass_on(&self) -> Result<Tensor> {
        let (set, input) = (api().TF_SetOutput, self.input(0)?);
        // SAFETY: the context and the tensor are alive, and it checks the index.
        checked(|status| unsafe {
            set(self.run.context, self.output as c_int, input.raw, status)
        })?;
        Ok(input)
    }
}

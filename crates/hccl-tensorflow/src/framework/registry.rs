//! Telling TensorFlow of an op, and the functions that it then calls.

use std::ffi::{CStr, c_int, c_void};

use super::c_api::{self, Construction, Context, Done, Infer, Shapes, api};
use super::status::{Status, checked};
use super::{Attributes, Run};
use crate::error::Result;

/// An op's interface, in the notation of TensorFlow's `REGISTER_OP`.
pub struct Definition {
    pub name: &'static CStr,
    pub inputs: &'static [&'static CStr],
    pub output: Option<&'static CStr>,
    pub attributes: &'static [&'static CStr],
    /// Whether each output has the shape of its input. Other shapes depend on attributes, which a
    /// shape function in C cannot read, so Python sets them.
    pub keeps_shapes: bool,
}

/// Begins a run's work, and sees to its end.
pub type Start = Box<dyn FnOnce(Run)>;

/// What runs one node.
pub trait Kernel: Send + Sync + Sized {
    fn new(attributes: &Attributes) -> Result<Self>;

    /// Checks the inputs and allocates the outputs. Starting is a step apart, since the kernel may
    /// be deleted as soon as its run has finished.
    fn prepare(&self, run: &Run) -> Result<Start>;
}

/// Registers a stateful op with an asynchronous kernel for the CPU. TensorFlow would merge stateless
/// ones that look alike, and drop or reorder others.
///
/// TensorFlow aborts the process if the name is taken.
pub fn define<K: Kernel>(op: &Definition) -> Result<()> {
    let (api, name) = (api(), op.name.as_ptr());
    let infer: Infer =
        if op.keeps_shapes { keep_shapes } else { api.TF_ShapeInferenceContextSetUnknownShape };
    // SAFETY: the strings are static, and the builder lives until the registration consumes it.
    checked(|status| unsafe {
        let builder = (api.TF_NewOpDefinitionBuilder)(name);
        for (add, texts) in [
            (api.TF_OpDefinitionBuilderAddInput, op.inputs),
            (api.TF_OpDefinitionBuilderAddOutput, op.output.as_slice()),
            (api.TF_OpDefinitionBuilderAddAttr, op.attributes),
        ] {
            texts.iter().for_each(|text| add(builder, text.as_ptr()));
        }
        (api.TF_OpDefinitionBuilderSetIsStateful)(builder, true);
        (api.TF_OpDefinitionBuilderSetShapeInferenceFunction)(builder, infer);
        (api.TF_RegisterOpDefinition)(builder, status);
    })?;
    // SAFETY: likewise, and the three functions agree on the kernel's type.
    checked(|status| unsafe {
        let new = api.TF_NewAsyncKernelBuilder;
        let builder = new(name, c"CPU".as_ptr(), create::<K>, compute::<K>, delete::<K>);
        (api.TF_RegisterKernelBuilder)(name, builder, status);
    })
}

unsafe extern "C" fn keep_shapes(shapes: *mut Shapes, status: *mut c_api::Status) {
    let api = api();
    // SAFETY: TensorFlow passes a live context and status, and checks each index.
    unsafe {
        let shape = (api.TF_NewShapeHandle)();
        for index in 0..(api.TF_ShapeInferenceContextNumInputs)(shapes) as c_int {
            (api.TF_ShapeInferenceContextGetInput)(shapes, index, shape, status);
            (api.TF_ShapeInferenceContextSetOutput)(shapes, index, shape, status);
        }
        (api.TF_DeleteShapeHandle)(shape);
    }
}

unsafe extern "C" fn create<K: Kernel>(construction: *mut Construction) -> *mut c_void {
    match K::new(&Attributes(construction)) {
        Ok(kernel) => Box::into_raw(Box::new(kernel)).cast(),
        Err(error) => {
            let status = Status::of(&error);
            // SAFETY: both are alive.
            unsafe { (api().TF_OpKernelConstruction_Failure)(construction, status.0) };
            std::ptr::null_mut()
        }
    }
}

unsafe extern "C" fn compute<K: Kernel>(
    kernel: *mut c_void,
    context: *mut Context,
    done: *mut Done,
) {
    let run = Run { context, done };
    // SAFETY: TensorFlow runs only what `create` has made, and keeps it while a run is unfinished.
    match unsafe { &*kernel.cast::<K>() }.prepare(&run) {
        Ok(start) => start(run),
        Err(error) => run.finish(Err(error)),
    }
}

unsafe extern "C" fn delete<K: Kernel>(kernel: *mut c_void) {
    if !kernel.is_null() {
        // SAFETY: `create` has made it, and TensorFlow has finished with it.
        drop(unsafe { Box::from_raw(kernel.cast::<K>()) });
    }
}

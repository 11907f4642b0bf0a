//! TensorFlow's C functions, as `tensorflow/c/{kernels,ops,tf_status,tf_tensor}.h` declare them.

#![allow(non_snake_case)]

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

use libloading::Library;

use crate::error::{Code, Error, Result};

/// By this name the loader finds the copy that Python has imported.
const LIBRARY: &str = "libtensorflow_framework.so.2";

macro_rules! opaque {
    ($($name:ident),*) => {$(
        #[repr(C)]
        pub struct $name([u8; 0]);
    )*};
}

opaque!(Construction, Context, Done, KernelBuilder, OpBuilder, Shape, Shapes, Status, Tensor);

#[repr(C)]
pub struct StringView {
    pub data: *const c_char,
    pub len: usize,
}

pub type Create = unsafe extern "C" fn(*mut Construction) -> *mut c_void;
pub type Compute = unsafe extern "C" fn(*mut c_void, *mut Context, *mut Done);
pub type Delete = unsafe extern "C" fn(*mut c_void);
pub type Infer = unsafe extern "C" fn(*mut Shapes, *mut Status);
type Name = *const c_char;

macro_rules! functions {
    ($(fn $name:ident($($parameter:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($parameter),*) $(-> $result)?,)*
            _library: Library,
        }

        fn resolve() -> Result<Api, libloading::Error> {
            // SAFETY: TensorFlow's initializers are sound to run, and each type is its header's.
            unsafe {
                let library = Library::new(LIBRARY)?;
                Ok(Api {
                    $($name: *library.get(stringify!($name).as_bytes())?,)*
                    _library: library,
                })
            }
        }
    };
}

functions! {
    fn TF_NewStatus() -> *mut Status;
    fn TF_DeleteStatus(*mut Status);
    fn TF_SetStatus(*mut Status, c_int, *const c_char);
    fn TF_GetCode(*const Status) -> c_int;
    fn TF_Message(*const Status) -> *const c_char;

    fn TF_NewOpDefinitionBuilder(Name) -> *mut OpBuilder;
    fn TF_OpDefinitionBuilderAddAttr(*mut OpBuilder, Name);
    fn TF_OpDefinitionBuilderAddInput(*mut OpBuilder, Name);
    fn TF_OpDefinitionBuilderAddOutput(*mut OpBuilder, Name);
    fn TF_OpDefinitionBuilderSetIsStateful(*mut OpBuilder, bool);
    fn TF_OpDefinitionBuilderSetShapeInferenceFunction(*mut OpBuilder, Infer);
    fn TF_RegisterOpDefinition(*mut OpBuilder, *mut Status);
    fn TF_NewAsyncKernelBuilder(Name, Name, Create, Compute, Delete) -> *mut KernelBuilder;
    fn TF_RegisterKernelBuilder(Name, *mut KernelBuilder, *mut Status);

    fn TF_NewShapeHandle() -> *mut Shape;
    fn TF_DeleteShapeHandle(*mut Shape);
    fn TF_ShapeInferenceContextNumInputs(*mut Shapes) -> i64;
    fn TF_ShapeInferenceContextGetInput(*mut Shapes, c_int, *mut Shape, *mut Status);
    fn TF_ShapeInferenceContextSetOutput(*mut Shapes, c_int, *mut Shape, *mut Status);
    fn TF_ShapeInferenceContextSetUnknownShape(*mut Shapes, *mut Status);

    fn TF_OpKernelConstruction_GetName(*mut Construction) -> StringView;
    fn TF_OpKernelConstruction_HasAttr(*mut Construction, Name, *mut Status) -> bool;
    fn TF_OpKernelConstruction_GetAttrSize(*mut Construction, Name, *mut i32, *mut i32, *mut Status);
    fn TF_OpKernelConstruction_GetAttrInt64(*mut Construction, Name, *mut i64, *mut Status);
    fn TF_OpKernelConstruction_GetAttrInt64List(*mut Construction, Name, *mut i64, c_int, *mut Status);
    fn TF_OpKernelConstruction_GetAttrString(*mut Construction, Name, *mut c_char, usize, *mut Status);
    fn TF_OpKernelConstruction_Failure(*mut Construction, *mut Status);

    fn TF_GetFrameId(*mut Context) -> u64;
    fn TF_GetIterId(*mut Context) -> i64;
    fn TF_NumOutputs(*mut Context) -> c_int;
    fn TF_GetInput(*mut Context, c_int, *mut *mut Tensor, *mut Status);
    fn TF_SetOutput(*mut Context, c_int, *const Tensor, *mut Status);
    fn TF_ExpectedOutputDataType(*mut Context, c_int) -> c_int;
    fn TF_ForwardInputOrAllocateOutput(
        *mut Context, *const c_int, c_int, c_int, *const i64, c_int, *mut c_int, *mut Status
    ) -> *mut Tensor;
    fn TF_OpKernelContext_Failure(*mut Context, *mut Status);
    fn TF_RunAsyncOpKernelDoneCallback(*mut Done);

    fn TF_DeleteTensor(*mut Tensor);
    fn TF_TensorType(*const Tensor) -> c_int;
    fn TF_NumDims(*const Tensor) -> c_int;
    fn TF_Dim(*const Tensor, c_int) -> i64;
    fn TF_TensorByteSize(*const Tensor) -> usize;
    fn TF_TensorData(*const Tensor) -> *mut c_void;
}

static API: OnceLock<Api> = OnceLock::new();

pub fn load() -> Result<()> {
    let api = resolve().map_err(|error| {
        let message = format!("cannot use {LIBRARY}: {error}; import a recent TensorFlow 2 first");
        Error::new(Code::FailedPrecondition, message)
    })?;
    API.get_or_init(|| api);
    Ok(())
}

pub fn api() -> &'static Api {
    API.get().expect("TensorFlow calls only the ops that were registered after loading it")
}

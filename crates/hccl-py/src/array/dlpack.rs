//! Arrays with DLPack, in version 1 or from before versions.

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::slice;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCapsule, PyType};
use pyo3::{ffi, intern};

use super::element::{Element, Kind};
use super::{Access, Array, Export, Owner, Shape, pytorch};

const MAJOR_VERSION: u32 = 1;
/// The CPU, and the pinned host memory of CUDA and of ROCm.
const HOST_DEVICES: [i32; 3] = [1, 3, 11];
/// Read-only, or a copy that it would be useless to write.
const UNWRITABLE: u64 = 0b11;

/// `DLTensor`.
#[repr(C)]
struct Description {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    dimensions: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
pub(super) struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    description: Description,
}

/// `DLManagedTensor`.
#[repr(C)]
pub(super) struct Unversioned {
    description: Description,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

/// The start of `DLPackExchangeAPI`, which exports a tensor without running any Python code.
#[repr(C)]
pub(super) struct Exchange {
    version: [u32; 2],
    previous: *const c_void,
    allocate: *const c_void,
    export: unsafe extern "C" fn(*mut ffi::PyObject, *mut *mut Versioned) -> c_int,
    import: *const c_void,
    describe: Option<unsafe extern "C" fn(*mut ffi::PyObject, *mut Description) -> c_int>,
}

/// A tensor that is ours to delete.
pub(super) enum Tensor {
    Versioned(NonNull<Versioned>),
    Unversioned(NonNull<Unversioned>),
}

/// `None` if `object` lacks the protocol. Before version 1 nothing says whether a tensor may be
/// written, so it is `assumed`.
pub(super) fn borrow(object: &Bound<'_, PyAny>, assumed: Access) -> Option<PyResult<Array>> {
    let tensor = match exchange_of(&object.get_type()) {
        Some(exchange) => Tensor::exchanged(exchange, object),
        None => Tensor::asked_of(&object.getattr(intern!(object.py(), "__dlpack__")).ok()?),
    };
    Some(tensor.and_then(|tensor| {
        let export = tensor.describe(assumed)?;
        pytorch::check(object, &export)?;
        Ok(Array { export, owner: Owner::Tensor(tensor) })
    }))
}

pub(super) fn exchange_of(class: &Bound<'_, PyType>) -> Option<&'static Exchange> {
    let capsule = class.getattr(intern!(class.py(), "__dlpack_c_exchange_api__"));
    let capsule = capsule.ok()?.cast_into::<PyCapsule>().ok()?;
    let table = capsule.pointer_checked(Some(c"dlpack_exchange_api")).ok()?;
    // SAFETY: every version of the table starts with its number, and lives as long as the process.
    unsafe { (table.cast::<u32>().read() == MAJOR_VERSION).then(|| table.cast().as_ref()) }
}

// SAFETY: the table never changes, and nothing here follows its other pointers.
unsafe impl Sync for Exchange {}

impl Exchange {
    /// What `object` is now. Only a reference to it keeps its memory.
    ///
    /// # Safety
    /// The table is that of the object's class.
    #[inline]
    pub(super) unsafe fn view(&self, object: &Bound<'_, PyAny>) -> Option<(Export, Shape)> {
        let mut description = MaybeUninit::uninit();
        // SAFETY: the caller answers for the table, and this thread is attached.
        if unsafe { self.describe?(object.as_ptr(), description.as_mut_ptr()) } != 0 {
            drop(PyErr::take(object.py()));
            return None;
        }
        // SAFETY: it has been filled in, and its lists are valid until Python code runs.
        let description = unsafe { description.assume_init_ref() };
        let shape = description.shape_and_strides().0.iter().map(|&extent| extent as usize);
        Some((description.export(false).ok()?, shape.collect()))
    }
}

impl Tensor {
    fn exchanged(exchange: &Exchange, object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let mut tensor = std::ptr::null_mut();
        // SAFETY: the table is that of the object's own type, and this thread is attached.
        let status = unsafe { (exchange.export)(object.as_ptr(), &mut tensor) };
        let tensor = NonNull::new(tensor).filter(|_| status == 0);
        tensor.map(Self::Versioned).ok_or_else(|| PyErr::fetch(object.py()))
    }

    /// Calls an array's `__dlpack__`.
    fn asked_of(method: &Bound<'_, PyAny>) -> PyResult<Self> {
        let py = method.py();
        let newest = [("max_version", (MAJOR_VERSION, 1))].into_py_dict(py)?;
        let capsule = match method.call((), Some(&newest)) {
            Err(error) if error.is_instance_of::<PyTypeError>(py) => method.call0(),
            outcome => outcome,
        };
        let capsule = capsule?.cast_into::<PyCapsule>()?;
        let take = |name, used: &'static CStr| -> PyResult<_> {
            let pointer = capsule.pointer_checked(Some(name))?;
            // SAFETY: the capsule is valid. The name outlives it, and tells it to delete nothing.
            unsafe { ffi::PyCapsule_SetName(capsule.as_ptr(), used.as_ptr()) };
            Ok(pointer)
        };
        take(c"dltensor_versioned", c"used_dltensor_versioned")
            .map(|it| Self::Versioned(it.cast()))
            .or_else(|_| take(c"dltensor", c"used_dltensor").map(|it| Self::Unversioned(it.cast())))
    }

    pub(super) fn shape(&self) -> Vec<usize> {
        self.description().shape_and_strides().0.iter().map(|&extent| extent as usize).collect()
    }

    /// In bytes, for elements of this `size`.
    pub(super) fn strides(&self, size: usize) -> Vec<isize> {
        let (_, strides) = self.description().shape_and_strides();
        strides.iter().map(|&stride| (stride as isize).wrapping_mul(size as isize)).collect()
    }

    fn description(&self) -> &Description {
        // SAFETY: the tensor is not deleted yet, and `borrow` keeps none of another version.
        unsafe {
            match self {
                Self::Unversioned(it) => &it.as_ref().description,
                Self::Versioned(it) => &it.as_ref().description,
            }
        }
    }

    fn describe(&self, assumed: Access) -> PyResult<Export> {
        let refuse = |message: String| Err(PyTypeError::new_err(message));
        // SAFETY: the tensor is not deleted yet, and every version starts with its number.
        let (tensor, flags) = unsafe {
            match self {
                Self::Unversioned(it) => {
                    (&it.as_ref().description, if assumed == Access::Read { UNWRITABLE } else { 0 })
                }
                Self::Versioned(it) => match it.cast::<u32>().read() {
                    MAJOR_VERSION => (&it.as_ref().description, it.as_ref().flags),
                    other => return refuse(format!("it has DLPack {other}, not {MAJOR_VERSION}")),
                },
            }
        };
        tensor.export(flags & UNWRITABLE != 0)
    }
}

impl Description {
    #[inline]
    fn export(&self, is_read_only: bool) -> PyResult<Export> {
        let refuse = |message: String| Err(PyTypeError::new_err(message));
        if !HOST_DEVICES.contains(&self.device_type) {
            return refuse("it is not in the host's memory; copy it to the CPU".into());
        }
        let Some(element) = self.element() else {
            let Description { type_code, bits, .. } = self;
            return refuse(format!("its {bits}-bit elements have the DLPack type {type_code}"));
        };
        let (shape, strides) = self.shape_and_strides();
        let mut packed = 1_i64;
        let is_contiguous = shape.iter().zip(strides).rev().all(|(&extent, &stride)| {
            let fits = extent == 1 || stride == packed;
            packed = packed.saturating_mul(extent);
            fits
        });
        Ok(Export {
            start: self.data.wrapping_add(self.byte_offset as usize),
            len: shape.iter().fold(1, |len, &extent| len.saturating_mul(extent as usize)),
            element,
            is_contiguous,
            is_read_only,
        })
    }

    fn shape_and_strides(&self) -> (&[i64], &[i64]) {
        let per_dimension = |list: *const i64| match self.dimensions {
            // SAFETY: the shape, and the strides unless they are null, have that many entries.
            1.. if !list.is_null() => unsafe {
                slice::from_raw_parts(list, self.dimensions as usize)
            },
            _ => &[],
        };
        (per_dimension(self.shape), per_dimension(self.strides))
    }

    fn element(&self) -> Option<Element> {
        let kind = match (self.type_code, self.lanes) {
            (0, 1) => Kind::Signed,
            (1, 1) => Kind::Unsigned,
            (2, 1) => Kind::Float,
            (4, 1) => Kind::Brain,
            (5, 1) => Kind::Complex,
            (6, 1) => Kind::Bool,
            (code @ 7..=17, _) => Kind::Minifloat(code),
            _ => return None,
        };
        let bits = usize::from(self.bits) * usize::from(self.lanes);
        Element::of(kind, bits / 8).filter(|_| bits.is_multiple_of(8))
    }
}

impl Drop for Tensor {
    fn drop(&mut self) {
        // SAFETY: it is deleted only here. Every version has its deleter in the same place.
        Python::attach(|_| unsafe {
            match *self {
                Self::Versioned(it) => (*it.as_ptr()).deleter.map(|delete| delete(it.as_ptr())),
                Self::Unversioned(it) => (*it.as_ptr()).deleter.map(|delete| delete(it.as_ptr())),
            }
        });
    }
}

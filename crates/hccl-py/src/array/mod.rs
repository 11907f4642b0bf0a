//! Borrowing the memory of Python's arrays.

mod buffer;
mod dlpack;
mod element;
mod lists;
mod pytorch;
mod staging;
mod strides;
mod template;
mod tensor;

use hccl::{Operands, Stream};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

pub use element::Element;
pub use lists::Lists;
pub use staging::{Sides, deliver, scratch};
pub use template::Template;
pub use tensor::{Shape, Tensor, TensorReader};

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
}

/// Elements in C order, which stay where they are until this is dropped. That may run
/// Python code, so it must not happen under a lock.
struct Array {
    export: Export,
    owner: Owner,
}

/// What an array's exporter says of it.
struct Export {
    start: *mut u8,
    len: usize,
    element: Element,
    is_contiguous: bool,
    is_read_only: bool,
}

enum Owner {
    Buffer(buffer::View),
    Tensor(dlpack::Tensor),
    Staging(Box<staging::Staging>),
}

// SAFETY: the memory belongs to no thread, and its owners attach to Python to let go of it.
unsafe impl Send for Array {}

impl Array {
    /// `name` is the argument's.
    fn borrow(object: &Bound<'_, PyAny>, name: &str, access: Access) -> PyResult<Self> {
        let array = Self::with_any_strides(object, name, access)?;
        if array.is_contiguous() { Ok(array) } else { Err(not_contiguous(name)) }
    }

    /// No call may be given the result unless it [is contiguous](Self::is_contiguous).
    #[inline(always)]
    fn with_any_strides(object: &Bound<'_, PyAny>, name: &str, access: Access) -> PyResult<Self> {
        let array = match buffer::borrow(object) {
            // The buffer protocol lacks some types, such as bfloat16. It would also have told that
            // the array is immutable, as TensorFlow's are.
            Some(Err(refusal)) => {
                Some(dlpack::borrow(object, Access::Read).and_then(Result::ok).ok_or(refusal))
            }
            Some(array) => Some(array),
            None => dlpack::borrow(object, Access::Write),
        };
        let Some(array) = array else {
            return Err(PyTypeError::new_err(format!(
                "{name} is of type {}; pass an array with the buffer protocol or DLPack, or use the \
                 communicator's `pickled` calls",
                object.get_type().name()?
            )));
        };
        let array = array.map_err(|cause| {
            // PyTorch's messages go on with a stack trace.
            let message = cause.value(object.py()).to_string();
            let reason = message.lines().next().unwrap_or_default();
            let error = PyTypeError::new_err(format!("cannot use {name}: {reason}"));
            error.set_cause(object.py(), Some(cause));
            error
        })?;
        if array.export.is_read_only && access == Access::Write {
            let message = format!("{name} is read-only, but the call writes it; pass a copy");
            return Err(PyValueError::new_err(message));
        }
        Ok(array)
    }

    fn is_contiguous(&self) -> bool {
        self.export.len == 0 || self.export.is_contiguous
    }

    fn shape(&self) -> Vec<usize> {
        match &self.owner {
            Owner::Buffer(view) => view.shape(),
            Owner::Tensor(tensor) => tensor.shape(),
            Owner::Staging(staging) => staging.original.shape(),
        }
    }

    fn parts(&self) -> (*mut u8, usize) {
        (self.export.start, self.export.len * self.export.element.scalars())
    }
}

#[cold]
fn not_contiguous(name: &str) -> PyErr {
    PyValueError::new_err(format!("{name} is not contiguous in C order; pass a copy"))
}

/// The arrays of one call, which are of one type.
pub struct Arrays {
    input: Option<Array>,
    output: Option<Array>,
    /// Whether the output is the input too.
    is_in_place: bool,
    pub element: Element,
}

impl Arrays {
    pub const NONE: Self =
        Self { input: None, output: None, is_in_place: false, element: Element::BYTE };

    /// For a call that is in place, or has one array. `access` is all that this rank does to it.
    pub fn one(data: &Bound<'_, PyAny>, access: Access) -> PyResult<Self> {
        Array::borrow(data, "data", access).map(Self::in_place)
    }

    #[inline(always)]
    fn in_place(data: Array) -> Self {
        Self { element: data.export.element, input: None, output: Some(data), is_in_place: true }
    }

    /// For a call that reads `data` and writes `out`.
    pub fn two(data: &Bound<'_, PyAny>, out: &Bound<'_, PyAny>) -> PyResult<Self> {
        let input = Array::borrow(data, "data", Access::Read)?;
        Self::pair(input, Array::borrow(out, "out", Access::Write)?)
    }

    #[inline(always)]
    fn pair(input: Array, output: Array) -> PyResult<Self> {
        let (element, other) = (input.export.element, output.export.element);
        if element != other {
            let message = format!("data holds {element} but out {other}; give both one type");
            return Err(PyTypeError::new_err(message));
        }
        Ok(Self { input: Some(input), output: Some(output), is_in_place: false, element })
    }

    /// For a rank that only contributes to another's output.
    pub fn only_input(data: &Bound<'_, PyAny>) -> PyResult<Self> {
        let input = Array::borrow(data, "data", Access::Read)?;
        Ok(Self {
            element: input.export.element,
            input: Some(input),
            output: None,
            is_in_place: false,
        })
    }

    /// For a rank that only gets a part of another's input.
    pub fn only_output(out: &Bound<'_, PyAny>) -> PyResult<Self> {
        let output = Array::borrow(out, "out", Access::Write)?;
        let element = output.export.element;
        Ok(Self { input: None, output: Some(output), is_in_place: false, element })
    }

    pub fn bytes(&self) -> usize {
        let scalars = [&self.input, &self.output].into_iter().flatten().map(|it| it.parts().1);
        scalars.max().unwrap_or(0) * self.element.scalar.size()
    }

    /// The starts of [`two`](Self::two) arrays of one length, and the bytes of each.
    pub fn for_copy(&self) -> PyResult<(*const u8, *mut u8, usize)> {
        match self.input.as_ref().map(Array::parts).zip(self.output.as_ref().map(Array::parts)) {
            Some(((from, len), (into, room))) if len == room => Ok((from, into, self.bytes())),
            _ => Err(PyValueError::new_err("data and out differ in length; give both one")),
        }
    }

    /// # Safety
    /// This must live until the call has finished, and the call write only what was borrowed for it.
    pub unsafe fn on<'a>(&self, stream: &'a Stream) -> Operands<'a> {
        let parts =
            |it: &Option<Array>| it.as_ref().map_or((std::ptr::null_mut(), 0), Array::parts);
        let ((start, len), output) = (parts(&self.input), parts(&self.output));
        let input = (!self.is_in_place).then_some((start.cast_const(), len));
        // SAFETY: the memory is valid for as long as the caller promises. Python code that uses it
        // meanwhile can spoil only the values, since calls never make references to them.
        unsafe { hccl::internal::raw_parts(input, output, self.element.scalar, Some(stream)) }
    }
}

//! Plain tensors of PyTorch's, borrowed with as few calls as can tell that they are plain.

use hccl::{Operands, Stream};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyType;
use smallvec::SmallVec;

use super::dlpack::{Exchange, exchange_of};
use super::{Element, pytorch};

pub type Shape = SmallVec<[usize; 4]>;

/// It is made from the classes that give no operator another meaning.
pub struct TensorReader {
    classes: Vec<(Py<PyType>, &'static Exchange)>,
}

/// Elements in C order, in the host's memory.
pub struct Tensor {
    pub object: Py<PyAny>,
    pub element: Element,
    pub shape: Shape,
    start: *mut u8,
    len: usize,
}

// SAFETY: the memory belongs to no thread.
unsafe impl Send for Tensor {}

impl FromPyObject<'_, '_> for TensorReader {
    type Error = PyErr;

    fn extract(classes: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let classes = classes.extract::<Vec<Bound<'_, PyType>>>()?.into_iter();
        let with_table = |class| exchange_of(&class).map(|table| (class.unbind(), table));
        Ok(Self { classes: classes.filter_map(with_table).collect() })
    }
}

impl TensorReader {
    #[inline]
    pub fn read(&self, object: &Bound<'_, PyAny>) -> Option<Tensor> {
        let is_its_class = |class: &Py<PyType>| class.as_ptr() == object.get_type_ptr().cast();
        let (_, exchange) = self.classes.iter().find(|(class, _)| is_its_class(class))?;
        // SAFETY: the table is that of the object's class.
        let (export, shape) = unsafe { exchange.view(object) }?;
        let is_negated = object.call_method0(intern!(object.py(), "is_neg")).ok()?;
        let is_plain = export.is_contiguous
            && !export.element.is_complex()
            && !is_negated.is_truthy().ok()?
            && pytorch::has_memory(object, &export).ok()?;
        is_plain.then(|| Tensor {
            object: object.clone().unbind(),
            element: export.element,
            shape,
            start: export.start,
            len: export.len,
        })
    }
}

impl Tensor {
    pub fn bytes(&self) -> usize {
        self.len * self.element.size()
    }

    /// This as a call's output, and as its input too unless that is another of the same type.
    ///
    /// # Safety
    /// Both must live until the call has finished.
    #[inline]
    pub unsafe fn on<'a>(&self, input: Option<&Self>, stream: &'a Stream) -> Operands<'a> {
        let input = input.map(|input| (input.start.cast_const(), input.len));
        let (output, scalar) = ((self.start, self.len), self.element.scalar);
        // SAFETY: a tensor keeps its memory. Python code that uses that meanwhile can spoil only
        // the values, since calls never make references to them.
        unsafe { hccl::internal::raw_parts(input, output, scalar, Some(stream)) }
    }
}

//! Lists of arrays, as blocks at any distances from the lowest.

use hccl::{Blocks, Operands, Stream};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::{Access, Array, Element};

/// The arrays of one call, which are of one type.
pub struct Lists {
    pub inputs: List,
    pub outputs: List,
    pub element: Element,
}

/// Its lengths and distances are in scalars.
pub struct List {
    _arrays: Vec<Array>,
    /// The lowest address, and how far the arrays reach from it.
    start: usize,
    len: usize,
    pub counts: Vec<usize>,
    displacements: Vec<usize>,
}

impl Lists {
    pub fn borrow(inputs: &[Bound<'_, PyAny>], outputs: &[Bound<'_, PyAny>]) -> PyResult<Self> {
        let borrow = |list: &[Bound<'_, PyAny>], name, access| -> PyResult<Vec<_>> {
            list.iter().map(|array| Array::borrow(array, name, access)).collect()
        };
        let inputs = borrow(inputs, "an input", Access::Read)?;
        let outputs = borrow(outputs, "an output", Access::Write)?;
        let mut elements = inputs.iter().chain(&outputs).map(|array| array.export.element);
        let element = elements.next().unwrap_or(Element::BYTE);
        if let Some(other) = elements.find(|&other| other != element) {
            let message = format!("the tensors hold {element} and {other}; give them all one type");
            return Err(PyValueError::new_err(message));
        }
        let size = element.scalar.size();
        Ok(Self { inputs: List::of(inputs, size)?, outputs: List::of(outputs, size)?, element })
    }

    pub fn bytes(&self) -> usize {
        let scalars = |list: &List| list.counts.iter().sum::<usize>();
        scalars(&self.inputs).max(scalars(&self.outputs)) * self.element.scalar.size()
    }

    /// The memory, with the blocks of its input and of its output.
    ///
    /// # Safety
    /// This must live until the call has finished, and the call must keep to those blocks.
    pub unsafe fn on<'a>(&'a self, stream: &'a Stream) -> (Operands<'a>, Blocks<'a>, Blocks<'a>) {
        let Self { inputs, outputs, element } = self;
        let input = (std::ptr::with_exposed_provenance(inputs.start), inputs.len);
        let output = (std::ptr::with_exposed_provenance_mut(outputs.start), outputs.len);
        // SAFETY: each block is an array that lives as long as the caller promises.
        let data =
            unsafe { hccl::internal::raw_parts(Some(input), output, element.scalar, Some(stream)) };
        let blocks = |list: &'a List| Blocks::displaced(&list.counts, &list.displacements);
        (data, blocks(inputs), blocks(outputs))
    }
}

impl List {
    /// `size` is a scalar's.
    fn of(arrays: Vec<Array>, size: usize) -> PyResult<Self> {
        let parts = || arrays.iter().map(Array::parts).map(|(at, n)| (at.expose_provenance(), n));
        let start = parts().filter(|&(_, count)| count > 0).map(|(at, _)| at).min().unwrap_or(0);
        let (mut len, mut counts, mut displacements) = (0, Vec::new(), Vec::new());
        for (address, count) in parts() {
            let distance = if count == 0 { 0 } else { address - start };
            if !distance.is_multiple_of(size) {
                return Err(PyValueError::new_err("a list's arrays are not aligned alike"));
            }
            len = len.max(distance / size + count);
            counts.push(count);
            displacements.push(distance / size);
        }
        Ok(Self { _arrays: arrays, start, len, counts, displacements })
    }
}

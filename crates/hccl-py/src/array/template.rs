//! New arrays for results. They are joined and cut along their first axis, into *rows*.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyString};

use super::{Access, Array};

/// The kind, type and shape of an array that is yet to be made.
pub struct Template<'py> {
    /// Whether it is PyTorch's rather than NumPy's.
    is_tensor: bool,
    dtype: Bound<'py, PyAny>,
    shape: Vec<usize>,
}

impl<'py> Template<'py> {
    /// For an array like `data`, which is NumPy's unless `data` is PyTorch's.
    pub fn of(data: &Bound<'py, PyAny>) -> PyResult<Self> {
        let (py, array) = (data.py(), Array::with_any_strides(data, "data", Access::Read)?);
        let is_tensor = data.hasattr(intern!(py, "is_neg"))?;
        let ndarray = || py.import(intern!(py, "numpy"))?.getattr(intern!(py, "ndarray"));
        let dtype = match is_tensor || data.is_instance(&ndarray()?)? {
            true => data.getattr(intern!(py, "dtype"))?,
            false => PyString::new(py, &array.export.element.to_string()).into_any(),
        };
        Ok(Self { is_tensor, dtype, shape: array.shape() })
    }

    /// With the rows of all `ranks`.
    pub fn joined(self, ranks: usize) -> Self {
        let rows = self.rows().saturating_mul(ranks);
        self.with_rows(rows)
    }

    /// With the rows that each of the `ranks` gets.
    pub fn divided(self, ranks: usize) -> PyResult<Self> {
        match self.rows() {
            rows if rows.is_multiple_of(ranks) => Ok(self.with_rows(rows / ranks)),
            rows => Err(PyValueError::new_err(format!(
                "data has {rows} rows, which {ranks} ranks cannot share equally; reshape it"
            ))),
        }
    }

    /// Refuses `counts` of elements that would cut a row.
    pub fn cut_at(self, counts: &[usize]) -> PyResult<Self> {
        let row = self.row();
        match counts.iter().find(|count| !count.is_multiple_of(row)) {
            None => Ok(self),
            Some(count) => Err(PyValueError::new_err(format!(
                "a count is {count}, but data has rows of {row} elements; count elements in whole \
                 rows, or give out"
            ))),
        }
    }

    /// With the rows that blocks of these `counts` fill.
    pub fn holding(self, counts: &[usize]) -> PyResult<Self> {
        let elements = counts.iter().copied().fold(0, usize::saturating_add);
        let rows = elements.checked_div(self.row()).unwrap_or(0);
        Ok(self.cut_at(counts)?.with_rows(rows))
    }

    /// Its elements are not set.
    pub fn make(self) -> PyResult<Bound<'py, PyAny>> {
        let (py, Self { is_tensor, dtype, shape }) = (self.dtype.py(), self);
        let empty = intern!(py, "empty");
        if is_tensor {
            // The default device may be another.
            let cpu = intern!(py, "cpu").as_any();
            let options = [(intern!(py, "dtype"), &dtype), (intern!(py, "device"), cpu)];
            let torch = py.import(intern!(py, "torch"))?;
            return torch.call_method(empty, (shape,), Some(&options.into_py_dict(py)?));
        }
        py.import(intern!(py, "numpy"))?.call_method1(empty, (shape, &dtype)).map_err(|error| {
            match error.is_instance_of::<PyTypeError>(py) {
                true => PyTypeError::new_err(format!("NumPy has no arrays of {dtype}; give out")),
                false => error,
            }
        })
    }

    /// For another rank, as in `torch.float32 2 3`.
    pub fn to_text(&self) -> PyResult<String> {
        let extents = self.shape.iter().map(|extent| format!(" {extent}"));
        Ok(self.dtype.str()?.to_string() + &String::from_iter(extents))
    }

    /// `None` if [`to_text`](Self::to_text) has not written it.
    pub fn from_text(py: Python<'py>, text: &str) -> PyResult<Option<Self>> {
        let mut words = text.split_whitespace();
        let (Some(name), Ok(shape)) = (words.next(), words.map(str::parse).collect()) else {
            return Ok(None);
        };
        let of_torch = name.strip_prefix("torch.");
        let dtype = match of_torch {
            Some(name) => py.import(intern!(py, "torch"))?.getattr(name)?,
            None => PyString::new(py, name).into_any(),
        };
        Ok(Some(Self { is_tensor: of_torch.is_some(), dtype, shape }))
    }

    /// A scalar is one row.
    fn rows(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    /// The elements of a row.
    fn row(&self) -> usize {
        self.shape.iter().skip(1).copied().fold(1, usize::saturating_mul)
    }

    fn with_rows(self, rows: usize) -> Self {
        let shape = [rows].into_iter().chain(self.shape.into_iter().skip(1)).collect();
        Self { shape, ..self }
    }
}

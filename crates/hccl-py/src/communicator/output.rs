//! Where a call puts its result, and so what it returns.

use pyo3::prelude::*;
use pyo3::{IntoPyObjectExt, intern};

use super::{Answer, Object};
use crate::array::Template;
use crate::request::Request;

pub(super) enum Output<'a, 'py> {
    /// The caller's array, with which the call returns its request.
    Given(Object<'a, 'py>),
    /// What the call returns. It is `None` on a rank that gets no result.
    New(Bound<'py, PyAny>),
}

impl<'a, 'py> Output<'a, 'py> {
    #[inline(always)]
    pub fn or_new(
        out: Option<Object<'a, 'py>>,
        template: impl FnOnce() -> PyResult<Template<'py>>,
    ) -> PyResult<Self> {
        match out {
            Some(out) => Ok(Self::Given(out)),
            None => template()?.make().map(Self::New),
        }
    }

    /// For a rank that gets no result.
    #[inline(always)]
    pub fn or_none(out: Option<Object<'a, 'py>>, py: Python<'py>) -> Self {
        out.map_or_else(|| Self::New(py.None().into_bound(py)), Self::Given)
    }

    #[inline(always)]
    pub fn array(&self) -> Object<'_, 'py> {
        match self {
            Self::Given(array) => array,
            Self::New(array) => array,
        }
    }

    #[inline(always)]
    pub fn answer(self, request: Request, wait: bool) -> Answer<'py> {
        let py = self.array().py();
        match self {
            Self::Given(_) => request.into_bound_py_any(py),
            Self::New(array) if wait => Ok(array),
            Self::New(array) => {
                let both =
                    PyClassInitializer::from(request).add_subclass(ArrayRequest(array.unbind()));
                Bound::new(py, both).map(Bound::into_any)
            }
        }
    }
}

/// The request of a call that makes a new array.
#[pyclass(frozen, extends = Request, module = "hccl")]
pub struct ArrayRequest(Py<PyAny>);

#[pymethods]
impl ArrayRequest {
    /// Waits until the call is over, and returns what it would have with `wait=True`.
    fn result(this: &Bound<'_, Self>) -> PyResult<Py<PyAny>> {
        this.call_method0(intern!(this.py(), "wait"))?;
        Ok(this.get().0.clone_ref(this.py()))
    }
}

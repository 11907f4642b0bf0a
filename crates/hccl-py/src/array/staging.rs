//! Contiguous copies that stand in for strided arrays.

use std::time::Duration;

use hccl::Stream;
use hccl::internal::StreamExt;
use pyo3::exceptions::{PyMemoryError, PyValueError};
use pyo3::prelude::*;

use super::strides::{Direction, Strides};
use super::{Access, Array, Arrays, Export, Owner, not_contiguous};

type Object<'a, 'py> = &'a Bound<'py, PyAny>;

/// What a call does with its arrays on this rank.
#[derive(Clone, Copy)]
pub enum Sides<'a, 'py> {
    /// It has one array, and reads it.
    Reads(Object<'a, 'py>),
    /// It has one array, and overwrites it.
    Fills(Object<'a, 'py>),
    /// It is in place.
    Updates(Object<'a, 'py>),
    Both(Object<'a, 'py>, Object<'a, 'py>),
    OnlyInput(Object<'a, 'py>),
    OnlyOutput(Object<'a, 'py>),
}

impl Sides<'_, '_> {
    /// If the result [is staged](Arrays::is_staged), its call must be queued between
    /// [`pack`](Arrays::pack) and [`unpack`](Arrays::unpack).
    #[inline(always)]
    pub fn borrow(self) -> PyResult<Arrays> {
        let contiguous = match self {
            Self::Reads(data) => Arrays::one(data, Access::Read),
            Self::Fills(data) | Self::Updates(data) => Arrays::one(data, Access::Write),
            Self::Both(data, out) => Arrays::two(data, out),
            Self::OnlyInput(data) => Arrays::only_input(data),
            Self::OnlyOutput(out) => Arrays::only_output(out),
        };
        contiguous.or_else(|_| self.stage())
    }

    /// Any other fault than strides is met again here.
    #[cold]
    fn stage(self) -> PyResult<Arrays> {
        let borrow = |object, name, access, is_read| {
            let array = Array::with_any_strides(object, name, access)?;
            if array.is_contiguous() { Ok(array) } else { array.staged(name, access, is_read) }
        };
        let input = |data| borrow(data, "data", Access::Read, true);
        let output = |out| borrow(out, "out", Access::Write, false);
        match self {
            Self::Reads(data) => input(data).map(Arrays::in_place),
            Self::Fills(data) => borrow(data, "data", Access::Write, false).map(Arrays::in_place),
            Self::Updates(data) => borrow(data, "data", Access::Write, true).map(Arrays::in_place),
            Self::Both(data, out) => Arrays::pair(input(data)?, output(out)?),
            Self::OnlyInput(data) => input(data).map(|it| Arrays {
                element: it.export.element,
                input: Some(it),
                ..Arrays::NONE
            }),
            Self::OnlyOutput(out) => output(out).map(|it| Arrays {
                element: it.export.element,
                output: Some(it),
                ..Arrays::NONE
            }),
        }
    }
}

pub(super) struct Staging {
    pub original: Array,
    strides: Strides,
    /// The start of the memory.
    packed: *mut u8,
    _memory: Vec<u64>,
    needs_packing: bool,
    needs_unpacking: bool,
}

/// An empty vector with room for `bytes`.
pub fn scratch(bytes: usize) -> PyResult<Vec<u64>> {
    let mut memory = Vec::new();
    memory.try_reserve_exact(bytes.div_ceil(size_of::<u64>())).map_err(|_| {
        PyMemoryError::new_err(format!("cannot allocate {bytes} bytes for a copy; pass less data"))
    })?;
    Ok(memory)
}

/// Queues a `copy` of a result to the user's array, which is left out after a failure.
///
/// Work that peers depend on must not be, since the failure may be another communicator's.
pub fn deliver(
    stream: &Stream,
    mut copy: impl FnMut(usize) -> bool + Send + 'static,
) -> hccl::Result<()> {
    let earlier = stream.pending();
    stream.compute(move |bytes| earlier.wait_within(Duration::ZERO).is_err() || copy(bytes))
}

impl Array {
    /// Of an array that is not empty.
    fn strides(&self) -> Option<Strides> {
        let (Export { start, len, .. }, size) = (&self.export, self.export.element.size());
        let strides = match &self.owner {
            Owner::Staging(staging) => return Some(staging.strides.clone()),
            _ if self.is_contiguous() => {
                return Some(Strides::new(*start, size, [(*len, size as isize)].into_iter()));
            }
            Owner::Buffer(view) => view.strides()?,
            Owner::Tensor(tensor) => tensor.strides(size),
        };
        Some(Strides::new(*start, size, self.shape().into_iter().zip(strides)))
    }

    fn staged(self, name: &str, access: Access, is_read: bool) -> PyResult<Self> {
        let Export { len, element, .. } = self.export;
        let mut memory = scratch(len.saturating_mul(element.size()))?;
        let strides = self.strides().ok_or_else(|| not_contiguous(name))?;
        let (needs_packing, needs_unpacking) = (is_read, access == Access::Write);
        if needs_unpacking && strides.may_overlap_itself() {
            return Err(PyValueError::new_err(format!(
                "the elements of {name} may overlap, but the call writes them; pass a copy"
            )));
        }
        let (original, packed) = (self, memory.as_mut_ptr().cast());
        let export =
            Export { start: packed, len, element, is_contiguous: true, is_read_only: false };
        let staging =
            Staging { original, strides, packed, _memory: memory, needs_packing, needs_unpacking };
        Ok(Self { export, owner: Owner::Staging(Box::new(staging)) })
    }

    #[inline(always)]
    fn staging(&self) -> Option<&Staging> {
        if let Owner::Staging(staging) = &self.owner { Some(staging) } else { None }
    }
}

impl Staging {
    /// # Safety
    /// This must outlive the result's calls, and be unpacked only if it needs that.
    unsafe fn copier(&self, direction: Direction) -> impl FnMut(usize) -> bool + Send + use<> {
        // SAFETY: `staged` made room for all elements, and checked those that are to be written.
        unsafe { self.strides.copier(self.packed, direction) }
    }
}

impl Arrays {
    #[inline(always)]
    pub fn is_staged(&self) -> bool {
        self.stagings().next().is_some()
    }

    #[inline(always)]
    fn stagings(&self) -> impl Iterator<Item = &Staging> {
        [&self.input, &self.output].into_iter().flatten().filter_map(Array::staging)
    }

    /// For a call that may leave a part of its output as it is.
    pub fn keep_unwritten(&mut self) {
        if let Some(Array { owner: Owner::Staging(staging), .. }) = &mut self.output {
            staging.needs_packing = true;
        }
    }

    /// Has a call that [reads](Sides::Reads) one array take a copy of it, made now, if the call of
    /// `written` may change it.
    pub fn apart_from(mut self, py: Python<'_>, written: &Self) -> PyResult<Self> {
        let span =
            |it: &Self| Some(it.output.as_ref().filter(|it| it.export.len > 0)?.strides()?.span());
        let spans = span(&self).zip(span(written));
        let overlaps = spans.is_some_and(|(a, b)| a.start < b.end && b.start < a.end);
        let Some(mut array) = self.output.take_if(|_| overlaps) else { return Ok(self) };
        if array.staging().is_none() {
            array = array.staged("data", Access::Read, true)?;
        }
        if let Owner::Staging(staging) = &mut array.owner {
            // SAFETY: the copier ends with this block.
            let mut pack = unsafe { staging.copier(Direction::Pack) };
            py.detach(move || pack(usize::MAX));
            staging.needs_packing = false;
        }
        Ok(Self::in_place(array))
    }

    /// Queues filling the copies that the call reads.
    ///
    /// # Safety
    /// This must live until the stream has got past that.
    pub unsafe fn pack(&self, stream: &Stream) -> hccl::Result<()> {
        let mut stagings = self.stagings().filter(|it| it.needs_packing);
        // SAFETY: the caller keeps the staging alive.
        stagings.try_for_each(|it| stream.compute(unsafe { it.copier(Direction::Pack) }))
    }

    /// Queues filling the output from its copy.
    ///
    /// # Safety
    /// As for [`pack`](Self::pack).
    pub unsafe fn unpack(&self, stream: &Stream) -> hccl::Result<()> {
        let mut stagings = self.stagings().filter(|it| it.needs_unpacking);
        // SAFETY: the caller keeps the staging alive, and it needs unpacking.
        stagings.try_for_each(|it| deliver(stream, unsafe { it.copier(Direction::Unpack) }))
    }
}

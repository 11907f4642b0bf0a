//! Typed handles to shareable memory.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use super::element::Element;
use super::error::{Error, Result};
use super::storage::{Access, Storage};

/// A counted handle to memory that peers read in place, and that queued calls can use.
///
/// Clones and [slices](Self::slice) share the memory, which lives until the last handle and the
/// last call on it are gone. The host reaches it through a guard. Taking a guard waits for queued
/// calls, and queueing a call fails while a guard is in its way.
///
/// ```
/// use hccl::{Buffer, Communicator, Reduction};
///
/// let world = Communicator::from_env()?;
/// let weights = Buffer::<f32>::zeroed(1 << 20)?;
/// weights.write()?.fill(0.5);
/// world.all_reduce(&mut weights.write()?, Reduction::Average)?;
/// assert_eq!(weights.read()?[7], 0.5);
/// # Ok::<(), hccl::Error>(())
/// ```
#[derive(Clone, derive_more::Debug)]
#[debug("Buffer[{}; {}]", T::DATA_TYPE, self.len())]
pub struct Buffer<T: Element> {
    storage: Arc<Storage>,
    range: Range<usize>,
    element: PhantomData<T>,
}

impl<T: Element> Buffer<T> {
    /// Allocates `len` zeroes, which take memory as they are used.
    pub fn zeroed(len: usize) -> Result<Self> {
        let storage = Arc::new(Storage::new(len.saturating_mul(size_of::<T>()))?);
        Ok(Self { storage, range: 0..len, element: PhantomData })
    }

    /// Allocates a copy of `elements`.
    pub fn from_slice(elements: &[T]) -> Result<Self> {
        let buffer = Self::zeroed(elements.len())?;
        hcomm::note_use(buffer.as_ptr().cast(), size_of_val(elements));
        buffer.write()?.copy_from_slice(elements);
        Ok(buffer)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// A handle to part of this buffer. Guards and calls on any part count as using the whole.
    pub fn slice(&self, range: Range<usize>) -> Result<Self> {
        Ok(Self { range: part_of(&self.range, range)?, ..self.clone() })
    }

    /// The first element, for [`Operands::raw`](crate::Operands::raw) and foreign code. Access
    /// through it is not guarded.
    pub fn as_ptr(&self) -> *mut T {
        self.storage.as_ptr().cast::<T>().wrapping_add(self.range.start)
    }

    /// Waits for the queued calls that write this buffer, and lends it for reading.
    ///
    /// Fails while a [`WriteGuard`] exists, or if the contents may be spoilt by a failure that
    /// [`Stream::synchronize`](crate::Stream::synchronize) has yet to report.
    ///
    /// A forked child reads what the buffer held at the fork, unless it was being written then.
    pub fn read(&self) -> Result<ReadGuard<'_, T>> {
        self.storage.claim_for_host(Access::Read).map(|()| ReadGuard(self))
    }

    /// As [`read`](Self::read), but waits for all queued calls on this buffer and excludes every
    /// other guard.
    pub fn write(&self) -> Result<WriteGuard<'_, T>> {
        self.storage.claim_for_host(Access::Write).map(|()| WriteGuard(self))
    }

    pub(crate) fn memory(&self) -> Memory<'_> {
        Memory { start: self.as_ptr().cast(), len: self.len(), storage: Some(&self.storage) }
    }
}

/// The `part` of a `whole` range of elements, counted from its start.
pub(crate) fn part_of(whole: &Range<usize>, part: Range<usize>) -> Result<Range<usize>> {
    match (part.start <= part.end, whole.len()) {
        (true, len) if part.end <= len => Ok(whole.start + part.start..whole.start + part.end),
        (_, len) => Err(Error::invalid(format!("range {part:?} is not within {len} elements"))),
    }
}

/// One buffer of a call.
#[derive(Clone, Copy)]
pub(crate) struct Memory<'a> {
    pub start: *mut u8,
    /// In elements. Raw memory is as long as it needs to be.
    pub len: usize,
    /// What a queued call must keep alive and keep the host away from.
    pub storage: Option<&'a Arc<Storage>>,
}

impl Memory<'_> {
    pub const NONE: Self = Self { start: std::ptr::null_mut(), len: 0, storage: None };

    #[inline]
    pub fn raw(start: *mut u8) -> Self {
        Self { start, len: usize::MAX, storage: None }
    }

    pub fn of<T>(elements: *const [T]) -> Self {
        Self { start: elements.cast_mut().cast(), len: elements.len(), storage: None }
    }
}

/// A [`Buffer`]'s elements, which nothing changes while this lives.
#[derive(Debug)]
pub struct ReadGuard<'a, T: Element>(&'a Buffer<T>);

/// A [`Buffer`]'s elements, which nothing else uses while this lives.
#[derive(Debug)]
pub struct WriteGuard<'a, T: Element>(&'a Buffer<T>);

impl<T: Element> Deref for ReadGuard<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: `slice` keeps the range within the allocation, and any bits are an `Element`.
        // `claim_for_host` has waited for queued writers, and keeps new ones out until the guard
        // is dropped. Peers map the memory read-only, and a NIC's grant ends before its call does.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr(), self.0.len()) }
    }
}

impl<T: Element> Deref for WriteGuard<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: as for `ReadGuard`; the only writer is this guard, which `&self` holds still.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr(), self.0.len()) }
    }
}

impl<T: Element> DerefMut for WriteGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `ReadGuard`, and `claim_for_host` has waited for queued readers too.
        unsafe { std::slice::from_raw_parts_mut(self.0.as_ptr(), self.0.len()) }
    }
}

impl<T: Element> Drop for ReadGuard<'_, T> {
    fn drop(&mut self) {
        self.0.storage.release_from_host(Access::Read);
    }
}

impl<T: Element> Drop for WriteGuard<'_, T> {
    fn drop(&mut self) {
        self.0.storage.release_from_host(Access::Write);
    }
}

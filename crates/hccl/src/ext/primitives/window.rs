//! Typed handles to registered memory.

use std::marker::PhantomData;
use std::ops::Range;

use crate::api::Communicator;
use crate::base::{Element, Result, part_of};

/// All or part of a rank's HCCL buffer: `HCCL_BUFFSIZE` megabytes, zero at first, that its peers may
/// read and write.
///
/// They may do so at any time, so it is never lent as a slice. A [`Thread`](super::Thread) copies
/// into it and out of it. It takes memory only as it is used.
#[derive(Clone, derive_more::Debug)]
#[debug("Window[{}; {len}]", T::DATA_TYPE)]
pub struct Window<T: Element> {
    pub(super) communicator: Communicator,
    address: usize,
    len: usize,
    element: PhantomData<T>,
}

impl Communicator {
    /// This rank's window, as elements of any type.
    pub fn window<T: Element>(&self) -> Result<Window<T>> {
        self.window_of(self.rank())
    }

    pub(super) fn window_of<T: Element>(&self, rank: usize) -> Result<Window<T>> {
        let (start, bytes) = self.member.with_state(|state, group| {
            state.channels(group).map(|(channels, members)| channels.window(members[rank]))
        })?;
        let (address, len) = (start.expose_provenance(), bytes / size_of::<T>());
        Ok(Window { communicator: self.clone(), address, len, element: PhantomData })
    }
}

impl<T: Element> Window<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// A handle to part of it.
    pub fn slice(&self, range: Range<usize>) -> Result<Self> {
        let advice = "move the data in pieces, or raise HCCL_BUFFSIZE";
        let range = part_of(&(0..self.len), range).map_err(|error| error.with_note(advice))?;
        let address = self.address + range.start * size_of::<T>();
        Ok(Self { address, len: range.len(), ..self.clone() })
    }

    /// The first element, for [`Span::raw`](super::Span::raw) and foreign code. If the window is on
    /// another server, only threads can follow this address.
    pub fn as_ptr(&self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    /// The same bytes, as elements of another type.
    pub(super) fn cast<U: Element>(&self) -> Window<U> {
        let (communicator, len) = (self.communicator.clone(), self.len * size_of::<T>());
        let len = len / size_of::<U>();
        Window { communicator, address: self.address, len, element: PhantomData }
    }
}

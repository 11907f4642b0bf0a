//! Objects that are found by the addresses they cover.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::failure::{Result, null, require};

/// A run of addresses that is not empty.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Span {
    pub start: usize,
    pub end: usize,
}

impl Span {
    /// The `size` bytes at the argument `name`.
    pub fn new(name: &str, start: *const c_void, size: usize) -> Result<Self> {
        let start = address(name, start)?;
        let fits = (1..=usize::MAX - start).contains(&size);
        require!(fits, "size is {size}; it must be above 0, and fit in the address space");
        Ok(Self { start, end: start + size })
    }

    pub fn len(self) -> usize {
        self.end - self.start
    }

    pub fn holds(self, other: Self) -> bool {
        self.start <= other.start && other.end <= self.end
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.start < other.end && other.start < self.end
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} bytes at {:#x}", self.len(), self.start)
    }
}

/// The address in the argument `name`, which must not be null.
pub fn address(name: &str, pointer: *const c_void) -> Result<usize> {
    if pointer.is_null() { Err(null(name)) } else { Ok(pointer.addr()) }
}

/// One entry of an [`AddressMap`]. It differs from any later one at the same addresses.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Region {
    pub span: Span,
    serial: u64,
}

/// Its spans do not overlap.
pub struct AddressMap<T>(BTreeMap<usize, (Region, T)>);

impl<T> AddressMap<T> {
    pub const fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub fn insert(&mut self, span: Span, object: T) -> Region {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let region = Region { span, serial: SERIALS.fetch_add(1, Ordering::Relaxed) };
        self.0.insert(span.start, (region, object));
        region
    }

    pub fn remove(&mut self, start: usize) -> Option<(Region, T)> {
        self.0.remove(&start)
    }

    pub fn retain(&mut self, keeps: impl Fn(&T) -> bool) {
        self.0.retain(|_, (_, object)| keeps(object));
    }

    pub fn starting_at(&self, start: usize) -> Option<&(Region, T)> {
        self.0.get(&start)
    }

    /// The last entry that has any of `span`.
    pub fn overlapping(&self, span: Span) -> Option<&(Region, T)> {
        let (_, last) = self.0.range(..span.end).next_back()?;
        last.0.span.overlaps(span).then_some(last)
    }

    /// The entry that has all of `span`.
    pub fn holding(&self, span: Span) -> Option<&(Region, T)> {
        self.overlapping(span).filter(|(region, _)| region.span.holds(span))
    }
}

//! What is mapped at each huge page of the reserved addresses. A look-up takes no lock.

use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::sys::mapping::HUGE_PAGE;

/// Linux gives out no higher address unless it is asked to.
const ADDRESSES: usize = 1 << 48;
const PAGES_IN_TABLE: usize = 1 << 14;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Page {
    /// In no reservation.
    Foreign,
    Vacant,
    /// It shows the heap from this offset.
    Mapped(usize),
}

type Table = Box<[AtomicUsize]>;

/// Tables are made as reservations need them. An entry is 0, 1, or an offset plus 2.
#[derive(Default)]
pub(super) struct Reserved(OnceLock<Box<[OnceLock<Table>]>>);

impl Reserved {
    /// Enters the `len` bytes at `start`. `page` is given each page's distance from there.
    pub fn set(&self, start: usize, len: usize, page: impl Fn(usize) -> Page) {
        let tables = self.0.get_or_init(|| defaults(ADDRESSES / HUGE_PAGE / PAGES_IN_TABLE));
        for distance in (0..len).step_by(HUGE_PAGE) {
            let index = (start + distance) / HUGE_PAGE;
            let Some(table) = tables.get(index / PAGES_IN_TABLE) else { return };
            let entry = match page(distance) {
                Page::Foreign => 0,
                Page::Vacant => 1,
                Page::Mapped(offset) => offset + 2,
            };
            table.get_or_init(|| defaults(PAGES_IN_TABLE))[index % PAGES_IN_TABLE]
                .store(entry, Relaxed);
        }
    }

    /// Whether any address was ever reserved.
    #[inline(always)]
    pub fn is_used(&self) -> bool {
        self.0.get().is_some()
    }

    pub fn get(&self, address: usize) -> Page {
        let index = address / HUGE_PAGE;
        let table = self.0.get().and_then(|tables| tables.get(index / PAGES_IN_TABLE)?.get());
        match table.map_or(0, |table| table[index % PAGES_IN_TABLE].load(Relaxed)) {
            0 => Page::Foreign,
            1 => Page::Vacant,
            entry => Page::Mapped(entry - 2),
        }
    }

    /// Where `len` bytes at `address` lie in the heap, if they are one run of it.
    pub fn locate(&self, address: usize, len: usize) -> Option<usize> {
        let Page::Mapped(offset) = self.get(address) else { return None };
        let within = address % HUGE_PAGE;
        let follows = |distance| self.get(address + distance) == Page::Mapped(offset + distance);
        let mut later = (HUGE_PAGE..within.checked_add(len)?).step_by(HUGE_PAGE);
        later.all(follows).then_some(offset + within)
    }

    /// How many of `len` bytes at `address` come before a vacant page.
    pub fn room(&self, address: usize, len: usize) -> usize {
        let mut room = 0;
        while room < len {
            match self.get(address + room) {
                Page::Foreign => break,
                Page::Vacant => return room,
                Page::Mapped(_) => room += HUGE_PAGE - (address + room) % HUGE_PAGE,
            }
        }
        len
    }
}

fn defaults<T: Default>(count: usize) -> Box<[T]> {
    (0..count).map(|_| T::default()).collect()
}

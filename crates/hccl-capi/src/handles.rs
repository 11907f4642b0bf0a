//! Opaque handles. They are numbers, never addresses, so a stale or made-up one is only an error.

use std::ops::Deref;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError, RwLock, RwLockReadGuard};

use hcomm::sys::fork::PerProcess;

use crate::failure::{Code, Failure, Result, null};
use crate::lock;

/// A `void *` to C.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Handle(usize);

impl Handle {
    pub const NULL: Self = Self(0);
}

/// A handle's low bits are the index of its slot.
const PAGE: usize = 256;
const PAGES: usize = 4096;
const SLOTS: usize = PAGE * PAGES;

/// On a cache line of its own, so that threads with different handles share nothing.
#[repr(align(128))]
struct Slot<T>(RwLock<Option<(usize, T)>>);

/// The live objects of one kind. Every call makes a look-up or two, so one is a few instructions.
pub struct Handles<T> {
    kind: &'static str,
    /// The top byte of every handle, so that addresses and other kinds' handles find nothing.
    tag: u8,
    table: PerProcess<Table<T>>,
}

struct Table<T> {
    pages: Box<[Page<T>; PAGES]>,
    ledger: Mutex<Ledger>,
    /// Handles up to this serial number were issued before a fork, or are of other kinds.
    inherited: usize,
}

type Page<T> = OnceLock<Box<[Slot<T>; PAGE]>>;

/// A forked child goes on counting, so none of its handles equals an inherited one.
static ISSUED: AtomicUsize = AtomicUsize::new(0);

#[derive(Default)]
struct Ledger {
    slots_used: usize,
    vacant: Vec<usize>,
}

/// An object, which is not destroyed while this lives.
pub struct Held<'a, T>(RwLockReadGuard<'a, Option<(usize, T)>>);

impl<T> Deref for Held<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0.as_ref().expect("only an occupied slot is held").1
    }
}

impl<T> Handles<T> {
    pub const fn new(kind: &'static str, tag: u8) -> Self {
        let table = PerProcess::new(|| Table {
            pages: Box::new([const { OnceLock::new() }; PAGES]),
            ledger: Mutex::default(),
            inherited: ISSUED.load(Ordering::Relaxed),
        });
        Self { kind, tag, table }
    }

    pub fn insert(&self, object: T) -> Result<Handle> {
        let mut ledger = lock(&self.table.ledger);
        let index = ledger.vacant.pop().unwrap_or(ledger.slots_used);
        let Some(page) = self.table.pages.get(index / PAGE) else {
            let message = format!("{SLOTS} of the kind {} are alive; destroy some", self.kind);
            return Err(Failure::new(Code::MEMORY, message));
        };
        ledger.slots_used = ledger.slots_used.max(index + 1);
        let serial = ISSUED.fetch_add(1, Ordering::Relaxed) + 1;
        let handle = (usize::from(self.tag) << 56) + (serial * SLOTS) % (1 << 56) + index;
        let page = page.get_or_init(|| Box::new([const { Slot(RwLock::new(None)) }; PAGE]));
        *page[index % PAGE].0.write().unwrap_or_else(PoisonError::into_inner) =
            Some((handle, object));
        Ok(Handle(handle))
    }

    #[inline(always)]
    pub fn get(&self, handle: Handle) -> Result<Held<'_, T>> {
        let held = self.slot(handle)?.0.read().unwrap_or_else(PoisonError::into_inner);
        match *held {
            Some((current, _)) if current == handle.0 => Ok(Held(held)),
            _ => Err(self.unknown(handle)),
        }
    }

    /// Ends the handle, once the calls that are using it have returned.
    pub fn remove(&self, handle: Handle) -> Result<T> {
        // First, so that a stale handle does not wait for the users of its slot's new object.
        drop(self.get(handle)?);
        let mut slot = self.slot(handle)?.0.write().unwrap_or_else(PoisonError::into_inner);
        let taken = slot.take_if(|(current, _)| *current == handle.0);
        drop(slot);
        let (_, object) = taken.ok_or_else(|| self.unknown(handle))?;
        lock(&self.table.ledger).vacant.push(handle.0 % SLOTS);
        Ok(object)
    }

    /// The live objects, each held only until the next is asked for.
    pub fn iter(&self) -> impl Iterator<Item = (Handle, Held<'_, T>)> {
        let slots_used = lock(&self.table.ledger).slots_used;
        let slots = self.table.pages.iter().map_while(OnceLock::get).flat_map(|page| page.iter());
        slots.take(slots_used).filter_map(|slot| {
            let held = slot.0.read().unwrap_or_else(PoisonError::into_inner);
            Some((Handle(held.as_ref()?.0), Held(held)))
        })
    }

    #[inline(always)]
    fn slot(&self, handle: Handle) -> Result<&Slot<T>> {
        let index = handle.0 % SLOTS;
        let page = self.table.pages[index / PAGE].get().ok_or_else(|| self.unknown(handle))?;
        Ok(&page[index % PAGE])
    }

    #[cold]
    fn unknown(&self, handle: Handle) -> Failure {
        let kind = self.kind;
        if handle == Handle::NULL {
            return null(&format!("the {kind}"));
        }
        let serial = handle.0 % (1 << 56) / SLOTS;
        if handle.0 >> 56 == usize::from(self.tag) && (1..=self.table.inherited).contains(&serial) {
            let message = format!(
                "this {kind} was made before a fork, and belongs to the parent process; make a new one"
            );
            return Failure::new(Code::HANDLE, message);
        }
        let message = format!("{:#x} is no {kind}: it was destroyed, or never created", handle.0);
        Failure::new(Code::HANDLE, message)
    }
}

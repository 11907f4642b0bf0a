//! Opaque handles. They are numbers, never addresses, so a stale or made-up one is only an error.

use std::ffi::c_void;
use std::sync::LazyLock;

use sharded_slab::{Entry, Slab};

use crate::failure::{Code, Failure, Result, null};

pub type Handle = *mut c_void;

/// The live objects of one kind. A look-up takes no lock, since every call makes one or two.
pub struct Handles<T> {
    kind: &'static str,
    /// Mixed into every key, so that small numbers and other kinds' handles find nothing.
    tag: usize,
    objects: LazyLock<Slab<T>>,
}

impl<T> Handles<T> {
    pub const fn new(kind: &'static str, tag: u8) -> Self {
        let tag = usize::from_ne_bytes([tag; 8]);
        Self { kind, tag, objects: LazyLock::new(Slab::new) }
    }

    pub fn insert(&self, object: T) -> Result<Handle> {
        let full = || Failure::new(Code::MEMORY, format!("no room for another {}", self.kind));
        let key = self.objects.insert(object).ok_or_else(full)?;
        Ok(std::ptr::without_provenance_mut(key ^ self.tag))
    }

    #[inline]
    pub fn get(&self, handle: Handle) -> Result<Entry<'_, T>> {
        self.objects.get(handle.addr() ^ self.tag).ok_or_else(|| self.unknown(handle))
    }

    /// Ends the handle, once the calls that are using it have returned.
    pub fn remove(&self, handle: Handle) -> Result<T> {
        self.objects.take(handle.addr() ^ self.tag).ok_or_else(|| self.unknown(handle))
    }

    #[cold]
    fn unknown(&self, handle: Handle) -> Failure {
        let kind = self.kind;
        if handle.is_null() {
            return null(&format!("the {kind}"));
        }
        let message = format!("{handle:p} is no {kind}: it was destroyed, or never created");
        Failure::new(Code::HANDLE, message)
    }
}

//! Pointer arguments. Only a C caller can make an [`In`] or an [`Out`], so each is null or points
//! to what its header says.

use std::ffi::{c_char, c_void};
use std::ptr::NonNull;

use crate::failure::{Result, invalid, null, require};

/// Checks `bytes` at the argument `name` against the end of their allocation, if the runtime made
/// it.
#[inline]
pub fn check_bounds(name: &str, start: *const c_void, bytes: usize) -> Result {
    hcomm::check_bounds(start.cast(), bytes).map_err(|room| match room {
        0 => invalid(format!(
            "{name}, {start:p}, was freed or unmapped, or lies past the end of its allocation; \
             check the address"
        )),
        _ => invalid(format!(
            "{name} needs {bytes} bytes at {start:p}, but its allocation ends after {room}; \
             check the count"
        )),
    })
}

/// An argument to read. Every bit pattern must be a valid `T`.
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T> In<T> {
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    pub fn get(&self, name: &str) -> Result<&T> {
        // SAFETY: only a C caller makes an `In`, and its header promises an element unless it is
        // null.
        Ok(&unsafe { self.array(name, 1) }?[0])
    }

    /// # Safety
    /// The header promises `len` elements.
    pub unsafe fn array(&self, name: &str, len: usize) -> Result<&[T]> {
        if len == 0 {
            return Ok(&[]);
        }
        let start = self.start_of(name, len)?;
        // SAFETY: the caller vouches for `len` elements, which nobody writes during the call.
        // `start_of` gives a pointer that is aligned and not null.
        Ok(unsafe { std::slice::from_raw_parts(start, len) })
    }

    /// The checked address of `len` elements, for memory that a peer may be writing.
    pub fn start_of(&self, name: &str, len: usize) -> Result<*const T> {
        if self.is_null() {
            return Err(null(name));
        }
        require!(self.0.is_aligned(), "{name} must be aligned to {} bytes", align_of::<T>());
        check_bounds(name, self.0.cast(), len.saturating_mul(size_of::<T>())).map(|()| self.0)
    }
}

impl In<u8> {
    /// A C string's bytes. With its terminator, it must fit in `room`.
    pub fn text(&self, name: &str, room: usize) -> Result<&[u8]> {
        self.get(name)?;
        // SAFETY: the C caller passes a string, and this stops at its terminator or after `room`.
        let len = unsafe { libc::strnlen(self.0.cast::<c_char>(), room) };
        require!(len < room, "{name} has no terminator in its first {room} bytes; shorten it");
        // SAFETY: `strnlen` found that the string has these bytes.
        unsafe { self.array(name, len) }
    }
}

/// An argument to write.
#[repr(transparent)]
pub struct Out<T>(*mut T);

/// An [`Out`] that is not null. Get it before making what would leak if it were.
pub struct Target<T>(NonNull<T>);

impl<T> Out<T> {
    pub fn optional(self) -> Option<Target<T>> {
        NonNull::new(self.0).map(Target)
    }

    pub fn target(self, name: &str) -> Result<Target<T>> {
        self.optional().ok_or_else(|| null(name))
    }

    pub fn set(self, name: &str, value: T) -> Result {
        self.target(name).map(|target| target.set(value))
    }

    /// Stores what `make` returns, which is called only if there is somewhere to store it.
    pub fn set_with(self, name: &str, make: impl FnOnce() -> Result<T>) -> Result {
        let target = self.target(name)?;
        make().map(|value| target.set(value))
    }
}

impl<T> Target<T> {
    pub fn set(&self, value: T) {
        // SAFETY: the C caller gave room for a `T`.
        unsafe { self.0.write_unaligned(value) };
    }

    /// # Safety
    /// The header has the caller put a `T` there.
    pub unsafe fn get(&self) -> T {
        // SAFETY: the caller vouches that the C caller put a `T` there, and it may be unaligned.
        unsafe { self.0.read_unaligned() }
    }

    /// # Safety
    /// The header promises an array of more than `index` elements.
    pub unsafe fn element(&self, index: usize) -> Self {
        // SAFETY: the caller vouches that the array has this element.
        Self(unsafe { self.0.add(index) })
    }
}

//! Bytes by address and length. Unlike a slice, a span promises nothing about their values, so it
//! may cover memory that a peer or a NIC is writing.

use std::marker::PhantomData;
use std::slice;

/// Bytes that can be read. It has the layout of an `iovec`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Span<'a, const IS_WRITABLE: bool = false> {
    start: *mut u8,
    len: usize,
    lifetime: PhantomData<&'a [u8]>,
}

/// Bytes that can also be written.
pub(crate) type SpanMut<'a> = Span<'a, true>;

impl<const IS_WRITABLE: bool> Span<'_, IS_WRITABLE> {
    pub const EMPTY: Self = Self { start: std::ptr::dangling_mut(), len: 0, lifetime: PhantomData };

    /// # Safety
    /// While the span or a copy of it is in use, the bytes are mapped for its kind of access, and
    /// no reference forbids that access.
    pub unsafe fn new(start: *const u8, len: usize) -> Self {
        Self { start: start.cast_mut(), len, lifetime: PhantomData }
    }

    pub fn start(self) -> *mut u8 {
        self.start
    }

    pub fn len(self) -> usize {
        self.len
    }

    /// All but the first `count` bytes, if there are that many.
    pub fn skip(self, count: usize) -> Self {
        let count = count.min(self.len);
        Self { start: self.start.wrapping_add(count), len: self.len - count, ..self }
    }

    /// At most the first `count` bytes.
    pub fn take(self, count: usize) -> Self {
        Self { len: self.len.min(count), ..self }
    }

    /// Moves its first bytes into `targets`, in order, and tells how many they had room for.
    #[cfg(test)]
    pub fn scatter(&mut self, targets: &[SpanMut<'_>]) -> usize {
        let len = self.len;
        targets.iter().for_each(|target| *self = self.skip(target.copy_from(*self)));
        len - self.len
    }
}

impl SpanMut<'_> {
    /// Copies as much as both have room for, and tells how much that was.
    pub fn copy_from<const IS_WRITABLE: bool>(self, source: Span<'_, IS_WRITABLE>) -> usize {
        let len = self.len.min(source.len);
        // SAFETY: the callers of their unsafe constructors keep both mapped, and `len` is within both.
        unsafe { self.start.copy_from(source.start, len) };
        len
    }

    pub fn clear(self) {
        // SAFETY: the caller of its unsafe constructor keeps it writable.
        unsafe { self.start.write_bytes(0, self.len) };
    }

    /// Moves in what is left of `span` and then the `later` ones, and tells how many bytes fitted.
    pub fn gather<'a>(self, span: &mut Span<'a>, later: &mut slice::Iter<'_, Span<'a>>) -> usize {
        let mut len = 0;
        loop {
            let part = self.skip(len).copy_from(*span);
            (len, *span) = (len + part, span.skip(part));
            match (len < self.len).then(|| later.next()).flatten() {
                Some(&next) => *span = next,
                None => return len,
            }
        }
    }
}

impl<'a> From<&'a [u8]> for Span<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self { start: bytes.as_ptr().cast_mut(), len: bytes.len(), lifetime: PhantomData }
    }
}

impl<'a> From<&'a mut [u8]> for SpanMut<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        Self { start: bytes.as_mut_ptr(), len: bytes.len(), lifetime: PhantomData }
    }
}

//! Loading and storing 1 to 15 bytes without masks and without touching their neighbours.
//!
//! Two words of the widest size that fits, one from each end, cover the bytes. Where they overlap,
//! the same elements are computed twice and stored twice.

/// # Safety
/// `src` is readable for `bytes` bytes, at least one.
#[inline(always)]
pub(super) unsafe fn load(src: *const u8, bytes: usize) -> [u64; 2] {
    // SAFETY: the caller vouches for `bytes` bytes, and each arm's word is no longer.
    unsafe {
        match bytes {
            8.. => load_ends::<u64>(src, bytes),
            4.. => load_ends::<u32>(src, bytes),
            2.. => load_ends::<u16>(src, bytes),
            _ => load_ends::<u8>(src, bytes),
        }
    }
}

/// # Safety
/// `dst` is writable for `bytes` bytes, at least one.
#[inline(always)]
pub(super) unsafe fn store([first, last]: [u64; 2], dst: *mut u8, bytes: usize) {
    // SAFETY: the caller vouches for `bytes` bytes, and each arm's word is no longer.
    unsafe {
        match bytes {
            8.. => store_ends(first, last, dst, bytes),
            4.. => store_ends(first as u32, last as u32, dst, bytes),
            2.. => store_ends(first as u16, last as u16, dst, bytes),
            _ => store_ends(first as u8, last as u8, dst, bytes),
        }
    }
}

#[inline(always)]
unsafe fn load_ends<Word: Into<u64>>(src: *const u8, bytes: usize) -> [u64; 2] {
    // SAFETY: `load` picked a word that fits in the readable bytes.
    unsafe {
        let last = src.add(bytes - size_of::<Word>());
        [src.cast::<Word>().read_unaligned().into(), last.cast::<Word>().read_unaligned().into()]
    }
}

#[inline(always)]
unsafe fn store_ends<Word>(first: Word, last: Word, dst: *mut u8, bytes: usize) {
    // SAFETY: `store` picked a word that fits in the writable bytes.
    unsafe {
        dst.add(bytes - size_of::<Word>()).cast::<Word>().write_unaligned(last);
        dst.cast::<Word>().write_unaligned(first);
    }
}

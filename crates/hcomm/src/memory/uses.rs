//! What a call does about each buffer that it is given, which may be any memory.

use std::sync::atomic::Ordering::Relaxed;

use super::heap::Heap;
use crate::sys::mapping::HUGE_PAGE;

/// A shorter use gains nothing from a huge page.
const HUGE_FROM: usize = 16 << 10;

/// A page's word has these flags, and above them its number of uses.
const IS_HUGE: usize = 1;
const WAS_REFUSED: usize = 2;
const ONE_USE: usize = 4;

/// Checks that `len` bytes at `start` do not run past an allocation's end, nor into a vacant part
/// of a reservation. The error is the number of bytes that there are. Other memory passes.
#[inline(always)]
pub fn check_bounds(start: *const u8, len: usize) -> Result<(), usize> {
    let Some(heap) = Heap::existing() else { return Ok(()) };
    let offset = start.addr().wrapping_sub(heap.mapping.start().addr());
    match heap.ends.get_at_start(offset) {
        Some(end) if len <= end.saturating_sub(offset) => Ok(()),
        None if !heap.reserved.is_used() => Ok(()),
        _ => check_anywhere(heap, start.addr(), len),
    }
}

#[inline(never)]
fn check_anywhere(heap: &Heap, address: usize, len: usize) -> Result<(), usize> {
    let offset = address.wrapping_sub(heap.mapping.start().addr());
    let room = match offset < heap.segment.len() {
        true => heap.ends.get(offset).saturating_sub(offset),
        false => heap.reserved.room(address, len),
    };
    if len <= room { Ok(()) } else { Err(room) }
}

/// Says that all `len` bytes at `start` are about to be read or written. The parts of a large
/// allocation that are then mostly in use get huge pages, and the rest stays sparse.
#[inline(always)]
pub fn note_use(start: *const u8, len: usize) {
    if len >= HUGE_FROM {
        prefer_huge_pages(start, len);
    }
}

#[inline(never)]
fn prefer_huge_pages(mut start: *const u8, mut len: usize) {
    let Some(heap) = Heap::existing() else { return };
    let mut is_refused = false;
    while let Some(offset) = heap.locate(start, 1).filter(|_| len > 0) {
        let (page, used) = (offset - offset % HUGE_PAGE, len.min(HUGE_PAGE - offset % HUGE_PAGE));
        (start, len) = (start.wrapping_add(used), len - used);
        let word = &heap.uses[page / HUGE_PAGE];
        let state = word.load(Relaxed) + ONE_USE;
        if state & IS_HUGE != 0 || !heap.ends.fills_huge_page(page) {
            continue;
        }
        // Ever more rarely, so that a page that stays small costs a repeated call no system call.
        let is_due = (state / ONE_USE).is_power_of_two();
        let is_wanted = match used >= HUGE_PAGE / 2 {
            true => is_due || state & WAS_REFUSED == 0,
            false => is_due && heap.mapping.resident(page) >= HUGE_PAGE / 2,
        };
        if is_wanted && !is_refused {
            // A later use does it, so that no call waits for a fork.
            let Ok(_no_snapshot) = heap.collapsing.try_read() else { return };
            is_refused = !heap.mapping.make_huge(page);
        }
        let outcome = if is_refused { WAS_REFUSED } else { IS_HUGE };
        word.store(if is_wanted { state | outcome } else { state }, Relaxed);
    }
}

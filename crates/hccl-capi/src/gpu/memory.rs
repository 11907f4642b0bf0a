//! A GPU's memory, and the host's that is pinned for it.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::Mutex;

use hcomm::cuda::{Memory, PinnedMemory};
use hcomm::sys::fork::PerProcess;

use super::{OPENED, current, now};
use crate::acl::retired;
use crate::address_map::Span;
use crate::failure::{Result, require};
use crate::lock;

struct Block {
    span: Span,
    _memory: Box<dyn Send>,
}

/// By whether they are the host's, and their start.
static BLOCKS: PerProcess<Mutex<BTreeMap<(bool, usize), Block>>> = PerProcess::new(Mutex::default);

impl Drop for Block {
    /// Any GPU may be copying it. What they have been given never waits for a later call.
    fn drop(&mut self) {
        let gpus = Vec::from_iter(lock(&OPENED).values().map(|opened| opened.gpu));
        gpus.into_iter().for_each(|gpu| _ = gpu.synchronize());
    }
}

/// Zeroed, as on the CPU.
pub fn allocate(is_host: bool, size: usize) -> Result<*mut c_void> {
    require!(size > 0, "size is 0; ask for at least one byte");
    retired::sweep();
    let gpu = current()?.gpu;
    let (start, memory): (*mut u8, Box<dyn Send>) = if is_host {
        let memory = PinnedMemory::new(gpu, size)?;
        // SAFETY: it has `size` bytes, which nothing else knows of yet.
        unsafe { memory.as_ptr().write_bytes(0, size) };
        (memory.as_ptr(), Box::new(memory))
    } else {
        let memory = Memory::new(gpu, size)?;
        let start = std::ptr::without_provenance_mut(memory.address() as usize);
        // SAFETY: as above, and `now` waits for the fill.
        now(|stream| unsafe { stream.fill_raw(start, 0, size) })?;
        (start, Box::new(memory))
    };
    let span = Span { start: start.addr(), end: start.addr() + size };
    lock(&BLOCKS).insert((is_host, span.start), Block { span, _memory: memory });
    Ok(start.cast())
}

/// `None` if there is no such block.
pub fn free(is_host: bool, start: usize) -> Option<()> {
    let block = lock(&BLOCKS).remove(&(is_host, start))?;
    retired::add(block.span, block);
    Some(())
}

pub fn free_and_total() -> Result<(usize, usize)> {
    Ok(current()?.gpu.free_and_total_memory()?)
}

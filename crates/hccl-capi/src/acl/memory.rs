//! Device and host memory. Both are memory that peers can read in place.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hcomm::sys::fork::PerProcess;
use hcomm::{Allocation, free_and_total_memory};

use super::retired;
use crate::address_map::{AddressMap, Region, Span, address};
use crate::failure::{Code, Failure, Result, acl_call, invalid, not_in_enum, require};
use crate::lock;
use crate::pointers::Out;

/// One of the two allocators, by the names in its prototypes.
struct Pool {
    argument: &'static str,
    allocator: &'static str,
    blocks: PerProcess<Mutex<AddressMap<Arc<Allocation>>>>,
}

static DEVICE: Pool = Pool::new("devPtr", "aclrtMalloc");
static HOST: Pool = Pool::new("hostPtr", "aclrtMallocHost");

/// How long an allocation that does not fit waits for queued work to let go of freed memory.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

impl Pool {
    const fn new(argument: &'static str, allocator: &'static str) -> Self {
        Self { argument, allocator, blocks: PerProcess::new(|| Mutex::new(AddressMap::new())) }
    }

    fn take(&self, memory: Out<*mut c_void>, size: usize) -> Result {
        memory.set_with(self.argument, || {
            on_gpus!(crate::gpu::memory::allocate(std::ptr::eq(self, &HOST), size));
            let allocation = Arc::new(allocate(size)?);
            let start = allocation.as_ptr().cast();
            lock(&self.blocks).insert(Span::new(self.argument, start, size)?, allocation);
            Ok(start)
        })
    }

    fn free(&self, memory: *mut c_void) -> Result {
        let Self { argument, allocator, blocks } = self;
        let start = address(argument, memory)?;
        let unknown = || {
            invalid(format!(
                "{memory:p} did not come from {allocator} in this process, or was freed already"
            ))
        };
        on_gpus!(crate::gpu::memory::free(std::ptr::eq(self, &HOST), start).ok_or_else(unknown));
        let (region, allocation) = lock(blocks).remove(start).ok_or_else(unknown)?;
        retired::add(region.span, allocation);
        Ok(())
    }
}

pub(super) fn allocate(size: usize) -> Result<Allocation> {
    require!(size > 0, "size is 0; ask for at least one byte");
    let deadline = Instant::now() + LONGEST_WAIT;
    loop {
        let retired_bytes = retired::sweep();
        match Allocation::new(size) {
            Ok(allocation) => return Ok(allocation),
            Err(_) if retired_bytes > 0 && Instant::now() < deadline && could_fit(size) => {
                std::thread::sleep(Duration::from_millis(1));
            }
            Err(error) => return Err(Failure::new(Code::MEMORY, error)),
        }
    }
}

fn free_and_total() -> Result<(usize, usize)> {
    on_gpus!(crate::gpu::memory::free_and_total());
    let unreadable = || Failure::new(Code::SYSTEM, "cannot read /proc/meminfo; mount /proc");
    free_and_total_memory().ok_or_else(unreadable)
}

fn could_fit(size: usize) -> bool {
    free_and_total_memory().is_some_and(|(_, total)| size <= total)
}

/// The allocation that holds all of `span`.
pub fn allocation_holding(span: Span) -> Option<(Region, Arc<Allocation>)> {
    [&DEVICE, &HOST].into_iter().find_map(|pool| lock(&pool.blocks).holding(span).cloned())
}

pub(super) fn check_attribute(name: &str, attribute: c_int) -> Result {
    match attribute {
        0..=17 => Ok(()),
        _ => Err(not_in_enum(name, attribute, "aclrtMemAttr")),
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtMalloc(memory: Out<*mut c_void>, size: usize, _policy: c_int) -> c_int {
    acl_call("aclrtMalloc", || DEVICE.take(memory, size))
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtMallocAlign32(
    memory: Out<*mut c_void>,
    size: usize,
    _policy: c_int,
) -> c_int {
    let size = size.checked_next_multiple_of(32).unwrap_or(size);
    acl_call("aclrtMallocAlign32", || DEVICE.take(memory, size))
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtMallocHost(memory: Out<*mut c_void>, size: usize) -> c_int {
    acl_call("aclrtMallocHost", || HOST.take(memory, size))
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtFree(memory: *mut c_void) -> c_int {
    acl_call("aclrtFree", || DEVICE.free(memory))
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtFreeHost(memory: *mut c_void) -> c_int {
    acl_call("aclrtFreeHost", || HOST.free(memory))
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtGetMemInfo(attribute: c_int, free: Out<usize>, total: Out<usize>) -> c_int {
    acl_call("aclrtGetMemInfo", || {
        check_attribute("attr", attribute)?;
        retired::sweep();
        let (free_bytes, total_bytes) = free_and_total()?;
        free.set("free", free_bytes)?;
        total.set("total", total_bytes)
    })
}

//! Device memory, which is memory that peers can read in place.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError};

use hccl::Buffer;

use crate::failure::{Code, Failure, acl_call, out};

fn allocations() -> MutexGuard<'static, BTreeMap<usize, Buffer<u8>>> {
    static ALLOCATIONS: Mutex<BTreeMap<usize, Buffer<u8>>> = Mutex::new(BTreeMap::new());
    ALLOCATIONS.lock().unwrap_or_else(PoisonError::into_inner)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtMalloc(
    memory: *mut *mut c_void,
    size: usize,
    _policy: c_int,
) -> c_int {
    acl_call("aclrtMalloc", || {
        // SAFETY: the header's contract.
        let memory = unsafe { out("devPtr", memory) }?;
        let buffer = Buffer::<u8>::zeroed(size)?;
        allocations().insert(memory.write(buffer.as_ptr().cast()).addr(), buffer);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtFree(memory: *mut c_void) -> c_int {
    acl_call("aclrtFree", || {
        let unknown = || Failure::new(Code::ARGUMENT, format!("{memory:p} is no live allocation"));
        allocations().remove(&memory.addr()).map(drop).ok_or_else(unknown)
    })
}

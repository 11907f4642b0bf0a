//! Acquiring threads.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Mutex;

use hccl::primitives::Thread;

use super::check_engine;
use super::notifies::{WithNotifies, check_count};
use crate::acl::stream;
use crate::comm::communicator::COMMUNICATORS;
use crate::failure::{Result, hccl_call, require};
use crate::handles::{Handle, Handles};
use crate::lock;
use crate::pointers::Out;

/// Without streams. An operator that needs more is acquiring them on every call.
const MOST_THREADS: usize = 1024;

pub(super) static THREADS: Handles<WithNotifies<Thread>> = Handles::new("thread", 0x4f);

#[derive(Default)]
pub(super) struct Acquired {
    free: Mutex<Vec<Handle>>,
    by_stream: Mutex<BTreeMap<Handle, Handle>>,
}

impl Drop for Acquired {
    fn drop(&mut self) {
        for &thread in lock(&self.free).iter().chain(lock(&self.by_stream).values()) {
            drop(THREADS.remove(thread));
        }
    }
}

fn with_notifies(thread: Handle, count: u32) -> Result<Handle> {
    THREADS.get(thread)?.ask_for(count);
    Ok(thread)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclThreadAcquire(
    comm: Handle,
    engine: c_int,
    count: u32,
    notifies: u32,
    threads: Out<Handle>,
) -> c_int {
    hccl_call("HcclThreadAcquire", || {
        let (member, threads) = (COMMUNICATORS.get(comm)?, threads.target("threads")?);
        check_engine(engine).and(check_count("notifyNumPerThread", notifies))?;
        let mut free = lock(&member.resources.threads.free);
        let room = MOST_THREADS - free.len();
        require!(
            count as usize <= room,
            "threadNum is {count}, but the communicator has room for {room} more; \
             acquire threads once, and keep them in an engine context"
        );
        for index in 0..count as usize {
            let thread = THREADS.insert(WithNotifies::none(Thread::new(&member)))?;
            free.push(thread);
            // SAFETY: the C caller gives room for `threadNum` handles.
            unsafe { threads.element(index) }.set(with_notifies(thread, notifies)?);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclThreadAcquireWithStream(
    comm: Handle,
    engine: c_int,
    stream: Handle,
    notifies: u32,
    thread: Out<Handle>,
) -> c_int {
    hccl_call("HcclThreadAcquireWithStream", || {
        let (member, key) = (COMMUNICATORS.get(comm)?, stream::resolve(stream)?);
        let stream = stream::get(key)?;
        check_engine(engine).and(check_count("notifyNum", notifies))?;
        thread.set_with("thread", || {
            let mut known = lock(&member.resources.threads.by_stream);
            let make = || THREADS.insert(WithNotifies::none(Thread::on_stream(&member, &stream)));
            let thread = known.get(&key).copied().map_or_else(make, Ok)?;
            known.insert(key, thread);
            with_notifies(thread, notifies)
        })
    })
}

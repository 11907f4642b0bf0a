//! Recording notifies, and waiting for them.

use std::ffi::c_int;
use std::ops::Deref;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use hccl::primitives::NOTIFIES;

use super::channels::CHANNELS;
use super::threads::THREADS;
use crate::failure::{Result, hccl_call, require};
use crate::handles::Handle;

/// A thread or a channel, and how many of its notifies have been asked for.
pub(super) struct WithNotifies<T>(T, AtomicU32);

impl<T> Deref for WithNotifies<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> WithNotifies<T> {
    pub fn none(owner: T) -> Self {
        Self(owner, AtomicU32::new(0))
    }

    /// `count` has passed [`check_count`].
    pub fn ask_for(&self, count: u32) {
        self.1.fetch_max(count, Relaxed);
    }

    pub fn index(&self, name: &str, index: u32) -> Result<usize> {
        let count = self.1.load(Relaxed);
        require!(index < count, "{name} is {index}, but notifyNum was {count}; ask for more");
        Ok(index as usize)
    }
}

pub(super) fn check_count(name: &str, count: u32) -> Result {
    require!(count as usize <= NOTIFIES, "{name} is {count}; ask for at most {NOTIFIES}");
    Ok(())
}

fn duration(milliseconds: u32) -> Duration {
    if milliseconds == 0 { Duration::MAX } else { Duration::from_millis(milliseconds.into()) }
}

#[unsafe(no_mangle)]
pub extern "C" fn HcommThreadNotifyRecordOnThread(
    thread: Handle,
    other: Handle,
    index: u32,
) -> c_int {
    hccl_call("HcommThreadNotifyRecordOnThread", || {
        let own = THREADS.get(thread)?;
        // A second hold of one handle could wait behind its removal, which waits for the first.
        let held = (other != thread).then(|| THREADS.get(other)).transpose()?;
        let other = held.as_ref().unwrap_or(&own);
        Ok(own.notify(other, other.index("dstNotifyIdx", index)?)?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcommThreadNotifyWaitOnThread(thread: Handle, index: u32, timeout: u32) -> c_int {
    hccl_call("HcommThreadNotifyWaitOnThread", || {
        let thread = THREADS.get(thread)?;
        Ok(thread.wait(thread.index("notifyIdx", index)?, duration(timeout))?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcommChannelNotifyRecordOnThread(
    thread: Handle,
    channel: Handle,
    index: u32,
) -> c_int {
    hccl_call("HcommChannelNotifyRecordOnThread", || {
        let (thread, channel) = (THREADS.get(thread)?, CHANNELS.get(channel)?);
        Ok(thread.notify_peer(&channel, channel.index("remoteNotifyIdx", index)?)?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcommChannelNotifyWaitOnThread(
    thread: Handle,
    channel: Handle,
    index: u32,
    timeout: u32,
) -> c_int {
    hccl_call("HcommChannelNotifyWaitOnThread", || {
        let (thread, channel) = (THREADS.get(thread)?, CHANNELS.get(channel)?);
        let index = channel.index("localNotifyIdx", index)?;
        Ok(thread.wait_for_peer(&channel, index, duration(timeout))?)
    })
}

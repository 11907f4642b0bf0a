//! Acquiring channels, and the buffers at their ends.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{c_int, c_void};
use std::sync::Mutex;

use hccl::primitives::{Channel, Window};

use super::check_engine;
use super::descriptions::{ChannelDescription, RESERVED};
use super::notifies::{WithNotifies, check_count};
use crate::comm::communicator::COMMUNICATORS;
use crate::failure::{Result, hccl_call, not_in_enum, require, unsupported};
use crate::handles::{Handle, Handles};
use crate::lock;
use crate::pointers::{In, Out};

const MOST_AT_ONCE: u32 = 1 << 20;

pub(super) static CHANNELS: Handles<WithNotifies<Channel>> = Handles::new("channel", 0x48);

/// An engine, a peer and a protocol.
type Key = (c_int, u32, c_int);

#[derive(Default)]
pub(super) struct Acquired(Mutex<BTreeMap<Key, Handle>>);

impl Drop for Acquired {
    fn drop(&mut self) {
        lock(&self.0).values().for_each(|&channel| drop(CHANNELS.remove(channel)));
    }
}

fn check(description: &ChannelDescription) -> Result {
    if !(RESERVED..=6).contains(&description.protocol) {
        return Err(not_in_enum("channelProtocol", description.protocol, "CommProtocol"));
    }
    if description.memory_handle_count > 0 {
        return Err(unsupported(
            "memHandleNum is not 0, but the HCCL buffer is the only registered memory; \
             copy through that",
        ));
    }
    check_count("notifyNum", description.notifies)
}

fn give(window: Window<u8>, start: Out<*mut c_void>, size: Out<u64>) -> Result {
    let (start, size) = (start.target("buffer")?, size.target("size")?);
    start.set(window.as_ptr().cast());
    size.set(window.len() as u64);
    Ok(())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclChannelDescInit(
    descriptions: Out<ChannelDescription>,
    count: u32,
) -> c_int {
    hccl_call("HcclChannelDescInit", || {
        let descriptions = descriptions.target("channelDesc")?;
        for index in 0..count as usize {
            // SAFETY: the C caller gives room for `descNum` of them.
            unsafe { descriptions.element(index) }.set(ChannelDescription::default());
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclChannelAcquire(
    comm: Handle,
    engine: c_int,
    descriptions: In<ChannelDescription>,
    count: u32,
    channels: Out<Handle>,
) -> c_int {
    hccl_call("HcclChannelAcquire", || {
        let (member, channels) = (COMMUNICATORS.get(comm)?, channels.target("channels")?);
        check_engine(engine)?;
        require!(
            (1..=MOST_AT_ONCE).contains(&count),
            "channelNum is {count}; ask for 1 to {MOST_AT_ONCE}"
        );
        // SAFETY: the C caller gives `channelNum` descriptions.
        let descriptions = unsafe { descriptions.array("channelDescs", count as usize) }?;
        descriptions.iter().try_for_each(check)?;

        let key = |it: &ChannelDescription| (engine, it.peer, it.protocol);
        let known = || lock(&member.resources.channels.0);
        let mut seen = BTreeSet::new();
        let is_new = |key: &Key| !known().contains_key(key) && seen.insert(*key);
        let new: Vec<_> = descriptions.iter().map(key).filter(is_new).collect();
        let peers: Vec<_> = new.iter().map(|&(_, peer, _)| peer as usize).collect();
        // Without the lock, since another thread may be opening what these peers wait for.
        for (key, channel) in new.into_iter().zip(Channel::open(&member, &peers)?) {
            let mut known = known();
            require!(!known.contains_key(&key), "two threads acquired one channel at once");
            known.insert(key, CHANNELS.insert(WithNotifies::none(channel))?);
        }
        for (index, description) in descriptions.iter().enumerate() {
            let channel = known()[&key(description)];
            CHANNELS.get(channel)?.ask_for(description.notifies);
            // SAFETY: the C caller gives room for `channelNum` handles.
            unsafe { channels.element(index) }.set(channel);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclGetHcclBuffer(
    comm: Handle,
    start: Out<*mut c_void>,
    size: Out<u64>,
) -> c_int {
    hccl_call("HcclGetHcclBuffer", || give(COMMUNICATORS.get(comm)?.window()?, start, size))
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclChannelGetHcclBuffer(
    comm: Handle,
    channel: Handle,
    start: Out<*mut c_void>,
    size: Out<u64>,
) -> c_int {
    hccl_call("HcclChannelGetHcclBuffer", || {
        let (member, window) = (COMMUNICATORS.get(comm)?, CHANNELS.get(channel)?.window());
        let is_its = lock(&member.resources.channels.0).values().any(|&own| own == channel);
        require!(is_its, "the channel belongs to another communicator");
        give(window, start, size)
    })
}

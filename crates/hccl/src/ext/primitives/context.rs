//! Blocks of memory that a communicator keeps by name.

use std::collections::hash_map::Entry;

use crate::api::Communicator;
use crate::base::{Buffer, Error, Result};

impl Communicator {
    /// Makes `bytes` zeroes that this rank keeps under `tag` for as long as the communicator lives.
    /// An operator caches there what its next call will need.
    pub fn create_context(&self, tag: &str, bytes: usize) -> Result<Buffer<u8>> {
        let block = Buffer::zeroed(bytes)?;
        self.member.with_state(|state, group| match state.contexts(group).entry(tag.to_owned()) {
            Entry::Vacant(vacant) => Ok(vacant.insert(block).clone()),
            Entry::Occupied(_) => {
                Err(Error::invalid(format!("the context {tag:?} exists already; get it instead")))
            }
        })
    }

    /// What [`create_context`](Self::create_context) has made under `tag`, if anything.
    pub fn context(&self, tag: &str) -> Result<Option<Buffer<u8>>> {
        self.member.with_state(|state, group| Ok(state.contexts(group).get(tag).cloned()))
    }
}

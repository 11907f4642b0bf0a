//! Batches, and their tags.

use std::cell::RefCell;
use std::ffi::c_int;
use std::mem::ManuallyDrop;

use hccl::internal::{batch_end, batch_start};

use super::contexts::TAG_BYTES;
use crate::failure::{Result, hccl_call, require};
use crate::pointers::In;

thread_local! {
    /// Those of the open batches, the innermost last. Never destroyed, since a C program may make a
    /// batch in a static destructor.
    static TAGS: RefCell<ManuallyDrop<Vec<String>>> = RefCell::default();
}

fn read(tag: &In<u8>) -> Result<String> {
    let bytes = if tag.is_null() { &[] } else { tag.text("batchTag", TAG_BYTES)? };
    Ok(String::from_utf8_lossy(bytes).into_owned())
}

#[unsafe(no_mangle)]
pub extern "C" fn HcommBatchModeStart(tag: In<u8>) -> c_int {
    hccl_call("HcommBatchModeStart", || {
        let tag = read(&tag)?;
        TAGS.with_borrow_mut(|tags| tags.push(tag));
        batch_start();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcommBatchModeEnd(tag: In<u8>) -> c_int {
    hccl_call("HcommBatchModeEnd", || {
        let tag = read(&tag)?;
        TAGS.with_borrow_mut(|tags| {
            if let Some(open) = tags.last() {
                require!(*open == tag, "batchTag is {tag:?}, but the open batch is {open:?}");
            }
            tags.pop();
            // Nothing else would free it when the thread ends.
            tags.shrink_to_fit();
            Ok(())
        })?;
        Ok(batch_end()?)
    })
}

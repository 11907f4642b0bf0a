//! Group calls. The `hccl` crate keeps their rules; this keeps the inits that await their handles.

use std::cell::{Cell, RefCell};
use std::ffi::c_int;

use hccl::Joining;

use super::init::Newcomer;
use crate::failure::{Result, hccl_call};

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static JOINING: RefCell<Vec<(Newcomer, Joining)>> = const { RefCell::new(Vec::new()) };
}

pub fn is_open() -> bool {
    DEPTH.get() > 0
}

/// Keeps an init for the end of the outermost group.
pub fn defer(newcomer: Newcomer, joining: Joining) {
    JOINING.with_borrow_mut(|all| all.push((newcomer, joining)));
}

/// Waits for every init, so that those that succeed get their handles, and returns the first failure.
fn finish_inits() -> Result {
    // A static destructor runs after the thread's storage has gone, and makes no communicators.
    let all = JOINING.try_with(RefCell::take).unwrap_or_default();
    let (mut joined, mut outcome) = (Vec::new(), Ok(()));
    for (newcomer, joining) in all {
        outcome = outcome.and(joining.wait().map(|made| joined.push((newcomer, made))));
    }
    let admitted = Newcomer::admit_all(joined);
    outcome?;
    admitted
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclGroupStart() -> c_int {
    hccl_call("HcclGroupStart", || {
        hccl::internal::group_start();
        DEPTH.set(DEPTH.get() + 1);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclGroupEnd() -> c_int {
    hccl_call("HcclGroupEnd", || {
        DEPTH.set(DEPTH.get().saturating_sub(1));
        let ended = hccl::internal::group_end();
        let joined = if is_open() { Ok(()) } else { finish_inits() };
        ended?;
        joined
    })
}

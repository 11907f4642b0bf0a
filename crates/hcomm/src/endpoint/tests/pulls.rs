//! Private memory that its reader copies through the kernel.

use super::*;
use crate::sys::pull::pull;

const LEN: usize = MAX_MESSAGE;

/// Sends `data` as the message at `step`, with leave to pull it.
///
/// # Safety
/// It outlives its loan.
unsafe fn offer(pair: &mut Pair, step: u32, data: *const u8) {
    let to = only(Target { rank: 0, step });
    // SAFETY: the caller keeps the bytes.
    pair.until(|Pair { ends, contexts, loans, .. }| unsafe {
        ends[1].send(&contexts[0], &envelope(0), to.clone(), (data, LEN), Delivery::MayPull, loans)
    })
    .unwrap();
}

fn would_pull(pair: &Pair) -> bool {
    pair.ends[1].would_lend((std::ptr::dangling(), LEN), Delivery::MayPull)
}

/// A pair whose next such message will be offered for pulling, and an odd step for that.
fn about_to_pull() -> (Pair, u32) {
    let mut pair = Pair::new(false, Usage::Never);
    for step in (1..20).step_by(2) {
        if would_pull(&pair) {
            return (pair, step);
        }
        let data = pattern(step, LEN);
        // SAFETY: `data` lives until the send is complete.
        unsafe { offer(&mut pair, step, data.as_ptr()) };
        pair.receive(&envelope(0), step, LEN).and_then(|()| pair.complete()).unwrap();
        pair.ends[1].drain().unwrap();
    }
    panic!("it never tries");
}

fn can_pull() -> bool {
    let (source, mut target) = ([1], [0]);
    let part = (target.as_mut_slice().into(), source.as_ptr().expose_provenance() as u64);
    let can = pull(std::process::id() as _, [part]);
    if !can {
        test_skip::skip_on_this_machine("it has a seccomp filter, or no process_vm_readv");
    }
    can
}

#[test]
fn the_reader_gets_what_the_memory_holds_as_it_pulls() {
    if can_pull() {
        let (mut pair, step) = about_to_pull();
        let mut data = vec![0; LEN];
        // SAFETY: `data` lives until the send is complete, and is written before it is read.
        unsafe { offer(&mut pair, step, data.as_ptr()) };
        data.copy_from_slice(&pattern(step, LEN));
        pair.receive(&envelope(0), step, LEN).and_then(|()| pair.complete()).unwrap();
    }
}

#[test]
fn a_revoked_loan_yields_nothing_whether_it_is_overwritten_or_unmapped() {
    for is_freed in [false, true] {
        let (mut pair, step) = about_to_pull();
        // Long enough for `malloc` to unmap it.
        let mut data = vec![1; 64 << 20];
        // SAFETY: `data` lives until its context is closed.
        unsafe { offer(&mut pair, step, data.as_ptr()) };
        pair.ends[1].close(pair.contexts.remove(0));
        data[..LEN].fill(7);
        let _kept = (!is_freed).then_some(data);
        assert!(matches!(*pair.receive(&envelope(0), step, LEN).unwrap_err(), Error::Revoked(1)));
        pair.ends[1].drain().unwrap();
        assert!(!pair.ends[1].local.outbox.is_pull_refused);
    }
}

#[test]
fn what_cannot_be_pulled_comes_as_a_copy_and_so_does_all_after_it() {
    // No id, that of no process, and that of a process with other memory.
    let mut stranger = std::process::Command::new("sleep").arg("60").spawn().unwrap();
    let ids = [None, Some(i32::MAX), Some(stranger.id() as i32)];
    let _end = scopeguard::guard((), |()| drop((stranger.kill(), stranger.wait())));
    for process in ids {
        let (mut pair, step) = about_to_pull();
        let Some(Link::Shm(link)) = &mut pair.ends[0].links[1] else { panic!("no link") };
        link.sockets.process = process;
        for step in (step..).step_by(2).take(if process.is_none() { 70 } else { 1 }) {
            let data = pattern(step, LEN);
            // SAFETY: `data` lives until the send is complete.
            unsafe { offer(&mut pair, step, data.as_ptr()) };
            pair.receive(&envelope(0), step, LEN).and_then(|()| pair.complete()).unwrap();
            assert!(!would_pull(&pair));
        }
    }
}

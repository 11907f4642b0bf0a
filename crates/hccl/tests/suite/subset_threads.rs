//! Threads that use different subsets of one communicator do not wait for each other's copies.
//!
//! A page of a call's memory is unreadable, so its thread stops in a fault handler in the middle of
//! a copy or a reduction, for as long as the test likes.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::Duration;

use hccl::primitives::{Span, Thread};
use hccl::{Communicator, Config, DataType, ErrorKind, Reduction, Stream};

use crate::harness::{Job, eventually};

const LEN: usize = 1 << 18;
/// A multiple of any page size.
const TRAP_BYTES: usize = 64 << 10;

static TRAP: AtomicUsize = AtomicUsize::new(0);
static IS_HELD: AtomicBool = AtomicBool::new(false);

fn protect(access: i32) {
    // SAFETY: `while_held` has put the trap inside a vector that outlives it.
    assert_eq!(unsafe { libc::mprotect(TRAP.load(SeqCst) as _, TRAP_BYTES, access) }, 0);
}

extern "C" fn hold(_: i32) {
    IS_HELD.store(true, SeqCst);
    while IS_HELD.load(SeqCst) {
        thread::sleep(Duration::from_millis(1));
    }
    protect(libc::PROT_READ | libc::PROT_WRITE);
}

type Call = fn(&Communicator, &[i32], &mut [i32]) -> hccl::Result<()>;

/// Makes `call` on two ranks, and runs `meanwhile` while rank 0 is stopped in its input or output.
/// That gets the call's communicator, and both ranks of another. Returns rank 0's output.
fn while_held(
    (call, traps_input): (Call, bool),
    meanwhile: impl FnOnce(&Communicator, &[Communicator]),
) -> hccl::Result<Vec<i32>> {
    let worlds = Communicator::for_threads(2, &Config::new().variable("HCCL_LINK", "shm")).unwrap();
    let subsets =
        Vec::from_iter(worlds.iter().map(|it| it.subset(&[0, 1], &Config::new()).unwrap()));
    let (input, mut output) = (vec![3; LEN], vec![0; LEN]);
    let trapped = if traps_input { input.as_ptr() } else { output.as_ptr() };
    // Past what a call may move as it is queued, and within the first half.
    TRAP.store((trapped.addr() + (320 << 10)).next_multiple_of(TRAP_BYTES), SeqCst);
    // SAFETY: this process is the test's own, and the handler only sleeps and calls `mprotect`.
    unsafe { libc::signal(libc::SIGSEGV, hold as *const () as usize) };
    protect(libc::PROT_NONE);
    thread::scope(|scope| {
        scope.spawn(|| call(&subsets[1], &vec![5; LEN], &mut vec![0; LEN]));
        let held = scope.spawn(|| call(&subsets[0], &input, &mut output));
        eventually("the fault", || IS_HELD.load(SeqCst));
        meanwhile(&subsets[0], &worlds);
        IS_HELD.store(false, SeqCst);
        held.join().unwrap()
    })
    .map(|()| output)
}

const SUM: Call = |world, input, output| world.all_reduce((input, output), Reduction::Sum);

#[test]
fn a_subset_works_while_another_is_in_the_middle_of_a_copy_or_a_reduction() {
    Job::processes(1).run(|_| {
        let mean: Call = |world, from, into| world.all_reduce((from, into), Reduction::Average);
        let send: Call = |world, input, output| match world.rank() {
            0 => world.send(input, 1),
            _ => world.recv(output, 0),
        };
        let swap: Call = |world, input, output| world.all_to_all((input, output));
        let step: Call = |world, input, output| {
            // SAFETY: both slices are borrowed until the stream has been synchronized.
            let [from, into] = [input.as_ptr(), output.as_mut_ptr()]
                .map(|start| unsafe { Span::raw(start.cast(), LEN, DataType::I32) });
            let stream = Stream::new();
            Thread::on_stream(world, &stream).reduce(from, into, Reduction::Sum)?;
            stream.synchronize()
        };
        let cases = [
            (SUM, false, 8),
            (mean, true, 4),
            (mean, false, 4),
            (send, true, 0),
            (swap, false, 3),
            (step, false, 3),
        ];
        for (call, traps_input, expected) in cases {
            let output = while_held((call, traps_input), |_, worlds| {
                thread::scope(|scope| {
                    scope.spawn(|| worlds[1].barrier().unwrap());
                    worlds[0].barrier().unwrap();
                })
            });
            assert!(output.unwrap()[..LEN / 2].iter().all(|&it| it == expected));
        }
    });
}

#[test]
fn an_abort_returns_only_once_the_memory_is_left_alone() {
    Job::processes(1).run(|_| {
        let outcome = while_held((SUM, false), |subset, _| {
            thread::scope(|scope| {
                let abort = scope.spawn(|| {
                    subset.abort();
                    IS_HELD.load(SeqCst)
                });
                eventually("the abort", || subset.check().is_err());
                IS_HELD.store(false, SeqCst);
                assert!(!abort.join().unwrap(), "it returned in the middle of a reduction");
            })
        });
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Aborted);
    });
}

//! Ranks that fork, as data loaders do.

use std::io::{self, PipeWriter, Read};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::{fs, thread};

use hccl::ErrorKind::{Busy, InvalidArgument, OutOfMemory, PeerLost};
use hccl::Reduction::Sum;
use hccl::internal::{Dispatcher, StreamExt};
use hccl::{Buffer, Communicator, Config, Event, Stream};

use crate::harness::{Child, Job, Spawn, assert_error, eventually, machine};
use crate::streams::{assert_filled, filled};

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: hccl::Result<T>, thing: &str) {
    assert_error(result, InvalidArgument, &[thing, "before a fork"]);
}

fn run_a_job_of_its_own() {
    thread::scope(|scope| {
        for world in Communicator::for_threads(2, &Config::new()).unwrap() {
            scope.spawn(move || {
                let (stream, buffer) = (Stream::new(), filled(3, 50_000));
                world.all_reduce(stream.with(&buffer), Sum).unwrap();
                assert_filled(&buffer, 6);
            });
        }
    });
}

/// Another thread keeps taking every lock, so most children inherit one that is held.
#[test]
fn children_forked_in_mid_call_get_errors_and_can_start_their_own_job() {
    Job::processes(2).run(|rank| {
        let (world, stream, event) = (rank.join(), Stream::new(), Event::new());
        let (input, sum, is_over) =
            (filled(1, 200_000), filled(0, 200_000), AtomicBool::new(false));
        let dispatcher = Dispatcher::new().unwrap();
        let child = || {
            let (own_stream, own_buffer) = (Stream::new(), filled(0, 200_000));
            assert_refused(world.barrier(), "communicator");
            assert_refused(world.all_reduce(own_stream.with(&own_buffer), Sum), "communicator");
            assert_refused(hccl::group(|| world.send(stream.with(&sum), 0)), "communicator");
            assert_refused(world.subset(&[0, 1], &Config::new()), "communicator");
            assert_refused(world.check(), "communicator");
            assert_refused(world.close(), "communicator");
            assert_refused(stream.synchronize(), "stream");
            assert_refused(hccl::internal::leave(&world), "communicator");
            assert_refused(stream.pending().wait_within(Default::default()), "stream");
            assert_refused(stream.call(|| ()), "stream");
            assert_refused(stream.record(&Event::new()), "stream");
            assert_refused(event.synchronize(), "event");
            assert_refused(own_stream.wait(&event), "event");
            assert_refused(input.write(), "buffer");
            assert_refused(own_stream.copy(&own_buffer, &input), "buffer");
            let (report, reports) = std::sync::mpsc::channel();
            dispatcher.start(|_| Ok(()), move |result| report.send(result).unwrap());
            assert_refused(reports.recv().unwrap(), "dispatcher");
            world.abort();
            stream.cancel();
            hccl::internal::reset(&event);
            assert!(stream.is_idle() && event.is_complete() && world.servers().is_empty());
            run_a_job_of_its_own();
        };
        let rounds = AtomicU32::new(0);
        thread::scope(|scope| {
            scope.spawn(|| {
                let mut finished = [0];
                while finished != [2] {
                    world.all_reduce(stream.with_pair(&input, &sum), Sum).unwrap();
                    stream.record(&event).unwrap();
                    drop(Buffer::<u8>::zeroed(100_000).unwrap());
                    assert_filled(&sum, 2);
                    rounds.fetch_add(1, Relaxed);
                    finished = [u32::from(is_over.load(Relaxed))];
                    world.all_reduce(&mut finished, Sum).unwrap();
                }
            });
            // Rust's runtime holds a lock of its own while a thread starts or ends.
            let is_passing = |name: String| ["hccl-root", "hccl-join"].contains(&name.trim_end());
            eventually("the threads to settle", || {
                let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
                let mut names = tasks.flat_map(|task| fs::read_to_string(task.path().join("comm")));
                rounds.load(Relaxed) > 10 && !names.any(is_passing)
            });
            let statuses = [(); 8].map(|()| Child::start(Spawn::Fork, child).wait());
            is_over.store(true, Relaxed);
            assert_eq!(statuses, [0; 8]);
        });
    });
}

#[test]
fn what_a_child_writes_to_a_buffer_never_reaches_a_running_call() {
    Job::processes(2).run(|rank| {
        let (world, stream) = (rank.join(), Stream::new());
        let (input, sum) = (filled(1, 100_000), filled(0, 100_000));
        if rank.index == 0 {
            world.all_reduce(stream.with_pair(&input, &sum), Sum).unwrap();
            // SAFETY: in a child no call runs, and the memory is a copy or is not there.
            let scribble = || unsafe {
                libc::prctl(libc::PR_SET_DUMPABLE, 0);
                let elements = std::slice::from_raw_parts_mut(input.as_ptr(), input.len());
                assert!(elements.iter().all(|&value| value == 1));
                elements.fill(7);
            };
            Child::start(Spawn::Fork, scribble).succeeds();
            assert_eq!(libc::WTERMSIG(Child::start(Spawn::Clone, scribble).wait()), libc::SIGSEGV);
        }
        rank.meet();
        if rank.index == 1 {
            world.all_reduce(stream.with_pair(&input, &sum), Sum).unwrap();
        }
        assert_filled(&sum, 2);
    });
}

#[test]
fn a_child_that_drops_everything_and_exits_touches_nothing_shared() {
    Job::processes(2).run(|rank| {
        let (world, stream, event) = (rank.join(), Stream::new(), hccl::internal::latch());
        let buffer = filled(1, 100_000);
        stream.wait(&event).unwrap();
        world.all_reduce(stream.with(&buffer), Sum).unwrap();
        let mut handles = Some((stream, event, buffer, world));
        let leave = || {
            handles = None;
            std::process::exit(0)
        };
        Child::start(Spawn::Fork, leave).succeeds();
        let (_stream, event, buffer, world) = handles.as_ref().unwrap();
        Stream::new().record(event).unwrap();
        assert_filled(buffer, 2);
        world.barrier().unwrap();
    });
}

#[test]
fn a_death_shows_although_a_child_lives_on() {
    for victim in [0, 2] {
        Job::processes(3).losing(victim).run(move |rank| {
            let (world, board) = (rank.join(), rank.path(""));
            world.barrier().unwrap();
            if rank.index == victim {
                Child::start(Spawn::Fork, || eventually("the job's end", || !board.exists()));
                rank.reach("fork");
                rank.hang();
            }
            rank.wait_until(victim, "fork");
            if rank.index == 1 {
                rank.kill(victim);
            }
            assert_eq!(assert_error(world.barrier(), PeerLost, &["has exited"]).ranks(), [victim]);
        });
    }
}

const MIB: usize = 1 << 20;

/// A child that runs `body` once the pipe is written to.
fn waiting_child(body: impl FnOnce()) -> (Child, PipeWriter) {
    let (mut reader, writer) = io::pipe().unwrap();
    let wait_and_run = || {
        reader.read_exact(&mut [0]).unwrap();
        body();
    };
    (Child::start(Spawn::Fork, wait_and_run), writer)
}

#[track_caller]
fn finish((child, mut pipe): (Child, PipeWriter)) {
    io::Write::write_all(&mut pipe, &[0]).unwrap();
    child.succeeds();
}

fn private_memory(process: impl std::fmt::Display) -> usize {
    machine::size(&format!("/proc/{process}/smaps_rollup"), "Pss_Anon")
}

#[test]
fn each_child_and_grandchild_keeps_what_a_buffer_held_at_its_fork() {
    Job::processes(1).run(|_| {
        // The larger has the parent keep its copy from one fork to the next.
        for len in [1000, 4 * MIB] {
            let (mut children, mut buffers) = (Vec::new(), vec![filled(0, len)]);
            for round in 1..5 {
                buffers[0].write().unwrap().fill(round);
                // The heap grows and shrinks, and a place that held data becomes a hole.
                buffers.truncate(1);
                let value = round % 2;
                let other = if value == 1 { filled(1, len) } else { Buffer::zeroed(len).unwrap() };
                buffers.push(other);
                buffers.extend((round == 2).then(|| filled(9, len)));
                let check = || {
                    assert_filled(&buffers[0], round);
                    assert_filled(&buffers[1], value);
                    buffers.iter().skip(2).for_each(|buffer| assert_filled(buffer, 9));
                };
                children.push(waiting_child(|| {
                    check();
                    let own = filled(5, len);
                    let grandchild = waiting_child(|| (check(), assert_filled(&own, 5)).0);
                    own.write().unwrap().fill(6);
                    finish(grandchild);
                }));
            }
            drop(buffers);
            children.into_iter().for_each(finish);
        }
    });
}

#[test]
fn eight_children_share_one_copy_which_ends_with_the_last() {
    Job::processes(1).run(|_| {
        let (buffer, _untouched) = (filled(1, 16 * MIB), Buffer::<u8>::zeroed(256 * MIB).unwrap());
        let before = private_memory("self");
        let children = Vec::from_iter((0..8).map(|index| {
            buffer.write().unwrap()[0] = index;
            Child::start(Spawn::Fork, || ()).succeeds();
            waiting_child(|| assert_eq!(buffer.read().unwrap()[..2], [index, 1]))
        }));
        let theirs: usize = children.iter().map(|(child, _)| private_memory(child.0)).sum();
        let added = theirs + private_memory("self") - before;
        assert!(added < 96 * MIB, "{added} bytes for copies of 64 MiB");
        children.into_iter().for_each(finish);
        eventually("the copy to be freed", || private_memory("self") < before + 8 * MIB);
    });
}

#[test]
fn a_child_has_its_copy_under_a_data_limit() {
    Job::processes(1).run(|_| {
        let buffer = filled(0, 8 * MIB);
        // With room for a private copy, and without.
        for (value, room) in [(1, 64 * MIB), (2, 8 * MIB)] {
            buffer.write().unwrap().fill(value);
            let data = || machine::size("/proc/self/status", "VmData");
            eventually("no copy to be kept", || private_memory("self") < 16 * MIB);
            let before = data();
            machine::limit(libc::RLIMIT_DATA, (before + room) as u64);
            let child = waiting_child(|| assert_filled(&buffer, value));
            assert!(data() < before + 32 * MIB, "the copy counts towards the parent's limit");
            buffer.write().unwrap().fill(7);
            finish(child);
        }
    });
}

#[test]
fn a_child_that_can_have_no_copy_is_told_so() {
    Job::processes(1).run(|rank| {
        let buffer = filled(1, 8 * MIB);
        let mapped = machine::size("/proc/self/status", "VmSize");
        machine::limit(libc::RLIMIT_AS, (mapped + 8 * MIB) as u64);
        let read = || drop(assert_error(buffer.read(), OutOfMemory, &["could not be copied"]));
        (0..2).for_each(|_| Child::start(Spawn::Fork, read).succeeds());
        assert_eq!(rank.log().matches("no room to copy").count(), 1);
    });
}

#[test]
fn a_child_cannot_read_a_buffer_that_was_being_written() {
    Job::processes(1).run(|_| {
        let (stream, event) = (Stream::new(), hccl::internal::latch());
        let [source, target, held] = [1, 2, 3].map(|value| filled(value, 100));
        stream.wait(&event).and_then(|()| stream.copy(&source, &target)).unwrap();
        let mut guard = held.write().ok();
        let child = || {
            assert_filled(&source, 1);
            assert_error(target.read(), Busy, &["in use at the fork"]);
            assert_error(held.read(), Busy, &["in use at the fork"]);
            guard = None;
            assert_filled(&held, 3);
        };
        Child::start(Spawn::Fork, child).succeeds();
        Stream::new().record(&event).and_then(|()| stream.synchronize()).unwrap();
        Child::start(Spawn::Fork, || assert_filled(&target, 1)).succeeds();
    });
}

/// Handlers that were registered first run last, so this one writes after the copy is made, as
/// another thread might.
#[test]
fn a_write_that_ends_between_the_copy_and_the_fork_is_not_missed() {
    static STATE: std::sync::OnceLock<(Stream, [Buffer<u32>; 5])> = std::sync::OnceLock::new();
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    extern "C" fn write_once() {
        if let Some((stream, [source, queued, guarded, relayed, last])) = STATE.get()
            && !IS_DONE.swap(true, Relaxed)
        {
            stream.copy(source, queued).and_then(|()| stream.synchronize()).unwrap();
            guarded.write().unwrap().fill(1);
            // Another stream's later read must not hide the write.
            let other = Stream::new();
            stream.copy(source, relayed).and_then(|()| stream.synchronize()).unwrap();
            other.copy(relayed, last).and_then(|()| other.synchronize()).unwrap();
        }
    }
    Job::processes(1).run(|_| {
        // SAFETY: the handler allocates no buffer, and so takes no lock that a fork holds.
        unsafe { libc::pthread_atfork(Some(write_once), None, None) };
        let (_, buffers) =
            STATE.get_or_init(|| (Stream::new(), [1, 0, 0, 0, 0].map(|it| filled(it, 9))));
        let first = || {
            assert_filled(&buffers[0], 1);
            buffers[1..].iter().for_each(|it| drop(assert_error(it.read(), Busy, &["the fork"])));
        };
        Child::start(Spawn::Fork, first).succeeds();
        Child::start(Spawn::Fork, || buffers.iter().for_each(|it| assert_filled(it, 1))).succeeds();
    });
}

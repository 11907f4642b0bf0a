//! Ranks that fork, as data loaders do.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::{fs, thread};

use hccl::ErrorKind::{InvalidArgument, PeerLost};
use hccl::Reduction::Sum;
use hccl::{Buffer, Communicator, Config, Dispatcher, Event, Stream};

use crate::harness::{Child, Job, Spawn, assert_error, eventually};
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
            assert_refused(world.leave(), "communicator");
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
            event.reset();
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
        let (world, stream, event) = (rank.join(), Stream::new(), Event::latch());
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

//! Users' functions in a stream.

use std::fs;
use std::sync::Arc;
use std::sync::mpsc::channel;

use hccl::Reduction::Sum;
use hccl::{ErrorKind, Stream};

use crate::events::{assert_held, hold, release};
use crate::harness::{Job, assert_error, eventually};
use crate::streams::{LENGTHS, assert_filled, filled};

#[test]
fn a_callback_sees_the_calls_ahead_though_nobody_waits() {
    Job::processes(3).run(|rank| {
        let (world, stream, (sender, seen)) = (rank.join(), Stream::new(), channel());
        for len in LENGTHS {
            let (buffer, sender) = (filled(1, len), sender.clone());
            world.all_reduce(stream.with(&buffer), Sum).unwrap();
            stream.call(move || sender.send(buffer.read().unwrap()[len - 1]).unwrap()).unwrap();
        }
        assert_eq!(Vec::from_iter(seen.iter().take(LENGTHS.len())), [3; LENGTHS.len()]);
    });
}

#[test]
fn a_callback_holds_up_its_own_stream_only() {
    Job::threads(2).run(|rank| {
        let (world, held, free) = (rank.join(), Stream::new(), Stream::new());
        let ((go, gate), behind, beside) = (channel(), filled(1, 9), filled(2, 9));
        held.call(move || gate.recv().unwrap()).unwrap();
        world.all_reduce(held.with(&behind), Sum).unwrap();
        world.lane(1).all_reduce(free.with(&beside), Sum).unwrap();
        assert_filled(&beside, 4);
        assert_held(&held);
        go.send(()).unwrap();
        assert_filled(&behind, 2);
    });
}

#[test]
fn a_panic_is_a_failure_and_later_callbacks_run() {
    Job::threads(1).run(|_| {
        let (stream, (sender, seen)) = (Stream::new(), channel());
        stream.call(|| std::panic::resume_unwind(Box::new(()))).unwrap();
        stream.call(move || sender.send(7).unwrap()).unwrap();
        assert_error(stream.synchronize(), ErrorKind::Aborted, &["callback panicked"]);
        assert_eq!(seen.try_recv(), Ok(7));
    });
}

#[test]
fn a_callback_may_queue_on_its_stream_and_drop_it() {
    Job::threads(1).run(|_| {
        let (stream, (sender, seen)) = (Arc::new(Stream::new()), channel());
        let (latch, last) = (hold(&stream), stream.clone());
        stream.call(move || last.call(move || sender.send(7).unwrap()).unwrap()).unwrap();
        drop(stream);
        release(&latch);
        assert_eq!(seen.recv(), Ok(7));
    });
}

#[test]
fn a_cancelled_callback_may_hold_the_last_handle_of_a_communicator() {
    Job::threads(1).run(|rank| {
        let (world, stream, (sender, seen)) = (rank.join(), Stream::new(), channel());
        let _latch = hold(&stream);
        world.barrier_on(&stream).unwrap();
        stream.call(move || sender.send(world.rank()).unwrap()).unwrap();
        stream.cancel();
        assert!(seen.recv().is_err(), "it ran");
    });
}

#[test]
fn a_dropped_stream_leaves_no_thread_though_its_buffers_and_events_live() {
    Job::processes(1).run(|rank| {
        let (worlds, buffer) = ([rank.join(), rank.join()], filled(1, 10));
        let helpers = || {
            let threads = fs::read_dir("/proc/self/task").unwrap().flatten();
            let names = threads.flat_map(|thread| fs::read_to_string(thread.path().join("comm")));
            names.filter(|name| matches!(name.trim(), "hccl-stream" | "hccl-callback")).count()
        };
        let (stream, event) = (Stream::new(), hccl::Event::new());
        hccl::group(|| {
            worlds.iter().try_for_each(|world| {
                world.send(stream.with(&buffer), 0)?;
                world.recv(stream.with(&filled(0, 10)), 0)
            })
        })
        .unwrap();
        stream.call(|| ()).unwrap();
        stream.record(&event).unwrap();
        stream.synchronize().unwrap();
        assert!(helpers() > 0);
        drop(stream);
        eventually("the threads to end", || helpers() == 0);
    });
}

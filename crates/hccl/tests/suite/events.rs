//! Events and latches.

use std::time::Duration;

use hccl::Reduction::Sum;
use hccl::{ErrorKind, Event, Stream};

use crate::harness::{Job, assert_error, eventually, set_variable};
use crate::streams::{LENGTHS, assert_filled, filled};

/// Long enough for every thread that could move a stream to have gone to sleep.
const A_WHILE: Duration = Duration::from_millis(30);

#[track_caller]
pub fn assert_held(stream: &Stream) {
    assert_eq!(stream.synchronize_within(A_WHILE), Ok(false));
}

/// A latch that holds up `stream`.
pub fn hold(stream: &Stream) -> Event {
    let latch = hccl::internal::latch();
    stream.wait(&latch).unwrap();
    latch
}

pub fn release(latch: &Event) {
    Stream::new().record(latch).unwrap();
}

#[test]
fn a_latch_holds_each_round_of_the_testers_calls() {
    for job in [Job::processes(3), Job::threads(2)] {
        job.run(|rank| {
            let (world, stream, second) = (rank.join(), Stream::new(), Stream::new());
            let (latch, start, end) = (hccl::internal::latch(), Event::new(), Event::new());
            for len in LENGTHS.into_iter().chain(LENGTHS) {
                let (input, output) = (filled(1, len), filled(0, len));
                stream.wait(&latch).unwrap();
                hccl::internal::reset(&latch);
                for (calls, event) in [(2, &start), (if len == 1 { 198 } else { 3 }, &end)] {
                    for _ in 0..calls {
                        world.all_reduce(stream.with_pair(&input, &output), Sum).unwrap();
                    }
                    stream.record(event).unwrap();
                }
                // The others are let go first, and ask after this rank.
                if rank.index == 0 {
                    assert_held(&stream);
                    assert!(!start.is_complete() && !latch.is_complete());
                    assert_error(end.since(&start), ErrorKind::Busy, &["not been reached"]);
                }
                second.record(&latch).unwrap();
                stream.synchronize().unwrap();
                assert_filled(&output, rank.size as u32);
                assert_eq!(start.since(&end), Ok(Duration::ZERO));
                assert_eq!(latch.since(&start), Ok(Duration::ZERO));
                assert!(end.since(&start).is_ok());
            }
        });
    }
}

#[test]
fn each_record_of_a_latch_frees_one_round_of_waits() {
    Job::threads(1).run(|_| {
        let (streams, latch) = ([(); 3].map(|()| Stream::new()), hccl::internal::latch());
        streams[0].wait(&latch).unwrap();
        streams[1].wait(&latch).unwrap();
        hccl::internal::reset(&latch);
        streams[2].wait(&latch).unwrap();
        release(&latch);
        streams[..2].iter().for_each(|stream| stream.synchronize().unwrap());
        assert_held(&streams[2]);
        release(&latch);
        // Without a reset, it stays open.
        streams[2].wait(&latch).unwrap();
        streams[2].synchronize().unwrap();
        assert!(latch.is_complete());
    });
}

#[test]
fn a_wait_is_for_the_record_before_it() {
    Job::threads(1).run(|_| {
        let (early, late, waiting) = (Stream::new(), Stream::new(), Stream::new());
        let (event, latches) = (Event::new(), [hold(&early), hold(&late)]);
        waiting.wait(&event).unwrap();
        assert!(waiting.is_idle() && event.is_complete());
        assert_error(event.since(&event), ErrorKind::InvalidArgument, &["never recorded"]);

        early.record(&event).unwrap();
        waiting.wait(&event).unwrap();
        late.record(&event).unwrap();
        assert_held(&waiting);
        release(&latches[0]);
        waiting.synchronize().unwrap();
        assert!(!event.is_complete());
        release(&latches[1]);
        eventually("the event", || event.is_complete());
        drop(late);
        event.synchronize().unwrap();
    });
}

#[test]
fn calls_behind_events_finish_while_their_owner_does_something_else() {
    Job::processes(2).run(|rank| {
        let (world, streams) = (rank.join(), [Stream::new(), Stream::new()]);
        for len in LENGTHS {
            let (first, second, event) = (filled(1, len), filled(2, len), Event::new());
            let latch = hold(&streams[0]);
            world.all_reduce(streams[0].with(&first), Sum).unwrap();
            streams[0].record(&event).unwrap();
            streams[1].wait(&event).unwrap();
            world.all_reduce(streams[1].with(&second), Sum).unwrap();
            release(&latch);
            if rank.index == 0 {
                streams[1].synchronize().unwrap();
            }
            rank.meet();
            assert_filled(&first, 2);
            assert_filled(&second, 4);
        }
    });
}

#[test]
fn an_event_reports_only_failures_ahead_of_it() {
    Job::threads(1).run(|rank| {
        let (world, stream, before, after) =
            (rank.join(), Stream::new(), Event::new(), Event::new());
        stream.record(&before).unwrap();
        world.recv(stream.with(&filled(0, 1)), 0).unwrap();
        stream.record(&after).unwrap();
        world.abort();
        assert_error(after.synchronize(), ErrorKind::Aborted, &["Recv #0"]);
        before.synchronize().unwrap();
        assert_error(stream.synchronize(), ErrorKind::Aborted, &["Recv #0"]);
        after.synchronize().unwrap();
    });
}

#[test]
fn a_latch_that_nobody_can_record_times_out() {
    Job::processes(1).run(|_| {
        set_variable("HCCL_EXEC_TIMEOUT", 1);
        let stream = Stream::new();
        let latch = hold(&stream);
        stream.record(&latch).unwrap();
        assert_error(stream.synchronize(), ErrorKind::Timeout, &["1s for an event"]);
    });
}

#[test]
fn dropping_a_latch_fails_its_waits() {
    Job::threads(1).run(|_| {
        let stream = Stream::new();
        drop(hold(&stream));
        assert_error(stream.synchronize(), ErrorKind::Aborted, &["event that was dropped"]);
    });
}

#[test]
fn a_cancelled_wait_does_not_use_up_a_record() {
    Job::threads(1).run(|_| {
        let stream = Stream::new();
        let latch = hold(&stream);
        hccl::internal::reset(&latch);
        stream.cancel();
        assert_error(stream.synchronize(), ErrorKind::Aborted, &["stopped"]);
        stream.wait(&latch).unwrap();
        release(&latch);
        assert_eq!(stream.synchronize(), Ok(()));
    });
}

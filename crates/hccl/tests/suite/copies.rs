//! Copies in a stream, and the order of streams that share a buffer.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::thread;

use hccl::Reduction::Sum;
use hccl::{Buffer, ErrorKind, Stream};

use crate::events::{assert_held, hold, release};
use crate::harness::{Job, assert_error, assert_same, eventually, pattern};
use crate::streams::{LENGTHS, assert_filled, filled};

#[test]
fn copies_and_fills_keep_their_order_and_their_bounds() {
    Job::threads(1).run(|_| {
        let stream = Stream::new();
        for len in [0].into_iter().chain(LENGTHS) {
            let (from, whole) = (Buffer::from_slice(&pattern(0, len)).unwrap(), filled(9, len + 2));
            stream.copy(&from, &whole.slice(1..len + 1).unwrap()).unwrap();
            let mut plain = vec![0_u32; len + 2];
            // SAFETY: the lengths are right, and nothing touches the memory until the stream is idle.
            unsafe {
                let (source, target) = (whole.as_ptr().cast(), plain.as_mut_ptr().cast());
                stream.copy_raw(source, target, 4 * (len + 2)).unwrap();
                stream.fill_raw(from.as_ptr().cast(), 1, 4 * len).unwrap();
            }
            stream.synchronize().unwrap();
            assert_same(&plain, &[vec![9], pattern(0, len), vec![9]].concat(), "the copy");
            assert_filled(&from, 0x0101_0101);
        }
    });
}

#[test]
fn a_copy_that_cannot_be_right_is_refused() {
    let (stream, buffer) = (Stream::new(), filled(1, 10));
    let copy = |from, into| stream.copy(&buffer.slice(from).unwrap(), &buffer.slice(into).unwrap());
    assert_error(copy(0..4, 4..9), ErrorKind::InvalidArgument, &["4 elements", "target 5"]);
    assert_error(copy(0..5, 4..9), ErrorKind::InvalidArgument, &["overlap"]);
    let guard = buffer.read().unwrap();
    assert_error(copy(0..5, 5..10), ErrorKind::Busy, &["guard"]);
    drop(guard);
    copy(0..5, 5..10).unwrap();
}

#[test]
fn a_large_copy_finishes_though_nobody_waits() {
    let (stream, len) = (Stream::new(), 2 << 20);
    let (from, into) = (filled(7, len), filled(0, len));
    stream.copy(&from, &into).unwrap();
    // Through the kernel, since a guard would itself move the stream.
    let (memory, mut last) = (File::open("/proc/self/mem").unwrap(), [0; 4]);
    eventually("the copy", || {
        memory.read_exact_at(&mut last, into.as_ptr().wrapping_add(len - 1).addr() as u64).unwrap();
        u32::from_ne_bytes(last) == 7
    });
}

#[test]
fn streams_take_turns_on_a_buffer_unless_both_only_read() {
    Job::threads(1).run(|_| {
        let [reader, other_reader, writer, last] = [(); 4].map(|()| Stream::new());
        let [shared, new, early, beside, late] = [1, 2, 0, 0, 0].map(|value| filled(value, 50_000));
        let latch = hold(&reader);
        reader.copy(&shared, &early).unwrap();
        other_reader.copy(&shared, &beside).unwrap();
        assert_filled(&beside, 1);
        writer.copy(&new, &shared).unwrap();
        last.copy(&shared, &late).unwrap();
        assert_held(&last);
        release(&latch);
        assert_filled(&late, 2);
        assert_filled(&early, 1);
    });
}

#[test]
fn a_writer_still_waits_when_the_stream_between_is_cancelled() {
    Job::threads(1).run(|_| {
        let [first, between, last] = [(); 3].map(|()| Stream::new());
        let (shared, latch) = (filled(0, 10), hold(&first));
        for (stream, value) in [(&first, 1), (&between, 2), (&last, 3)] {
            stream.copy(&filled(value, 10), &shared).unwrap();
        }
        between.cancel();
        assert_error(between.synchronize(), ErrorKind::Aborted, &["stopped"]);
        assert_held(&last);
        release(&latch);
        assert_filled(&shared, 3);
    });
}

#[test]
fn calls_behind_other_streams_copies_finish_while_their_owner_does_something_else() {
    Job::processes(2).run(|rank| {
        let (world, copying, calling) = (rank.join(), Stream::new(), Stream::new());
        for len in LENGTHS {
            let buffer = filled(0, len);
            for _ in 0..2 {
                copying.copy(&filled(3, len), &buffer).unwrap();
                world.all_reduce(calling.with(&buffer), Sum).unwrap();
            }
            if rank.index == 0 {
                calling.synchronize().unwrap();
            }
            rank.meet();
            assert_filled(&buffer, 6);
        }
    });
}

#[test]
fn threads_that_copy_both_ways_never_see_half_a_copy() {
    Job::threads(1).run(|_| {
        const LEN: usize = 40_000;
        let shared = [filled(0, LEN), filled(1, LEN)];
        let work = |me: usize| {
            let (stream, seen) = (Stream::new(), filled(0, LEN));
            for round in 0..100 {
                stream.copy(&filled((4 * round + me) as u32, LEN), &shared[me % 2]).unwrap();
                stream.copy(&shared[me % 2], &shared[1 - me % 2]).unwrap();
                stream.copy(&shared[round % 2], &seen).unwrap();
                let first = seen.read().unwrap()[0];
                assert_filled(&seen, first);
            }
        };
        thread::scope(|scope| (0..4).for_each(|me| drop(scope.spawn(move || work(me)))));
    });
}

#[test]
fn a_raw_copy_or_fill_stays_within_a_buffer() {
    let (stream, buffer, mut plain) = (Stream::new(), filled(1, 10), [0_u8; 41]);
    let (start, other) = (buffer.as_ptr().cast::<u8>(), plain.as_mut_ptr());
    // SAFETY: each is refused, and the allocation's padding would hold the extra byte.
    let results = unsafe {
        [
            stream.copy_raw(start, other, 41),
            stream.copy_raw(other, start, 41),
            stream.fill_raw(start, 0, 41),
        ]
    };
    for result in results {
        assert_error(result, ErrorKind::InvalidArgument, &["ends after 40"]);
    }
}

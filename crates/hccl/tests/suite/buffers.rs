//! Nothing frees or changes a buffer while a call uses it, whatever is dropped or forgotten.

use std::mem::forget;

use hccl::{Buffer, ErrorKind, Reduction, Stream};

use crate::harness::{Job, assert_error};
use crate::streams::{assert_filled, filled};

/// Long enough that peers read it in place.
const LEN: usize = 100_000;

#[test]
fn guards_allow_many_readers_or_one_writer_across_clones_and_slices() {
    let buffer = Buffer::from_slice(&[1_u32, 2, 3, 4]).unwrap();
    let (clone, part) = (buffer.clone(), buffer.slice(1..4).unwrap().slice(1..2).unwrap());
    let readers = (buffer.read().unwrap(), part.read().unwrap());
    assert_eq!(*readers.1, [3]);
    assert_error(clone.write(), ErrorKind::Busy, &["guard"]);
    drop(readers);

    let mut writer = part.write().unwrap();
    writer[0] = 9;
    assert_error(buffer.read(), ErrorKind::Busy, &["guard"]);
    assert_error(clone.write(), ErrorKind::Busy, &["guard"]);
    drop(writer);
    assert_eq!(*clone.read().unwrap(), [1, 2, 9, 4]);
}

#[test]
fn impossible_buffers_and_slices_are_refused() {
    for len in [1 << 50, usize::MAX / 4 + 2, usize::MAX] {
        assert_error(Buffer::<u32>::zeroed(len), ErrorKind::OutOfMemory, &["allocate"]);
    }
    let part = filled(0, 8).slice(2..6).unwrap();
    for (start, end) in [(0, 5), (3, 2), (usize::MAX, usize::MAX)] {
        assert_error(part.slice(start..end), ErrorKind::InvalidArgument, &["range"]);
    }
    assert!(part.slice(4..4).unwrap().read().unwrap().is_empty());
}

#[test]
fn a_guard_in_the_way_refuses_the_call_even_if_forgotten() {
    Job::threads(2).run(|rank| {
        let (world, stream) = (rank.join(), Stream::new());
        let (input, output, locked) = (filled(1, LEN), filled(0, LEN), filled(0, LEN));
        let sum = |from, into| world.all_reduce(stream.with_pair(from, into), Reduction::Sum);
        if rank.index == 0 {
            forget(locked.write().unwrap());
            assert_error(sum(&locked, &output), ErrorKind::Busy, &["guard"]);
            assert_error(sum(&input, &locked), ErrorKind::Busy, &["guard"]);
            // The refused call had already claimed its input.
            input.write().unwrap().fill(2);
            forget(input.read().unwrap());
            assert_error(sum(&output, &input), ErrorKind::Busy, &["guard"]);
        }
        sum(&input, &output).unwrap();
        assert_filled(&output, 3);
    });
}

#[test]
fn a_call_follows_another_streams_calls_on_its_buffers() {
    Job::threads(2).run(|rank| {
        let (world, streams) = (rank.join(), [Stream::new(), Stream::new(), Stream::new()]);
        let (first, second, third) = (filled(1, LEN), filled(0, LEN), filled(10, LEN));
        let sum = |lane: usize, from, into| {
            world.lane(lane as u64).all_reduce(streams[lane].with_pair(from, into), Reduction::Sum)
        };
        if rank.index == 1 {
            rank.wait_until(0, "queued");
        }
        sum(0, &first, &second).unwrap();
        // Reads what stream 0 writes, and overwrites what it reads.
        sum(1, &second, &first).unwrap();
        sum(2, &first, &third).unwrap();
        rank.reach("queued");
        assert_filled(&third, 8);
        assert_filled(&first, 4);
        assert_filled(&second, 2);
    });
}

#[test]
fn a_failure_follows_its_buffer_to_another_stream() {
    Job::threads(1).run(|_| {
        let worlds = hccl::Communicator::for_threads(2, &hccl::Config::new()).unwrap();
        let (streams, spoilt, copy) =
            ([Stream::new(), Stream::new()], filled(1, LEN), filled(0, LEN));
        worlds[0].all_reduce(streams[0].with(&spoilt), Reduction::Sum).unwrap();
        streams[1].copy(&spoilt, &copy).unwrap();
        worlds[1].abort();
        assert_error(copy.read(), ErrorKind::Aborted, &["rank 1"]);

        // The same when the call has failed before the copy is queued.
        let late = Stream::new();
        late.copy(&spoilt, &filled(0, LEN)).unwrap();
        assert_error(late.synchronize(), ErrorKind::Aborted, &["rank 1"]);
    });
}

#[test]
fn writing_waits_until_peers_have_read_the_buffer() {
    Job::processes(2).run(|rank| {
        let (world, stream, buffer) = (rank.join(), Stream::new(), filled(0, LEN));
        for round in 1..=100 {
            if rank.index == 0 {
                buffer.write().unwrap().fill(round);
                world.send(stream.with(&buffer), 1).unwrap();
            } else {
                world.recv(stream.with(&buffer), 0).unwrap();
                assert_filled(&buffer, round);
            }
        }
    });
}

/// Rank 0 queues a send and gives its handles to `dispose`, while rank 1 has yet to receive.
fn send_survives(dispose: fn(hccl::Communicator, Stream, Buffer<u32>)) {
    Job::processes(2).run(move |rank| {
        let (world, buffer) = (rank.join(), filled(7 * (1 - rank.index as u32), LEN));
        if rank.index == 0 {
            let stream = Stream::new();
            world.send(stream.with(&buffer), 1).unwrap();
            rank.reach("queued");
            dispose(world, stream, buffer);
            // Had the memory been freed, this would take its place.
            let _successor = filled(8, LEN);
            rank.wait_until(1, "received");
        } else {
            rank.wait_until(0, "queued");
            // Not needed to pass, but it lets a wrong disposal come first.
            std::thread::sleep(std::time::Duration::from_millis(100));
            world.recv(&mut buffer.write().unwrap(), 0).unwrap();
            rank.reach("received");
            assert_filled(&buffer, 7);
        }
    });
}

#[test]
fn a_call_in_flight_survives_dropping_its_buffer_stream_and_communicator() {
    send_survives(|world, stream, buffer| drop((buffer, stream, world)));
    send_survives(|world, stream, buffer| drop((world, buffer, stream)));
}

#[test]
fn a_call_in_flight_survives_forgetting_its_stream_or_communicator() {
    send_survives(|world, stream, _buffer| forget((world, stream)));
    send_survives(|_world, stream, _buffer| forget(stream));
    send_survives(|world, _stream, buffer| forget((world, buffer)));
    send_survives(|world, stream, buffer| {
        forget((world, stream));
        buffer.write().unwrap().fill(9);
    });
}

#[test]
fn a_buffer_can_be_used_again_after_its_failed_stream_is_dropped() {
    Job::threads(2).run(|rank| {
        let (world, stream, buffer) = (rank.join(), Stream::new(), filled(1, 10));
        if rank.index == 0 {
            world.recv(stream.with(&buffer), 1).unwrap();
            world.abort();
            drop(stream);
            assert_error(buffer.read(), ErrorKind::Aborted, &["Recv #0"]);
            buffer.write().unwrap().fill(2);
            assert_filled(&buffer, 2);
        }
        rank.meet();
    });
}

//! Sends and receives in a group.

use hccl::ErrorKind::Aborted;
use hccl::internal::{StreamExt, group_end, group_start};
use hccl::{Buffer, Communicator, Config, Stream, group};

use crate::events::{assert_held, hold, release};
use crate::harness::{Job, Random, assert_error, assert_same, eventually, pattern};
use crate::streams::{assert_filled, filled};

const RANKS: usize = 3;
const WORLDS: usize = 3;
const LARGE: usize = 300_000;

/// Every rank sends to every rank on every communicator, each in an order of its own. `ranks` are
/// those that this thread drives.
fn exchange(ranks: &[[Communicator; WORLDS]], streams: &[Stream], round: usize) {
    let mut random = Random::new(&[round, ranks[0][0].rank()]);
    let message = |world, from, to| {
        let mut random = Random::new(&[round, world, from, to]);
        pattern(random.below(1000), random.pick(&[0, 1, 100, 10_000, LARGE]))
    };
    let mut calls = Vec::new();
    for (which, world) in ranks.iter().flat_map(|worlds| worlds.iter().enumerate()) {
        for peer in 0..RANKS {
            calls.push((world, peer, true, message(which, world.rank(), peer)));
            calls.push((world, peer, false, message(which, peer, world.rank())));
        }
    }
    // In every other round all are parts of one buffer, which must not make them take turns.
    let (arena, mut used) = (filled(0, calls.iter().map(|call| call.3.len()).sum()), 0);
    let buffers = calls.iter().map(|(_, _, sends, data)| {
        used += data.len();
        let part = arena.slice(used - data.len()..used).unwrap();
        let buffer = if round.is_multiple_of(2) { part } else { filled(0, data.len()) };
        if *sends {
            buffer.write().unwrap().copy_from_slice(data);
        }
        buffer
    });
    let buffers: Vec<Buffer<u32>> = buffers.collect();

    group_start();
    for index in random.permutation(calls.len()) {
        let (world, peer, sends, _) = calls[index];
        let data = streams[random.below(streams.len())].with(&buffers[index]);
        group(|| if sends { world.send(data, peer) } else { world.recv(data, peer) }).unwrap();
    }
    group_end().unwrap();
    for index in random.permutation(streams.len()) {
        streams[index].synchronize().unwrap();
    }
    for (buffer, (.., data)) in buffers.iter().zip(&calls) {
        assert_same(&buffer.read().unwrap(), data, &format!("a buffer of round {round}"));
    }
}

fn exchange_on_one_stream_and_on_several(ranks: &[[Communicator; WORLDS]]) {
    let streams = [(); 3].map(|()| Stream::new());
    (0..12).for_each(|round| exchange(ranks, &streams[..1 + round % 3], round));
}

#[test]
fn processes_exchange_in_any_order_at_any_size() {
    Job::processes(RANKS).run(|rank| {
        let (first, second) = (rank.join(), rank.join());
        let third = first.subset(&[0, 1, 2], &Config::new()).unwrap();
        exchange_on_one_stream_and_on_several(&[[first, second, third]]);
    });
}

#[test]
fn one_thread_exchanges_for_every_rank() {
    Job::threads(1).run(|_| {
        let worlds =
            [(); WORLDS].map(|()| Communicator::for_threads(RANKS, &Config::new()).unwrap());
        let ranks = [0, 1, 2].map(|rank| worlds.each_ref().map(|world| world[rank].clone()));
        exchange_on_one_stream_and_on_several(&ranks);
    });
}

/// Sends to this rank itself, on each communicator, into that one's target.
fn send_to_self(
    worlds: &[Communicator],
    stream: &Stream,
    from: &Buffer<u32>,
    into: &[Buffer<u32>],
) {
    let both = |(world, into): (&Communicator, _)| {
        world.recv(stream.with(into), 0)?;
        world.send(stream.with(from), 0)
    };
    group(|| worlds.iter().zip(into).try_for_each(both)).unwrap();
}

#[test]
fn only_the_outermost_end_starts_transfers_and_they_match_in_order() {
    Job::threads(1).run(|rank| {
        let (world, stream, into) = (rank.join(), Stream::new(), [0, 0].map(|_| filled(0, LARGE)));
        group_start();
        for (value, into) in [1, 2].into_iter().zip(into.chunks(1)) {
            send_to_self(std::slice::from_ref(&world), &stream, &filled(value, LARGE), into);
        }
        assert!(stream.is_idle());
        assert_filled(&into[0], 0);
        group_end().unwrap();
        assert_filled(&into[0], 1);
        assert_filled(&into[1], 2);
    });
}

#[test]
fn a_group_keeps_its_place_among_the_tasks_of_its_stream_and_its_buffers() {
    Job::threads(1).run(|rank| {
        let (worlds, stream, other) = ([rank.join(), rank.join()], Stream::new(), Stream::new());
        for ahead in [&stream, &other] {
            let (from, whole, after) = (filled(0, 10), filled(0, 20), filled(0, 20));
            let latch = hold(ahead);
            ahead.copy(&filled(7, 10), &from).unwrap();
            send_to_self(
                &worlds,
                &stream,
                &from,
                &[0..10, 10..20].map(|it| whole.slice(it).unwrap()),
            );
            ahead.copy(&whole, &after).unwrap();
            assert_held(&stream);
            release(&latch);
            assert_filled(&after, 7);
        }
    });
}

/// Queues receives that nothing will meet.
fn receive_in_vain(worlds: &[Communicator], stream: &Stream) -> hccl::Result<()> {
    group(|| worlds.iter().try_for_each(|world| world.recv(stream.with(&filled(0, 1)), 0)))
}

#[test]
fn a_failure_on_one_communicator_spoils_its_buffer_until_it_is_reported() {
    Job::threads(1).run(|rank| {
        let (healthy, doomed, stream) = (rank.join(), rank.join(), Stream::new());
        let (sound, spoilt) = (filled(0, 10), filled(0, 10));
        group_start();
        send_to_self(&[healthy], &stream, &filled(7, 10), std::slice::from_ref(&sound));
        doomed.recv(stream.with(&spoilt), 0).unwrap();
        group_end().unwrap();
        doomed.abort();
        eventually("the stream to be idle", || stream.is_idle());
        assert_error(spoilt.read(), Aborted, &["Recv #0"]);
        assert_error(stream.synchronize(), Aborted, &["Recv #0"]);
        assert_filled(&sound, 7);
        assert_filled(&spoilt, 0);
    });
}

#[test]
fn a_failed_communicator_does_not_keep_back_other_streams_transfers() {
    Job::threads(1).run(|rank| {
        let (doomed, healthy, into) = ([rank.join()], [rank.join()], [filled(0, 10)]);
        let streams = [Stream::new(), Stream::new()];
        doomed[0].abort();
        group_start();
        receive_in_vain(&doomed, &streams[0]).unwrap();
        send_to_self(&healthy, &streams[1], &filled(7, 10), &into);
        assert_error(group_end(), Aborted, &["Recv #0"]);
        assert_filled(&into[0], 7);
    });
}

#[test]
fn stopping_a_stream_stops_every_communicators_transfers_and_leaves_it_usable() {
    Job::threads(1).run(|rank| {
        for is_cancelled in [true, false] {
            let (worlds, stream) = ([rank.join(), rank.join()], Stream::new());
            stream.stop_on_failure(!is_cancelled);
            receive_in_vain(&worlds, &stream).unwrap();
            if is_cancelled {
                stream.cancel()
            } else {
                worlds[0].abort()
            }
            assert_error(stream.synchronize(), Aborted, &[]);
            assert_error(worlds[1].check(), Aborted, &["stopped a stream"]);

            stream.stop_on_failure(false);
            assert_eq!(stream.synchronize().is_ok(), is_cancelled);
            let (worlds, into) = ([rank.join(), rank.join()], [filled(0, 10), filled(0, 10)]);
            send_to_self(&worlds, &stream, &filled(7, 10), &into);
            stream.synchronize().unwrap();
            assert_filled(&into[1], 7);
        }
    });
}

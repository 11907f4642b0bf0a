//! Capturing calls, and replaying them.

mod misuse;
mod random;

use hccl::Reduction::{Max, Sum};
use hccl::internal::StreamExt;
use hccl::{Buffer, Communicator, Config, Event, Graph, Stream};

use crate::allocations::assert_allocates_nothing;
use crate::harness::{Job, eventually};
use crate::streams::{LENGTHS, assert_filled, filled};

fn sums(world: &Communicator, stream: &Stream, buffers: &[Buffer<u32>]) -> Graph {
    let sum = |buffer| world.all_reduce(stream.with(buffer), Sum);
    stream.capture(|| buffers.iter().try_for_each(sum)).unwrap()
}

fn run(stream: &Stream, graph: &Graph) {
    stream.replay(graph).and_then(|()| stream.synchronize()).unwrap();
}

#[test]
fn small_calls_are_fused_and_each_replay_reads_the_current_contents() {
    Job::processes(3).run(|rank| {
        let (world, stream) = (rank.join(), Stream::new());
        let buffers = Vec::from_iter([64; 200].into_iter().chain([100_000]).map(|n| filled(1, n)));
        // Rank 0 has ended its capture before the others begin theirs.
        if rank.index > 0 {
            rank.wait_until(0, "captured");
        }
        let graph = sums(&world, &stream, &buffers);
        rank.reach("captured");
        assert_filled(&buffers[0], 1);
        assert_eq!((graph.captured(), graph.steps()), (201, None));
        for round in 0..3 {
            (0..).zip(&buffers).for_each(|(index, it)| it.write().unwrap().fill(round + index));
            stream.replay(&graph).unwrap();
            (0..).zip(&buffers).for_each(|(index, it)| assert_filled(it, 3 * (round + index)));
        }
        assert_eq!(graph.steps(), Some(2));
    });
}

#[test]
fn fusion_follows_the_dependencies_of_every_rank() {
    Job::threads(2).run(|rank| {
        let (world, stream, me) = (rank.join(), Stream::new(), rank.index as u32);
        let [first, second, third] = [1, 2, 3].map(|value| filled(value + 10 * me, 4));
        // The root only reads the first buffer twice, but the other rank must write it in order.
        let graph = stream.capture(|| {
            world.broadcast(stream.with(&first), 0)?;
            world.broadcast(stream.with(if me == 0 { &second } else { &first }), 0)?;
            world.broadcast(stream.with(&third), 0)
        });
        let graph = graph.unwrap();
        run(&stream, &graph);
        assert_eq!(graph.steps(), Some(2));
        assert_filled(&first, 1 + me);
        assert_filled(&third, 3);
    });
}

#[test]
fn replays_keep_their_place_among_calls_and_among_themselves() {
    Job::threads(2).run(|rank| {
        let (world, streams) = (rank.join(), [Stream::new(), Stream::new()]);
        for len in LENGTHS {
            let (buffer, copy) = (filled(1, len), filled(0, len));
            let double = sums(&world, &streams[0], std::slice::from_ref(&buffer));
            let keep = streams[0].capture(|| streams[0].copy(&buffer, &copy)).unwrap();
            // All of it is queued before the first replay has compiled anything.
            for turn in 0..3 {
                streams[turn % 2].replay(&double).unwrap();
                streams[1].replay(&double).unwrap();
                world.all_reduce(streams[0].with(&buffer), Sum).unwrap();
            }
            streams[1].replay(&keep).unwrap();
            drop((double, keep, buffer));
            assert_filled(&copy, 1 << 9);
        }
    });
}

#[test]
fn independent_calls_overlap_and_go_on_in_the_background() {
    Job::threads(3).run(|rank| {
        let (world, stream) = (rank.join(), Stream::new());
        let pair_with = |peer| world.subset(&[0, peer], &Config::new()).unwrap();
        let peers = [&[2, 1][..], &[1], &[2]][rank.index];
        let pairs = Vec::from_iter(peers.iter().map(|&peer| (pair_with(peer), filled(1, 200_000))));
        let sum = |(pair, buffer): &(Communicator, _)| pair.all_reduce(stream.with(buffer), Sum);
        let graph = stream.capture(|| pairs.iter().try_for_each(sum)).unwrap();
        run(&stream, &graph);

        if rank.index == 2 {
            rank.wait_until(1, "finished");
        }
        stream.replay(&graph).unwrap();
        if rank.index == 0 {
            rank.wait_until(2, "finished");
        }
        pairs.iter().for_each(|(_, buffer)| assert_filled(buffer, 4));
        rank.reach("finished");
    });
}

#[test]
fn a_chain_of_transfers_needs_only_its_own_ranks() {
    Job::processes(5).run(|rank| {
        let (world, stream, me) = (rank.join(), Stream::new(), rank.index);
        let parts = [0, 1, 2].map(|part| filled(part + 10 * me as u32, 8));
        let pass_on = |part| {
            if me > 0 {
                world.recv(stream.with(part), me - 1)?;
            }
            if me < 3 { world.send(stream.with(part), me + 1) } else { Ok(()) }
        };
        if me < 4 {
            let graph = stream.capture(|| parts.iter().try_for_each(pass_on)).unwrap();
            (0..2).for_each(|_| run(&stream, &graph));
            (0..).zip(&parts).for_each(|(value, part)| assert_filled(part, value));
            assert_eq!(graph.steps(), Some([1, 2, 2, 1][me]));
        }
        world.barrier().unwrap();
    });
}

#[test]
fn a_group_of_transfers_may_span_communicators_and_include_this_rank() {
    Job::threads(3).run(|rank| {
        let (worlds, stream) = ([rank.join(), rank.join()], Stream::new());
        for len in [1, 100_000] {
            let (own, all) = (filled(rank.index as u32, len), filled(9, 6 * len));
            let part = |index: usize| all.slice(index * len..(index + 1) * len).unwrap();
            let swap = |index: usize| {
                worlds[index / 3].recv(stream.with(&part(index)), index % 3)?;
                worlds[index / 3].send(stream.with(&own), index % 3)
            };
            run(&stream, &stream.capture(|| hccl::group(|| (0..6).try_for_each(swap))).unwrap());
            (0..6).for_each(|index| assert_filled(&part(index), index as u32 % 3));
        }
    });
}

#[test]
fn nothing_overtakes_a_barrier_on_any_stream_that_an_event_draws_in() {
    Job::threads(2).run(|rank| {
        let (world, [main, side], event) =
            (rank.join(), [(); 2].map(|()| Stream::new()), Event::new());
        let [source, before, after] = [1, 0, 0].map(|value| filled(value, 1));
        let capture = main.begin_capture().unwrap();
        world.barrier_on(&main).and_then(|()| main.record(&event)).unwrap();
        assert!(!side.is_part_of(&capture));
        side.wait(&event).and_then(|()| side.copy(&source, &after)).unwrap();
        assert!(side.is_part_of(&capture) && side.is_capturing());
        let graph = capture.end().unwrap();
        side.copy(&source, &before).unwrap();
        run(&side, &graph);
        [&before, &after].into_iter().for_each(|buffer| assert_filled(buffer, 1));

        after.write().unwrap()[0] = 0;
        if rank.index == 0 {
            main.replay(&graph).unwrap();
            assert_eq!(main.synchronize_within(std::time::Duration::from_millis(20)), Ok(false));
            // SAFETY: the copy that writes it waits for a rank that waits for this one.
            assert_eq!(unsafe { *after.as_ptr() }, 0);
            rank.reach("looked");
            eventually("the replay", || main.is_idle());
        } else {
            rank.wait_until(0, "looked");
            run(&main, &graph);
        }
        assert_filled(&after, 1);
    });
}

#[test]
fn graphs_on_different_lanes_are_replayed_in_any_order() {
    Job::threads(2).run(|rank| {
        let world = rank.join();
        let lanes = [1, 2].map(|lane| (Stream::new(), [filled(lane, 3), filled(lane, 90_000)]));
        let graphs = [0, 1].map(|it| sums(&world.lane(it as u64), &lanes[it].0, &lanes[it].1));
        for turn in 0..4 {
            let which = (turn + rank.index) % 2;
            lanes[which].0.replay(&graphs[which]).unwrap();
        }
        for (value, (_, buffers)) in [4, 8].into_iter().zip(&lanes) {
            buffers.iter().for_each(|buffer| assert_filled(buffer, value));
        }
    });
}

#[test]
fn so_are_graphs_of_transfers_alone_even_the_first_time() {
    Job::threads(2).run(|rank| {
        let world = rank.join();
        let lanes = [1, 2].map(|it| (Stream::new(), filled(it * (1 - rank.index as u32), 3)));
        for which in [rank.index, 1 - rank.index] {
            let (lane, (stream, buffer)) = (world.lane(which as u64 + 1), &lanes[which]);
            let graph = stream.capture(|| match rank.index {
                0 => lane.send(stream.with(buffer), 1),
                _ => lane.recv(stream.with(buffer), 0),
            });
            stream.replay(&graph.unwrap()).unwrap();
        }
        lanes.iter().zip(1..).for_each(|((_, buffer), value)| assert_filled(buffer, value));
    });
}

#[test]
fn fuse_makes_one_call_of_each_kind() {
    Job::threads(2).run(|rank| {
        let (world, stream) = (rank.join(), Stream::new());
        let buffers = [3, 0, 70_000, 5].map(|len| filled(rank.index as u32 + 1, len));
        let reduce = |(buffer, how)| world.all_reduce(stream.with(buffer), how);
        stream.fuse(|| buffers.iter().zip([Sum, Sum, Sum, Max]).try_for_each(reduce)).unwrap();
        buffers.iter().zip([3, 3, 3, 2]).for_each(|(buffer, value)| assert_filled(buffer, value));
        let error = world.all_reduce(&mut vec![0_u8; rank.index], Sum).unwrap_err();
        assert!(error.to_string().contains("AllReduce #2"), "{error}");
    });
}

#[test]
fn a_replay_allocates_nothing() {
    Job::processes(2).run(|rank| {
        let (world, stream, peer) = (rank.join(), Stream::new(), 1 - rank.index);
        let buffers = [(); 100].map(|()| filled(0, 2));
        let graph = stream.capture(|| {
            stream.copy(&buffers[0], &buffers[1])?;
            world.send(stream.with(&buffers[0]), peer)?;
            world.recv(stream.with(&buffers[1]), peer)?;
            world.broadcast(stream.with(&buffers[2]), 0)?;
            buffers.iter().try_for_each(|it| world.all_reduce(stream.with(it), Sum))
        });
        let graph = graph.unwrap();
        let replay = || stream.replay(&graph).and_then(|()| stream.synchronize());
        assert_allocates_nothing(&world, "a replay", replay);
    });
}

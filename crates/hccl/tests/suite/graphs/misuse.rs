//! Graphs that cannot work end in errors that say why.

use std::time::Duration;

use hccl::ErrorKind::{Aborted, Busy, InvalidArgument, Mismatch, PeerLost, Timeout, Unsupported};
use hccl::Reduction::{Max, Sum};
use hccl::internal::StreamExt;
use hccl::{Blocks, Communicator, Config, Event, Result, Stream};

use super::{run, sums};
use crate::harness::{Child, Job, Spawn, assert_error};
use crate::streams::{assert_filled, filled};

fn capture_and_run(stream: &Stream, calls: impl FnOnce() -> Result<()>) -> Result<()> {
    stream.replay(&stream.capture(calls).unwrap()).and_then(|()| stream.synchronize())
}

#[test]
fn graphs_that_differ_fail_before_any_data_moves() {
    Job::threads(3).run(|rank| {
        let (stream, is_odd) = (Stream::new(), rank.index == 2);
        let (first, second, long) = (filled(1, 6), filled(1, 6), filled(1, 7));
        let check = |words: &str, last: &dyn Fn(&Communicator) -> Result<()>| {
            let world = rank.join();
            let calls = || world.all_reduce(stream.with(&first), Sum).and_then(|()| last(&world));
            let error = assert_error(capture_and_run(&stream, calls), Mismatch, &[words]);
            assert_eq!(error.ranks(), [0, 2]);
            assert_error(world.check(), Mismatch, &["graphs differ"]);
            assert_filled(&first, 1);
        };
        check("in AllReduce #1, the count is 6 on rank 0 but 7 on rank 2", &|world| {
            world.all_reduce(stream.with(if is_odd { &long } else { &second }), Sum)
        });
        check("the reduction is", &|world| {
            world.all_reduce(stream.with(&second), if is_odd { Max } else { Sum })
        });
        check("rank 0 has no counterpart in the graph of rank 2", &|world| match is_odd {
            true => Ok(()),
            false => world.barrier_on(&stream),
        });
        check("in Send #0 to rank 0 on lane 4, rank 2 has no counterpart", &|world| match is_odd {
            true => world.lane(4).send(stream.with(&second), 0),
            false => Ok(()),
        });
        check("ranks 0 and 2 give other counts", &|world| {
            let counts = if is_odd { [1, 2, 3] } else { [3, 2, 1] };
            world.all_gather_v(stream.with(&second), Blocks::packed(&counts))
        });
    });
}

#[test]
fn fusion_does_not_hide_a_mismatch_that_cancels_out() {
    Job::threads(2).run(|rank| {
        let (stream, buffers) = (Stream::new(), [(); 4].map(|()| filled(0, 4)));
        let world = rank.join();
        let swap = |call: usize| {
            let (sent, received) = ([1, 1 + call], [[1, 1], [2 - call, 1 + call]][rank.index]);
            let data = stream.with_pair(&buffers[call], &buffers[2 + call]);
            world.all_to_all_v(data, Blocks::packed(&sent), Blocks::packed(&received))
        };
        let outcome = capture_and_run(&stream, || (0..2).try_for_each(swap));
        assert_error(outcome.and_then(|()| world.barrier()), Mismatch, &["this pair's byte count"]);

        let world = rank.join();
        let parts = [0, 1].map(|call| filled(0, 1 + (call + rank.index) % 2));
        let sum = |part| world.all_reduce(stream.with(part), Sum);
        let outcome = stream.fuse(|| parts.iter().try_for_each(sum));
        assert_error(outcome.and(stream.synchronize()), Mismatch, &["their counts"]);
    });
}

#[test]
fn a_deadlock_is_found_even_across_communicators() {
    Job::threads(3).run(|rank| {
        let (stream, buffer, me) = (Stream::new(), filled(0, 1), rank.index);
        let (world, next, previous) = (rank.join(), (me + 1) % 3, (me + 2) % 3);
        let outcome = capture_and_run(&stream, || {
            world.recv(stream.with(&buffer), previous)?;
            world.send(stream.with(&buffer), next)
        });
        let clause = "on rank 1, Send #0 to rank 2 waits for Recv #0 from rank 0";
        assert_eq!(assert_error(outcome, Mismatch, &["deadlock", clause]).ranks(), [0, 1, 2]);

        let world = rank.join();
        let pairs =
            [[me, next], [previous, me]].map(|it| world.subset(&it, &Config::new()).unwrap());
        let sum = |pair: &Communicator| pair.all_reduce(stream.with(&buffer), Sum);
        let outcome = capture_and_run(&stream, || pairs.iter().try_for_each(sum));
        assert_error(outcome, Mismatch, &["deadlock", "AllReduce #0 of the subset [2, 0]"]);
        world.barrier().unwrap();
    });
}

#[test]
fn a_replay_that_meets_another_graph_or_a_call_is_a_mismatch() {
    Job::threads(2).run(|rank| {
        let (stream, buffers) = (Stream::new(), [filled(1, 4), filled(1, 100_000)]);
        let world = rank.join();
        let graphs = [1, 2].map(|len| sums(&world, &stream, &buffers[..len]));
        graphs.iter().for_each(|graph| run(&stream, graph));
        let outcome = stream.replay(&graphs[rank.index]).and(stream.synchronize());
        assert_error(outcome, Mismatch, &["#2"]);

        let world = rank.join();
        let outcome = match rank.index {
            0 => stream.replay(&sums(&world, &stream, &buffers)).and(stream.synchronize()),
            _ => world.all_reduce(&mut [1_u32; 4], Sum),
        };
        assert_error(outcome, Mismatch, &["the operation is", "Graph on rank 0"]);
    });
}

#[test]
fn a_synchronize_spoils_a_capture_and_other_mistakes_do_not() {
    Job::threads(1).run(|rank| {
        let (world, stream, buffer) = (rank.join(), Stream::new(), filled(1, 4));
        let (event, outside, empty) = (Event::new(), Event::new(), sums(&world, &stream, &[]));
        let waits: [&dyn Fn() -> Result<()>; 3] = [
            &|| stream.synchronize(),
            &|| stream.synchronize_within(Duration::ZERO).map(drop),
            &|| stream.record(&event).and_then(|()| event.synchronize()),
        ];
        for wait in waits {
            let capture = stream.begin_capture().unwrap();
            assert_error(wait(), InvalidArgument, &["cannot synchronize during a capture"]);
            assert_error(capture.end(), InvalidArgument, &["spoilt by a synchronize"]);
            wait().unwrap();
        }

        let twins = Communicator::for_threads(2, &Config::new()).unwrap();
        let capture = stream.begin_capture().unwrap();
        assert_error(stream.begin_capture(), InvalidArgument, &["another capture"]);
        assert_error(stream.call(|| ()), Unsupported, &["cannot hold a callback"]);
        assert_error(stream.replay(&empty), Unsupported, &["cannot hold a replay"]);
        assert_error(stream.wait(&outside), Unsupported, &["not recorded in its capture"]);
        assert_error(world.recv_any(stream.with(&buffer)), Unsupported, &["from any rank"]);
        assert_error(world.broadcast(stream.with(&buffer), 1), InvalidArgument, &["root is 1"]);
        twins[0].barrier_on(&stream).unwrap();
        assert_error(twins[1].barrier_on(&stream), Unsupported, &["one rank of a communicator"]);
        assert_eq!(capture.end().unwrap().captured(), 1);
        run(&stream, &empty);

        let sum = || world.all_reduce(stream.with(&buffer), Sum);
        assert_error(stream.fuse(|| sum().and(sum())), InvalidArgument, &["1 must follow call 0"]);
        let send = || world.send(stream.with(&buffer), 0);
        assert_error(stream.fuse(send), InvalidArgument, &["only collectives"]);
    });
}

#[test]
fn a_replay_is_refused_while_a_guard_lives_and_after_its_communicator() {
    Job::threads(2).run(|rank| {
        let (world, stream, buffers) = (rank.join(), Stream::new(), [filled(1, 4)]);
        let graph = sums(&world, &stream, &buffers);
        let guard = buffers[0].read().unwrap();
        assert_error(stream.replay(&graph), Busy, &["guard"]);
        drop(guard);
        stream.replay(&graph).unwrap();
        drop(world);
        assert!(stream.is_idle());
        assert_filled(&buffers[0], 2);
        assert_error(stream.replay(&graph), InvalidArgument, &["communicators is gone"]);

        let world = rank.join();
        let graph = sums(&world, &stream, &buffers);
        world.close().unwrap();
        assert_error(stream.replay(&graph), Aborted, &["replaying a graph", "is closed"]);
    });
}

#[test]
fn a_failed_communicator_can_be_dropped_under_a_replay_whose_other_one_goes_on() {
    Job::threads(2).run(|rank| {
        let (doomed, sound, stream) = (rank.join(), rank.join(), Stream::new());
        let buffers = [filled(1, 4), filled(1, 4)];
        let graph = stream.capture(|| {
            doomed.all_reduce(stream.with(&buffers[0]), Sum)?;
            doomed.all_reduce(stream.with(&buffers[0]), Sum)?;
            sound.all_reduce(stream.with(&buffers[1]), Sum)
        });
        let (graph, gate) = (graph.unwrap(), hccl::internal::latch());
        run(&stream, &graph);
        if rank.index == 1 {
            stream.wait(&gate).unwrap();
        }
        stream.replay(&graph).unwrap();
        rank.meet();
        doomed.abort();
        drop(doomed);
        Stream::new().record(&gate).unwrap();
        assert_error(stream.synchronize(), Aborted, &["aborted the communicator"]);
        assert_filled(&buffers[1], 4);
    });
}

#[test]
fn a_late_a_stopping_and_a_dead_rank_are_named() {
    Job::processes(2).losing(1).run(|rank| {
        let (stream, buffers) = (Stream::new(), [filled(1, 4), filled(1, 100_000)]);
        let worlds = [(); 3].map(|()| rank.join());
        let graphs = worlds.each_ref().map(|world| sums(world, &stream, &buffers));
        graphs.iter().for_each(|graph| run(&stream, graph));
        let outcome = |graph| stream.replay(graph).and(stream.synchronize());
        if rank.index == 1 {
            rank.wait_until(0, "timed out");
            let gate = hccl::internal::latch();
            stream.wait(&gate).and_then(|()| stream.replay(&graphs[1])).unwrap();
            stream.cancel();
            rank.hang();
        }
        stream.set_timeout(Some(Duration::from_millis(300)));
        assert_eq!(assert_error(outcome(&graphs[0]), Timeout, &["AllReduce #1"]).ranks(), [1]);
        stream.set_timeout(None);
        rank.reach("timed out");
        assert_error(outcome(&graphs[1]), Aborted, &["rank 1 stopped a stream"]);
        rank.kill(1);
        assert_error(outcome(&graphs[2]), PeerLost, &["rank 1 has exited"]);
    });
}

#[test]
fn graphs_and_captures_are_inert_in_a_forked_child() {
    Job::processes(2).run(|rank| {
        let (world, stream, buffers) = (rank.join(), Stream::new(), [filled(1, 4)]);
        let graph = sums(&world, &stream, &buffers);
        let mut capture = stream.begin_capture().ok();
        let child = || {
            assert_error(Stream::new().replay(&graph), InvalidArgument, &["graph", "a fork"]);
            assert_error(stream.copy(&buffers[0], &filled(0, 4)), InvalidArgument, &["a fork"]);
            assert_error(capture.take().unwrap().end(), InvalidArgument, &["capture", "a fork"]);
        };
        Child::start(Spawn::Fork, child).succeeds();
        drop(capture);
        run(&stream, &graph);
        assert_filled(&buffers[0], 2);
    });
}

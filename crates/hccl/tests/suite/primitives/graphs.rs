//! Custom operators inside graphs.

use std::time::Duration;

use hccl::ErrorKind::{InvalidArgument, Timeout};
use hccl::Reduction::Sum;
use hccl::primitives::{Thread, batch};
use hccl::{Communicator, Config, Event, Result, Stream};

use super::{Mesh, NEVER, on_every_link};
use crate::harness::{Job, assert_error};
use crate::streams::{assert_filled, filled};

#[test]
fn an_operator_with_a_thread_for_each_peer_is_replayed_between_calls() {
    const LEN: usize = 100_000;
    on_every_link(|rank, mesh @ Mesh { main, channels, stream, world }| {
        let helpers = [Thread::new(world), Thread::new(world)];
        let [input, total, others] = [LEN, LEN, 2 * LEN].map(|len| filled(0, len));
        let gather_from_others = || -> Result<()> {
            // Each helper is given its wait before the notify that ends it is queued.
            for (index, (helper, channel)) in helpers.iter().zip(channels).enumerate() {
                let part = others.slice(index * LEN..(index + 1) * LEN)?;
                helper.wait(0, NEVER)?;
                helper.read(channel, &channel.window::<u32>().slice(0..LEN)?, &part)?;
                helper.notify(main, 0)?;
            }
            main.copy(&total, &world.window::<u32>()?.slice(0..LEN)?)?;
            mesh.meet()?;
            helpers.iter().try_for_each(|helper| main.notify(helper, 0))?;
            helpers.iter().try_for_each(|_| main.wait(0, NEVER))?;
            mesh.meet()
        };
        for is_batched in [false, true] {
            let graph = stream.capture(|| {
                world.all_reduce(stream.with_pair(&input, &total), Sum)?;
                if is_batched { batch(gather_from_others) } else { gather_from_others() }?;
                world.all_reduce(stream.with(&others), Sum)
            })?;
            for round in 0..3 {
                input.write()?.fill(round + rank.index as u32);
                stream.replay(&graph)?;
                assert_filled(&others, 9 * (round + 1));
            }
            assert_eq!(graph.steps(), Some(5));
        }
        Ok(())
    });
}

#[test]
fn a_replayed_wait_times_out_and_a_graph_of_steps_needs_its_communicator() {
    Job::threads(2).run(|rank| {
        let mesh = Mesh::join(rank, &Config::new());
        let Mesh { main, channels, stream, .. } = &mesh;
        let wait = || main.wait_for_peer(&channels[0], 3, Duration::from_millis(200));
        let graph = stream.capture(wait).unwrap();
        if rank.index == 0 {
            let outcome = stream.replay(&graph).and(stream.synchronize());
            assert_error(outcome, Timeout, &["notify 3", "rank 1"]);
        }
        rank.meet();
        drop(mesh);
        assert_error(Stream::new().replay(&graph), InvalidArgument, &["is gone"]);
    });
}

#[test]
fn an_operator_is_captured_twice_with_a_call_on_its_output_between() {
    on_every_link(|_, Mesh { main, stream, world, .. }| {
        let (helper, [input, output]) = (Thread::new(world), [1, 0].map(|it| filled(it, 10)));
        let operator = |from, into| -> Result<()> {
            helper.wait(0, NEVER)?;
            helper.copy(from, into)?;
            helper.notify(main, 0)?;
            main.notify(&helper, 0)?;
            main.wait(0, NEVER)
        };
        let graph = stream.capture(|| {
            operator(&input, &output)?;
            world.all_reduce(stream.with(&output), Sum)?;
            operator(&output, &input)
        })?;
        for expected in [3, 9] {
            stream.replay(&graph)?;
            assert_filled(&input, expected);
        }
        Ok(())
    });
}

#[test]
fn operators_of_two_communicators_take_turns_with_a_buffer() {
    Job::threads(2).run(|rank| {
        let mesh = Mesh::join(rank, &Config::new());
        let Mesh { main, channels, stream, world } = &mesh;
        let other = Thread::new(&world.subset(&[rank.index], &Config::new()).unwrap());
        let [new, shared, seen] = [7, 0, 0].map(|it| filled(it, 10));
        if rank.index == 0 {
            let graph = stream.capture(|| {
                main.wait_for_peer(&channels[0], 0, NEVER)?;
                main.copy(&new, &shared)?;
                other.copy(&shared, &seen)
            });
            stream.replay(&graph.unwrap()).unwrap();
            (0..100).for_each(|_| assert!(!stream.is_idle()));
        }
        rank.meet();
        if rank.index == 1 {
            main.notify_peer(&channels[0], 0).unwrap();
        }
        mesh.meet().and_then(|()| stream.synchronize()).unwrap();
        assert_filled(&seen, [7, 0][rank.index]);
    });
}

#[test]
fn calls_that_only_a_notify_orders_are_not_fused() {
    on_every_link(|_, Mesh { main, stream, world, .. }| {
        let (side, fork) = (Stream::new(), Event::new());
        let (second, [early, late]) =
            (Thread::on_stream(world, &side), [1, 2].map(|it| filled(it, 4)));
        let graph = stream.capture(|| {
            stream.record(&fork)?;
            side.wait(&fork)?;
            world.all_reduce(stream.with(&early), Sum)?;
            main.notify(&second, 0)?;
            second.wait(0, NEVER)?;
            world.all_reduce(side.with(&late), Sum)
        })?;
        stream.replay(&graph)?;
        assert_filled(&late, 6);
        assert_eq!(graph.steps(), Some(4));
        Ok(())
    });
}

#[test]
fn a_thread_of_its_own_joins_the_capture_that_holds_its_rank() {
    let ranks = Communicator::for_threads(2, &Config::new()).unwrap();
    let (streams, [from, into]) = ([Stream::new(), Stream::new()], [1, 0].map(|it| filled(it, 4)));
    let (main, helper) = (Thread::on_stream(&ranks[0], &streams[0]), Thread::new(&ranks[0]));
    let [first, second] = streams.each_ref().map(|stream| stream.begin_capture().unwrap());
    Stream::new().capture(|| Ok(())).unwrap();
    assert_error(helper.wait(0, NEVER), InvalidArgument, &["several captures"]);
    main.notify(&helper, 0).unwrap();
    helper.wait(0, NEVER).and_then(|()| helper.copy(&from, &into)).unwrap();
    let [first, second] = [first, second].map(|capture| capture.end().unwrap());
    assert_eq!(second.captured(), 0);
    assert_filled(&into, 0);
    streams[0].replay(&first).unwrap();
    assert_filled(&into, 1);
}

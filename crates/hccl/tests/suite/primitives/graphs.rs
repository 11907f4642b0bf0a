//! Custom operators inside graphs.

use std::time::Duration;

use hccl::ErrorKind::{InvalidArgument, Timeout};
use hccl::Reduction::Sum;
use hccl::primitives::{Thread, batch};
use hccl::{Config, Result};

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
        assert_error(hccl::Stream::new().replay(&graph), InvalidArgument, &["is gone"]);
    });
}

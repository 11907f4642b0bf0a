//! Group calls.

mod misuse;
mod transfers;

use hccl::Reduction::Sum;
use hccl::{Communicator, Config, ErrorKind, Joining, RootInfo, Stream, group};

use crate::bootstrap::assert_connected;
use crate::harness::{Job, assert_error};
use crate::streams::{LENGTHS, assert_filled, filled};

/// The manual's second example, whose AllGather reads what its ReduceScatter wrote.
fn sum_in_two_steps(ranks: &[Communicator]) {
    for len in LENGTHS.map(|len| len.div_ceil(3)) {
        let size = ranks[0].size();
        let parts = ranks.iter().map(|world| (world, Stream::new(), filled(1, size * len)));
        let parts: Vec<_> = parts.collect();
        group(|| {
            parts.iter().try_for_each(|(world, stream, whole)| {
                let shard = filled(0, len);
                world.reduce_scatter(stream.with_pair(whole, &shard), Sum)?;
                group(|| world.all_gather(stream.with_pair(&shard, whole)))
            })
        })
        .unwrap();
        for (_, stream, whole) in &parts {
            stream.synchronize().unwrap();
            assert_filled(whole, size as u32);
        }
    }
}

#[test]
fn one_thread_makes_uses_and_closes_every_rank() {
    Job::threads(1).run(|_| {
        let root = RootInfo::new().unwrap();
        let start = |rank| Joining::start(&root, rank, 3, &Config::new());
        let joining = group(|| Ok([start(0)?, start(1)?, start(2)?])).unwrap();
        let ranks = joining.map(|one| one.wait().unwrap());
        sum_in_two_steps(&ranks);
        group(|| ranks.iter().try_for_each(Communicator::close)).unwrap();
        for world in &ranks {
            assert_error(world.check(), ErrorKind::Aborted, &["closed"]);
        }
    });
}

#[test]
fn each_process_makes_uses_and_closes_several_ranks() {
    Job::processes(2).run(|rank| {
        let root = rank.root_info();
        let start = |local| Joining::start(&root, local + rank.index, 4, &Config::new());
        let ranks = group(|| Ok([start(2)?, start(0)?])).unwrap().map(|one| one.wait().unwrap());
        sum_in_two_steps(&ranks);
        group(|| ranks.iter().try_for_each(Communicator::close)).unwrap();
    });
}

#[test]
fn processes_join_several_communicators_in_any_order() {
    Job::processes(3).run(|rank| {
        let roots = [(); 3].map(|()| rank.root_info());
        let start = |turn: usize| {
            Joining::start(&roots[(turn + rank.index) % 3], rank.index, 3, &Config::new())
        };
        let mut joining = group(|| Ok([start(0)?, start(1)?, start(2)?])).unwrap();
        joining.rotate_right(rank.index);
        let worlds = joining.map(|one| one.wait().unwrap());
        worlds.iter().for_each(|world| assert_connected(world, rank.index, 3));
        sum_in_two_steps(&worlds[..1]);
    });
}

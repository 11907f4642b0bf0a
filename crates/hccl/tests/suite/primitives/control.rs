//! The rank graph, contexts, and the lives of windows.

use hccl::ErrorKind::InvalidArgument;
use hccl::primitives::Transport::{Network, SharedMemory};
use hccl::primitives::{Channel, RankGraph, Thread};
use hccl::{Buffer, Config};

use super::{NEVER, on_every_link};
use crate::harness::{Job, assert_error};

fn instances(graph: &RankGraph) -> Vec<Vec<Vec<usize>>> {
    graph.layers().iter().map(|layer| layer.instances().to_vec()).collect()
}

#[test]
fn layers_are_servers_super_pods_and_the_cluster() {
    const LAYOUT: &[usize] = &[0, 1, 2, 0, 1];
    Job::on_servers(LAYOUT).run(|rank| {
        let config = Config::new().variable("HCCL_LOGIC_SUPERPOD_ID", LAYOUT[rank.index] % 2);
        let world = rank.join_with(&config);
        let graph = world.rank_graph().unwrap();
        let servers = vec![vec![0, 3], vec![1, 4], vec![2]];
        let pods = vec![vec![0, 2, 3], vec![1, 4]];
        assert_eq!(instances(&graph), [servers, pods, vec![vec![0, 1, 2, 3, 4]]]);
        let link = |to| graph.link(3, to).map(|link| (link.layer, link.transport));
        let expected =
            [Some((0, SharedMemory)), Some((2, Network)), Some((1, Network)), None, None];
        assert_eq!([0, 1, 2, 3, 5].map(link), expected);

        let members: &[usize] = if rank.index % 3 == 1 { &[4, 1] } else { &[2, 3, 0] };
        let graph = world.subset(members, &Config::new()).unwrap().rank_graph().unwrap();
        match members.len() {
            2 => assert_eq!(instances(&graph), [[[0, 1]]]),
            _ => assert_eq!(instances(&graph), [vec![vec![0], vec![1, 2]], vec![vec![0, 1, 2]]]),
        }
    });
}

#[test]
fn a_context_is_kept_under_its_tag() {
    Job::threads(1).run(|rank| {
        let world = rank.join();
        assert!(world.context("ring").unwrap().is_none());
        world.create_context("ring", 3).unwrap().write().unwrap()[1] = 7;
        assert_error(world.create_context("ring", 3), InvalidArgument, &["exists already"]);
        assert_eq!(*world.lane(1).context("ring").unwrap().unwrap().read().unwrap(), [0, 7, 0]);
        assert!(world.subset(&[0], &Config::new()).unwrap().context("ring").unwrap().is_none());
    });
}

#[test]
fn a_subset_has_windows_and_notifies_of_its_own() {
    on_every_link(|rank, mesh| {
        let half = mesh.world.subset(&[2, 0, 1], &Config::new().variable("HCCL_BUFFSIZE", 1))?;
        let ends = Channel::open(&half, &[(half.rank() + 1) % 3, (half.rank() + 2) % 3])?;
        let thread = Thread::on_stream(&half, &mesh.stream);
        let seen = Buffer::from_slice(&[1 + rank.index as u32, 9])?;
        assert_eq!(ends[0].window::<u32>().len(), 1 << 18);
        thread.write(&ends[0], &seen.slice(0..1)?, &ends[0].window::<u32>().slice(0..1)?)?;
        thread.notify_peer(&ends[0], 63)?;
        thread.wait_for_peer(&ends[1], 63, NEVER)?;
        thread.copy(&half.window::<u32>()?.slice(0..1)?, &seen.slice(0..1)?)?;
        mesh.main.copy(&mesh.world.window::<u32>()?.slice(0..1)?, &seen.slice(1..2)?)?;
        assert_eq!(*seen.read()?, [1 + (rank.index as u32 + 2) % 3, 0]);
        Ok(())
    });
}

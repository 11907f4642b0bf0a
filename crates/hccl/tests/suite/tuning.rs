//! `HCCL_BUFFSIZE` and `HCCL_DFS_CONFIG`.

use std::time::Duration;

use hccl::ErrorKind::{Aborted, InvalidArgument, Mismatch, PeerLost, Timeout};
use hccl::Reduction::Sum;
use hccl::{Algorithm, Communicator, Config};

use crate::harness::{Job, assert_error, assert_same, pattern, set_variable};

#[test]
fn calls_far_larger_than_the_smallest_buffer_are_right() {
    const BLOCK: usize = 700_001;
    Job::processes(3).run(|rank| {
        set_variable("HCCL_BUFFSIZE", 1);
        let inputs = [0, 1, 2].map(|from| pattern(from, 3 * BLOCK));
        let add = |index: usize| inputs.iter().fold(0_u32, |sum, it| sum.wrapping_add(it[index]));
        let (sums, own) = (Vec::from_iter((0..3 * BLOCK).map(add)), rank.index * BLOCK);
        let forced = Algorithm::ALL.iter().map(|&algorithm| Config::new().algorithm(algorithm));
        for config in forced.chain([Config::new(), Config::new().strict(true)]) {
            let (world, mut data) = (rank.join_with(&config), inputs[rank.index].clone());
            let mut shard = vec![0; BLOCK];
            world.reduce_scatter((&data, &mut shard), Sum).unwrap();
            assert_same(&shard, &sums[own..][..BLOCK], "the shard");
            world.all_reduce(&mut data, Sum).unwrap();
            assert_same(&data, &sums, "the sum");
            data.clone_from(&inputs[rank.index]);
            world.all_to_all(&mut data).unwrap();
            assert_same(
                &data,
                &inputs.each_ref().map(|it| &it[own..][..BLOCK]).concat(),
                "the blocks",
            );
        }
    });
}

#[test]
fn ranks_must_agree_on_a_buffer_size_of_at_least_1() {
    Job::processes(2).run(|rank| {
        set_variable("HCCL_BUFFSIZE", 0);
        assert_error(Communicator::from_env(), InvalidArgument, &["HCCL_BUFFSIZE", "from 1"]);
        set_variable("HCCL_BUFFSIZE", 1 + rank.index);
        let joined = Communicator::new(&rank.root_info(), rank.index, 2);
        assert_error(joined, Mismatch, &["HCCL_BUFFSIZE", "1 on rank 0", "2 on rank 1"]);
        rank.meet();
    });
}

#[test]
fn without_the_heartbeat_a_failures_origin_does_not_spread() {
    for (switch, kind) in [("on", Aborted), ("off", PeerLost)] {
        Job::processes(2).run(move |rank| {
            set_variable("HCCL_DFS_CONFIG", format!("cluster_heartbeat:{switch}"));
            let world = rank.join();
            match rank.index {
                0 => world.abort(),
                _ => assert_eq!(assert_error(world.barrier(), kind, &[]).ranks(), [0]),
            }
            rank.meet();
        });
    }
}

#[test]
fn without_stuck_detection_calls_that_never_meet_time_out() {
    for (switch, kind, timeout) in [("on", Mismatch, 100), ("off", Timeout, 1)] {
        Job::processes(2).run(move |rank| {
            set_variable("HCCL_DFS_CONFIG", format!("stuck_detection:{switch}"));
            let world = rank.join_with(&Config::new().timeout(Duration::from_secs(timeout)));
            // Each waits for the other to be the root, so neither sends.
            assert_error(world.broadcast(&mut [0_u8], 1 - rank.index), kind, &["Broadcast #0"]);
            rank.meet();
        });
    }
}

#[test]
fn without_time_to_find_the_fault_a_silent_root_is_given_up_on_at_the_timeout() {
    Job::processes(2).run(|rank| {
        set_variable("HCCL_DFS_CONFIG", "connection_fault_detection_time:5");
        assert_error(Communicator::from_env(), InvalidArgument, &["HCCL_DFS_CONFIG", "20 to 7200"]);
        // With the longest time instead, this test would pass its deadline.
        set_variable("HCCL_DFS_CONFIG", "connection_fault_detection_time:7200");
        let config = Config::new().variable("HCCL_DFS_CONFIG", "connection_fault_detection_time:0");
        let (root, config) = (rank.root_info(), config.connect_timeout(Duration::from_secs(1)));
        if rank.index == 1 {
            rank.stop(0);
            let joined = Communicator::with_config(&root, 1, 2, &config);
            rank.resume(0);
            assert_error(joined, Timeout, &["root did not answer"]);
        }
        rank.meet();
    });
}

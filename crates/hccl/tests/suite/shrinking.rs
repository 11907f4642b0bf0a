//! Survivors go on without the ranks that they have lost.

use std::thread;
use std::time::Duration;

use hccl::{Communicator, Config, ErrorKind, Reduction, Stream};
use test_servers::faults::{Firewall, Nic};

use crate::failures::assert_works;
use crate::harness::{Job, assert_error, eventually};
use crate::streams::filled;

/// Each member's number in the first communicator.
pub fn members(world: &Communicator, index: usize) -> Vec<u64> {
    let mut all = vec![0; world.size()];
    world.all_gather((&[index as u64], &mut all)).unwrap();
    all
}

#[test]
fn survivors_of_a_kill_shrink_and_work() {
    for victim in [0, 3] {
        Job::processes(5).losing(victim).run(move |rank| {
            let (world, mut data) = (rank.join(), vec![0_u32; 100_000]);
            assert!(world.lost_ranks().is_empty());
            let result = (0..).try_for_each(|round| {
                if round == 3 && rank.index == 1 {
                    rank.kill(victim);
                }
                world.all_reduce(&mut data, Reduction::Sum)
            });
            assert_error(result, ErrorKind::PeerLost, &["AllReduce #"]);
            assert_eq!(world.lost_ranks(), [victim]);
            let survivors = world.shrink(&[victim]).unwrap();
            drop(world);
            let expected = (0..5).filter(|&index| index != victim as u64);
            assert_eq!(members(&survivors, rank.index), Vec::from_iter(expected));
            assert_works(&survivors);
        });
    }
}

#[test]
fn a_rank_that_was_given_up_on_is_told_so_when_it_wakes() {
    Job::processes(4).run(|rank| {
        let world = rank.join_with(&Config::new().timeout(Duration::from_secs(3)));
        rank.meet();
        match rank.index {
            0 => (rank.stop(2), rank.reach("stop")).1,
            _ => rank.wait_until(0, "stop"),
        }
        // The sleeper may find all that its first call needs.
        let result = world.barrier().and_then(|()| world.barrier());
        assert_error(result, ErrorKind::Timeout, &["unresponsive"]);
        assert_eq!(world.lost_ranks(), [2]);
        if rank.index == 2 {
            assert_error(world.shrink(&[2]), ErrorKind::InvalidArgument, &["caller is excluded"]);
            let error =
                assert_error(world.shrink(&[]), ErrorKind::Mismatch, &["without this rank"]);
            assert_eq!(error.ranks(), [2]);
        } else {
            let survivors = world.shrink(&world.lost_ranks()).unwrap();
            assert_eq!(members(&survivors, rank.index), [0, 1, 3]);
            if rank.index == 0 {
                rank.resume(2);
            }
        }
        rank.meet();
    });
}

#[test]
fn only_one_side_of_a_cut_goes_on() {
    let cuts: [(&[usize], &[u64]); 2] = [(&[0, 1, 1], &[1, 2]), (&[0, 1, 1, 0], &[0, 3])];
    for (layout, winners) in cuts {
        Job::on_servers(layout).run(move |rank| {
            let world = rank.join();
            world.barrier().unwrap();
            rank.alone(0, || Nic(0).set_up(false));
            let others =
                Vec::from_iter((0..rank.size).filter(|&it| layout[it] != layout[rank.index]));
            let outcome = world.shrink(&others);
            if winners.contains(&(rank.index as u64)) {
                assert_eq!(members(&outcome.unwrap(), rank.index), winners);
            } else {
                let error = assert_error(outcome, ErrorKind::Aborted, &["too few", "(host server"]);
                assert_eq!((error.ranks(), world.lost_ranks()), (&others[..], vec![rank.index]));
            }
            rank.meet();
        });
    }
}

/// The side without a quorum dials ranks with which it has no link, and must not take them for dead.
#[test]
fn a_firewalls_rejection_is_no_exit() {
    if !Firewall::available() {
        return;
    }
    Job::on_servers(&[0, 0, 0, 0, 1, 1, 1]).run(|rank| {
        let world = rank.join();
        world.barrier().unwrap();
        rank.alone(0, || Firewall::raise("filter hook input", "iif eth0 reject"));
        if rank.index >= 4 {
            let error = assert_error(world.shrink(&[0, 1, 2, 3]), ErrorKind::Aborted, &["too few"]);
            assert_eq!(error.ranks(), [0, 1, 2, 3]);
        }
        rank.meet();
        // Closing would wait for the network to return.
        world.abort();
    });
}

#[test]
fn ranks_that_have_exited_do_not_count_against_the_last() {
    Job::threads(12).run(|rank| {
        let world = rank.join();
        world.barrier().unwrap();
        if rank.index < 11 {
            drop(world);
            return rank.reach("exit");
        }
        (0..11).for_each(|peer| rank.wait_until(peer, "exit"));
        assert_eq!(world.shrink(&Vec::from_iter(0..11)).unwrap().size(), 1);
    });
}

#[test]
fn a_rank_that_was_left_behind_does_not_take_over_once_the_others_have_finished() {
    // No two of these are neighbours in the overlay of all ranks.
    const MEMBERS: [usize; 3] = [8, 10, 12];
    Job::threads(14).run(|rank| {
        let world = rank.join();
        world.barrier().unwrap();
        if !MEMBERS.contains(&rank.index) {
            return rank.wait_until(MEMBERS[0], "end");
        }
        let subset = world.subset(&MEMBERS, &Config::new()).unwrap();
        if subset.rank() > 0 {
            return assert_works(&subset.shrink(&[0]).unwrap());
        }
        eventually("the others' exit", || subset.lost_ranks() == [1, 2]);
        assert_error(subset.shrink(&[1, 2]), ErrorKind::Mismatch, &["without this rank"]);
    });
}

#[test]
fn a_rank_that_does_not_join_is_named_and_a_retry_works() {
    Job::processes(5).run(|rank| {
        rank.meet();
        let world = rank.join_with(&Config::new().connect_timeout(Duration::from_secs(5)));
        rank.meet();
        if rank.index < 3 {
            let error =
                assert_error(world.shrink(&[4]), ErrorKind::Timeout, &["missing", "rank 3"]);
            assert_eq!((error.ranks(), world.lost_ranks()), (&[3][..], vec![3]));
            assert_eq!(members(&world.shrink(&[3, 4]).unwrap(), rank.index), [0, 1, 2]);
        }
        rank.meet();
    });
}

#[test]
fn a_list_that_keeps_a_dead_rank_or_one_that_another_excludes_is_refused_at_once() {
    Job::processes(5).losing(4).run(|rank| {
        let world = rank.join_with(&Config::new().connect_timeout(Duration::MAX));
        rank.meet();
        match rank.index {
            4 => rank.hang(),
            0 => rank.kill(4),
            _ => {}
        }
        eventually("the news", || world.lost_ranks() == [4]);
        assert_eq!(assert_error(world.shrink(&[]), ErrorKind::PeerLost, &["rank 4"]).ranks(), [4]);
        (0..4).for_each(|peer| (rank.reach("refused"), rank.wait_until(peer, "refused")).1);
        if rank.index == 3 {
            return rank.wait_until(0, "done");
        }
        if rank.index != 1 {
            let error = assert_error(world.shrink(&[4]), ErrorKind::Mismatch, &["excludes rank 3"]);
            assert_eq!(error.ranks(), [3]);
        }
        assert_eq!(members(&world.shrink(&[3, 4]).unwrap(), rank.index), [0, 1, 2]);
        rank.reach("done");
    });
}

#[test]
fn a_shrunk_communicator_and_a_subset_shrink_too() {
    Job::threads(20).run(|rank| {
        let first = rank.join();
        let mut world = first.subset(&Vec::from_iter((0..20).rev()), &Config::new()).unwrap();
        while world.size() > 16 && world.rank() > 0 {
            world.abort();
            world = world.shrink(&[0]).unwrap();
            let expected = (0..world.size() as u64).rev();
            assert_eq!(members(&world, rank.index), Vec::from_iter(expected));
            let round = format!("size {}", world.size());
            rank.reach(&round);
            (0..world.size()).for_each(|peer| rank.wait_until(peer, &round));
        }
        first.barrier().unwrap();
    });
}

#[test]
fn bad_lists_are_refused_and_abort_ends_the_wait() {
    Job::threads(2).run(|rank| {
        let world = rank.join_with(&Config::new().connect_timeout(Duration::MAX));
        assert_error(world.shrink(&[2]), ErrorKind::InvalidArgument, &["an excluded rank"]);
        if rank.index == 0 {
            thread::scope(|scope| {
                let waiter = scope.spawn(|| world.shrink(&[]));
                eventually("the end of the wait", || (world.abort(), waiter.is_finished()).1);
                assert_error(waiter.join().unwrap(), ErrorKind::Aborted, &["shrinking"]);
            });
        }
        rank.meet();
        assert_works(&world.shrink(&[]).unwrap());
        world.close().unwrap();
        assert_error(world.shrink(&[]), ErrorKind::InvalidArgument, &["closed"]);
    });
}

#[test]
fn neither_abort_nor_close_nor_drop_waits_for_a_stopped_rank() {
    Job::processes(2).losing(1).run(|rank| {
        let worlds = [(); 2].map(|()| rank.join_with(&Config::new().timeout(Duration::MAX)));
        rank.meet();
        if rank.index == 1 {
            rank.hang();
        }
        rank.stop(1);
        for (index, world) in worlds.into_iter().enumerate() {
            let stream = Stream::new();
            world.all_reduce(stream.with(&filled(1, 4 << 20)), Reduction::Sum).unwrap();
            if index == 0 {
                world.abort()
            } else {
                world.close().unwrap()
            }
            drop(world);
            assert_error(stream.synchronize(), ErrorKind::Aborted, &["rank 0"]);
        }
    });
}

#[test]
fn a_rank_that_sleeps_through_a_shrink_does_not_wait_for_those_that_gave_up() {
    Job::processes(3).run(|rank| {
        let world = rank.join_with(&Config::new().connect_timeout(Duration::from_secs(5)));
        rank.meet();
        if rank.index == 0 {
            rank.reach("shrink");
            let result = world.shrink(&[]).and_then(|all| all.barrier());
            assert!(result.is_err());
            return rank.meet();
        }
        if rank.index == 1 {
            rank.wait_until(0, "shrink");
            // It is likely to be inside by then, though it need not be.
            thread::sleep(Duration::from_millis(100));
            rank.stop(0);
            rank.reach("stop");
        }
        rank.wait_until(1, "stop");
        assert_error(world.shrink(&[]), ErrorKind::Timeout, &["rank 0"]);
        // The second attempt of one would end the first of the other, as a mismatch.
        rank.reach("timeout");
        rank.wait_until(3 - rank.index, "timeout");
        assert_eq!(members(&world.shrink(&[0]).unwrap(), rank.index), [1, 2]);
        if rank.index == 1 {
            rank.resume(0);
        }
        rank.meet();
    });
}

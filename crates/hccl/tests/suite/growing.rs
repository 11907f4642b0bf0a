//! Newcomers join a job that is running.

use std::fs;
use std::time::Duration;

use hccl::{Communicator, Config, ErrorKind, RootInfo};
use test_servers::faults::Nic;

use crate::failures::assert_works;
use crate::harness::{Job, Rank, assert_error, eventually, set_variable};
use crate::shrinking::members;

/// Gives this process the variables of number `number` of `ranks`.
pub fn launch(rank: &Rank, number: usize, ranks: usize) {
    let is_on_server = std::env::var_os("TEST_SERVER").is_some();
    set_variable("RANK", number);
    set_variable("WORLD_SIZE", ranks);
    set_variable("TORCHELASTIC_RUN_ID", rank.job_name());
    set_variable("MASTER_ADDR", if is_on_server { "server0" } else { "localhost" });
}

pub fn join() -> Communicator {
    Communicator::join(&Config::new()).unwrap()
}

/// Every member must hear that `count` wait.
pub fn admit(world: Communicator, count: usize) -> Communicator {
    eventually("the newcomers to wait", || world.waiting() == count);
    world.grow().unwrap().unwrap()
}

pub fn without(world: Communicator, lost: &[usize]) -> Communicator {
    world.shrink(lost).unwrap()
}

/// The last process replaces the `victim`. It starts either before the survivors shrink, or after.
fn replace(job: Job, victim: usize, is_early: bool) {
    job.losing(victim).run(move |rank| {
        let last = rank.size - 1;
        launch(rank, if rank.index == last { victim } else { rank.index }, last);
        let survivor = usize::from(victim == 0);
        let world = if rank.index == last {
            rank.wait_until(survivor, if is_early { "death" } else { "shrink" });
            rank.reach("start");
            join()
        } else {
            let world = join();
            assert!(world.newcomers().is_empty() && world.grow().unwrap().is_none());
            rank.reach("join");
            if rank.index == victim {
                rank.hang();
            }
            if rank.index == survivor {
                (0..last).for_each(|peer| rank.wait_until(peer, "join"));
                rank.kill(victim);
            }
            rank.outlive(victim);
            rank.reach("death");
            if is_early {
                rank.wait_until(last, "start");
                std::thread::sleep(Duration::from_millis(50));
                assert_eq!(world.waiting(), 0);
            }
            let world = without(world, &[victim]);
            rank.reach("shrink");
            admit(world, 1)
        };
        let expected = (0..last).map(|index| if index == victim { last } else { index } as u64);
        assert_eq!(members(&world, rank.index), Vec::from_iter(expected));
        assert_eq!((world.newcomers(), world.waiting()), (vec![victim], 0));
        assert_works(&world);
    });
}

#[test]
fn a_replacement_takes_the_lost_ranks_number() {
    for (victim, is_early) in [(0, true), (0, false), (2, true)] {
        replace(Job::processes(5), victim, is_early);
    }
}

#[test]
fn a_replacement_finds_a_job_on_several_servers() {
    replace(Job::on_servers(&[0, 1, 0, 1, 0]), 0, true);
    replace(Job::on_servers(&[0, 0, 1, 1, 1]), 3, false);
    // No survivor is on the server that the variables name.
    replace(Job::on_servers(&[0, 1, 2, 0]), 0, false);
}

#[test]
fn a_later_rank_needs_the_secret_and_the_same_settings() {
    Job::processes(3).run(|rank| {
        launch(rank, rank.index, 2 + rank.index / 2);
        let config = Config::new().variable("HCCL_TOKEN", "sesame");
        let world = if rank.index == 2 {
            rank.wait_until(0, "join");
            let stranger = config.clone().variable("HCCL_TOKEN", "barley");
            let outcome = Communicator::join(&stranger.connect_timeout(Duration::from_secs(1)));
            assert_error(outcome, ErrorKind::Timeout, &["another secret"]);
            let outcome = Communicator::join(&config.clone().strict(true));
            assert_error(outcome, ErrorKind::Mismatch, &["HCCL_DETERMINISTIC", "on rank 2"]);
            rank.reach("refusal");
            rank.wait_until(0, "look");
            Communicator::join(&config).unwrap()
        } else {
            let world = Communicator::join(&config).unwrap();
            rank.reach("join");
            rank.wait_until(2, "refusal");
            assert!(world.waiting() == 0 && world.grow().unwrap().is_none());
            rank.reach("look");
            admit(world, 1)
        };
        assert_eq!((members(&world, rank.index), world.newcomers()), (vec![0, 1, 2], vec![2]));
    });
}

/// The members are processes 0 to 2, which have no launcher.
fn invite(rank: &Rank, config: &Config) -> (Option<Communicator>, RootInfo) {
    let root = rank.root_info();
    rank.meet();
    let world = (rank.index < 3).then(|| Communicator::with_config(&root, rank.index, 3, config));
    let world = world.transpose().unwrap();
    let invitation = world.as_ref().map(|world| world.invite().unwrap());
    rank.alone(2, || fs::write(rank.path("invitation"), invitation.unwrap().to_bytes()).unwrap());
    (world, RootInfo::from_bytes(&fs::read(rank.path("invitation")).unwrap()).unwrap())
}

#[test]
fn an_invitation_admits_ranks_that_no_launcher_knows() {
    for job in [Job::threads(5), Job::on_servers(&[0, 0, 0, 1, 2])] {
        job.run(|rank| {
            let (world, invitation) = invite(rank, &Config::new());
            let world = match (rank.index, world) {
                (1, Some(_)) => return,
                (_, Some(world)) => admit(without(world, &[1]), 2),
                (index, None) => {
                    let number = (index == 4).then_some(1);
                    Communicator::join_invited(&invitation, number, &Config::new()).unwrap()
                }
            };
            assert_eq!(members(&world, rank.index), [0, 4, 2, 3]);
            assert_eq!(world.newcomers(), [1, 3]);
            assert_works(&world);
        });
    }
}

/// More than wait at the root itself.
#[test]
fn many_newcomers_are_admitted_at_once() {
    Job::threads(40).run(|rank| {
        let world = match invite(rank, &Config::new()) {
            (Some(world), _) => admit(world, 37),
            (None, invitation) => {
                Communicator::join_invited(&invitation, Some(rank.index), &Config::new()).unwrap()
            }
        };
        assert_eq!(members(&world, rank.index), Vec::from_iter(0..40));
        assert_eq!(world.newcomers(), Vec::from_iter(3..40));
    });
}

#[test]
fn a_frozen_newcomer_costs_a_bounded_wait_and_the_other_comes_back() {
    Job::processes(5).losing(4).run(|rank| {
        let config = Config::new().connect_timeout(Duration::from_secs(3));
        let world = match invite(rank, &config) {
            (None, invitation) => Communicator::join_invited(&invitation, None, &config).unwrap(),
            (Some(world), _) => {
                eventually("both to wait", || world.waiting() == 2);
                world.barrier().unwrap();
                if rank.index == 0 {
                    rank.stop(4);
                }
                assert!(world.grow().unwrap().is_none());
                if rank.index == 0 {
                    rank.wait_for_line(&["did not join", "go on without the newcomers"]);
                }
                assert_eq!(members(&world, rank.index), [0, 1, 2]);
                admit(world, 1)
            }
        };
        assert_eq!(members(&world, rank.index), [0, 1, 2, 3]);
    });
}

#[test]
fn a_newcomer_that_dies_leaves_the_list() {
    Job::processes(4).losing(3).run(|rank| match invite(rank, &Config::new()) {
        (None, invitation) => {
            panic!("{:?}", Communicator::join_invited(&invitation, None, &Config::new()))
        }
        (Some(world), _) => {
            eventually("it to wait", || world.waiting() == 1);
            world.barrier().unwrap();
            if rank.index == 0 {
                rank.kill(3);
            }
            eventually("it to leave", || world.waiting() == 0);
            assert!(world.grow().unwrap().is_none());
        }
    });
}

#[test]
fn a_frozen_keeper_keeps_nobody_out_and_does_not_go_on_when_it_wakes() {
    Job::processes(4).run(|rank| {
        launch(rank, rank.index, 3 + rank.index / 3);
        let world = (rank.index < 3).then(join);
        rank.meet();
        let world = match (rank.index, world) {
            (0, Some(world)) => {
                rank.wait_until(1, "growth");
                assert!(world.shrink(&[1, 2]).is_err() && world.lost_ranks().contains(&0));
                return rank.meet();
            }
            (_, Some(world)) => {
                if rank.index == 1 {
                    rank.stop(0);
                    rank.reach("stop");
                }
                admit(without(world, &[0]), 1)
            }
            (_, None) => (rank.wait_until(1, "stop"), join()).1,
        };
        assert_eq!(members(&world, rank.index), [1, 2, 3]);
        if rank.index == 1 {
            rank.reach("growth");
            rank.resume(0);
        }
        rank.meet();
    });
}

/// To the rank that is cut off, endpoints that have closed would look like ranks that have exited.
#[test]
fn a_rank_that_was_cut_off_does_not_go_on_after_the_others_have_grown() {
    Job::on_servers(&[0, 0, 1, 0]).run(|rank| {
        launch(rank, rank.index, 3 + rank.index / 3);
        let config = Config::new().variable("HCCL_LINK_TIMEOUT", 60);
        let join = || Communicator::join(&config).unwrap();
        let world = (rank.index < 3).then(join).inspect(|world| world.barrier().unwrap());
        rank.alone(2, || Nic(0).set_cut(true));
        let world = match (rank.index, world) {
            (2, Some(world)) => world,
            (_, Some(world)) => admit(without(world, &[2]), 1),
            (_, None) => join(),
        };
        rank.alone(2, || {
            Nic(0).set_cut(false);
            assert!(world.shrink(&[0, 1]).is_err() && world.lost_ranks().contains(&2));
        });
    });
}

#[test]
fn rounds_of_leaving_and_rejoining_leave_no_threads_or_descriptors() {
    Job::processes(3).run(|rank| {
        launch(rank, rank.index, 3);
        let held =
            || ["fd", "task"].map(|it| fs::read_dir(format!("/proc/self/{it}")).unwrap().count());
        let (mut world, mut first) = (join(), None);
        for round in 0..30 {
            let leaver = round % 3;
            rank.meet();
            world = match rank.index == leaver {
                true => (drop(world), join()).1,
                false => admit(without(world, &[leaver]), 1),
            };
            assert_eq!(
                (members(&world, rank.index), world.newcomers()),
                (vec![0, 1, 2], vec![leaver])
            );
            if round == 5 {
                first = Some(held());
            }
        }
        let is_back = || held().into_iter().zip(first.unwrap()).all(|(now, first)| now <= first);
        eventually("the counts to be as after 6 rounds", is_back);
        rank.meet();
    });
}

//! A job that grows keeps its secrets, its list and its quorum.

use std::collections::BTreeSet;
use std::fs;

use hccl::{Communicator, Config, ErrorKind, RootInfo};
use test_servers::ipv4;

use crate::encryption::Tap;
use crate::growing::{admit, join, launch, without};
use crate::harness::{Job, assert_error, eventually, set_variable};
use crate::shrinking::members;

/// In a root info, after the magic, the protocol and the name.
const SECRET: std::ops::Range<usize> = 26..58;

#[test]
fn no_secret_travels_on_a_trusted_network() {
    Job::on_servers(&[0, 1, 1]).run(|rank| {
        launch(rank, rank.index, 2 + rank.index / 2);
        set_variable("HCCL_ENCRYPT", 0);
        let world = (rank.index < 2).then(join);
        let tap = Tap::open();
        rank.meet();
        let Some(world) = world else { return (join(), rank.meet()).1 };
        let invitation = world.invite().unwrap().to_bytes();
        let _world = admit(world, 1);
        let packets = tap.take();
        let root_infos = packets.windows(SECRET.end).filter(|it| it.starts_with(&invitation[..10]));
        let seen = BTreeSet::from_iter(root_infos.map(|it| &it[SECRET]));
        // The list's goes to a member and to the newcomer, and so does the growth's.
        assert_eq!(seen.len(), 4, "each must have a mask of its own");
        assert!(!seen.contains(&invitation[SECRET]));
        rank.meet();
    });
}

#[test]
fn a_keeper_that_is_excluded_gives_up_its_list() {
    Job::processes(4).run(|rank| {
        launch(rank, rank.index, 3 + rank.index / 3);
        let world = (rank.index < 3).then(join);
        rank.meet();
        if let Some(world) = &world {
            eventually("the newcomer to wait", || world.waiting() == 1);
            world.barrier().unwrap();
        }
        let world = match (rank.index, world) {
            (0, Some(world)) => {
                assert_error(world.shrink(&[0]), ErrorKind::InvalidArgument, &["is excluded"]);
                return rank.meet();
            }
            (_, Some(world)) => admit(without(world, &[0]), 1),
            (_, None) => join(),
        };
        assert_eq!(members(&world, rank.index), [1, 2, 3]);
        rank.meet();
    });
}

#[test]
fn a_tie_goes_to_the_older_member() {
    // A shrink that excludes nobody must not change who that is.
    for shrinks_first in [false, true] {
        Job::processes(2).run(move |rank| {
            launch(rank, rank.index, 2);
            let world = join();
            rank.meet();
            let world = match rank.index {
                0 => (drop(world), join()).1,
                _ => admit(without(world, &[0]), 1),
            };
            let world = if shrinks_first { without(world, &[]) } else { world };
            rank.meet();
            if rank.index == 1 {
                rank.stop(0);
                let alone = world.shrink(&[0]);
                rank.resume(0);
                assert_eq!(alone.unwrap().size(), 1);
            }
            rank.alone(0, || assert!(world.shrink(&[1]).is_err()));
        });
    }
}

#[test]
fn a_launchers_rank_keeps_the_list_rather_than_an_invited_one() {
    Job::on_servers(&[0, 1, 1]).run(|rank| {
        launch(rank, rank.index, 3);
        let world = join();
        let invitation = world.invite().unwrap();
        rank.meet();
        let invited = || Communicator::join_invited(&invitation, Some(1), &Config::new()).unwrap();
        let world = match rank.index {
            1 => (drop(world), invited()).1,
            _ => admit(without(world, &[1]), 1),
        };
        rank.meet();
        let world = match rank.index {
            0 => (drop(world), join()).1,
            _ => admit(without(world, &[0]), 1),
        };
        assert_eq!(members(&world, rank.index), [0, 1, 2]);
    });
}

#[test]
fn a_newcomer_with_an_unlisted_address_is_not_listed() {
    Job::on_servers(&[0, 0, 1]).run(|rank| {
        launch(rank, rank.index, 2 + rank.index / 2);
        let (list, invitation) = (rank.path("list"), rank.path("invitation"));
        rank.alone(0, || fs::write(&list, format!(r#"{{"host_ip": ["{}"]}}"#, ipv4(0))).unwrap());
        let _world = (rank.index < 2).then(|| {
            set_variable("HCCL_WHITELIST_DISABLE", 0);
            set_variable("HCCL_WHITELIST_FILE", list.display());
            let world = join();
            fs::write(&invitation, world.invite().unwrap().to_bytes()).unwrap();
            world
        });
        rank.alone(2, || {
            let invitation = RootInfo::from_bytes(&fs::read(&invitation).unwrap()).unwrap();
            let invited = Communicator::join_invited(&invitation, None, &Config::new());
            for outcome in [invited, Communicator::join(&Config::new())] {
                let message = outcome.unwrap_err().to_string();
                let advice = format!("add {} to its HCCL_WHITELIST_FILE", ipv4(1));
                assert!(message.contains(&advice), "{message}");
            }
        });
    });
}

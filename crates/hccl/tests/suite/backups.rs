//! Ranks that move to a spare NIC, by request or by need.

use std::fs;

use hccl::{Communicator, Config, ErrorKind, RankTable};
use test_servers::faults::Nic;
use test_servers::{Servers, ipv4, second_ipv4};

use crate::harness::{Job, Rank, assert_error, assert_same, pattern, set_variable};
use crate::resets::sum;

const LONG: usize = 2 << 20;
/// More than acknowledgements and keep-alives come to.
const LITTLE: usize = LONG / 16;

fn on_two_networks(layout: &'static [usize]) -> Job {
    Job::on_servers(layout).after(Servers::add_second_network)
}

/// Joins by a table in which each rank has a server, and a backup address on the second network.
fn join_with_backups(rank: &Rank) -> Communicator {
    let server = |index| {
        let (main, backup) = (ipv4(index), second_ipv4(index));
        let device =
            format!(r#""device_id": 0, "rank_id": {index}, "backup_device_ip": "{backup}""#);
        format!(r#"{{"server_id": "{main}", "device": [{{{device}}}]}}"#)
    };
    let servers = Vec::from_iter((0..rank.size).map(server)).join(",");
    let text =
        format!(r#"{{"status": "completed", "version": "1.2", "server_list": [{servers}]}}"#);
    let path = rank.path(&format!("table-{}.json", rank.index));
    fs::write(&path, text).unwrap();
    let table = RankTable::read(path).unwrap();
    let world = Communicator::from_rank_table(&table, rank.index, &Config::new()).unwrap();
    sum(&world, LONG).unwrap();
    world
}

/// Whether each of this server's NICs sends much while all ranks do their `work`.
fn busy_nics(rank: &Rank, work: impl FnOnce()) -> [bool; 2] {
    rank.meet();
    let before = [0, 1].map(|nic| (Nic(nic), Nic(nic).sent()));
    rank.meet();
    work();
    rank.meet();
    before.map(|(nic, sent)| nic.sent() - sent > LITTLE)
}

#[test]
fn one_rank_moves_to_its_backup_address_and_back() {
    on_two_networks(&[0, 1, 2]).run(|rank| {
        let (world, message) = (join_with_backups(rank), pattern(1, LONG / 4));
        let (next, previous) = ((rank.index + 1) % 3, (rank.index + 2) % 3);
        let pass_on = || {
            let mut got = vec![0; message.len()];
            world.send(&message, next).and_then(|()| world.recv(&mut got, previous)).unwrap();
            assert_same(&got, &message, "the message");
        };
        assert_eq!(busy_nics(rank, pass_on), [true, false]);
        world.use_backup(&[(0, false), (1, true)]).unwrap();
        // Only what rank 2 sends to rank 0 stays.
        assert_eq!(busy_nics(rank, pass_on), [rank.index == 2, rank.index != 2]);
        world.use_backup(&[(1, false)]).unwrap();
        assert_eq!(busy_nics(rank, pass_on), [true, false]);
        assert_eq!(rank.log(), "");
        rank.meet();
    });
}

#[test]
fn a_backup_address_takes_over_unasked_while_the_main_one_is_down() {
    on_two_networks(&[0, 1]).run(|rank| {
        set_variable("HCCL_LINK_TIMEOUT", 6);
        let world = join_with_backups(rank);
        rank.alone(1, || Nic(0).set_cut(true));
        assert!(busy_nics(rank, || sum(&world, LONG).unwrap())[1]);
        rank.wait_for_line(&["is down"]);
        rank.alone(1, || Nic(0).set_cut(false));
        rank.wait_for_line(&["is back"]);
        assert_eq!(busy_nics(rank, || sum(&world, LONG).unwrap()), [true, false]);
    });
}

#[test]
fn nothing_needs_the_main_nic_of_a_rank_that_has_moved() {
    on_two_networks(&[0, 1]).run(|rank| {
        // So a silent path is never given up.
        set_variable("HCCL_OP_RETRY_ENABLE", "L1:0");
        set_variable("HCCL_LINK_TIMEOUT", 0);
        let (world, message) = (join_with_backups(rank), pattern(1, LONG / 4));
        world.use_backup(&[(1, true)]).unwrap();
        rank.alone(1, || Nic(0).set_cut(true));
        // It is more than the credit, and rank 1 sends no message.
        for _ in 0..6 {
            let mut got = vec![0; message.len()];
            match rank.index {
                0 => world.send(&message, 1).unwrap(),
                _ => world.recv(&mut got, 0).map(|()| assert_same(&got, &message, "it")).unwrap(),
            }
        }
        rank.meet();
    });
}

#[test]
fn without_a_table_a_subsets_rank_moves_to_its_other_nic_in_the_parent_too() {
    on_two_networks(&[0, 1, 0]).run(|rank| {
        let world = rank.join();
        sum(&world, LONG).unwrap();
        // Its rank 0 is the one that has a server to itself.
        let turned = world.subset(&[1, 2, 0], &Config::new()).unwrap();
        turned.use_backup(&[(0, true)]).unwrap();
        assert_eq!(busy_nics(rank, || sum(&world, LONG).unwrap()), [false, true]);
        turned.use_backup(&[(0, false)]).unwrap();
        let paths = hccl::internal::paths(&turned, usize::from(rank.index == 1));
        assert!(paths.len() == 2 && !paths.concat().contains("standby"), "{paths:?}");
        rank.meet();
    });
}

#[test]
fn a_list_with_a_wrong_rank_moves_nobody() {
    on_two_networks(&[0, 1]).run(|rank| {
        let world = join_with_backups(rank);
        let moved = world.use_backup(&[(1, true), (2, true)]);
        assert_error(moved, ErrorKind::InvalidArgument, &["switching NICs", "a rank to move"]);
        assert_eq!(busy_nics(rank, || sum(&world, LONG).unwrap()), [true, false]);
    });
}

#[test]
fn a_rank_with_one_address_stays_with_a_warning() {
    Job::on_servers(&[0, 1]).run(|rank| {
        set_variable("ASCEND_GLOBAL_LOG_LEVEL", 2);
        let world = rank.join();
        world.use_backup(&[(0, false), (1, false)]).unwrap();
        assert!(!rank.log().contains("spare NIC"), "{}", rank.log());
        world.use_backup(&[(1, true)]).unwrap();
        rank.wait_for_line(&["rank 1 has no spare NIC"]);
        sum(&world, LONG).unwrap();
        rank.meet();
    });
}

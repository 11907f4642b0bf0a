//! Servers that two networks join.

use std::hash::{DefaultHasher, Hasher};

use hccl::{Communicator, ErrorKind};
use test_servers::faults::Nic;
use test_servers::{Servers, second_ipv4};

use crate::harness::{Job, Random, assert_error, assert_same, pattern};
use crate::model::{Op, Style, outcome};
use crate::repeatability::rounding_case;
use crate::resets::{join, slow_down, sum, sum_and_strike};

const NICS: [Nic; 2] = [Nic(0), Nic(1)];
const LONG: usize = 8 << 20;

/// A dead path is noticed in half this time.
const IMPATIENT: (&str, &str) = ("HCCL_LINK_TIMEOUT", "6");

fn add_an_equal_network(servers: &Servers) {
    slow_down(servers);
    servers.add_second_network();
    servers.shape(1, "400mbit").unwrap();
}

/// The bytes that each NIC sends for two long calls.
fn shares(world: &Communicator) -> [usize; 2] {
    let before = NICS.map(Nic::sent);
    (0..2).for_each(|_| sum(world, LONG).unwrap());
    [0, 1].map(|index| NICS[index].sent() - before[index])
}

#[test]
fn both_nics_carry_a_long_call() {
    Job::on_servers(&[0, 1]).after(add_an_equal_network).run(|rank| {
        let shares = shares(&join(rank, &[]));
        assert!(shares.iter().all(|&bytes| bytes > LONG / 4), "{shares:?}");
        assert_eq!(rank.log(), "");
    });
}

#[test]
fn two_nics_in_one_subnet_both_carry_if_routed_by_source() {
    let prepare = |servers: &Servers| {
        add_an_equal_network(servers);
        servers.run_on_each(|server| {
            let address = format!("192.0.2.{}", server + 101);
            format!(
                "ip -4 address flush dev eth1
                ip address add {address}/24 dev eth1 metric 100
                ip route add 192.0.2.0/24 dev eth1 table 100
                ip rule add from {address} table 100"
            )
        });
    };
    Job::on_servers(&[0, 1]).after(prepare).run(|rank| {
        let shares = shares(&join(rank, &[]));
        assert!(shares.iter().all(|&bytes| bytes > LONG / 4), "{shares:?}");
    });
}

#[test]
fn a_send_on_two_nics_survives_the_senders_exit() {
    Job::on_servers(&[0, 1]).after(add_an_equal_network).losing(0).run(|rank| {
        let (world, message) = (join(rank, &[]), pattern(1, 1 << 19));
        sum(&world, 400_000).unwrap();
        if rank.index == 0 {
            world.send(&message, 1).unwrap();
            // SAFETY: it only ends the process.
            unsafe { libc::_exit(0) }
        }
        rank.outlive(0);
        let mut got = vec![0; message.len()];
        world.recv(&mut got, 0).unwrap();
        assert_same(&got, &message, "the message");
    });
}

#[test]
fn a_death_is_named_as_that_while_either_nic_is_down() {
    for nic in NICS {
        Job::on_servers(&[0, 1]).after(Servers::add_second_network).losing(1).run(move |rank| {
            let world = join(rank, &[IMPATIENT]);
            sum(&world, 400_000).unwrap();
            rank.alone(1, || nic.set_cut(true));
            if rank.index == 1 {
                rank.hang();
            }
            rank.wait_for_line(&["is down"]);
            rank.kill(1);
            assert_error(world.barrier(), ErrorKind::PeerLost, &["rank 1 has exited"]);
        });
    }
}

#[test]
fn a_slow_network_carries_little_even_if_it_is_the_first() {
    let prepare = |servers: &Servers| {
        servers.shape(0, "20mbit").unwrap();
        servers.add_second_network();
        servers.shape(1, "400mbit").unwrap();
    };
    Job::on_servers(&[0, 1]).after(prepare).run(|rank| {
        let world = join(rank, &[]);
        sum(&world, LONG).unwrap();
        let [slow, fast] = shares(&world);
        assert!(slow < fast / 4, "{slow} and {fast}");
    });
}

#[test]
fn the_variables_narrow_the_nics() {
    for by_name in [true, false] {
        Job::on_servers(&[0, 1]).after(Servers::add_second_network).run(move |rank| {
            let address = second_ipv4(rank.index).to_string();
            let variable =
                if by_name { ("HCCL_SOCKET_IFNAME", "=eth1") } else { ("HCCL_IF_IP", &*address) };
            let [first, second] = shares(&join(rank, &[variable]));
            assert!(first < 10_000 && second > LONG, "{first} and {second}");
        });
    }
}

/// Has server 1 `set_broken` its `nic` in a call, and mend it after that.
fn assert_outlasts_and_returns(nic: Nic, set_broken: fn(Nic, bool)) {
    Job::on_servers(&[0, 1]).after(add_an_equal_network).run(move |rank| {
        let world = join(rank, &[IMPATIENT]);
        sum_and_strike(&world, nic, || set_broken(nic, true)).unwrap();
        rank.wait_for_line(&["is down"]);
        sum(&world, LONG).unwrap();
        rank.alone(1, || set_broken(nic, false));
        rank.wait_for_line(&["is back"]);
        rank.meet();
        let shares = shares(&world);
        assert!(shares[usize::from(nic.0)] > LONG / 8, "{shares:?}");
        assert_eq!(rank.log().lines().count(), 2, "{}", rank.log());
        rank.meet();
    });
}

#[test]
fn the_first_nic_may_die_in_a_call_and_return() {
    assert_outlasts_and_returns(Nic(0), Nic::set_cut);
}

#[test]
fn the_second_nic_may_die_in_a_call_and_return() {
    assert_outlasts_and_returns(Nic(1), |nic, is_broken| nic.set_up(!is_broken));
}

#[test]
fn either_nic_may_die_before_a_links_first_use() {
    for nic in NICS {
        // Ranks 0 and 4 are not linked at the start.
        Job::on_servers(&[0, 0, 0, 0, 1, 0]).after(Servers::add_second_network).run(move |rank| {
            let (world, message) = (rank.join(), pattern(1, 1 << 20));
            rank.alone(4, || nic.set_cut(true));
            let mut got = vec![0; message.len()];
            match rank.index {
                0 => world.send(&message, 4).and_then(|()| world.recv(&mut got, 4)).unwrap(),
                4 => world.recv(&mut got, 0).and_then(|()| world.send(&got, 0)).unwrap(),
                _ => return rank.meet(),
            }
            assert_same(&got, &message, "the message");
            rank.meet();
        });
    }
}

#[test]
fn a_last_send_into_a_dead_nic_arrives_although_its_sender_closes() {
    Job::on_servers(&[0, 1]).after(add_an_equal_network).run(|rank| {
        let (world, message) = (join(rank, &[IMPATIENT]), pattern(1, 32 << 10));
        sum(&world, LONG).unwrap();
        rank.alone(0, || Nic(0).set_cut(true));
        if rank.index == 0 {
            return world.send(&message, 1).unwrap();
        }
        let mut got = vec![0; message.len()];
        world.recv(&mut got, 0).unwrap();
        assert_same(&got, &message, "the message");
    });
}

#[test]
fn results_have_the_same_bits_on_one_network_and_on_two() {
    let job = Job::on_servers(&[0, 1, 2, 1]);
    let hash = |job: Job| {
        job.run(|rank| {
            let (world, mut random) = (rank.join(), Random::new(&[18]));
            let mut hasher = DefaultHasher::new();
            for op in Op::REDUCING.into_iter().cycle().take(16) {
                let case = rounding_case(&mut random, op, rank.size);
                hasher.write(&outcome(&world, &case, Style::random(&mut random, &case)));
            }
            rank.report(hasher.finish());
        })
    };
    let [one, two] = [job, job.after(add_an_equal_network)].map(hash);
    if test_servers::available() {
        assert_eq!((one.len(), &one), (4, &two));
    }
}

//! Which addresses and ports the ranks of a root info use, with and without settings.

use std::net::{IpAddr, SocketAddr};
use std::process::{self, Command};

use hccl::Reduction;
use test_servers::{Servers, ipv4, ipv6, second_ipv4};

use crate::harness::{Job, Rank, eventually, set_variable};

const LAYOUT: &[usize] = &[0, 1, 2, 1, 0];

/// Where this process listens on TCP.
pub fn listeners() -> Vec<SocketAddr> {
    let table = String::from_utf8(Command::new("ss").arg("-Hltnp").output().unwrap().stdout);
    let (table, owner) = (table.unwrap(), format!("pid={},", process::id()));
    let rows = table.lines().filter(|row| row.contains(&owner));
    let address = |row: &str| row.split_whitespace().nth(3).unwrap().replace('*', "[::]");
    rows.map(|row| address(row).parse().unwrap()).collect()
}

/// Joins, checks that the job works, and returns the `N` addresses at which this rank listens.
fn join_and_listen_at<const N: usize>(rank: &Rank) -> [SocketAddr; N] {
    let (world, mut sums) = (rank.join(), vec![rank.index as u32; 100_000]);
    assert_eq!(world.servers(), LAYOUT);
    world.all_reduce(&mut sums, Reduction::Sum).unwrap();
    assert!(sums.iter().all(|&sum| sum == 10));
    eventually("the root to stop listening", || listeners().len() == N);
    let mut addresses = listeners();
    addresses.sort();
    addresses.try_into().unwrap()
}

fn join_and_listen(rank: &Rank) -> SocketAddr {
    join_and_listen_at::<1>(rank)[0]
}

fn assert_uses(
    address: fn(usize) -> IpAddr,
    prepare: fn(&Servers),
    variables: &'static [(&str, &str)],
) {
    Job::on_servers(LAYOUT).after(prepare).run(move |rank| {
        variables.iter().for_each(|(name, value)| set_variable(name, value));
        assert_eq!(join_and_listen(rank).ip(), address(LAYOUT[rank.index]));
    });
}

#[test]
fn a_docker0_that_leads_nowhere_is_passed_over() {
    assert_uses(ipv4, Servers::add_docker0, &[]);
}

#[test]
fn a_first_address_that_swallows_packets_is_passed_over() {
    // The others take the root's `a0` for a neighbour on their own `docker0`.
    let prepare = |servers: &Servers| {
        servers.add_docker0();
        let script = "ip link add name a0 up type veth peer name a1; ip link set a1 up
            ip address add 203.0.113.2/32 dev a0";
        servers.run(0, script);
    };
    Job::on_servers(LAYOUT).after(prepare).run(|rank| match LAYOUT[rank.index] {
        // Its `a0` is still one of its spare addresses.
        0 => assert_eq!(join_and_listen_at::<2>(rank)[0].ip(), ipv4(0)),
        server => assert_eq!(join_and_listen(rank).ip(), ipv4(server)),
    });
}

#[test]
fn ipv6_alone_is_enough() {
    assert_uses(ipv6, Servers::use_only_ipv6, &[]);
}

/// The root's addresses race, so either may win.
#[test]
fn dual_stack_servers_need_no_setting() {
    Job::on_servers(LAYOUT).after(Servers::add_ipv6).run(|rank| {
        let server = LAYOUT[rank.index];
        assert!([ipv4(server), ipv6(server)].contains(&join_and_listen(rank).ip()));
    });
}

#[test]
fn hccl_socket_family_is_obeyed() {
    assert_uses(ipv4, Servers::add_ipv6, &[("HCCL_SOCKET_FAMILY", "AF_INET")]);
    assert_uses(ipv6, Servers::add_ipv6, &[("HCCL_SOCKET_FAMILY", "AF_INET6")]);
}

#[test]
fn hccl_socket_ifname_is_obeyed() {
    assert_uses(second_ipv4, Servers::add_second_network, &[("HCCL_SOCKET_IFNAME", "=eth1")]);
    assert_uses(second_ipv4, Servers::add_second_network, &[("HCCL_SOCKET_IFNAME", "^eth0")]);
    assert_uses(ipv4, Servers::add_second_network, &[("HCCL_SOCKET_IFNAME", "ib,eth0")]);
}

#[test]
fn a_rank_listens_on_every_network_that_it_may_use() {
    let prepare = |servers: &Servers| (servers.add_second_network(), servers.add_docker0()).0;
    for pattern in ["", "ib,eth"] {
        Job::on_servers(LAYOUT).after(prepare).run(move |rank| {
            set_variable("HCCL_SOCKET_IFNAME", pattern);
            set_variable("HCCL_IF_BASE_PORT", 20_000);
            let (server, addresses) = (LAYOUT[rank.index], join_and_listen_at(rank));
            assert_eq!(addresses.map(|it| it.ip()), [ipv4(server), second_ipv4(server)]);
            assert!(addresses.iter().all(|it| (20_000..20_016).contains(&it.port())));
        });
    }
}

#[test]
fn a_job_on_one_machine_listens_only_on_loopback() {
    Job::on_servers(&[0, 0]).after(Servers::add_second_network).run(|rank| {
        set_variable("HCCL_LINK", "tcp");
        let _world = rank.join();
        eventually("the root to stop listening", || listeners().len() == 1);
        assert!(listeners()[0].ip().is_loopback());
    });
}

#[test]
fn hccl_if_ip_beats_the_interfaces_name() {
    Job::on_servers(LAYOUT).after(Servers::add_second_network).run(|rank| {
        let address = second_ipv4(LAYOUT[rank.index]);
        set_variable("HCCL_SOCKET_IFNAME", "eth0");
        set_variable("HCCL_IF_IP", address);
        assert_eq!(join_and_listen(rank).ip(), address);
    });
}

#[test]
fn the_port_variables_are_obeyed() {
    for (range, ports) in [(None, 20_000..=20_015), (Some("21000,21001-21002"), 21_000..=21_002)] {
        Job::on_servers(LAYOUT).run(move |rank| {
            set_variable("HCCL_IF_BASE_PORT", 20_000);
            range.inspect(|range| set_variable("HCCL_HOST_SOCKET_PORT_RANGE", range));
            let address = join_and_listen(rank);
            assert!(ports.contains(&address.port()), "{address}");
        });
    }
}

//! `hccl topo`.

use test_servers::Servers;

use crate::clusters::scripted_rank;
use crate::process::{HCCL, Running, command, hccl};

fn topo_of(layout: &[usize]) -> Option<String> {
    Some(topo_on(&Servers::for_test(layout.iter().max().unwrap() + 1)?, layout, &[]))
}

fn topo_on(servers: &Servers, layout: &[usize], variables: &[(&str, &str)]) -> String {
    let start = |rank| {
        Running::start(scripted_rank(servers, layout, rank, "topo").envs(variables.iter().copied()))
    };
    let ranks: Vec<_> = (0..layout.len()).map(start).collect();
    ranks.into_iter().map(|rank| rank.finish().exited_with(0).stdout).collect()
}

#[test]
fn a_few_ranks_get_a_table_of_pairs() {
    let Some(output) = topo_of(&[0, 1, 0]) else { return };
    let expected = "3 ranks on 2 servers
server 0: 0, 2
server 1: 1
shm within a server: 1 pair
tcp between servers: 2 pairs

tcp from server 0 to 1: eth0 192.0.2.1 -> 192.0.2.2

rank   0   1   2
   0   - tcp shm
   1 tcp   - tcp
   2 shm tcp   -
";
    assert_eq!(output, expected);
}

#[test]
fn many_ranks_are_abridged() {
    let layout: Vec<_> = (0..20).map(|rank| if rank < 14 { rank % 2 } else { 2 }).collect();
    let Some(output) = topo_of(&layout) else { return };
    let expected = "20 ranks on 3 servers
server 0: 0-12 by 2
server 1: 1-13 by 2
server 2: 14-19
shm within a server: 57 pairs
tcp between servers: 133 pairs

tcp from server 0 to 1: eth0 192.0.2.1 -> 192.0.2.2
tcp from server 0 to 2: eth0 192.0.2.1 -> 192.0.2.3
";
    assert_eq!(output, expected);
}

#[test]
fn every_rail_is_shown_unless_a_variable_or_a_missing_nic_leaves_it_out() {
    let Some(servers) = Servers::for_test(3) else { return };
    servers.add_second_network();
    servers.add_docker0();
    servers.run(2, "ip link delete eth1");
    let rails = |variables| {
        let output = topo_on(&servers, &[0, 1, 2], variables);
        Vec::from_iter(output.lines().filter_map(|it| it.strip_prefix("tcp from "))).join("\n")
    };
    let all = [
        "server 0 to 1: eth0 192.0.2.1 -> 192.0.2.2",
        "server 0 to 1: eth1 198.51.100.1 -> 198.51.100.2",
        "server 0 to 2: eth0 192.0.2.1 -> 192.0.2.3",
    ];
    assert_eq!(rails(&[]), all.join("\n"));
    assert_eq!(rails(&[("HCCL_SOCKET_IFNAME", "=eth0")]), [all[0], all[2]].join("\n"));
}

#[test]
fn without_a_launcher_it_starts_its_own_ranks() {
    let output = hccl("topo --ranks 3").exited_with(0).stdout;
    assert!(output.starts_with("3 ranks on 1 server\nserver 0: 0-2\n"), "{output}");
    let forced = Running::start(command(HCCL, "topo --ranks 2").env("HCCL_LINK", "tcp")).finish();
    assert!(forced.exited_with(0).stdout.ends_with("   0   - tcp\n   1 tcp   -\n"));
}

//! Starting jobs on several servers from a script.

use std::fs;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use serde_json::json;
use test_servers::{Servers, ipv4, ipv6};

use crate::process::{HCCL, Running, command, wait_until};

const TEST: &str = "test all-to-all --json -e 256K -n 2 -w 0";
const LAYOUT: &[usize] = &[0, 1, 1, 0, 1];

/// `hccl` as one rank of a job, whose `layout` has each rank's server.
pub fn scripted_rank(servers: &Servers, layout: &[usize], rank: usize, words: &str) -> Command {
    let mut hccl = command(HCCL, words);
    hccl.env("RANK", rank.to_string()).env("WORLD_SIZE", layout.len().to_string());
    servers.place(layout[rank], hccl.env("MASTER_ADDR", format!("server{}", layout[0])));
    hccl
}

fn start(servers: &Servers, rank: usize, variables: &[(&str, &str)]) -> Running {
    Running::start(scripted_rank(servers, LAYOUT, rank, TEST).envs(variables.iter().copied()))
}

fn start_all(servers: &Servers, variables: &[(&str, &str)]) -> Vec<Running> {
    (0..LAYOUT.len()).map(|rank| start(servers, rank, variables)).collect()
}

/// Every rank exits well, and one of them reports success.
#[track_caller]
fn assert_passes(ranks: Vec<Running>) {
    let size = ranks.len();
    let ends = ranks.into_iter().map(|rank| rank.finish().exited_with(0));
    let mut reporters: Vec<_> = ends.filter(|end| !end.stdout.is_empty()).collect();
    assert_eq!(reporters.len(), 1);
    reporters.remove(0).passed_on(size);
}

fn wait_for_root_at(servers: &Servers, port: u16) {
    let query = format!("ss -Hltn sport = :{port}");
    wait_until(&format!("the root listens on {port}"), || !servers.run(0, &query).is_empty());
}

#[test]
fn ranks_start_in_any_order() {
    let Some(servers) = Servers::for_test(2) else { return };
    for order in [[0, 1, 2, 3, 4], [4, 3, 2, 1, 0], [1, 2, 0, 4, 3]] {
        let start_late = |rank| {
            sleep(Duration::from_millis(150));
            start(&servers, rank, &[])
        };
        assert_passes(order.map(start_late).into());
    }
}

#[test]
fn master_addr_may_be_an_address_of_either_family() {
    let Some(servers) = Servers::for_test(2) else { return };
    servers.add_docker0();
    assert_passes(start_all(&servers, &[("MASTER_ADDR", &ipv4(0).to_string())]));
    servers.use_only_ipv6();
    assert_passes(start_all(&servers, &[("MASTER_ADDR", &ipv6(0).to_string())]));
}

#[test]
fn master_addr_may_resolve_late_and_to_both_families() {
    let Some(servers) = Servers::for_test(2) else { return };
    servers.add_ipv6();
    let ranks = start_all(&servers, &[("MASTER_ADDR", "late.test")]);
    wait_for_root_at(&servers, 60_000);
    // Most likely every rank has asked in vain by then, though it need not have.
    sleep(Duration::from_secs(1));
    servers.publish("late.test", ipv6(0));
    servers.publish("late.test", ipv4(0));
    assert_passes(ranks);
}

#[test]
fn a_master_addr_that_never_resolves_is_named() {
    let Some(servers) = Servers::for_test(2) else { return };
    let variables = [("MASTER_ADDR", "never.test"), ("HCCL_CONNECT_TIMEOUT", "1")];
    start(&servers, 1, &variables).finish().exited_with(1).said("MASTER_ADDR").said("never.test");
}

#[test]
fn two_jobs_at_once_stay_apart() {
    let Some(servers) = Servers::for_test(2) else { return };
    // Both roots wait at once, and a rank in the wrong job would make another call.
    let jobs = [("29500", "int32", 60_000), ("29501", "fp32", 60_001)];
    let start = |(name, data_type, _), rank| {
        let mut hccl = scripted_rank(&servers, LAYOUT, rank, &format!("{TEST} -d {data_type}"));
        Running::start(hccl.env("MASTER_PORT", name))
    };
    let mut ranks = jobs.map(|job| {
        let root = start(job, 0);
        wait_for_root_at(&servers, job.2);
        vec![root]
    });
    for rank in 1..LAYOUT.len() {
        [1, 0].into_iter().for_each(|job| ranks[job].push(start(jobs[job], rank)));
    }
    ranks.into_iter().for_each(assert_passes);
}

#[test]
fn the_root_listens_where_the_port_variables_say() {
    let Some(servers) = Servers::for_test(2) else { return };
    for (variable, port) in [
        (("HCCL_IF_BASE_PORT", "20000"), 20_000),
        (("HCCL_HOST_SOCKET_PORT_RANGE", "21000,21005-21007"), 21_000),
    ] {
        let mut ranks = vec![start(&servers, 0, &[variable])];
        wait_for_root_at(&servers, port);
        ranks.extend((1..LAYOUT.len()).map(|rank| start(&servers, rank, &[variable])));
        assert_passes(ranks);
    }
}

#[test]
fn the_allow_list_turns_other_servers_away() {
    let Some(servers) = Servers::for_test(3) else { return };
    let list = tempfile::NamedTempFile::new().unwrap();
    fs::write(&list, json!({ "host_ip": [ipv4(0), ipv4(1)] }).to_string()).unwrap();
    let variables =
        [("HCCL_WHITELIST_DISABLE", "0"), ("HCCL_WHITELIST_FILE", list.path().to_str().unwrap())];
    let mut ranks = vec![start(&servers, 0, &variables)];
    let unlisted = Running::start(&mut scripted_rank(&servers, &[0, 2, 1, 0, 1], 1, TEST));
    unlisted.finish().exited_with(1).said(&format!("add {} to its HCCL_WHITELIST_FILE", ipv4(2)));
    ranks.extend((1..LAYOUT.len()).map(|rank| start(&servers, rank, &variables)));
    assert_passes(ranks);
}

#[test]
fn a_rank_obeys_its_own_allow_list() {
    let Some(servers) = Servers::for_test(3) else { return };
    let list = tempfile::NamedTempFile::new().unwrap();
    fs::write(&list, format!("\u{feff}{}\r\n", json!({ "host_ip": [ipv4(0)] }))).unwrap();
    let mut ranks = [0, 1, 2].map(|rank| scripted_rank(&servers, &[0, 1, 2], rank, TEST));
    ranks[1].env("HCCL_WHITELIST_DISABLE", "0").env("HCCL_WHITELIST_FILE", list.path());
    let [first, strict, last] = ranks.each_mut().map(Running::start);
    strict.finish().exited_with(1).said("rank 2 on server2").said(&format!("add {}", ipv4(2)));
    for other in [first, last] {
        other.finish().exited_with(1).said("rank 1");
    }
}

#[test]
fn a_rank_table_of_two_servers_is_enough() {
    let Some(servers) = Servers::for_test(2) else { return };
    let server = |server: usize| {
        let ranks = (0..LAYOUT.len()).filter(|&rank| LAYOUT[rank] == server).enumerate();
        let device = |(slot, rank): (usize, usize)| json!({ "device_id": slot.to_string(), "rank_id": rank.to_string() });
        let devices: Vec<_> = ranks.map(device).collect();
        json!({ "server_id": server.to_string(), "host_ip": ipv4(server), "device": devices })
    };
    let list = [server(1), server(0)];
    let table = json!({ "version": "1.0", "status": "completed", "server_count": "2", "server_list": list });
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, table.to_string()).unwrap();
    let start = |rank: usize| {
        let mut hccl = command(HCCL, TEST);
        hccl.env("RANK_TABLE_FILE", file.path()).env("RANK_ID", rank.to_string());
        Running::start(servers.place(LAYOUT[rank], &mut hccl))
    };
    assert_passes((0..LAYOUT.len()).rev().map(start).collect());
}

/// As in a pod. Every rank is process 1, and sees no other.
#[test]
fn ranks_may_share_a_network_but_not_process_ids() {
    let Some(servers) = Servers::for_test(2) else { return };
    let start_contained = |words: &str| {
        let start = |rank: usize| {
            let mut container = command("unshare", "--pid --kill-child --mount-proc --ipc");
            container.arg(HCCL).args(words.split(' '));
            container.envs([("RANK", rank), ("WORLD_SIZE", 5)].map(|(k, v)| (k, v.to_string())));
            Running::start(servers.place(LAYOUT[rank], container.env("MASTER_ADDR", "server0")))
        };
        (0..LAYOUT.len()).map(start).collect::<Vec<_>>()
    };
    assert_passes(start_contained(TEST));
    assert_passes(start_contained("test --json --memory plain -b 4M -e 4M -n 2 -w 0"));
    let ends = start_contained("topo").into_iter().map(|rank| rank.finish().exited_with(0).stdout);
    assert!(ends.collect::<String>().starts_with("5 ranks on 2 servers\n"));
}

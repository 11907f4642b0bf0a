//! Reading rank tables, and joining by them.

use std::fs::{self, File};
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use hccl::ErrorKind::{InvalidArgument, Timeout, Unsupported};
use hccl::{Communicator, Config, Joining, RankTable};
use hcomm::Endpoint;
use hcomm::bootstrap::{Launch, Table, Terms};
use test_servers::{Servers, ipv4, second_ipv4};

use crate::bootstrap::assert_connected;
use crate::harness::{Job, Rank, assert_error, set_variable};
use crate::networks::listeners;

/// All say that ranks 0 to 2 have devices 4 to 6.
const PLAIN: &str = include_str!("tables/v1.0.json");
const SUPER_PODS: &str = include_str!("tables/v1.2.json");
const GROUPS: &str = include_str!("tables/groups.json");
const PODS: &str = include_str!("tables/pods.json");
const BY_RANK: &str = include_str!("tables/v2.0.json");

/// Names the server after the job, so that jobs stay apart.
fn save(rank: &Rank, text: &str) -> PathBuf {
    let path = rank.path(&format!("table-{}.json", rank.index));
    fs::write(&path, text.replace("SERVER", &rank.job_name())).unwrap();
    path
}

fn read(rank: &Rank, text: &str) -> hccl::Result<RankTable> {
    RankTable::read(save(rank, text))
}

#[test]
fn every_form_is_read_however_it_was_saved() {
    Job::threads(1).run(|rank| {
        for text in [PLAIN, SUPER_PODS, GROUPS, PODS, BY_RANK] {
            let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
            let wide = |order: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(order).collect();
            let utf16: [Vec<u8>; 2] = [wide(u16::to_le_bytes), wide(u16::to_be_bytes)];
            let capitals = text.to_uppercase();
            for bytes in
                [text.as_bytes(), capitals.as_bytes(), windows.as_bytes(), &utf16[0], &utf16[1]]
            {
                fs::write(rank.path("table"), bytes).unwrap();
                let table = RankTable::read(rank.path("table")).unwrap();
                let devices = [0, 1, 2, 3].map(|index| table.device(index));
                assert_eq!((table.ranks(), devices), (3, [Some(4), Some(5), Some(6), None]));
            }
        }
    });
}

#[test]
fn a_wrong_table_is_refused_by_field_and_line() {
    let rank_1 = r#""rank_id": "1""#;
    let twice =
        r#""server_list": [{"server_id": "SERVER", "device": [{"device_id": 0, "rank_id": 3}]},"#;
    let cases: [(&str, &str, &str, &[&str]); 25] = [
        (PLAIN, rank_1, r#""rank_id": "2""#, &["rank_id at line 11 column 67", "one at line 9"]),
        (PLAIN, rank_1, r#""rank_id": "3""#, &["rank_id at line 11", "rank 1 is missing"]),
        (PLAIN, rank_1, r#""rank_id": "-1""#, &["rank_id at line 11", "\"-1\"", "whole number"]),
        (PLAIN, rank_1, r#""rank_id": 1e30"#, &["rank_id at line 11", "whole number"]),
        (PLAIN, rank_1, r#""rank": "1""#, &["line 11", "no rank_id"]),
        (PLAIN, rank_1, r#""rank_id": 1, "rank_id": 1"#, &["rank_id at line 11", "remove one"]),
        (PLAIN, rank_1, r#""rank_id": "1","#, &["trailing comma at line 11 column 72"]),
        (PLAIN, "\"5\"", "[5]", &["device_id at line 11", "is a list"]),
        (PLAIN, "\"device\"", "\"devices\"", &["line 5", "no device;"]),
        (PLAIN, "\"device\": [", "\"device\": [], \"x\": [", &["device at line 8", "at least one"]),
        (PLAIN, "\"server_list\": [", twice, &["server_id at line 6", "each server once"]),
        (PLAIN, "\"1.0\",", "\"1.0\", // old", &["line 2 column 21", "comments"]),
        (PLAIN, "1.0", "1.1", &["version at line 2", "\"1.2\""]),
        (PLAIN, "completed", "initializing", &["status at line 15", "wait until"]),
        (
            PLAIN,
            "server_list",
            "server_group_list",
            &["server_group_list at line 4", "MindCluster"],
        ),
        (PLAIN, "server_list", "prefill_device_list", &["prefill_device_list", "vllm-ascend"]),
        (PLAIN, "server_list", "servers", &["no server_list or group_list"]),
        (SUPER_PODS, "\"SERVER\" }", "\"other\" }", &["server_id at line 16", "\"other\""]),
        (PLAIN, "completed", "Initializing", &["status at line 15", "wait until"]),
        (PODS, "\"pod_name\": \"chief\",", "", &["line 7", "no pod_name"]),
        (BY_RANK, "\"rank_id\": 1,", "", &["line 5", "no rank_id"]),
        (BY_RANK, ", \"local_id\": 4", "", &["line 6", "no device_id or local_id"]),
        (BY_RANK, "3,", "[{\"rank_id\": 0}],", &["ranks at line 4", "another at line 3"]),
        (PODS, "worker", "chief", &["pod_name at line 8", "one at line 7"]),
        (PODS, "\"worker\"", "\"w\", \"rank_id\": 1", &["devices at line 8", "one device"]),
    ];
    Job::threads(1).run(move |rank| {
        for (table, from, to, words) in cases {
            assert_error(read(rank, &table.replace(from, to)), InvalidArgument, words);
        }
    });
}

#[test]
fn version_2_is_read_by_its_servers_or_by_its_ranks() {
    Job::threads(3).run(|rank| {
        assert_eq!(read(rank, &PLAIN.replace("1.0", "2.0")).unwrap().device(2), Some(6));
        assert_error(read(rank, r#"{"version": "2.0"}"#), Unsupported, &["version 2.0", "rank_id"]);
        let topology = r#"{"version": "2.0", "peer_list": [{"local_id": 0}], "edge_list": []}"#;
        assert_error(read(rank, topology), InvalidArgument, &["peer_list", "topology file"]);
        // Blanks and the order of keys do not count.
        let order = [r#""rank_id": 2, "device_id": 6"#, r#""device_id":6,"rank_id":2"#];
        let table = read(rank, &BY_RANK.replace(order[0], order[rank.index % 2])).unwrap();
        let world = Communicator::from_rank_table(&table, rank.index, &Config::new()).unwrap();
        assert_connected(&world, rank.index, 3);
    });
}

#[test]
fn a_table_without_servers_spans_them_by_master_addr() {
    Job::on_servers(&[0, 1, 1]).run(|rank| {
        let (table, config) =
            (read(rank, BY_RANK).unwrap(), Config::new().variable("HCCL_TOKEN", 1));
        let brief = config.clone().connect_timeout(Duration::from_millis(100));
        let joined = Communicator::from_rank_table(&table, rank.index, &brief);
        assert_error(joined, Timeout, &["names no servers", "MASTER_ADDR"]);
        set_variable("MASTER_ADDR", ipv4(0));
        rank.meet();
        let world = Communicator::from_rank_table(&table, rank.index, &config).unwrap();
        assert_eq!(world.servers(), [0, 1, 1]);
        rank.meet();
    });
}

#[test]
fn a_server_that_is_cut_off_is_named_with_its_address() {
    let cut = |servers: &Servers| drop(servers.run(1, "ip link set eth0 down"));
    Job::on_servers(&[0, 1]).after(cut).run(|rank| {
        let server = |(index, name)| {
            let device = format!(r#""device": [{{"device_id": 0, "rank_id": {index}}}]"#);
            format!(r#"{{"server_id": "{name}", "host_ip": "{}", {device}}}"#, ipv4(index))
        };
        let servers = [(0, "east"), (1, "west")].map(server).join(",");
        let text =
            format!(r#"{{"status": "completed", "version": "1.2", "server_list": [{servers}]}}"#);
        let config = Config::new().variable("HCCL_TOKEN", 1);
        let config = config.connect_timeout(Duration::from_millis(200));
        let joined =
            Communicator::from_rank_table(&read(rank, &text).unwrap(), rank.index, &config);
        let (other, name) = [(1, "west"), (0, "east")][rank.index];
        let place = format!("rank {other} on the server {name:?} at {}", ipv4(other));
        assert_error(joined, Timeout, &[&place]);
    });
}

#[test]
fn several_servers_are_checked() {
    Job::threads(1).run(|rank| {
        let spread = GROUPS.replacen("SERVER", "127.0.0.1", 1);
        assert_eq!(read(rank, &spread).unwrap().ranks(), 3);
        let repeating = spread.replace("\"2\"", "\"0\"");
        assert_error(read(rank, &repeating), InvalidArgument, &["rank_id at line 14"]);
    });
}

#[test]
fn other_files_are_refused() {
    Job::threads(1).run(|rank| {
        assert_error(RankTable::read(rank.path("none")), InvalidArgument, &["none", "cannot read"]);
        assert_error(RankTable::read(rank.path("")), InvalidArgument, &["cannot read"]);
        assert_error(read(rank, "[1]"), InvalidArgument, &["is a list", "expected an object"]);
        let deep = PLAIN.replace("\"reserve\"", &("[".repeat(1 << 20) + &"]".repeat(1 << 20)));
        assert_error(read(rank, &deep), InvalidArgument, &["line 7", "nested too deeply"]);
        File::create(rank.path("huge")).unwrap().set_len((64 << 20) + 1).unwrap();
        assert_error(RankTable::read(rank.path("huge")), InvalidArgument, &["over 64 MiB"]);
        let padded = PLAIN.to_owned() + &" ".repeat(64 << 20);
        fs::write(rank.path("huge"), padded).unwrap();
        assert_eq!(RankTable::read(rank.path("huge")).unwrap().ranks(), 3);
        for end in 0..PODS.trim_end().len() {
            assert_error(read(rank, &PODS[..end]), InvalidArgument, &["EOF", "at line"]);
        }
    });
}

#[test]
fn a_table_may_be_longer_than_a_job_can_be() {
    Job::threads(1).run(|rank| {
        let devices = (3..300_000).map(|n| format!(r#"{{"device_id": {n}, "rank_id": {n}}},"#));
        let list = format!("\"device\": [{}", devices.collect::<String>());
        let table = read(rank, &PLAIN.replace("\"device\": [", &list)).unwrap();
        assert_eq!(table.device(299_999), Some(299_999));
        let joined = Communicator::from_rank_table(&table, 0, &Config::new());
        assert_error(joined, Unsupported, &["at most"]);
    });
}

#[test]
fn ranks_meet_again_and_again_by_what_their_tables_mean() {
    for job in [Job::processes(3), Job::threads(3)] {
        job.run(|rank| {
            let worlds = [0, 1, 2].map(|round| {
                let table = read(rank, [PLAIN, SUPER_PODS, GROUPS, PODS][(rank.index + round) % 4]);
                let table = table.unwrap();
                let beyond = Communicator::from_rank_table(&table, 3, &Config::new());
                assert_error(beyond, InvalidArgument, &["rank is 3"]);
                Communicator::from_rank_table(&table, rank.index, &Config::new()).unwrap()
            });
            worlds.iter().for_each(|world| assert_connected(world, rank.index, 3));
        });
    }
}

/// Rank 0's server has no address, so nothing is dialled.
fn two_servers(rank: &Rank) -> RankTable {
    let text = r#"{"status": "completed", "version": "1.0", "server_list": [
        {"server_id": "0.0.0.0", "device": [{"device_id": 0, "rank_id": 0}]},
        {"server_id": "SERVER", "device": [{"device_id": 0, "rank_id": 1}]}]}"#;
    read(rank, text).unwrap()
}

#[test]
fn a_tables_servers_may_all_be_this_one() {
    Job::processes(2).run(|rank| {
        let config = Config::new().variable("HCCL_LINK", "shm");
        let world = Communicator::from_rank_table(&two_servers(rank), rank.index, &config);
        assert_connected(&world.unwrap(), rank.index, 2);
    });
}

#[test]
fn a_root_that_cannot_be_reached_is_named_by_field_and_line() {
    Job::processes(1).run(|rank| {
        let config = Config::new().connect_timeout(Duration::from_millis(100));
        let joined = Communicator::from_rank_table(&two_servers(rank), 1, &config);
        assert_error(joined, Timeout, &["server_id at line 2", "\"0.0.0.0\"", "host_ip"]);
    });
}

#[test]
fn ranks_whose_tokens_differ_do_not_meet() {
    Job::threads(3).run(|rank| {
        let config = Config::new().variable("HCCL_TOKEN", rank.index / 2);
        let config = config.connect_timeout(Duration::from_secs(2));
        let joined =
            Communicator::from_rank_table(&read(rank, PLAIN).unwrap(), rank.index, &config);
        assert_error(joined, Timeout, &[["did not join", "HCCL_TOKEN"][rank.index / 2]]);
    });
}

#[test]
fn one_thread_starts_every_rank_of_a_table() {
    Job::threads(1).run(|rank| {
        let table = read(rank, PLAIN).unwrap();
        let start = |index| Joining::from_rank_table(&table, index, &Config::new());
        let joining = hccl::group(|| Ok([start(2)?, start(1)?, start(0)?])).unwrap();
        assert_eq!(joining.map(|one| one.wait().unwrap().rank()), [2, 1, 0]);
    });
}

#[test]
fn ranks_whose_tables_differ_do_not_meet() {
    Job::threads(3).run(|rank| {
        let text = if rank.index == 2 { PLAIN.replace("\"6\"", "\"7\"") } else { PLAIN.into() };
        let (table, config) = (read(rank, &text).unwrap(), Config::new());
        let config = config.connect_timeout(Duration::from_secs(1));
        let joined = Communicator::from_rank_table(&table, rank.index, &config);
        assert_error(joined, Timeout, &["did not join"]);
    });
}

#[test]
fn variables_name_a_rank_by_number_or_by_pod() {
    for (table, ids) in [(PLAIN, ["0", "1", "2"]), (PODS, ["chief", "worker", "worker"])] {
        Job::processes(3).run(move |rank| {
            set_variable("RANK_TABLE_FILE", save(rank, table).display());
            set_variable("RANK_ID", ids[rank.index]);
            set_variable("RANK_SIZE", 3);
            set_variable("ASCEND_DEVICE_ID", rank.index / 2);
            // A table wins over the launcher that started the script.
            set_variable("RANK", 0);
            set_variable("WORLD_SIZE", 1);
            assert_connected(&Communicator::from_env().unwrap(), rank.index, 3);
        });
    }
}

#[test]
fn variables_that_do_not_fit_the_table_are_named_unless_hccl_run_wins() {
    Job::processes(1).run(|rank| {
        for (name, value, words) in [
            ("RANK_TABLE_FILE", save(rank, PODS).to_str().unwrap(), "set RANK_ID too"),
            ("RANK_ID", "3", "RANK_ID is \"3\""),
            ("RANK_ID", "worker", "set ASCEND_DEVICE_ID"),
            ("RANK_SIZE", "8", "RANK_SIZE is \"8\""),
        ] {
            set_variable(name, value);
            assert_error(Communicator::from_env(), InvalidArgument, &[words]);
        }
        set_variable("RANK_TABLE_FILE", save(rank, GROUPS).display());
        set_variable("RANK_SIZE", 3);
        assert_error(Communicator::from_env(), InvalidArgument, &["worker", "has no pod_name"]);
        set_variable("HCCL_RANK", 0);
        set_variable("HCCL_RANKS", 1);
        set_variable("HCCL_JOB", rank.job_name());
        assert_eq!(Communicator::from_env().unwrap().size(), 1);
    });
}

/// The endpoint of a job on two servers, where the table gives both ranks this `backup`.
fn join_with_backup(rank: &Rank, backup: IpAddr, allowed: Option<Vec<IpAddr>>) -> Endpoint {
    let server = |index| {
        let device =
            format!(r#""device_id": 0, "rank_id": {index}, "backup_device_ip": "{backup}""#);
        format!(r#"{{"server_id": "{}", "device": [{{{device}}}]}}"#, ipv4(index))
    };
    let servers = [0, 1].map(server).join(",");
    let text =
        format!(r#"{{"status": "completed", "version": "1.2", "server_list": [{servers}]}}"#);
    let mut terms =
        Terms { rank: rank.index, ranks: 2, timeout: Duration::MAX, ..Terms::default() };
    terms.network.allowed = allowed;
    let launch = Launch::in_table(&Table::read(&save(rank, &text)).unwrap(), rank.index);
    let endpoint = Endpoint::join(&launch.handle(&mut terms, "token").unwrap(), &terms).unwrap();
    rank.meet();
    endpoint
}

#[test]
fn a_backup_address_stands_by_if_its_ranks_server_has_it() {
    Job::on_servers(&[0, 1]).after(Servers::add_second_network).run(|rank| {
        let (own, peer) = (rank.index, 1 - rank.index);
        let check = |endpoint: &Endpoint, standby: &[bool]| {
            let lines = endpoint.paths(peer);
            assert_eq!(Vec::from_iter(lines.iter().map(|it| it.ends_with("standby"))), standby);
            for (network, (line, ip)) in lines.iter().zip([ipv4, second_ipv4]).enumerate() {
                let ends = format!("eth{network} {} -> {}", ip(own), ip(peer));
                assert!(line.starts_with(&ends), "{line}");
            }
            assert_eq!(listeners().len(), standby.len());
            rank.meet();
        };
        let mut endpoint = join_with_backup(rank, second_ipv4(1), None);
        check(&endpoint, &[false, true]);
        assert!(endpoint.use_backup(1, true));
        check(&endpoint, &[true, false]);
        drop(endpoint);
        check(&join_with_backup(rank, second_ipv4(9), None), &[false, false]);
        let mains = Some(vec![ipv4(0), ipv4(1)]);
        check(&join_with_backup(rank, second_ipv4(1), mains), &[false]);
    });
}

//! A rank never joins, joins twice, or fails in its own set-up.

use std::{fs, thread};

use serde_json::json;
use test_servers::{Servers, ipv4};

use crate::scenarios::scenario;
use crate::support::Run;

const PARA: i32 = 1;
const SYSCALL: i32 = 8;
const TIMEOUT: i32 = 9;
const REMOTE: i32 = 21;

/// Three processes, each on a server of its own if there are `servers`.
struct Job<'a> {
    servers: Option<&'a Servers>,
    has_table: bool,
}

impl Job<'_> {
    /// Starts processes as these `ranks` of three, the second with a `variable`. Each must end with
    /// its code, and say the `words`.
    #[track_caller]
    fn check(&self, ranks: &[usize], variable: (&str, &str), codes: &[i32], words: &str) -> String {
        let folder = tempfile::tempdir().unwrap();
        if self.has_table {
            fs::write(folder.path().join("table.json"), self.table(&format!("{folder:?}")))
                .unwrap();
        }
        let run = |index: usize| {
            // Entering a server resets the working directory.
            let rank = scenario("join_and_report");
            let mut shell = crate::support::command("env", "-C");
            shell.arg(folder.path()).arg(rank.get_program()).args(rank.get_args());
            shell.env("ME", ranks[index].to_string()).env("SIZE", "3");
            // Beyond the test's deadline, so that a rank that is not told fails the test.
            shell.env("HCCL_CONNECT_TIMEOUT", "7200");
            shell.env("HCCL_DFS_CONFIG", "connection_fault_detection_time:7200");
            shell.envs((index == 1).then_some(variable));
            self.servers.inspect(|servers| _ = servers.place(index, &mut shell));
            shell.succeeds().stdout
        };
        let reports: Vec<_> = thread::scope(|scope| {
            let runs: Vec<_> = (0..ranks.len()).map(|it| scope.spawn(move || run(it))).collect();
            runs.into_iter().map(|run| run.join().unwrap()).collect()
        });
        for (report, code) in reports.iter().zip(codes) {
            assert!(
                report.starts_with(&format!("{code} ")) && report.contains(words),
                "{reports:?}"
            );
        }
        reports[0].clone()
    }

    /// The `name` keeps it apart from the tables of other tests.
    fn table(&self, name: &str) -> String {
        let device = |rank: usize| json!({ "device_id": rank, "rank_id": rank });
        let server = |rank| json!({ "server_id": ipv4(rank), "device": [device(rank)] });
        let servers = match self.servers {
            Some(_) => json!([0, 1, 2].map(server)),
            None => json!([{ "server_id": name, "device": ([0, 1, 2].map(device)) }]),
        };
        json!({ "status": "completed", "version": "1.0", "server_list": servers }).to_string()
    }
}

fn in_every_way(body: impl Fn(&Job)) {
    let servers = Servers::for_test(3);
    for servers in [None].into_iter().chain(servers.as_ref().map(Some)) {
        [false, true].into_iter().for_each(|has_table| body(&Job { servers, has_table }));
    }
}

#[test]
fn a_rank_that_never_joins_is_named() {
    in_every_way(|job| {
        job.check(&[0, 2], ("HCCL_CONNECT_TIMEOUT", "2"), &[TIMEOUT; 2], "rank 1 did not join");
    });
}

#[test]
fn a_rank_that_joins_twice_is_named() {
    in_every_way(|job| drop(job.check(&[0, 2, 2], ("NOTHING", ""), &[PARA; 3], "2 joined twice")));
}

#[test]
fn a_ranks_own_failure_reaches_the_others() {
    in_every_way(|job| {
        let mut faults = vec![
            (("HCCL_BUFFSIZE", "lots"), PARA, "HCCL_BUFFSIZE (hcclBufferSize) is \"lots\""),
            (("BAD_FIELD", "1"), PARA, "hcclDeterministic is 7"),
            (("FEW_DESCRIPTORS", "1"), SYSCALL, "ulimit -n"),
        ];
        faults.extend(job.servers.map(|_| (("HCCL_SOCKET_IFNAME", "ib"), PARA, "one of eth0, lo")));
        for (variable, code, words) in faults {
            let report = job.check(&[0, 1, 2], variable, &[REMOTE, code, REMOTE], words);
            let culprit = if job.servers.is_some() { "rank 1 on server1" } else { "rank 1 on " };
            assert!(report.contains(culprit), "{report}");
        }
    });
}

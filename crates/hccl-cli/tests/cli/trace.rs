//! `HCCL_TRACE` on several servers, and `hccl trace`.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::Value;
use test_servers::Servers;

use crate::process::{Finished, HCCL, Running, command};

const TEST: &str = "test all-reduce -b 8 -e 8 -n 20 -w 0";
const LAYOUT: [usize; 4] = [0, 1, 1, 2];

/// Runs a job whose servers' clocks are hours apart, with a folder for each server.
fn run(servers: &Servers, folders: [&Path; 3]) {
    let start = |(rank, &server): (usize, &usize)| {
        let ahead = [7200, 0, 36_000][server];
        let mut hccl = command("unshare", &format!("--time --monotonic {ahead} --fork"));
        hccl.arg("--kill-child").arg(HCCL).args(TEST.split(' ')).env("MASTER_ADDR", "server0");
        hccl.env("RANK", rank.to_string()).env("WORLD_SIZE", LAYOUT.len().to_string());
        Running::start(servers.place(server, hccl.env("HCCL_TRACE", folders[server])))
    };
    for rank in Vec::from_iter(LAYOUT.iter().enumerate().map(start)) {
        assert_eq!(rank.finish().exited_with(0).stderr, "");
    }
}

fn merge(output: &Path, parts: &[&Path]) -> Finished {
    Running::start(command(HCCL, "trace -o").arg(output).args(parts)).finish()
}

/// Every rank has each AllReduce once, and none ends one long before another has begun it.
#[track_caller]
fn assert_one_timeline(file: &Path) {
    let events: Vec<Value> = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    let processes = Vec::from_iter(events.iter().filter(|it| it["name"] == "process_name"));
    let names = processes.iter().map(|it| (it["pid"].as_u64(), it["args"]["name"].to_string()));
    let hosts =
        Vec::from_iter(BTreeMap::from_iter(names).into_values().map(|it| it[1..13].to_owned()));
    assert_eq!(hosts, LAYOUT.map(|server| format!("host server{server}")));

    let mut calls = BTreeMap::<_, Vec<_>>::new();
    for call in events.iter().filter(|it| it["name"] == "AllReduce") {
        let (start, length) = (call["ts"].as_f64().unwrap(), call["dur"].as_f64().unwrap());
        calls.entry(call["args"]["call"].to_string()).or_default().push((start, start + length));
    }
    assert!(calls.len() >= 20);
    for (name, spans) in calls {
        assert_eq!(spans.len(), LAYOUT.len(), "{name}");
        // The error is at most half a round trip, which on a busy machine may be long.
        let overlap = |a: &(f64, f64)| spans.iter().all(|b| a.0 < b.1 + 1e6);
        assert!(spans.iter().all(overlap), "{name}: {spans:?}");
    }
}

#[test]
fn servers_share_one_timeline_and_runs_do_not() {
    let Some(servers) = Servers::for_test(3) else { return };
    if !Path::new("/proc/self/ns/time").exists() {
        return test_skip::skip_on_this_machine("its kernel has no time namespaces");
    }
    let top = tempfile::tempdir().unwrap();
    let [a, b, c, output] = ["a", "b", "c", "all.json"].map(|name| top.path().join(name));
    run(&servers, [&a, &a, &a]);
    assert_one_timeline(&a.join("hccl-trace.json"));
    let first_run = fs::read(a.join("hccl-trace.json")).unwrap();

    run(&servers, [&a, &b, &c]);
    merge(&output, &[&a, &b, &c.join("hccl-trace.json"), &b]).exited_with(0);
    assert_one_timeline(&output);
    let files = fs::read_dir(&a).unwrap().map(|file| file.unwrap().path());
    let [old] = &Vec::from_iter(files.filter(|it| !it.ends_with("hccl-trace.json")))[..] else {
        panic!("the first run's file is not the only other")
    };
    assert_eq!(fs::read(old).unwrap(), first_run);

    merge(&output, &[old, &b]).exited_with(1).said("are from different runs");
    merge(&output, &[&output]).exited_with(1).said("is one of the parts");
    merge(&output, &[top.path()]).exited_with(1).said("cannot read");
    fs::write(old, &first_run[..first_run.len() / 2]).unwrap();
    merge(&output, &[old]).exited_with(1).said("is not a whole trace");
    assert_one_timeline(&output);
    assert_eq!(fs::read_dir(top.path()).unwrap().count(), 4);
}

//! `hccl status`.

use std::cell::RefCell;
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;
use std::{env, thread};

use hccl::{Communicator, Config, RootInfo};
use rustix::process::{Signal, set_parent_process_death_signal};
use serde_json::{Value, json};
use test_servers::Servers;

use crate::process::{Finished, HCCL, Running, command, hccl, wait_until};

/// The lines of the job whose first line has these words.
fn lines_of<'a>(tables: &'a str, words: &str) -> Vec<&'a str> {
    let lines = tables.lines().skip_while(|it| !(it.starts_with("job ") && it.contains(words)));
    lines.take_while(|line| !line.is_empty()).collect()
}

struct Aborting(Vec<Communicator>);

impl Drop for Aborting {
    fn drop(&mut self) {
        self.0.iter().filter(|_| thread::panicking()).for_each(Communicator::abort);
    }
}

#[test]
fn it_shows_who_waits_for_whom_and_disturbs_nobody() {
    let name = format!("a \"job\"\nof {}", std::process::id());
    let (root, config) = (RootInfo::new().unwrap(), Config::new().name(&name));
    let join = |rank| Communicator::with_config(&root, rank, 2, &config).unwrap();
    let rows = || -> Vec<Value> {
        let all = hccl("status --json").exited_with(0).json_rows();
        all.into_iter().filter(|row| row["name"] == name).collect()
    };
    thread::scope(|scope| {
        let waiter = scope.spawn(|| join(0).barrier());
        let late = join(1);
        // Else a failed assertion would wait for the waiter.
        let _guard = Aborting(vec![late.clone()]);
        wait_until("rank 0 waits", || rows().iter().any(|row| row["waits"][0]["peer"] == 1));
        let calls: Vec<_> = rows().iter().map(|row| json!([row["rank"], row["call"]])).collect();
        assert_eq!(calls, [json!([0, "Barrier #0"]), json!([1, null])]);

        let tables = hccl("status").exited_with(0).stdout;
        let lines = lines_of(&tables, &format!("{name:?}: nothing has moved for"));
        let verdict =
            format!("rank 0 waits in Barrier #0 of {name:?} for rank 1, which is alive but late");
        assert!(lines[0].contains(&verdict), "{tables}");
        assert!(lines[0].contains(&format!(", process {};", std::process::id())), "{tables}");
        assert_eq!(lines[1..3], ["  that holds up rank 0", "2 of 2 ranks on 1 host answer"]);
        assert!(lines[4].contains(&format!("in Barrier #0 of {name:?}, waiting")), "{tables}");
        assert!(lines[4].ends_with("for rank 1"), "{tables}");
        assert!(lines[5].ends_with("in no call so far"), "{tables}");

        late.barrier().unwrap();
        waiter.join().unwrap().unwrap();
    });
    assert_eq!(rows(), Vec::<Value>::new());
}

#[test]
fn every_group_that_a_rank_waits_in_shows_with_both_numbers() {
    let name = format!("groups of {}", std::process::id());
    let worlds = Communicator::for_threads(4, &Config::new().name(&name)).unwrap();
    assert!(hccl::internal::set_global_ranks(&worlds[0], &[10]).is_err());
    worlds.iter().for_each(|it| hccl::internal::set_global_ranks(it, &[10, 11, 12, 13]).unwrap());
    let group = |name, ranks: &[usize]| {
        let member = |&rank: &usize| worlds[rank].subset(ranks, &Config::new().name(name)).unwrap();
        Vec::from_iter(ranks.iter().map(member))
    };
    let (data, model) = (group("data", &[3, 1, 2]), group("\x1b[2Jmodel", &[0, 1]));
    thread::scope(|scope| {
        let _guard = Aborting([&data[..], &model].concat());
        for member in [&data[1], &data[2], &model[1]] {
            scope.spawn(|| member.barrier().unwrap());
        }
        let (mut tables, late) =
            (String::new(), |rank| format!("for rank {rank}, which is alive but late"));
        wait_until("three calls wait for two late ranks", || {
            tables = hccl("status").exited_with(0).stdout;
            let text = lines_of(&tables, &name).join("\n");
            [late(10), late(13), "that holds up ranks 11, 12".into()]
                .iter()
                .all(|it| text.contains(it))
        });
        let lines = lines_of(&tables, &name);
        let has =
            |start: &str, end: &str| lines.iter().any(|it| it.contains(start) && it.ends_with(end));
        let [in_data, in_model] =
            ["data", "\\u{1b}[2Jmodel"].map(|it| format!("in Barrier #0 of \"{it}\""));
        assert!(has(&format!("{in_data} as its rank 1,"), "for rank 13 (its rank 0)"), "{tables}");
        assert!(has(&format!("{in_model} as its rank 1,"), "for rank 10 (its rank 0)"), "{tables}");
        assert!(has(&format!("{in_data} as its rank 2,"), "for rank 13 (its rank 0)"), "{tables}");
        assert!(!tables.contains('\x1b'));

        let rows = hccl("status --json").exited_with(0).json_rows();
        let row = rows.iter().find(|row| row["name"] == name && row["rank"] == 2).unwrap();
        let keys = ["group", "group_rank", "group_peer", "peer", "culprit"];
        assert_eq!(json!(keys.map(|key| &row["waits"][0][key])), json!(["data", 2, 0, 3, 3]));
        assert_eq!(row["global_rank"], 12);
        [&data[0], &model[0]].into_iter().for_each(|member| member.barrier().unwrap());
    });
}

#[test]
fn watching_shows_a_change_and_ends_with_its_reader() {
    let name = format!("watched by {}", std::process::id());
    let world = Communicator::for_threads(1, &Config::new().name(&name)).unwrap().remove(0);
    let mut watch = command("timeout", "120");
    watch.args([HCCL, "status", "--watch"]).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut watch = watch.spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines().map(Result::unwrap);
    let mut next_state = || lines.by_ref().skip_while(|line| !line.contains(&name)).nth(3).unwrap();
    assert!(next_state().ends_with("in no call so far"));
    world.barrier().unwrap();
    while !next_state().contains("in no call since Barrier #0") {}
    drop(lines);
    assert_eq!(watch.wait().unwrap().code(), Some(1));
}

/// Ranks that call without end, on servers that see only their own processes.
struct Cluster {
    ranks: Vec<Running>,
    servers: Servers,
    /// The last output, for a failure's message.
    seen: RefCell<String>,
}

impl Cluster {
    /// Each rank is the calling test again, which never returns from here.
    fn start(layout: &[usize]) -> Option<Self> {
        const IS_RANK: &str = "STATUS_TEST_RANK";
        if env::var_os(IS_RANK).is_some() {
            set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
            let world = Communicator::from_env().unwrap();
            loop {
                world.barrier().unwrap();
                thread::sleep(Duration::from_millis(20));
            }
        }
        let servers = Servers::for_test(layout.iter().max()? + 1)?;
        let start = |rank: usize| {
            let mut copy = command("/proc/self/exe", "--exact --nocapture");
            copy.arg(thread::current().name().unwrap()).env(IS_RANK, "1");
            copy.env("RANK", rank.to_string()).env("WORLD_SIZE", layout.len().to_string());
            copy.env("MASTER_ADDR", "server0").env("HCCL_LINK_TIMEOUT", "600");
            Running::start(servers.place(layout[rank], &mut copy))
        };
        let ranks = Vec::from_iter((0..layout.len()).map(start));
        let ids = Vec::from_iter(ranks.iter().map(Running::id));
        servers.run_on_each(|server| {
            let elsewhere = ids.iter().zip(layout).filter(|&(_, &home)| home != server);
            elsewhere.map(|(id, _)| format!("mount -t tmpfs none /proc/{id}\n")).collect()
        });
        Some(Self { ranks, servers, seen: RefCell::default() })
    }

    fn status(&self, server: usize, words: &str) -> Finished {
        let end = Running::start(self.servers.place(server, &mut command(HCCL, words))).finish();
        self.seen.replace(end.stdout.clone());
        end.exited_with(0)
    }

    /// Waits until, seen from `server`, each rank is as its letter says: answering or unresponsive.
    fn expect(&self, server: usize, letters: &str) -> Vec<Value> {
        let mut rows = Vec::new();
        wait_until(&format!("server {server} sees {letters}"), || {
            rows = self.status(server, "status --json").json_rows();
            let ours = rows.iter().find(|row| row["process"] == self.ranks[0].id());
            let job = ours.map(|row| row["job"].clone());
            rows.retain(|row| Some(&row["job"]) == job.as_ref());
            rows.iter().map(|row| &row["presence"].as_str().unwrap()[..1]).collect::<String>()
                == letters
        });
        rows
    }

    /// Changes a server's port at the switch, which tells no server.
    fn set_port(&self, server: usize, setting: &str) {
        let script =
            format!("nsenter -t ${{TEST_SERVER#* }} -n ip link set eth0-{server} {setting}");
        let mut shell = command("sh", "-c");
        shell.arg(format!("PATH=$PATH:/usr/sbin:/sbin; {script}"));
        Running::start(self.servers.place(server, &mut shell)).finish().exited_with(0);
    }

    fn text(&self, server: usize, job: &Value) -> String {
        lines_of(&self.status(server, "status").stdout, job.as_str().unwrap()).join("\n")
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.ranks.iter().for_each(|rank| rank.signal(Signal::KILL));
        if thread::panicking() {
            eprintln!("{}", self.seen.borrow());
        }
    }
}

#[test]
fn any_server_sees_every_rank_and_names_the_frozen_and_the_cut_off() {
    const LAYOUT: &[usize] = &[0, 0, 1, 1, 2, 2, 2];
    let Some(cluster) = Cluster::start(LAYOUT) else { return };
    let rows = cluster.expect(2, "aaaaaaa");
    for ((row, server), rank) in rows.iter().zip(LAYOUT).zip(&cluster.ranks) {
        assert_eq!(
            json!([row["host"], row["process"]]),
            json!([format!("server{server}"), rank.id()])
        );
    }
    let job = &rows[0]["job"];

    // Rank 1 is above ranks 3 and 4 in the overlay.
    cluster.ranks[1].signal(Signal::STOP);
    let verdict =
        format!("rank 1, which is unresponsive (host server0, process {};", cluster.ranks[1].id());
    wait_until("the verdict leads", || {
        cluster.text(2, job).lines().next().unwrap().contains(&verdict)
    });
    assert_eq!(cluster.expect(0, "auaaaaa")[1]["stopped"], true);

    // No rank of the asker's own server runs.
    cluster.ranks[0].signal(Signal::STOP);
    cluster.expect(0, "uuaaaaa");

    cluster.ranks[..2].iter().for_each(|rank| rank.signal(Signal::CONT));
    cluster.set_port(1, "nomaster");
    let named = "ranks 2, 3 are unresponsive (on server1)";
    wait_until("the server is named", || cluster.text(0, job).contains(named));
    cluster.expect(1, "uuaauuu");

    cluster.set_port(1, "master eth0");
    let rows = cluster.expect(1, "aaaaaaa");
    assert!(rows.iter().all(|row| row["failure"].is_null()), "{rows:?}");
    let outside = hccl("status").exited_with(0).stdout;
    assert!(
        lines_of(&outside, job.as_str().unwrap())[0].contains("7 of 7 ranks are here"),
        "{outside}"
    );
}

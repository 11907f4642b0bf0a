//! The timeline that `HCCL_TRACE` writes.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use hccl::Reduction::Sum;
use hccl::{Communicator, Config, ErrorKind, Stream, trace};
use serde_json::Value;

use crate::events::assert_held;
use crate::harness::{Job, assert_error, set_variable};
use crate::streams::filled;

struct Timeline(Vec<Value>);

impl Timeline {
    fn read(folder: &Path) -> Self {
        assert_eq!(fs::read_dir(folder).unwrap().count(), 1);
        Self(serde_json::from_slice(&fs::read(folder.join("hccl-trace.json")).unwrap()).unwrap())
    }

    /// The slices of one category on the tracks with this name.
    fn slices(&self, track: &str, category: &str) -> Vec<&Value> {
        let titles = self.0.iter().filter(|it| it["name"] == "thread_name");
        let titles: Vec<_> = titles.filter(|it| it["args"]["name"] == track).collect();
        let is_on = |slice: &&Value| titles.iter().any(|title| title["tid"] == slice["tid"]);
        self.0.iter().filter(|it| it["cat"] == category).filter(is_on).collect()
    }

    fn calls(&self, track: &str) -> Vec<&str> {
        self.slices(track, "call").iter().map(|call| call["name"].as_str().unwrap()).collect()
    }
}

/// A slice's start and end, in nanoseconds.
fn extent(slice: &Value) -> (u64, u64) {
    let nanos = |key: &str| (slice[key].as_f64().unwrap() * 1e3).round() as u64;
    (nanos("ts"), nanos("ts") + nanos("dur"))
}

#[test]
fn one_file_has_all_ranks_and_shows_who_was_late() {
    const ODD: &str = "a \"b\" \\ \n\u{0} ]}, <i>名";
    Job::processes(3).run(|rank| {
        let folder = rank.path("new folder/trace");
        set_variable("HCCL_TRACE", folder.display());
        let (world, stream) = (rank.join_with(&Config::new().name(ODD)), Stream::new());
        if rank.index == 2 {
            (0..2).for_each(|peer| rank.wait_until(peer, "waiting"));
        }

        world.all_reduce(stream.with(&filled(1, 4)), Sum).unwrap();
        if rank.index < 2 {
            assert_held(&stream);
            rank.reach("waiting");
        }
        stream.synchronize().unwrap();
        world.broadcast(&mut vec![0_u32; 1 << 20], 1).unwrap();
        drop(world);
        rank.meet();

        let (timeline, track) = (Timeline::read(&folder), |n| format!("rank {n} of 3 in {ODD}"));
        let processes: BTreeSet<_> = timeline.0.iter().map(|it| it["pid"].as_u64()).collect();
        assert_eq!(processes.len(), 3);
        let own = track(rank.index);
        assert_eq!(timeline.calls(&own), ["AllReduce", "Broadcast"]);
        let [calls, waits, transfers] =
            ["call", "wait", "transfer"].map(|it| timeline.slices(&own, it));
        assert_eq!(calls[1]["args"]["bytes"], 4 << 20);
        assert!(!transfers.is_empty());

        let mut phases: Vec<_> = waits.iter().chain(&transfers).map(|it| extent(it)).collect();
        phases.sort_unstable();
        assert!(phases.is_sorted_by(|earlier, later| earlier.1 <= later.0), "{phases:?}");
        for (from, to) in phases {
            assert!(calls.iter().any(|call| extent(call).0 <= from && to <= extent(call).1));
        }
        if rank.index < 2 {
            let (arrival, _) = extent(timeline.slices(&track(2), "call")[0]);
            let is_for_it =
                |wait: &&Value| wait["name"] == "wait for rank 2" && extent(wait).0 < arrival;
            assert!(waits.iter().any(is_for_it), "{waits:?}");
        }
    });
}

#[test]
fn only_calls_between_start_and_stop_show_and_a_failure_has_its_reason() {
    Job::processes(1).run(|rank| {
        let (world, stream, folder) = (rank.join(), Stream::new(), rank.path("trace"));
        world.barrier().unwrap();
        trace::start(&folder).unwrap();
        world.broadcast(&mut [1_u8], 0).unwrap();
        trace::stop().unwrap();
        world.barrier().unwrap();
        trace::start(&folder).unwrap();
        world.recv(stream.with(&filled(0, 1)), 0).unwrap();
        world.abort();
        let error = stream.synchronize().unwrap_err();

        let timeline = Timeline::read(&folder);
        let calls = timeline.0.iter().filter(|it| it["cat"] == "call");
        let calls: Vec<_> =
            calls.map(|it| (it["name"].clone(), it["args"]["error"].clone())).collect();
        assert_eq!(
            calls,
            [("Broadcast".into(), Value::Null), ("Recv".into(), error.to_string().into())]
        );
    });
}

#[test]
fn a_later_communicator_does_not_restart_a_stopped_trace() {
    Job::processes(1).run(|rank| {
        set_variable("HCCL_TRACE", rank.path("trace").display());
        rank.join().barrier().unwrap();
        trace::stop().unwrap();
        Communicator::from_env().unwrap().barrier().unwrap();
        trace::stop().unwrap();
        assert_eq!(Timeline::read(&rank.path("trace")).calls("rank 0 of 1"), ["Barrier"]);
    });
}

#[test]
fn a_process_that_exits_with_its_communicator_open_keeps_its_calls() {
    Job::processes(2).losing(1).run(|rank| {
        set_variable("HCCL_TRACE", rank.path("trace").display());
        let world = rank.join();
        (0..5000).for_each(|_| world.barrier().unwrap());
        if rank.index == 1 {
            std::process::exit(0);
        }
        rank.outlive(1);
        assert_eq!(Timeline::read(&rank.path("trace")).calls("rank 1 of 2").len(), 5000);
    });
}

#[test]
fn another_file_of_that_name_is_an_error_and_stays_as_it_is() {
    Job::processes(1).run(|rank| {
        let file = rank.path("hccl-trace.json");
        fs::write(&file, "mine").unwrap();
        assert_error(trace::start(&file), ErrorKind::System, &["choose another folder"]);
        set_variable("HCCL_TRACE", rank.path("").display());
        assert_error(Communicator::from_env(), ErrorKind::System, &["not a whole trace"]);
        assert_eq!(fs::read_to_string(file).unwrap(), "mine");
    });
}

#[test]
fn an_older_run_that_still_writes_stays_out_of_a_new_ones_file() {
    Job::processes(4).run(|rank| {
        let (folder, is_old) = (rank.path("trace"), rank.index < 2);
        set_variable("HCCL_TRACE", folder.display());
        let roots = [rank.root_info(), rank.root_info()];
        if !is_old {
            (0..2).for_each(|peer| rank.wait_until(peer, "joined"));
        }
        let config = Config::new().name(if is_old { "old" } else { "new" });
        let world = Communicator::with_config(&roots[rank.index / 2], rank.index % 2, 2, &config);
        rank.reach("joined");
        rank.meet();
        world.unwrap().barrier().unwrap();
        rank.meet();

        for file in fs::read_dir(&folder).unwrap().map(|file| file.unwrap().path()) {
            let timeline = Timeline(serde_json::from_slice(&fs::read(&file).unwrap()).unwrap());
            let name = if file.ends_with("hccl-trace.json") { "new" } else { "old" };
            let calls = [0, 1].map(|rank| timeline.calls(&format!("rank {rank} of 2 in {name}")));
            assert_eq!(calls, [["Barrier"]; 2]);
            assert_eq!(timeline.0.iter().filter(|it| it["cat"] == "call").count(), 2);
        }
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    });
}

#[test]
fn a_new_rank_0_enters_the_run_of_the_others_and_an_untraced_rank_passes_it_on() {
    Job::processes(4).run(|rank| {
        let (folder, config) = (rank.path("trace"), Config::new());
        let [before, after] = [rank.root_info(), rank.root_info()];
        if let 1 | 2 = rank.index {
            let world = Communicator::with_config(&before, rank.index - 1, 2, &config).unwrap();
            if rank.index == 2 {
                trace::start(&folder).unwrap();
            }
            world.barrier().unwrap();
        } else {
            set_variable("HCCL_TRACE", folder.display());
        }
        Communicator::with_config(&after, rank.index, 4, &config).unwrap().barrier().unwrap();
        rank.meet();
        let timeline = Timeline::read(&folder);
        let tracks = ["rank 1 of 2", "rank 0 of 4", "rank 1 of 4", "rank 2 of 4", "rank 3 of 4"];
        assert_eq!(tracks.map(|track| timeline.calls(track).len()), [1, 1, 0, 1, 1]);
    });
}

#[test]
fn a_file_that_stays_locked_blocks_no_call_and_loses_no_event() {
    Job::processes(1).run(|rank| {
        let folder = rank.path("trace");
        fs::create_dir(&folder).unwrap();
        let holder = fs::File::create(folder.join("hccl-trace.json")).unwrap();
        holder.lock().unwrap();
        set_variable("HCCL_TRACE", folder.display());
        let world = rank.join();
        (0..3).for_each(|_| world.barrier().unwrap());
        drop(world);
        assert_eq!(holder.metadata().unwrap().len(), 0);
        drop(holder);
        trace::stop().unwrap();
        let calls = Timeline::read(&folder).0.into_iter().filter(|it| it["cat"] == "call");
        assert_eq!(calls.count(), 3);
    });
}

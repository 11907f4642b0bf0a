//! The stall warning, and the status page.

use std::time::Duration;
use std::{fs, process, thread};

use hccl::internal::status;
use hccl::{Config, ErrorKind, Reduction, Stream};

use crate::harness::{Job, Rank, assert_error, eventually, set_variable};
use crate::streams::filled;

/// A rank that does not answer within half of this counts as stopped, so it cannot be much less.
const AFTER: Duration = Duration::from_secs(2);

fn wary() -> Config {
    Config::new().stall_warning(AFTER)
}

/// All that the ranks have printed.
fn lines(rank: &Rank) -> Vec<String> {
    let log = |index| fs::read_to_string(rank.path(&format!("log-{index}"))).unwrap();
    (0..rank.size).map(log).collect::<String>().lines().map(str::to_owned).collect()
}

/// Waits for `count` lines, and a little longer for one too many.
fn let_warn(rank: &Rank, count: usize) {
    eventually("the warning", || lines(rank).len() >= count);
    thread::sleep(AFTER / 3);
}

#[track_caller]
fn assert_warnings(rank: &Rank, count: usize, words: &[&str]) {
    let lines = lines(rank);
    assert_eq!(lines.len(), count, "{lines:#?}");
    let words = words.iter().chain(&["stall warning: nothing has moved for"]);
    let has_all = |line: &String| words.clone().all(|word| line.contains(word));
    assert!(lines.iter().any(has_all), "no line has {words:?}: {lines:#?}");
}

#[test]
fn a_late_rank_costs_one_warning_each_time_and_nothing_else() {
    Job::processes(6).run(|rank| {
        let world = rank.join_with(&wary());
        for round in 0..2 {
            world.barrier().unwrap();
            if rank.index == 4 {
                let_warn(rank, round + 1);
            }
            let mut sum = [1_u32];
            world.all_reduce(&mut sum, Reduction::Sum).unwrap();
            assert_eq!(sum, [6]);
            let last_call = format!("its last call was Barrier #{}", 2 * round);
            assert_warnings(rank, round + 1, &["rank 4, which is alive but late", &last_call]);
            if rank.index == 4 {
                assert_warnings(rank, round + 1, &[&format!(", process {};", process::id())]);
            }
            rank.meet();
        }
    });
}

#[test]
fn at_log_level_warning_every_waiter_warns_once() {
    Job::processes(4).run(|rank| {
        set_variable("ASCEND_GLOBAL_LOG_LEVEL", 2);
        set_variable("HCCL_STALL_WARNING", AFTER.as_secs());
        let world = rank.join();
        if rank.index == 0 {
            let_warn(rank, 3);
        }
        world.barrier().unwrap();
        assert_eq!(rank.log().lines().count(), usize::from(rank.index != 0));
        assert_warnings(rank, 3, &["rank 0, which is alive but late"]);
        rank.meet();
    });
}

#[test]
fn a_stopped_rank_is_warned_of_with_its_last_call() {
    Job::processes(5).run(|rank| {
        let world = rank.join_with(&wary());
        world.barrier().unwrap();
        rank.meet();
        thread::scope(|scope| {
            if rank.index == 3 {
                rank.stop(0);
                rank.reach("stop");
                let waiter = scope.spawn(|| world.barrier().unwrap());
                let_warn(rank, 1);
                rank.resume(0);
                return waiter.join().unwrap();
            }
            rank.wait_until(3, "stop");
            world.barrier().unwrap();
        });
        let words = ["rank 0, which is unresponsive", "its last known call was Barrier #0"];
        assert_warnings(rank, 1, &words);
        if rank.index == 0 {
            assert_warnings(rank, 1, &[&format!(", process {};", process::id())]);
        }
        rank.meet();
    });
}

#[test]
fn the_warning_and_every_error_give_a_whole_cycle() {
    Job::processes(3).run(|rank| {
        let world = rank.join_with(&wary().timeout(2 * AFTER));
        rank.meet();
        let result = world.recv(&mut [0_u8], (rank.index + 1) % 3);
        let links =
            [1, 2, 0].map(|peer| format!("waits in Recv #0 from rank {peer} for rank {peer}"));
        let words = [&links[0], &links[1], &links[2], "cycle"];
        assert_error(result, ErrorKind::Timeout, &words);
        assert_warnings(rank, 1, &words);
        rank.meet();
    });
}

#[test]
fn a_job_that_is_stopped_as_a_whole_neither_warns_nor_fails() {
    Job::processes(3).run(|rank| {
        if rank.index == 2 {
            rank.root_info();
            eventually("the wait", || of_job(rank).iter().any(|it| !it.waits.is_empty()));
            (0..2).for_each(|peer| rank.stop(peer));
            thread::sleep(AFTER * 3 / 2);
            (0..2).for_each(|peer| rank.resume(peer));
            return rank.reach("resumed");
        }
        let config = wary().timeout(AFTER).name(rank.job_name());
        let world = hccl::Communicator::with_config(&rank.root_info(), rank.index, 2, &config);
        if rank.index == 1 {
            rank.wait_until(2, "resumed");
        }
        world.unwrap().barrier().unwrap();
        assert_eq!(rank.log(), "");
    });
}

fn of_job(rank: &Rank) -> Vec<status::Rank> {
    status::ranks().into_iter().filter(|it| it.name == Some(rank.job_name())).collect()
}

#[test]
fn the_status_shows_each_ranks_call_and_whom_it_waits_for() {
    Job::processes(4).run(|rank| {
        let world = rank.join_with(&Config::new().name(rank.job_name()));
        world.all_reduce(&mut [1_f32; 5], Reduction::Max).unwrap();
        rank.meet();
        match rank.index {
            0 => world.lane(7).recv(&mut [0_u8], 1).unwrap(),
            1 => {
                world.recv(&mut [0_u8], 2).unwrap();
                world.lane(7).send(&[0_u8], 0).unwrap();
            }
            2 => {
                rank.wait_until(3, "seen");
                world.send(&[0_u8], 1).unwrap();
            }
            _ => {
                rank.stop(2);
                let waiting = || of_job(rank).iter().filter(|it| !it.waits.is_empty()).count();
                eventually("two waits", || waiting() == 2);
                let seen = of_job(rank);
                let numbers: Vec<_> =
                    seen.iter().map(|it| (it.rank, it.size, it.is_stopped)).collect();
                assert_eq!(numbers, [(0, 4, false), (1, 4, false), (2, 4, true), (3, 4, false)]);
                assert!(seen[0].waits[0].call.starts_with("Recv #0 from rank 1 on lane 7"));
                assert_eq!([seen[0].waits[0].peer, seen[1].waits[0].peer], [1, 2]);
                assert_eq!(seen[1].call.as_deref(), Some("Recv #0 from rank 2"));
                assert_eq!(seen[2].call.as_deref(), Some("AllReduce #0"));
                assert_eq!(seen[2].arguments.as_deref(), Some("count 5, type f32, max"));
                assert_eq!([seen[1].is_in_call, seen[2].is_in_call], [true, false]);
                assert_eq!(seen[3].process, process::id());
                rank.resume(2);
                rank.reach("seen");
            }
        }
        world.barrier().unwrap();
        rank.meet();
        assert!(of_job(rank).iter().all(|it| it.waits.is_empty() && it.failure.is_none()));
        rank.meet();
        drop(world);
        rank.meet();
        assert!(of_job(rank).is_empty());
    });
}

#[test]
fn an_early_receive_does_not_hide_that_its_rank_is_late() {
    Job::processes(2).run(|rank| {
        let world = rank.join_with(&wary());
        let (stream, early) = (Stream::new(), filled(0, 1));
        if rank.index == 1 {
            let patient =
                world.subset(&[0, 1], &Config::new().stall_warning(Duration::MAX)).unwrap();
            patient.recv(stream.with(&early), 0).unwrap();
            let_warn(rank, 1);
            world.barrier().unwrap();
            stream.synchronize().unwrap();
        } else {
            let patient = world.subset(&[0, 1], &Config::new()).unwrap();
            world.barrier().unwrap();
            patient.send(&[0_u32], 1).unwrap();
        }
        assert_warnings(rank, 1, &["rank 1, which is alive but late"]);
        rank.meet();
    });
}

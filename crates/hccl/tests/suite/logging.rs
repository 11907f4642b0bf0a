//! The variables that make the library say what it does.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::sync::Mutex;

use hccl::Reduction::Sum;
use hccl::{Config, ErrorKind};

use crate::harness::{Job, Rank, assert_error, set_variable};

const CALL: &str = "Entry-HcclAllReduce #0: count 6, type";
const ALGORITHM: &str = "AllReduce of 24 bytes uses";
const TASKS: &str = "AllReduce runs";
const OPENED: &str = ": opened";
const CLOSED: &str = ": closed";

fn make_a_call(rank: &Rank) {
    let world = rank.join_with(&Config::new().name("two\nlines"));
    world.all_reduce(&mut [1_u32; 6], Sum).unwrap();
}

#[track_caller]
fn assert_lines(rank: &Rank, log: &str, expected: &[&str]) {
    let prefix = format!("hccl: rank {} of 2 in two\\nlines: ", rank.index);
    assert_eq!(log.lines().count(), expected.len(), "{log}");
    for (line, words) in log.lines().zip(expected) {
        assert!(line.starts_with(&prefix) && line.contains(words), "{words:?} is not in: {line}");
    }
}

#[test]
fn each_variable_logs_its_own_lines_and_no_others() {
    let cases: [(&str, &str, &[&str]); 13] = [
        ("HCCL_UNKNOWN", "1", &[]),
        ("HCCL_ENTRY_LOG_ENABLE", "0", &[]),
        ("HCCL_ENTRY_LOG_ENABLE", "1", &[CALL]),
        ("HCCL_DIAGNOSE_ENABLE", "1", &[]),
        ("HCCL_DEBUG_CONFIG", "ALG", &[ALGORITHM]),
        ("HCCL_DEBUG_CONFIG", "task", &[TASKS]),
        ("HCCL_DEBUG_CONFIG", "resource,alg", &[OPENED, ALGORITHM, CLOSED]),
        ("HCCL_DEBUG_CONFIG", "^alg", &[OPENED, TASKS, CLOSED]),
        ("ASCEND_GLOBAL_LOG_LEVEL", "0", &[OPENED, ALGORITHM, TASKS, CALL, CLOSED]),
        ("ASCEND_GLOBAL_LOG_LEVEL", "1", &[OPENED, ALGORITHM, CLOSED]),
        ("ASCEND_GLOBAL_LOG_LEVEL", "2", &[]),
        ("ASCEND_GLOBAL_LOG_LEVEL", "4", &[]),
        ("ASCEND_GLOBAL_LOG_LEVEL", "loud", &[]),
    ];
    for (name, value, lines) in cases {
        Job::processes(2).run(move |rank| {
            set_variable(name, value);
            make_a_call(rank);
            assert_lines(rank, &rank.log(), lines);
        });
    }
}

#[test]
fn the_log_can_go_to_standard_output() {
    Job::processes(2).run(|rank| {
        set_variable("HCCL_ENTRY_LOG_ENABLE", 1);
        set_variable("ASCEND_SLOG_PRINT_TO_STDOUT", 1);
        // So that nothing of the test runner's is left in the buffer.
        println!();
        let path = rank.path(&format!("output-{}", rank.index));
        let file = File::create(&path).unwrap();
        // SAFETY: both descriptors are open, and standard output stays so.
        assert_eq!(unsafe { libc::dup2(file.as_raw_fd(), 1) }, 1);
        make_a_call(rank);
        assert_lines(rank, &fs::read_to_string(path).unwrap(), &[CALL]);
        assert_eq!(rank.log(), "");
    });
}

#[test]
fn a_programs_logger_gets_the_levels_that_it_takes_and_the_rest_is_printed() {
    struct Logger(Mutex<String>);

    impl log::Log for Logger {
        fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
            metadata.level() == log::Level::Info
        }

        fn log(&self, record: &log::Record<'_>) {
            *self.0.lock().unwrap() += &format!("{}: {}\n", record.target(), record.args());
        }

        fn flush(&self) {}
    }

    static LOGGER: Logger = Logger(Mutex::new(String::new()));
    Job::processes(2).run(|rank| {
        set_variable("ASCEND_GLOBAL_LOG_LEVEL", 0);
        log::set_logger(&LOGGER).unwrap();
        log::set_max_level(log::LevelFilter::Trace);
        make_a_call(rank);
        assert_lines(rank, &LOGGER.0.lock().unwrap(), &[OPENED, ALGORITHM, CLOSED]);
        assert_lines(rank, &rank.log(), &[TASKS, CALL]);
    });
}

#[test]
fn diagnosis_prints_the_last_2000_calls_at_a_failure() {
    Job::processes(2).run(|rank| {
        set_variable("HCCL_DIAGNOSE_ENABLE", 1);
        let world = rank.join();
        (0..3000).for_each(|_| world.barrier().unwrap());
        rank.meet();
        if rank.index == 0 {
            world.abort();
        }
        assert_error(world.recv(&mut [0_u8], 0), ErrorKind::Aborted, &["rank 0 aborted"]);
        let log = rank.log();
        for (call, times) in [(0, 0), (1000, 1), (2999, 1)] {
            let line = format!("before the failure: Barrier #{call}:");
            assert_eq!(log.matches(&line).count(), times, "{line}");
        }
        rank.meet();
    });
}

//! The variables that decide what is printed.

use crate::scenarios::scenario;
use crate::support::Run;

/// The lines that two ranks log while each makes three AllReduce calls.
fn healthy_run(variable: &str, value: &str) -> Vec<String> {
    let output = scenario("three_calls").env(variable, value).succeeds();
    assert_eq!(output.stdout, "");
    output.stderr.lines().map(str::to_owned).collect()
}

#[test]
fn the_entry_log_has_a_line_for_each_call() {
    let lines = healthy_run("HCCL_ENTRY_LOG_ENABLE", "1");
    assert_eq!(lines.len(), 6, "{lines:?}");
    assert!(lines.iter().all(|line| line.contains("Entry-HcclAllReduce")), "{lines:?}");
}

#[test]
fn each_lower_level_says_more() {
    let count = |level| healthy_run("ASCEND_GLOBAL_LOG_LEVEL", level).len();
    assert!(count("0") > count("1") && count("1") > 0);
    assert_eq!(["2", "3", "4", "", "loud"].map(count), [0; 5]);
}

#[test]
fn debug_topics_add_up() {
    let count = |topics| healthy_run("HCCL_DEBUG_CONFIG", topics).len();
    let [alg, task, resource] = ["alg", "TASK", "resource"].map(count);
    assert!(alg > 0 && task > 0 && resource > 0);
    assert_eq!(count("alg,task"), alg + task);
    assert_eq!(count("^alg"), task + resource);
}

#[test]
fn a_failure_s_line_can_be_moved_or_silenced() {
    let lines = |variable, value| {
        let output = scenario("one_bad_call").env(variable, value).succeeds();
        [output.stdout, output.stderr].map(|text| text.lines().count())
    };
    assert_eq!(lines("ASCEND_GLOBAL_LOG_LEVEL", "3"), [0, 1]);
    assert_eq!(lines("ASCEND_GLOBAL_LOG_LEVEL", "4"), [0, 0]);
    assert_eq!(lines("ASCEND_SLOG_PRINT_TO_STDOUT", "1"), [1, 0]);
}

#[test]
fn diagnosis_lists_the_calls_before_a_failure() {
    let mentions = |switch| {
        let mut job = scenario("a_barrier_and_then_a_mismatch");
        job.env("HCCL_DIAGNOSE_ENABLE", switch).succeeds().stderr.matches("Barrier").count()
    };
    assert_eq!([mentions("0"), mentions("1")], [0, 2]);
}

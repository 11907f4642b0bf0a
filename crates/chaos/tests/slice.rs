//! The part of `cargo xtask chaos` that every test run includes.

use std::process::Command;

#[test]
fn two_jobs_with_each_fault_heal_or_name_the_right_rank() {
    // The program gives each job a deadline.
    let output = Command::new(env!("CARGO_BIN_EXE_chaos"))
        .args(["--runs=48", "--at-once=12"])
        .output()
        .unwrap();
    let [table, failures] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success(), "{failures}{table}");
}

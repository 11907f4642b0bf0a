//! `hccl plan`.

use std::fs;

use crate::process::{Finished, HCCL, Running, command, hccl};

/// The table's rows, the chosen plan first.
fn rows(run: &Finished) -> Vec<&str> {
    let is_row = |line: &&str| line.ends_with("simulation") || line.ends_with("formula");
    run.stdout.lines().filter(is_row).collect()
}

fn microseconds(flags: &str) -> f64 {
    let run = hccl(flags).exited_with(0);
    rows(&run)[0].split_whitespace().find_map(|word| word.parse().ok()).unwrap()
}

#[test]
fn every_collective_is_simulated_and_proven_on_unequal_pods() {
    for operator in "all-reduce all-gather all-gather-v reduce-scatter reduce-scatter-v broadcast reduce scatter gather all-to-all all-to-all-v all-to-all-vc".split(' ') {
        let cluster = "--servers 5 --ranks-per-server 3 --servers-per-pod 3";
        let run = hccl(&format!("plan {operator} {cluster} --bytes 1M --verify")).exited_with(0);
        let rows = rows(&run);
        assert!(rows.len() >= 9 && rows[0].starts_with('*'), "{}", run.stdout);
        assert!(rows.iter().all(|row| row.ends_with("simulation")), "{}", run.stdout);
        assert!(run.stdout.contains("verified by proof"), "{}", run.stdout);
    }
}

#[test]
fn past_256_ranks_losers_are_priced_by_formula_and_hashes_verify() {
    for operator in ["all-reduce", "all-to-all"] {
        let run = hccl(&format!("plan {operator} --servers 70 --bytes 1M --verify")).exited_with(0);
        let rows = rows(&run);
        assert!(rows[0].ends_with("simulation") && rows[1].ends_with("formula"), "{rows:?}");
        assert!(run.stdout.contains("verified with hashed contributions"), "{}", run.stdout);
    }
}

#[test]
fn domains_are_a_level_and_the_plan_of_a_real_job_is_shown_beside_it() {
    let flags = "plan --servers 1 --ranks-per-server 32 --ranks-per-domain 16 --bytes 1M";
    let run = hccl(&format!("{flags} --verify")).exited_with(0);
    let rows = rows(&run);
    assert!(rows[0].contains("with domains") && run.stdout.contains("by proof"), "{}", run.stdout);
    assert!(run.stdout.contains("does not know its domains, and runs rhd."), "{}", run.stdout);
    assert!(rows.iter().any(|row| row.starts_with("  rhd  ")), "{rows:?}");
    assert!(microseconds(&format!("{flags} --domain-gbit 1")) > 10.0 * microseconds(flags));
}

#[test]
fn slower_links_take_longer() {
    let ratio = microseconds("plan --network-gbit 0.1") / microseconds("plan --network-gbit 1");
    assert!((9.0..=10.0).contains(&ratio), "{ratio}");
}

#[test]
fn a_burst_saves_the_time_of_its_bytes() {
    let flags = "plan broadcast --servers 2 --ranks-per-server 1 --bytes 8M --network-gbit 1 --message-us 0";
    let saved = microseconds(flags) - microseconds(&format!("{flags} --network-burst 125000"));
    assert!((990.0..=1010.0).contains(&saved), "{saved}");
}

#[test]
fn the_variables_override_the_choice_and_are_named() {
    for (name, value, chosen, reason) in [
        ("HCCL_ALGO", "allreduce=level0:NA;level1:H-D_R", "chosen: rhd", "HCCL_ALGO"),
        ("HCCL_ALGO", "allgather=level0:NA;level1:H-D_R", "chosen: ", "cost model"),
        ("HCCL_DETERMINISTIC", "strict", "chosen: mesh,", "strict mode"),
    ] {
        let run = Running::start(command(HCCL, "plan").env(name, value)).finish().exited_with(0);
        assert!(run.stdout.contains(chosen) && run.stdout.contains(reason), "{}", run.stdout);
    }
}

#[test]
fn the_drawing_has_an_arrow_for_each_send() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("ring.svg");
    let flags = "plan all-gather --servers 4 --ranks-per-server 1 --algorithm ring --svg";
    Running::start(command(HCCL, flags).arg(&file)).finish().exited_with(0);
    let svg = fs::read_to_string(file).unwrap();
    assert_eq!((svg.matches("marker-end").count(), svg.matches(">step ").count()), (12, 3));
}

#[test]
fn impossible_requests_say_what_to_change() {
    hccl("plan --servers 0").exited_with(1).said("from 1 to 65536");
    hccl("plan --servers 18446744073709551615").exited_with(1).said("from 1 to 65536");
    hccl("plan --servers-per-pod 0").exited_with(1).said("at least one");
    hccl("plan --ranks-per-domain 0").exited_with(1).said("a domain has no ranks");
    hccl("plan --servers 5 --svg unwritten.svg").exited_with(1).said("at most 32 ranks");
    hccl("plan --servers 4000 --algorithm ring --verify").exited_with(1).said("fewer steps");
    hccl("plan send-recv").exited_with(1).said("name a collective");
    hccl("plan --network-gbit 0").exited_with(2).said("above 0");
    hccl("plan --message-us nan").exited_with(2).said("microseconds");
}

#[test]
fn choices_may_have_any_case_and_separators() {
    for (typed, listed) in [
        ("allreduce --algorithm RING", "all-reduce --algorithm ring"),
        ("Reduce_Scatter", "reduce-scatter"),
        ("AlltoAllV", "all-to-all-v"),
    ] {
        let plan = |words| hccl(&format!("plan {words} --servers 2 --bytes 1K")).exited_with(0);
        assert_eq!(rows(&plan(typed)), rows(&plan(listed)));
    }
    hccl("plan allreduced").exited_with(2).said("all-reduce");
}

//! `hccl test`.

use std::io::{BufRead, BufReader};
use std::num::NonZero;

use crate::process::{Finished, HCCL, Running, command, hccl};

const OPERATORS: &str = "all-reduce all-gather all-gather-v reduce-scatter reduce-scatter-v \
    broadcast reduce scatter gather all-to-all all-to-all-v all-to-all-vc send-recv";
const REDUCIBLE: &str = "int8 int16 int32 int64 uint8 uint16 uint32 uint64 fp16 bfp16 fp32 fp64 \
                         int128 fp8e4m3 fp8e5m2";
/// Awkward sizes from one element to many chunks.
const QUICK: &str = "--json -b 1 -e 2M -f 35 -n 2 -w 1";

/// Two ranks, of which the second gets more flags.
fn disagreeing(flags: &str, of_second: &str) -> Finished {
    let script = format!(r#"[ $RANK = 0 ] || set -- {of_second}; exec "$0" test {flags} "$@""#);
    Running::start(command(HCCL, "run -n 2 sh -c").args([&script, HCCL])).finish()
}

#[test]
fn by_default_it_sweeps_all_reduce_on_the_cores() {
    let run = hccl("test -n 1 -w 0").exited_with(0);
    let ranks = std::thread::available_parallelism().map_or(1, NonZero::get).clamp(2, 8);
    let lines: Vec<_> = run.stdout.lines().collect();
    assert!(lines[0].starts_with(&format!("all-reduce, fp32, sum, {ranks} ranks")), "{lines:?}");
    let rows: Vec<Vec<_>> = lines[2..].iter().map(|row| row.split_whitespace().collect()).collect();
    assert_eq!((rows[0][0], rows[rows.len() - 1][0]), ("16", "67108864"));
    assert!(rows.iter().all(|row| row[4..] == ["success"]), "{rows:?}");
    assert_eq!(run.stderr, "");
}

#[test]
fn every_operator_passes_in_every_layout() {
    for operator in OPERATORS.split_whitespace() {
        for flags in ["", "--memory plain", "--in-place", "--in-place --memory plain"] {
            if operator == "send-recv" && flags.contains("--in-place") {
                continue;
            }
            let rows =
                hccl(&format!("test {operator} --ranks 3 -r 1 {flags} {QUICK}")).passed_on(3);
            assert!(rows.iter().all(|row| row["operation"] == operator));
        }
        hccl(&format!("test {operator} --ranks 1 {QUICK}")).passed_on(1);
    }
}

#[test]
fn every_reduction_of_every_type_is_exact() {
    let mut algorithms = ["mesh", "ring", "rhd"].iter().cycle();
    for data_type in REDUCIBLE.split_whitespace() {
        for reduction in ["sum", "prod", "min", "max", "avg"] {
            let flags = format!("-d {data_type} -o {reduction} -b 99 -e 99K -f 1000 -n 1 -w 0");
            let algorithm = algorithms.next().unwrap();
            hccl(&format!("test --json --ranks 5 --algorithm {algorithm} {flags}")).passed_on(5);
        }
    }
}

#[test]
fn the_narrowest_float_is_exact_on_many_ranks() {
    for reduction in ["prod", "avg"] {
        let flags = format!("-d bfp16 -o {reduction} -b 4K -e 4K -n 1 -w 0");
        hccl(&format!("test --json --ranks 35 --algorithm ring {flags}")).passed_on(35);
    }
}

#[test]
fn types_that_cannot_be_reduced_can_be_moved() {
    for data_type in ["hif8", "fp8e4m3fnuz", "fp8e8m0"] {
        hccl(&format!("test all-gather --ranks 2 -d {data_type} {QUICK}")).passed_on(2);
    }
}

#[test]
fn bandwidths_follow_from_bytes_and_time() {
    for (operator, bytes, bus_factor) in
        [("all-reduce", 1004, 1.5), ("all-gather", 1008, 0.75), ("broadcast", 1004, 1.0)]
    {
        let rows = hccl(&format!("test {operator} --json --ranks 4 -b 1001 -e 1001")).passed_on(4);
        let number = |key: &str| rows[0][key].as_f64().unwrap();
        let bandwidth = f64::from(bytes) / number("time_us") / 1000.0;
        assert_eq!(rows[0]["bytes"], bytes);
        assert!((number("algorithm_bandwidth") / bandwidth - 1.0).abs() < 1e-9, "{rows:?}");
        assert!((number("bus_bandwidth") / bandwidth - bus_factor).abs() < 1e-9, "{rows:?}");
    }
}

#[test]
fn an_unchecked_row_says_null() {
    assert!(hccl("test -e 16 -c 0").exited_with(0).stdout.ends_with(" NULL\n"));
    assert!(hccl("test -e 16 -c 0 --json").exited_with(0).json_rows()[0]["check"].is_null());
}

#[test]
fn a_wrong_result_on_another_rank_fails_the_row_and_the_run() {
    // Both sizes make two elements, so the calls match, but the size also seeds the values.
    let run = disagreeing("broadcast -c 2 -b 8 -e 8", "-b 7 -e 7").exited_with(1);
    assert!(run.stdout.ends_with(" failed\n"), "{}", run.stdout);
    run.said("rank 1: 2 wrong elements at size 7; element 0 of the output");
}

#[test]
fn a_failed_call_fails_the_run() {
    let run = disagreeing("--json -b 8 -e 8", "-d int32").exited_with(1).said("i32");
    assert_eq!(run.stdout, "");
}

#[test]
fn an_endless_sweep_ends_when_its_reader_leaves() {
    let (reader, writer) = std::io::pipe().unwrap();
    let mut endless = command("sh", "-c");
    endless.args([r#"exec "$0" test --json -b 8 -e 8 -i 0 >&0"#, HCCL]).stdin(writer);
    let running = Running::start(&mut endless);
    drop(endless);
    let reading = std::thread::spawn(|| BufReader::new(reader).lines().take(30).count());
    running.finish().exited_with(1).said("cannot print the results");
    assert_eq!(reading.join().unwrap(), 30);
}

#[test]
fn every_operator_passes_on_a_held_stream() {
    for operator in OPERATORS.split_whitespace() {
        let run = hccl(&format!("test {operator} --ranks 3 -t 1 --json -b 2 -e 8M -f 2048 -n 3"));
        assert_eq!(run.stderr, "");
        for row in run.passed_on(3) {
            assert_eq!(row["only_device_time"], true);
            assert!(row["time_us"].as_f64().is_some_and(f64::is_finite), "{row}");
        }
    }
}

#[test]
fn a_held_stream_is_freed_when_a_rank_disagrees() {
    disagreeing("-t 1 -b 8 -e 8", "-d int32").exited_with(1).said("make the same calls");
}

#[test]
fn the_testers_other_flags_are_accepted() {
    let flags = "-p 8 -z 1 -m 0 -s 0 -a aiv -t 1 -i 5 -f 2 -b 8 -e 16 -o max";
    let run = hccl(&format!("test scatter --json --ranks 2 {flags}"));
    let run = run.said("--stepfactor wins").said("--op has no effect");
    assert_eq!(run.passed_on(2).len(), 2);
}

#[test]
fn bad_flags_are_named_once() {
    for (flags, code, reason) in [
        ("everything", 2, "possible values: all-reduce"),
        ("-b 0", 2, "such as 4096"),
        ("-e 99999999999G", 2, "such as 4096"),
        ("-f 1", 2, "above 1"),
        ("-f nan", 2, "above 1"),
        ("-n 0", 2, "--iters"),
        ("-d float", 2, "possible values: int8"),
        ("-c 3", 2, "--check"),
        ("--ranks 0", 2, "--ranks"),
        ("--ranks 100000", 2, "--ranks"),
        ("-b 2K -e 1K", 1, "above --maxbytes"),
        ("--ranks 2 -r 2", 1, "--root is 2"),
        ("-d hif8", 1, "hif8 cannot be reduced, since"),
        ("-t 1 --memory plain", 1, "leave out --onlydevicetime"),
        ("send-recv --in-place", 1, "leave out --in-place"),
    ] {
        let run = hccl(&format!("test {flags}")).exited_with(code);
        assert_eq!(run.stderr.matches(reason).count(), 1, "{flags}: {}", run.stderr);
        assert_eq!(run.stdout, "");
    }
}

#[test]
fn a_size_beyond_memory_is_an_error() {
    for memory in ["runtime", "plain"] {
        hccl(&format!("test -b 1000000G --memory {memory}"))
            .exited_with(1)
            .said("lower --maxbytes");
    }
}

#[test]
fn under_a_launcher_it_starts_no_ranks() {
    let launched = |flags| Running::start(command(HCCL, "run -n 1").arg(HCCL).args(flags)).finish();
    launched(["test", "--json", "-e16"]).passed_on(1);
    launched(["test", "--ranks", "3"]).exited_with(1).said("leave --ranks out");
}

#[test]
fn choices_may_have_any_case_and_separators() {
    let flags = "-d FP_16 -o Max --memory PLAIN -a aicpu-ts --ranks 2 --json -e 16";
    let row = &hccl(&format!("test ReduceScatter {flags}")).passed_on(2)[0];
    let choices = ["operation", "datatype", "reduction", "memory"].map(|key| &row[key]);
    assert_eq!(choices, ["reduce-scatter", "fp16", "max", "plain"]);
}

//! The program under the tester's names.

use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;

use crate::process::{Finished, HCCL, Running, command};

const HEADER: &str = "data_size(Bytes): | aveg_time(us): | alg_bandwidth(GB/s): | check_result:";

/// Runs `script` on each rank, with `$0` as the program called `name`.
fn launch(name: &str, ranks: usize, script: &str) -> Finished {
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join(name);
    symlink(HCCL, &program).unwrap();
    let mut run = command(HCCL, &format!("run -n {ranks} sh -c"));
    Running::start(run.arg(script).arg(program)).finish()
}

#[test]
fn all_eleven_print_the_testers_table() {
    let names = "all_reduce reduce broadcast all_gather all_gatherv reduce_scatter reduce_scatterv \
                 scatter alltoall alltoallv alltoallvc";
    for (index, name) in names.split_whitespace().enumerate() {
        let script = r#"HCCL_TEST_USE_DEVS=4,5 "$0" -b 8K -e 16K -f 2 -d fp32 -p 8"#;
        let run = launch(&format!("{name}_test"), 3, script).exited_with(0);
        let (min, max, second) =
            if index < 3 { (8192, 16384, 16384) } else { (8190, 16383, 16380) };
        let banner =
            format!("the minbytes is {min}, maxbytes is {max}, iters is 20, warmup_iters is 10");
        let lines: Vec<_> = run.stdout.lines().collect();
        assert_eq!((&lines[..2], lines.len()), (&[&banner, HEADER][..], 4), "{name}");
        for (row, size) in lines[2..].iter().zip([min, second]) {
            let cell = |n| row.split('|').nth(n).unwrap().trim().parse::<f64>().unwrap();
            assert_eq!(
                *row,
                format!("{size:<17} | {:<14.2} | {:<20.5} | success", cell(1), cell(2))
            );
        }
    }
}

#[test]
fn alone_it_is_one_rank_with_one_size() {
    // With two ranks the bounds would be rounded to even numbers.
    let alone = |flags| Running::start(command(HCCL, flags).arg0("scatter_test")).finish();
    assert!(alone("-b 7 -e 7").exited_with(0).stdout.starts_with("the minbytes is 7,"));
    let defaults = alone("-n 1 -w 0").exited_with(0).stdout;
    assert!(defaults.starts_with("the minbytes is 67108864, maxbytes is 67108864,"), "{defaults}");
    assert_eq!(defaults.lines().count(), 3);
}

#[test]
fn the_root_prints() {
    let run =
        launch("all_gather_test", 3, r#""$0" -b 3 -e 6 -i 3 -r 2 -o sum | sed "s/^/$RANK /""#);
    assert!(run.stdout.lines().all(|line| line.starts_with("2 ")), "{}", run.stdout);
    assert_eq!(run.stdout.matches("option does not take effect").count(), 2);
}

#[test]
fn failures_have_the_testers_words() {
    for (flags, words) in [
        (
            "-b $((8 - RANK)) -e $((8 - RANK))",
            "total err is 2\nlocal rank_id 1, check result failed, \n",
        ),
        ("-b lots", "This is an error in parse_cmd_line.\n"),
        ("-b 1G", "This is an error in check_cmd_line.\n"),
    ] {
        let run = launch("broadcast_test", 2, &format!(r#""$0" {flags}"#)).exited_with(1);
        assert!(run.stdout.contains(words), "{}", run.stdout);
    }
}

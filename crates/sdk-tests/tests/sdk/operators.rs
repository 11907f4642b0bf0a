//! `examples/c/operators`, built against the SDK alone.

use std::path::{Path, PathBuf};

use crate::support::{Run, command, compiler, workshop};

fn build(program: &str) -> PathBuf {
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/c/operators");
    let built = workshop(&format!("operators-{program}"));
    let flags = format!("-std=c11 -pedantic {program}.c send_recv.c all_gather.c world.c");
    let mut gcc = compiler("gcc", &flags);
    gcc.current_dir(sources).args(["-lhccl", "-lhcomm", "-lascendcl", "-o"]).arg(&built).prints();
    built
}

#[test]
fn the_examples_give_the_right_data_on_both_links() {
    let demo = build("demo");
    // The smallest buffer takes the most pieces.
    for (link, ranks, megabytes) in
        [("shm", 1, "200"), ("shm", 2, "200"), ("shm", 5, "1"), ("tcp", 2, "1"), ("tcp", 4, "200")]
    {
        let mut demo = command(&demo, &ranks.to_string());
        let printed = demo.env("HCCL_LINK", link).env("HCCL_BUFFSIZE", megabytes).prints();
        assert_eq!(printed.matches("has received and gathered").count(), ranks, "{printed}");
    }
}

#[test]
fn the_benchmark_builds_without_warnings() {
    assert!(build("timing").is_file());
}

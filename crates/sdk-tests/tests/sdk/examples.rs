//! `examples/c`, built in each way that the SDK offers.

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::{Run, STRICT, command, files, lacks, sdk, workshop};

/// Each example and its output, with the lines in order.
const EXAMPLES: [(&str, &str); 5] = [
    ("config", "gradients has 1 rank"),
    ("groups", "rank 0 received 102; rank 1 received 100; rank 2 received 101"),
    ("processes", "rank 0 gathered 10 and 11; rank 1 gathered 10 and 11"),
    (
        "quick_start",
        "rank 0 has the total 6; rank 1 has the total 6; \
         rank 2 has the total 6; rank 3 has the total 6",
    ),
    ("rank_table", "rank 0 has the seed 2718; rank 1 has the seed 2718"),
];

fn sources() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/c")
}

/// Runs the shell command `build` in a new folder, after `set_env.sh`, and then all examples.
fn builds_and_runs(way: &str, build: &str) {
    assert_eq!(files(&sources(), "c").len(), EXAMPLES.len(), "an example is not listed");
    let folder = workshop(way);
    fs::create_dir(&folder).unwrap();
    let shell = |script: &str| {
        let mut shell = command("bash", "-ec");
        shell.arg(format!(". \"$0\"; {script}")).arg(sdk().join("set_env.sh"));
        shell.env_remove("LD_LIBRARY_PATH").env("SOURCES", sources()).current_dir(&folder);
        shell
    };
    shell(build).prints();

    // Jobs with equal tables are one job, and other tests run this one too.
    let table = fs::read_to_string(sources().join("rank_table.json")).unwrap();
    let server = format!("{way}-{}", std::process::id());
    fs::write(folder.join("table.json"), table.replace("127.0.0.1", &server)).unwrap();

    for (name, expected) in EXAMPLES {
        let printed = match name {
            "rank_table" => shell("hccl run -n 2 ./rank_table table.json").prints(),
            _ => shell(&format!("./{name}")).prints(),
        };
        let mut lines: Vec<_> = printed.lines().collect();
        lines.sort_unstable();
        assert_eq!(lines.join("; "), expected);
    }
}

fn gcc_on_each(flags: &str) -> String {
    let gcc = format!("gcc -std=c11 -pthread {STRICT}");
    format!(
        r#"for file in "$SOURCES"/*.c; do {gcc} "$file" {flags} -o "$(basename "$file" .c)"; done"#
    )
}

const BY_HAND: &str =
    r#"-I"$ASCEND_HOME_PATH/include" -L"$ASCEND_HOME_PATH/lib64" -lhccl -lascendcl"#;

#[test]
fn with_plain_gcc() {
    builds_and_runs("gcc", &gcc_on_each(&format!("-O2 {BY_HAND}")));
}

#[test]
fn under_address_sanitizer() {
    builds_and_runs("asan", &gcc_on_each(&format!("-g -fsanitize=address {BY_HAND}")));
}

#[test]
fn with_pkg_config() {
    if !lacks("pkg-config --version") {
        builds_and_runs("pkg-config", &gcc_on_each("$(pkg-config --cflags --libs hccl)"));
    }
}

#[test]
fn with_cmake() {
    if !lacks("cmake --version && make --version") {
        builds_and_runs("cmake", r#"cmake "$SOURCES" && cmake --build ."#);
    }
}

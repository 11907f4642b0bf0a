//! Under real `mpirun`s: a program that uses the SDK as the HCCL Performance Tester does, and the
//! SDK's programs of the tester's names.

use std::path::Path;
use std::process::Command;

use crate::support::{Run, command, compiler, files, lacks, sdk, source, workshop};
use crate::traces::tracks;

struct Mpi {
    /// The suffix of Debian's names for its programs.
    name: &'static str,
    /// What `pkg-config` calls it.
    package: &'static str,
    /// They keep all traffic on this machine.
    flags: &'static str,
}

const OPEN_MPI: Mpi = Mpi {
    name: "openmpi",
    package: "ompi-c",
    flags: "--allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo \
            --mca pml ob1 --mca btl self,vader --mca btl_vader_single_copy_mechanism none",
};
const MPICH: Mpi = Mpi {
    name: "mpich",
    package: "mpich",
    flags: "-launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1 -genv UCX_TLS self,posix",
};

const OPERATORS: &str = "all_reduce all_gather all_gatherv reduce_scatter reduce_scatterv \
                         broadcast reduce scatter alltoall alltoallv alltoallvc";

impl Mpi {
    fn job(&self, ranks: usize, program: &Path, flags: &str) -> Command {
        let mut job =
            command(format!("mpirun.{}", self.name), &format!("{} -n {ranks}", self.flags));
        job.arg(program).args(flags.split_whitespace());
        job
    }
}

/// Counts the rows of a run that has no other outcome than success.
#[track_caller]
fn successes(job: &mut Command) -> usize {
    // Open MPI's launchers race to make a shared folder.
    let scratch = tempfile::tempdir().unwrap();
    let output = job.env("TMPDIR", scratch.path()).succeeds();
    assert!(!output.stdout.contains("failed") && !output.stderr.contains("hccl:"), "{output}");
    output.stdout.lines().filter(|row| row.ends_with("success")).count()
}

fn the_tester_s_calls_work(mpi: &Mpi) {
    if lacks(&format!("command -v mpicxx.{} && pkg-config --exists {}", mpi.name, mpi.package)) {
        return;
    }
    let program = workshop(&format!("tester-{}", mpi.name));
    let flags = "-std=c++11 -O2 -DOMPI_SKIP_MPICXX -DMPICH_SKIP_MPICXX -Wl,-z,now";
    let mut build = compiler(&format!("mpicxx.{}", mpi.name), flags);
    build.args(files(&source("tester"), "cpp")).args(["-lhccl", "-lacl_rt", "-lmsprofiler"]);
    build.arg("-o").arg(&program).succeeds();

    // Seven operators move 16 types, and four reduce 12 types in four ways.
    const EVERYTHING: usize = 7 * 16 + 4 * 12 * 4;
    // With one type, seven operators and four times four reductions.
    const ONE_TYPE: usize = 7 + 4 * 4;
    for (ranks, flags, rows) in [
        (3, "-b 1 -e 70000 -f 256 -r 1", 3 * EVERYTHING),
        (4, "-b 8192 -e 8192 -p 2 -s 0", EVERYTHING),
        (1, "-b 8192 -e 8192", EVERYTHING),
        (2, "-b 1024 -e 262144 -f 256 -d fp32 -t 1 -w 100 -n 100", 2 * ONE_TYPE),
        (2, "-b 5000 -e 5000000 -f 1000 -d bfp16 -z 1", 2 * ONE_TYPE),
        (3, "-b 3000 -e 3000000 -f 1000 -d fp16 -m 1", 2 * ONE_TYPE),
        (2, "-h", 0),
    ] {
        assert_eq!(successes(&mut mpi.job(ranks, &program, flags)), rows, "{flags}");
    }

    let profile = tempfile::tempdir().unwrap();
    let mut job = mpi.job(2, &program, "-b 64 -e 64 -d int32 -w 1 -n 2");
    job.env("HCCL_TEST_PROFILING", "1").env("HCCL_TEST_PROFILING_PATH", profile.path());
    assert_eq!(successes(&mut job), ONE_TYPE);
    let slices = tracks(profile.path()).into_values().flatten();
    assert_eq!(slices.filter(|slice| slice["cat"] == "call").count(), 2 * ONE_TYPE * (1 + 2 + 1));
}

fn the_sdk_s_programs_work(mpi: &Mpi) {
    if lacks(&format!("command -v mpirun.{}", mpi.name)) {
        return;
    }
    for operator in OPERATORS.split_whitespace() {
        let program = sdk().join(format!("tools/hccl_test/bin/{operator}_test"));
        let mut job = mpi.job(3, &program, "-b 8K -e 64K -f 2 -d fp32 -p 3");
        assert_eq!(successes(&mut job), 4, "{operator}");
    }
}

#[test]
fn the_tester_s_calls_work_under_open_mpi() {
    the_tester_s_calls_work(&OPEN_MPI);
}

#[test]
fn the_tester_s_calls_work_under_mpich() {
    the_tester_s_calls_work(&MPICH);
}

#[test]
fn the_sdk_s_programs_work_under_open_mpi() {
    the_sdk_s_programs_work(&OPEN_MPI);
}

#[test]
fn the_sdk_s_programs_work_under_mpich() {
    the_sdk_s_programs_work(&MPICH);
}

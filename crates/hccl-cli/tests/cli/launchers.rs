//! `Communicator::from_env()` under the real launchers.

use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::process::Command;

use crate::process::{Finished, HCCL, Running, command, installed};
use crate::slurm::Cluster;

/// Distinct loopback ports that were free a moment ago.
fn free_ports<const N: usize>() -> [u16; N] {
    let listeners = [(); N].map(|()| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap());
    listeners.map(|listener| listener.local_addr().unwrap().port())
}

/// Runs jobs of two and three ranks at once. If they were taken for one, neither could pass.
fn two_jobs_stay_apart(rank_variable: &str, launcher: impl Fn(usize) -> Command) {
    // The first ranks go ahead, so that both are waiting for their peers at the same time.
    let script = format!(
        r#"mktemp -p "$1" > /dev/null
        until [ "$(ls "$1" | wc -l)" = 5 ]; do sleep 0.05; done
        [ "${rank_variable}" = 0 ] || sleep 0.5
        exec "$0" test all-to-all --json -e 64K"#
    );
    let (started, scratch) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let start = |ranks: usize| {
        // Open MPI's launchers race to make a shared folder.
        let own = tempfile::tempdir_in(&scratch).unwrap().keep();
        let mut job = launcher(ranks);
        job.env("TMPDIR", own).args(["sh", "-c", &script, HCCL]).arg(started.path());
        (ranks, Running::start(&mut job))
    };
    for (ranks, job) in [2, 3].map(start) {
        assert_eq!(job.finish().passed_on(ranks).len(), 7);
    }
}

#[test]
fn hccl_run() {
    two_jobs_stay_apart("HCCL_RANK", |ranks| command(HCCL, &format!("run -n {ranks}")));
}

#[test]
fn open_mpi() {
    let Some(mpirun) = installed("mpirun.openmpi") else { return };
    let flags = "--allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo";
    two_jobs_stay_apart("OMPI_COMM_WORLD_RANK", |n| command(&mpirun, &format!("{flags} -n {n}")));
}

#[test]
fn mpich() {
    let Some(mpirun) = installed("mpirun.mpich") else { return };
    two_jobs_stay_apart("PMI_RANK", |ranks| command(&mpirun, &format!("{MPICH} -n {ranks}")));
}

#[test]
fn torchrun() {
    let Some(torchrun) = installed("torchrun") else { return };
    let flags = "--no_python --master_addr 127.0.0.1";
    let ports = free_ports::<2>();
    two_jobs_stay_apart("RANK", |ranks| {
        let port = ports[ranks % 2];
        command(&torchrun, &format!("{flags} --master_port {port} --nproc_per_node {ranks}"))
    });
}

#[test]
fn srun() {
    let Some(cluster) = Cluster::start(1) else { return };
    for mpi in ["none", "pmi2"] {
        two_jobs_stay_apart("SLURM_PROCID", |n| cluster.srun(&format!("--mpi={mpi} -n {n}")));
    }
}

const MPICH: &str = "-launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1";

/// Runs `hccl topo` under a `launcher` that has inherited a notebook's variables.
fn topo_in_notebook(launcher: &mut Command) -> Finished {
    let scratch = tempfile::tempdir().unwrap();
    launcher.envs([("RANK", "0"), ("WORLD_SIZE", "1")]).env("TMPDIR", scratch.path());
    Running::start(launcher.args([HCCL, "topo"])).finish()
}

#[track_caller]
fn assert_one_job_of(ranks: usize, run: Finished) {
    let output = run.exited_with(0).stdout;
    let jobs = Vec::from_iter(output.lines().map(str::trim).filter(|it| it.contains(" on ")));
    assert_eq!(jobs, [format!("{ranks} ranks on 1 server")], "{output}");
}

#[test]
fn mpich_beats_inherited_variables_and_yields_to_later_ones() {
    let Some(mpirun) = installed("mpirun.mpich") else { return };
    let mpich = |flags: &str| command(&mpirun, &format!("{MPICH} {flags}"));
    assert_one_job_of(3, topo_in_notebook(&mut mpich("-n 3")));
    assert_one_job_of(3, topo_in_notebook(mpich("-n 1").args([HCCL, "run", "-n", "3"])));
    let mut outer = command(HCCL, "run -n 1");
    assert_one_job_of(3, topo_in_notebook(outer.arg(&mpirun).args(mpich("-n 3").get_args())));

    let refused = topo_in_notebook(&mut mpich("-pmi-port -n 3")).said("PMI_ID is");
    assert!(!refused.status.success() && !refused.stdout.contains("ranks on"));
}

#[test]
fn open_mpi_beats_inherited_variables() {
    let Some(mpirun) = installed("mpirun.openmpi") else { return };
    let flags = "--allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo -n 3";
    assert_one_job_of(3, topo_in_notebook(&mut command(&mpirun, flags)));
}

#[test]
fn srun_beats_inherited_variables_and_yields_to_later_ones() {
    let Some(cluster) = Cluster::start(1) else { return };
    assert_one_job_of(3, topo_in_notebook(&mut cluster.srun("-n 3")));
    let script = r#"RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS exec "$0" "$@""#;
    assert_one_job_of(3, topo_in_notebook(cluster.srun("-n 3").args(["sh", "-c", script])));
    let script = r#"[ $SLURM_PROCID = 0 ] || exec "$0" "$@""#;
    let inner = ["sh", "-c", script, HCCL, "run", "-n", "3"];
    assert_one_job_of(3, topo_in_notebook(cluster.srun("-n 2").args(inner)));
}

#[test]
fn srun_with_a_terminal() {
    let Some(script) = installed("script") else { return };
    let Some(cluster) = Cluster::start(1) else { return };
    let run = |task: &str, typed: &str| {
        let (input, mut keyboard) = io::pipe().unwrap();
        keyboard.write_all(typed.as_bytes()).unwrap();
        let mut terminal = cluster.on_first_node(&script, "-qe /dev/null -c");
        terminal.arg(format!("srun --overcommit --pty -n 3 {task}")).env("HCCL", HCCL);
        Running::start(terminal.stdin(input)).finish()
    };
    assert_one_job_of(3, run("sh -c '\"$HCCL\" topo; exit'", ""));
    assert_one_job_of(2, run("sh", "echo; \"$HCCL\" topo --ranks 2; exit\n"));
}

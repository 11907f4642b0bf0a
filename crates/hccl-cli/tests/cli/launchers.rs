//! `Communicator::from_env()` under the real launchers.

use std::net::{Ipv4Addr, TcpListener};
use std::process::Command;

use crate::process::{HCCL, Running, command, installed};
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
    let flags = "-launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1";
    two_jobs_stay_apart("PMI_RANK", |ranks| command(&mpirun, &format!("{flags} -n {ranks}")));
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

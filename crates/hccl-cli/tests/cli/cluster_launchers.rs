//! The real launchers, starting jobs on two servers.

use std::process::Command;

use test_servers::Servers;

use crate::process::{HCCL, Running, command, installed};
use crate::slurm::Cluster;

/// Each rank checks a collective, and then tells where it is.
fn start(launcher: &mut Command) -> Running {
    let script = r#""$0" test all-to-all --json -e 256K -n 2 -w 0 && exec "$0" topo"#;
    Running::start(launcher.args(["sh", "-c", script, HCCL]))
}

#[track_caller]
fn assert_ran(launchers: impl IntoIterator<Item = Running>, layout: &str) {
    let output: String =
        launchers.into_iter().map(|it| it.finish().exited_with(0).stdout).collect();
    assert_eq!(output.matches(r#""check":"success""#).count(), 8, "{output}");
    assert!(output.contains(layout), "{output}");
}

#[test]
fn open_mpi() {
    let Some(mpirun) = installed("mpirun.openmpi") else { return };
    let Some(servers) = Servers::for_test(3) else { return };
    let (shell, scratch) = (servers.remote_shell(), tempfile::tempdir().unwrap());
    let flags = "--allow-run-as-root --bind-to none -n 5 -H server0:3,server1:2 --map-by node";
    // The last has no ranks.
    for (home, more) in [(0, ""), (2, "-x MASTER_ADDR=server0")] {
        let mut launcher = command(&mpirun, format!("{flags} {more}").trim_end());
        launcher.args(["--mca", "plm_rsh_agent"]).arg(&shell);
        launcher.args(["--mca", "orte_tmpdir_base"]).arg(scratch.path());
        let layout = "server 0: 0-4 by 2\nserver 1: 1, 3\n";
        assert_ran([start(servers.place(home, &mut launcher))], layout);
    }
}

#[test]
fn mpich() {
    let Some(mpirun) = installed("mpirun.mpich") else { return };
    let Some(servers) = Servers::for_test(3) else { return };
    for hosts in [
        "server0:3,server1:2",
        "server1:3,server0:2",
        "server1:3,server2:2 -genv MASTER_ADDR server1",
    ] {
        let mut launcher = command(&mpirun, &format!("-n 5 -hosts {hosts} -launcher rsh"));
        launcher.arg("-launcher-exec").arg(servers.remote_shell());
        assert_ran([start(servers.place(0, &mut launcher))], "server 0: 0-2\nserver 1: 3, 4\n");
    }
}

#[test]
fn torchrun() {
    let Some(torchrun) = installed("torchrun") else { return };
    let Some(servers) = Servers::for_test(2) else { return };
    let scratch = tempfile::tempdir().unwrap();
    let launchers = [(0, 2), (1, 3)].map(|(server, ranks)| {
        let flags = format!(
            "--no_python --master_addr server0 \
             --nnodes 2 --node_rank {server} --nproc_per_node {ranks}"
        );
        start(servers.place(server, command(&torchrun, &flags).env("TMPDIR", scratch.path())))
    });
    assert_ran(launchers, "server 0: 0, 1\nserver 1: 2-4\n");
}

#[test]
fn srun() {
    let Some(salloc) = installed("salloc") else { return };
    let Some(cluster) = Cluster::start(2) else { return };
    for mpi in ["none", "pmi2"] {
        let mut launcher = cluster.srun(&format!("--mpi={mpi} -N 2 -n 5 -m cyclic"));
        assert_ran([start(&mut launcher)], "server 0: 0-4 by 2\nserver 1: 1, 3\n");
    }
    // Rank 0 is on the second node.
    let mut launcher = cluster.srun("-n 3 -m arbitrary -w server1,server0,server1");
    assert_ran([start(&mut launcher)], "server 0: 0, 2\nserver 1: 1\n");
    // So it is in this heterogeneous step, whose components have different ports.
    let mut launcher = cluster.on_first_node(&salloc, "-N 2 -O");
    launcher.args("srun -O -n 2 -w server1 : -O -n 1 -w server0".split(' '));
    assert_ran([start(&mut launcher)], "server 0: 0, 1\nserver 1: 2\n");
}

/// The daemons that `mpirun` starts with `srun` are tasks, whose variables the ranks inherit.
#[test]
fn mpirun_in_an_allocation() {
    let Some(salloc) = installed("salloc") else { return };
    let Some(cluster) = Cluster::start(2) else { return };
    let scratch = tempfile::tempdir().unwrap();
    for (mpirun, flags) in [
        ("mpirun.mpich", "-n 4 -ppn 2"),
        ("mpirun.openmpi", "-n 4 --map-by ppr:2:node --oversubscribe --bind-to none"),
    ] {
        let Some(mpirun) = installed(mpirun) else { continue };
        let mut launcher = cluster.on_first_node(&salloc, "-N 2 -O");
        // As in a batch script.
        launcher.env("SLURM_PROCID", "0").env("TMPDIR", scratch.path());
        launcher.arg(mpirun).args(flags.split(' '));
        assert_ran([start(&mut launcher)], "server 0: 0, 1\nserver 1: 2, 3\n");
    }
}

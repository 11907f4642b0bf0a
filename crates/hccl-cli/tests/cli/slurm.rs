//! A private Slurm cluster. Its daemons listen on every interface, so it gets servers of its own.

use std::fs::{self, Permissions};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;
use test_servers::Servers;

use crate::process::{Running, command, installed, wait_until};

/// Not root, or Slurm would change its groups, which a user namespace forbids.
const USER: &str = "daemon";

/// Fields drop in order: each daemon before the one it needs, and their files last.
pub struct Cluster {
    daemons: Vec<Running>,
    srun: PathBuf,
    servers: Servers,
    folder: TempDir,
}

impl Cluster {
    /// Returns `None` if the calling test must be skipped.
    pub fn start(nodes: usize) -> Option<Self> {
        let (srun, munged) = (installed("srun")?, installed("munged")?);
        let (slurmctld, slurmd) = (installed("slurmctld")?, installed("slurmd")?);
        let (servers, folder) = (Servers::for_test(nodes)?, tempfile::tempdir().unwrap());
        let path = folder.path().to_owned();
        let at = path.to_str().unwrap();
        fs::write(path.join("slurm.conf"), configuration(at, nodes)).unwrap();
        write_key(path.join("key"));

        let mut cluster = Self { daemons: Vec::new(), srun, servers, folder };
        let flags = format!(
            "--foreground --force --origin=127.0.0.1 --key-file={at}/key --socket={at}/munge \
             --pid-file={at}/munge.pid --seed-file={at}/seed"
        );
        cluster.start_daemon(0, &munged, &flags);
        wait_until("munged listens", || path.join("munge").exists());
        cluster.start_daemon(0, &slurmctld, "-D -i");
        (0..nodes).for_each(|node| cluster.start_daemon(node, &slurmd, "-D"));
        Some(cluster)
    }

    /// It waits for the nodes to come up.
    pub fn srun(&self, flags: &str) -> Command {
        self.command(0, &self.srun, &format!("--overcommit --oversubscribe {flags}"))
    }

    pub fn on_first_node(&self, program: &Path, flags: &str) -> Command {
        self.command(0, program, flags)
    }

    fn start_daemon(&mut self, node: usize, program: &Path, flags: &str) {
        self.daemons.insert(0, Running::start(&mut self.command(node, program, flags)));
    }

    fn command(&self, node: usize, program: &Path, flags: &str) -> Command {
        let mut as_user = command("unshare", &format!("--map-user={USER} --map-group={USER}"));
        as_user.arg(program).args(flags.split_whitespace());
        self.servers.place(node, as_user.env("SLURM_CONF", self.folder.path().join("slurm.conf")));
        as_user
    }
}

fn write_key(path: PathBuf) {
    let mut key = [0; 128];
    fs::File::open("/dev/urandom").unwrap().read_exact(&mut key).unwrap();
    fs::write(&path, key).unwrap();
    fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap();
}

fn configuration(folder: &str, nodes: usize) -> String {
    let last = nodes - 1;
    format!(
        "ClusterName=test
SlurmctldHost=server0
SlurmUser={USER}
SlurmdUser={USER}
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
PlugStackConfig={folder}/no-plugins
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
NodeName=server[0-{last}] CPUs=1
PartitionName=all Nodes=ALL Default=YES OverSubscribe=FORCE:4
"
    )
}

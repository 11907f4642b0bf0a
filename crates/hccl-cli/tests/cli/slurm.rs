//! A private Slurm cluster of one node, run by the current user.

use std::fs::{self, Permissions};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::launchers::free_ports;
use crate::process::{Running, command, installed, wait_until};

/// Fields drop in order: each daemon before the one it needs, and their files last.
pub struct Cluster {
    srun: PathBuf,
    config: PathBuf,
    _daemons: [Running; 3],
    _folder: TempDir,
}

impl Cluster {
    /// Returns `None` if Slurm is not installed.
    pub fn start() -> Option<Self> {
        let (srun, munged) = (installed("srun")?, installed("munged")?);
        let (slurmctld, slurmd) = (installed("slurmctld")?, installed("slurmd")?);
        let folder = tempfile::tempdir().unwrap();
        let (config, at) = (folder.path().join("slurm.conf"), folder.path().to_str().unwrap());
        fs::write(&config, configuration(at)).unwrap();
        write_key(folder.path().join("key"));

        let flags = format!(
            "--foreground --force --origin=127.0.0.1 --key-file={at}/key --socket={at}/munge \
             --pid-file={at}/munge.pid --seed-file={at}/seed"
        );
        let munged = Running::start(&mut command(munged, &flags));
        wait_until("munged listens", || folder.path().join("munge").exists());

        let daemon =
            |program, flags| Running::start(command(program, flags).env("SLURM_CONF", &config));
        let (controller, node) = (daemon(slurmctld, "-D -i"), daemon(slurmd, "-D -N node"));
        Some(Self { srun, config, _daemons: [node, controller, munged], _folder: folder })
    }

    /// It waits for the node to come up.
    pub fn srun(&self, flags: &str) -> Command {
        let mut srun = command(&self.srun, &format!("--overcommit --oversubscribe {flags}"));
        srun.env("SLURM_CONF", &self.config);
        srun
    }
}

fn write_key(path: PathBuf) {
    let mut key = [0; 128];
    fs::File::open("/dev/urandom").unwrap().read_exact(&mut key).unwrap();
    fs::write(&path, key).unwrap();
    fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap();
}

fn configuration(folder: &str) -> String {
    let user = Running::start(&mut command("id", "-un")).finish().stdout;
    let (user, [controller_port, node_port]) = (user.trim(), free_ports());
    format!(
        "ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
PlugStackConfig={folder}/no-plugins
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
NodeName=node NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=1
PartitionName=all Nodes=node Default=YES OverSubscribe=FORCE:4
"
    )
}

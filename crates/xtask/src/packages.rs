//! Installing the programs and libraries that the tests use.

use std::env;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

/// Each program, and the Debian package that has it.
const NEEDED: [(&str, &str); 15] = [
    ("gcc", "gcc"),
    ("g++", "g++"),
    ("make", "make"),
    ("cmake", "cmake"),
    ("pkg-config", "pkgconf"),
    ("ip", "iproute2"),
    ("nft", "nftables"),
    ("unshare", "util-linux"),
    ("hostname", "hostname"),
    ("mpirun.openmpi", "openmpi-bin"),
    ("mpirun.mpich", "mpich"),
    ("srun", "slurm-client"),
    ("slurmctld", "slurmctld"),
    ("slurmd", "slurmd"),
    ("munged", "munge"),
];

/// Each library as `pkg-config` knows it, and the Debian package that has its headers.
const LIBRARIES: [(&str, &str); 2] = [("ompi-c", "libopenmpi-dev"), ("mpich", "libmpich-dev")];

/// The Debian packages that the Soft-RoCE guest uses. Another BusyBox would not run in it.
pub const FOR_ROCE: [&str; 5] =
    ["busybox-static", "ibverbs-providers", "iproute2", "libibverbs-dev", "perftest"];

/// Debian starts a daemon on installing it, unless `policy-rc.d` forbids that. The tests start
/// their own, so a machine with no policy gets one for the duration.
const INSTALL: &str = r#"
set -e
policy=/usr/sbin/policy-rc.d
if [ ! -e $policy ]; then
    trap 'rm -f $policy' EXIT
    trap 'exit 1' HUP INT TERM
    printf '#!/bin/sh\nexit 101\n' > $policy
    chmod 755 $policy
fi
export DEBIAN_FRONTEND=noninteractive
apt-get -qq update
apt-get -qq -y -o DPkg::Lock::Timeout=300 --no-install-recommends install "$@" > /dev/null
"#;

pub fn install_missing(shell: &Shell) -> Result<()> {
    let programs = NEEDED.iter().filter(|(program, _)| !is_installed(program));
    let libraries = (LIBRARIES.iter())
        .filter(|(name, _)| cmd!(shell, "pkg-config --exists {name}").quiet().run().is_err());
    let packages: Vec<&str> = programs.chain(libraries).map(|&(_, package)| package).collect();
    install(shell, &[&packages[..], &FOR_ROCE].concat())
}

/// Installs those of the Debian `packages` that are missing.
pub fn install(shell: &Shell, packages: &[&str]) -> Result<()> {
    let is_missing = |package: &&str| {
        let status = cmd!(shell, "dpkg-query --status {package}").ignore_stderr().read();
        !status.is_ok_and(|status| status.contains("install ok installed"))
    };
    let packages = Vec::from_iter(packages.iter().copied().filter(is_missing));
    if packages.is_empty() {
        return Ok(());
    }
    let names = packages.join(" ");
    let Some(as_root) = way_to_root(shell).filter(|_| is_installed("apt-get")) else {
        eprintln!(
            "These Debian packages are missing, so the tests that need them will skip: {names}\n\
             Install them, or run this where apt-get works as root or by sudo with no password."
        );
        return Ok(());
    };
    eprintln!("Installing {names}");
    let install = cmd!(shell, "env {as_root...} sh -c {INSTALL} sh {packages...}");
    install.quiet().secret().run().with_context(|| format!("install {names}, then try again"))
}

/// The words that make a command run as root without a question.
fn way_to_root(shell: &Shell) -> Option<&'static [&'static str]> {
    let ways: [&[&str]; 2] = [&[], &["sudo", "-n"]];
    ways.into_iter().find(|&way| {
        cmd!(shell, "env {way...} id -u").ignore_stderr().read().is_ok_and(|user| user == "0")
    })
}

pub fn is_installed(program: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    // Daemons live in a folder that only root has on its path.
    env::split_paths(&path).chain(["/usr/sbin".into()]).any(|folder| folder.join(program).is_file())
}

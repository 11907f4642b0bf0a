//! Reading a rank's place in its job from the variables that launchers set, or from a rank table.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use sha2::{Digest, Sha256};

use super::{Invitation, Refusal, Table, host};
use crate::error::Result;
use crate::socket::{Address, Listener, peer_of};

struct Launcher {
    rank: &'static str,
    ranks: &'static str,
    /// The first of these that is set shows whether the job fits on one server.
    spread: &'static [Spread],
    /// Together, these tell the job from the user's others.
    job: &'static [&'static str],
}

/// A variable that counts the ranks on this server, or the job's servers.
enum Spread {
    LocalRanks(&'static str),
    Servers(&'static str),
}

/// Innermost first, since launchers start one another: `srun torchrun` sets both kinds.
const LAUNCHERS: [Launcher; 5] = [
    // hccl run
    Launcher { rank: "HCCL_RANK", ranks: "HCCL_RANKS", spread: &[], job: &["HCCL_JOB"] },
    // torchrun
    Launcher {
        rank: "RANK",
        ranks: "WORLD_SIZE",
        spread: &[Spread::LocalRanks("LOCAL_WORLD_SIZE")],
        job: &["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT"],
    },
    // Open MPI's mpirun. Its job ids can collide, but its server's address cannot.
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        ranks: "OMPI_COMM_WORLD_SIZE",
        spread: &[Spread::LocalRanks("OMPI_COMM_WORLD_LOCAL_SIZE")],
        job: &["PMIX_NAMESPACE", "PMIX_SERVER_URI2", "OMPI_MCA_ess_base_jobid"],
    },
    // MPICH's and Intel's mpirun, and srun --mpi=pmi2
    Launcher {
        rank: "PMI_RANK",
        ranks: "PMI_SIZE",
        spread: &[Spread::LocalRanks("MPI_LOCALNRANKS"), Spread::Servers("SLURM_STEP_NUM_NODES")],
        job: &["PMI_JOBID", "PMI_FD"],
    },
    // srun. Job ids repeat across clusters, but two live sruns of one host never share a port.
    Launcher {
        rank: "SLURM_PROCID",
        ranks: "SLURM_STEP_NUM_TASKS",
        spread: &[Spread::Servers("SLURM_STEP_NUM_NODES")],
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_SRUN_COMM_PORT"],
    },
];

/// This process's place in a job that a launcher started.
#[derive(Debug, PartialEq, Eq)]
pub struct Launch {
    /// This process's number.
    pub rank: usize,
    /// How many processes there are.
    pub ranks: usize,
    job: Vec<String>,
}

impl Launch {
    /// Reads the environment. `None` means that no launcher started this process.
    pub fn from_env() -> Result<Option<Self>, Refusal> {
        Self::read(|name| std::env::var(name).ok())
    }

    /// The place of `rank` in the job of all who hold this `table`.
    pub fn in_table(table: &Table, rank: usize) -> Self {
        Self { rank, ranks: table.ranks(), job: vec![table.meaning.clone()] }
    }

    fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>, Refusal> {
        let is_ours = |l: &&Launcher| variable(l.rank).is_some() && variable(l.ranks).is_some();
        let launcher = LAUNCHERS.iter().find(is_ours);
        // A table yields to `hccl run`, and to any launcher if nothing says which rank this is.
        let has_id = variable("RANK_ID").is_some();
        if let Some(path) = variable("RANK_TABLE_FILE").filter(|path| !path.is_empty())
            && launcher.is_none_or(|launcher| has_id && launcher.rank != LAUNCHERS[0].rank)
        {
            let table = Table::read(path.as_ref())?;
            let rank = rank_in(&table, variable).map_err(Refusal::Launcher)?;
            return Ok(Some(Self::in_table(&table, rank)));
        }
        let Some(launcher) = launcher else { return Ok(None) };
        let number = |name: &str| {
            let text = variable(name).unwrap_or_default();
            let advice = || format!("{name} is {text:?}; set it to a whole number");
            text.trim().parse::<usize>().map_err(|_| Refusal::Launcher(advice()))
        };
        let (rank, ranks) = (number(launcher.rank)?, number(launcher.ranks)?);
        if rank >= ranks {
            let (name, limit) = (launcher.rank, launcher.ranks);
            let advice = format!("{name} is {rank}; it must be below {limit}, which is {ranks}");
            return Err(Refusal::Launcher(advice));
        }
        let on_one_server = launcher.spread.iter().find_map(|spread| match *spread {
            Spread::LocalRanks(name) => Some(number(name).ok()? == ranks),
            Spread::Servers(name) => Some(number(name).ok()? == 1),
        });
        if on_one_server == Some(false) {
            let advice = "this job spans several servers; start all its ranks on one";
            return Err(Refusal::Launcher(advice.into()));
        }
        let identify = |&name: &&str| match (name, variable(name).unwrap_or_default()) {
            // MPICH names no job, but every rank's descriptor leads to the same launcher process.
            ("PMI_FD", fd) => fd.parse().ok().and_then(peer_of).map_or(0, |p| p.pid).to_string(),
            (_, value) => value,
        };
        Ok(Some(Self { rank, ranks, job: launcher.job.iter().map(identify).collect() }))
    }

    /// Where this job's next communicator meets. Rank 0 starts the host.
    pub fn invitation(&self, timeout: Duration) -> Result<Invitation> {
        let meeting = self.count_meeting();
        let user = rustix::process::geteuid().as_raw();
        // Not much of a secret, but the host admits only its own user.
        let secret: [u8; 32] = Sha256::digest(format!("{user} {meeting} {:?}", self.job)).into();
        let address = Address(std::array::from_fn(|index| secret[index]));
        if self.rank == 0 {
            host::start(Listener::bind(address)?.ok_or(Refusal::Taken)?, secret, timeout)?;
        }
        Ok(Invitation { address, secret, host_may_be_late: true })
    }

    /// Counted for each rank, since several may be threads of this process.
    fn count_meeting(&self) -> u64 {
        static MEETINGS: Mutex<BTreeMap<(Vec<String>, usize), u64>> = Mutex::new(BTreeMap::new());
        let mut meetings = MEETINGS.lock().unwrap_or_else(PoisonError::into_inner);
        let count = meetings.entry((self.job.clone(), self.rank)).or_default();
        *count += 1;
        *count
    }
}

/// The rank that `RANK_ID` names, by number or by pod.
fn rank_in(table: &Table, variable: impl Fn(&str) -> Option<String>) -> Result<usize, String> {
    let ranks = table.ranks();
    if let Some(size) = variable("RANK_SIZE").filter(|size| size.trim().parse() != Ok(ranks)) {
        return Err(format!("RANK_SIZE is {size:?}; set it to the rank table's size, {ranks}"));
    }
    let unset = "RANK_TABLE_FILE is set; set RANK_ID too, to this process's rank_id or pod_name";
    let id = variable("RANK_ID").ok_or(unset)?;
    match table.pod(id.trim()) {
        Some(&[rank]) => Ok(rank),
        Some(own) => {
            let index = variable("ASCEND_DEVICE_ID").or_else(|| variable("DEVICE_ID"));
            let rank = index.and_then(|index| own.get(index.trim().parse::<usize>().ok()?));
            rank.copied().ok_or_else(|| {
                let count = own.len();
                format!("pod {id:?} has {count} devices; set ASCEND_DEVICE_ID to less than that")
            })
        }
        None => id.trim().parse().ok().filter(|&rank| rank < ranks).ok_or_else(|| {
            format!("RANK_ID is {id:?}; set it to a pod_name of the table, or a rank below {ranks}")
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(environment: &str) -> Result<Option<Launch>, Refusal> {
        Launch::read(|name| {
            let mut pairs = environment.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
        })
    }

    #[test]
    fn the_innermost_launcher_wins() {
        let slurm = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1";
        let launch = read(&format!("{slurm} RANK=2 WORLD_SIZE=4")).unwrap().unwrap();
        assert_eq!((launch.rank, launch.ranks), (2, 4));
        assert_eq!(read("SLURM_PROCID=0 RANK=3"), Ok(None));
    }

    #[test]
    fn a_job_on_one_server_may_run_in_a_step_on_several() {
        for inner in [
            "HCCL_RANK=0 HCCL_RANKS=2",
            "RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2",
            "PMI_RANK=0 PMI_SIZE=2 MPI_LOCALNRANKS=2",
        ] {
            let launch = read(&format!("SLURM_STEP_NUM_NODES=3 {inner}")).unwrap().unwrap();
            assert_eq!(launch.ranks, 2);
        }
    }

    #[test]
    fn a_restarted_job_is_another_job() {
        let job = |n| read(&format!("RANK=0 WORLD_SIZE=2 TORCHELASTIC_RESTART_COUNT={n}"));
        assert_ne!(job(0), job(1));
    }

    #[test]
    fn bad_variables_are_named() {
        for (environment, message) in [
            ("RANK=one WORLD_SIZE=2", "RANK is \"one\""),
            ("PMI_RANK=2 PMI_SIZE=2", "PMI_RANK is 2; it must be below PMI_SIZE"),
            ("RANK=0 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2", "several servers"),
            ("PMI_RANK=0 PMI_SIZE=4 SLURM_STEP_NUM_NODES=2", "several servers"),
            ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=2", "several servers"),
        ] {
            assert!(read(environment).unwrap_err().to_string().contains(message), "{environment}");
        }
    }
}

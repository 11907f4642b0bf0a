//! Reading a rank's place in its job from the variables that launchers set, or from a rank table.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use sha2::{Digest, Sha256};

use super::channel::Key;
use super::invitation::Duty;
use super::node_list::{first_slurm_node, open_mpi_addresses};
use super::root::Root;
use super::{Invitation, Refusal, Table, Terms};
use crate::error::Result;
use crate::socket::peer_of;

struct Launcher {
    rank: &'static str,
    ranks: &'static str,
    /// The first of these that is set shows whether the job fits on one server.
    spread: &'static [Spread],
    /// Together, these tell the job from the user's others.
    job: &'static [&'static str],
    /// These help to, but differ from server to server.
    local_job: &'static [&'static str],
    /// Where a job on several servers meets, unless `MASTER_ADDR` says so.
    venue: Option<Venue>,
}

enum Venue {
    /// The step's first node, which runs rank 0.
    SlurmNode,
    /// As for Slurm, or else the server of MPICH's `mpirun`, which must run some rank.
    Pmi,
    /// The server of `mpirun`, which must run some rank. PMIx knows where rank 0 is, but once it
    /// has been used in a rank's name, that rank's later `MPI_Init` can fail.
    OpenMpi,
}

/// A variable that counts the ranks on this server or the job's servers, or names rank 0's server.
enum Spread {
    LocalRanks(&'static str),
    Servers(&'static str),
    Master,
}

const OPEN_MPI_LAUNCHER: &str = "OMPI_MCA_orte_hnp_uri";
/// Not a variable, but read like one: the `host:port` of MPICH's `mpirun`.
const MPICH_LAUNCHER: &str = "--control-port";

/// Innermost first, since launchers start one another: `srun torchrun` sets both kinds.
const LAUNCHERS: [Launcher; 5] = [
    // hccl run
    Launcher {
        rank: "HCCL_RANK",
        ranks: "HCCL_RANKS",
        spread: &[],
        job: &["HCCL_JOB"],
        local_job: &[],
        venue: None,
    },
    // torchrun
    Launcher {
        rank: "RANK",
        ranks: "WORLD_SIZE",
        spread: &[Spread::LocalRanks("LOCAL_WORLD_SIZE"), Spread::Master],
        job: &["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT"],
        local_job: &[],
        venue: None,
    },
    // Open MPI's mpirun. Its job ids can collide, but its address and its random key cannot.
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        ranks: "OMPI_COMM_WORLD_SIZE",
        spread: &[Spread::LocalRanks("OMPI_COMM_WORLD_LOCAL_SIZE")],
        job: &[
            "PMIX_NAMESPACE",
            "OMPI_MCA_ess_base_jobid",
            OPEN_MPI_LAUNCHER,
            "OMPI_MCA_orte_precondition_transports",
        ],
        local_job: &["PMIX_SERVER_URI2"],
        venue: Some(Venue::OpenMpi),
    },
    // MPICH's and Intel's mpirun, and srun --mpi=pmi2
    Launcher {
        rank: "PMI_RANK",
        ranks: "PMI_SIZE",
        spread: &[Spread::LocalRanks("MPI_LOCALNRANKS"), Spread::Servers("SLURM_STEP_NUM_NODES")],
        job: &["PMI_JOBID", MPICH_LAUNCHER],
        local_job: &["PMI_FD"],
        venue: Some(Venue::Pmi),
    },
    // srun. Job ids repeat across clusters, but two live sruns of one host never share a port.
    Launcher {
        rank: "SLURM_PROCID",
        ranks: "SLURM_STEP_NUM_TASKS",
        spread: &[Spread::Servers("SLURM_STEP_NUM_NODES")],
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_SRUN_COMM_PORT"],
        local_job: &[],
        venue: Some(Venue::SlurmNode),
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
    /// Where the job meets, if it may span servers.
    root: Option<Root>,
    duty: Duty,
    super_pod: Option<String>,
}

impl Launch {
    /// Reads the environment. `None` means that no launcher started this process.
    pub fn from_env() -> Result<Option<Self>, Refusal> {
        Self::read(|name| match name {
            MPICH_LAUNCHER => mpich_launcher(),
            _ => std::env::var(name).ok(),
        })
    }

    /// The place of `rank` in the job of all who hold this `table`.
    pub fn in_table(table: &Table, rank: usize) -> Self {
        let root = table.root(master(&|name| std::env::var(name).ok()));
        Self {
            rank,
            ranks: table.ranks(),
            job: vec![table.meaning.clone()],
            root,
            duty: by_rank(rank),
            super_pod: table.super_pod(rank).map(Into::into),
        }
    }

    pub(super) fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>, Refusal> {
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
            Spread::Master => Some(master(&variable)?.is_loopback()),
        });
        let identify = |&name: &&str| match (name, variable(name).unwrap_or_default()) {
            // MPICH names no job, but every rank's descriptor leads to the same launcher process.
            ("PMI_FD", fd) => fd.parse().ok().and_then(peer_of).map_or(0, |p| p.pid).to_string(),
            (_, value) => value,
        };
        let (more, root, duty) = match on_one_server == Some(false) && ranks > 1 {
            true => {
                let (root, duty) = launcher.root(rank, &variable)?;
                (&["MASTER_ADDR", "MASTER_PORT"][..], Some(root), duty)
            }
            false => (launcher.local_job, None, by_rank(rank)),
        };
        let job = launcher.job.iter().chain(more).map(identify).collect();
        Ok(Some(Self { rank, ranks, job, root, duty, super_pod: None }))
    }

    /// Where this job's next communicator meets. One rank starts the host. A table's super pod
    /// replaces that of the `terms`.
    ///
    /// Without a `token`, the secret is only as hard to guess as the launcher's variables.
    pub fn invitation(&self, terms: &mut Terms, token: &str) -> Result<Invitation> {
        terms.pod = self.super_pod.clone().or(terms.pod.take());
        let meeting = format!("{} {:?}", self.count_meeting(), self.job);
        let name = Sha256::digest(format!("name {meeting}"));
        let key = Key {
            meeting: std::array::from_fn(|index| name[index]),
            secret: Sha256::digest(format!("secret {meeting} {token}")).into(),
        };
        Invitation::agreed(key, self.root.clone(), self.duty, terms)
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

impl Launcher {
    /// Where a job on several servers meets, and whether `rank` is its host.
    fn root(
        &self,
        rank: usize,
        variable: &impl Fn(&str) -> Option<String>,
    ) -> Result<(Root, Duty), Refusal> {
        let is_first = |local_rank| variable(local_rank).as_deref() == Some("0");
        let if_first = |is_so| if is_so { Duty::HostIfFirst } else { Duty::Guest };
        let offered = || match self.venue.as_ref()? {
            Venue::Pmi if variable("SLURM_STEP_NODELIST").is_none() => {
                let contact = variable(MPICH_LAUNCHER)?;
                let (host, _) = contact.rsplit_once(':')?;
                let root = Root::at(host, on_launchers_server(host));
                let duty = if_first(is_first("MPI_LOCALRANKID") && root.is_here());
                Some((root, duty))
            }
            Venue::SlurmNode | Venue::Pmi => {
                let node = first_slurm_node(&variable("SLURM_STEP_NODELIST")?);
                Some((
                    Root::at(&node, format!("SLURM_STEP_NODELIST starts with {node:?}")),
                    by_rank(rank),
                ))
            }
            Venue::OpenMpi => {
                let contact = variable(OPEN_MPI_LAUNCHER)?;
                let hosts = open_mpi_addresses(&contact);
                let is_there = variable("OMPI_MCA_orte_local_daemon_uri") == Some(contact);
                let origin = on_launchers_server(&hosts.join(" or "));
                let duty = if_first(is_there && is_first("OMPI_COMM_WORLD_LOCAL_RANK"));
                Some((Root { hosts, port: None, origin }, duty))
            }
        };
        master(variable).map(|root| (root, by_rank(rank))).or_else(offered).ok_or_else(|| {
            let advice = "this job spans several servers; set MASTER_ADDR to that of rank 0";
            Refusal::Launcher(advice.into())
        })
    }
}

fn by_rank(rank: usize) -> Duty {
    if rank == 0 { Duty::Host } else { Duty::Guest }
}

fn on_launchers_server(name: &str) -> String {
    format!("without MASTER_ADDR, some rank must be on mpirun's own server, {name}")
}

/// MPICH tells its ranks nothing of `mpirun`, but the proxy at the other end of their descriptor has
/// it among its arguments. PMI itself is no use: after one word of it the proxy kills the job unless
/// the rank signs off, and signing off closes the descriptor to the program's own MPI.
fn mpich_launcher() -> Option<String> {
    let proxy = peer_of(std::env::var("PMI_FD").ok()?.parse().ok()?)?.pid;
    let arguments = std::fs::read_to_string(format!("/proc/{proxy}/cmdline")).ok()?;
    arguments.split('\0').skip_while(|&argument| argument != MPICH_LAUNCHER).nth(1).map(Into::into)
}

fn master(variable: &impl Fn(&str) -> Option<String>) -> Option<Root> {
    let host = variable("MASTER_ADDR").filter(|host| !host.trim().is_empty())?;
    Some(Root::at(&host, format!("MASTER_ADDR is {host:?}")))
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
    fn each_launcher_leads_to_the_root_and_its_host() {
        let open_mpi = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=1 \
                        OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_MCA_orte_hnp_uri=7.0;tcp://a:1";
        let mpich = "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALNRANKS=1 MPI_LOCALRANKID=0";
        let slurm = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2";
        for (environment, host, is_host) in [
            ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=[2001:db8::1]".into(), Some("2001:db8::1"), false),
            ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost".into(), None, true),
            ("RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=a".into(), None, true),
            (format!("{slurm} SLURM_STEP_NODELIST=n[03-04]"), Some("n03"), true),
            (format!("{slurm} SLURM_STEP_NODELIST=n[03-04] MASTER_ADDR=b"), Some("b"), true),
            (format!("{open_mpi} OMPI_MCA_orte_local_daemon_uri=7.0;tcp://a:1"), Some("a"), true),
            (format!("{open_mpi} OMPI_MCA_orte_local_daemon_uri=7.1;tcp://b:1"), Some("a"), false),
            (format!("{mpich} {MPICH_LAUNCHER}=127.0.0.1:1"), Some("127.0.0.1"), true),
        ] {
            let launch = read(&environment).unwrap().unwrap();
            let found = launch.root.as_ref().map(|root| &*root.hosts[0]);
            assert_eq!((found, launch.duty != Duty::Guest), (host, is_host), "{environment}");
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

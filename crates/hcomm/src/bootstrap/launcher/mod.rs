//! Reading a rank's place in its job from the variables that launchers set, or from a rank table.

mod innermost;
mod known;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use sha2::{Digest, Sha256};

use self::innermost::innermost;
pub use self::known::RUN_ID_PREFIX;
use self::known::{
    Launcher, MPICH_LAUNCHER, OPEN_MPI_KEY, OPEN_MPI_LAUNCHER, RUN_ID, RootSource, Spread, TABLE,
    Variables, torchruns_id,
};
use super::handle::Role;
use super::node_list::{first_slurm_node, open_mpi_addresses};
use super::root_server::RootServer;
use super::{Handle, JobAddress, KeyUse, Refusal, Table, Terms, Whereabouts};
use crate::error::Result;
use crate::secure::{Credential, users_key};
use crate::sys::fork::PerProcess;
use crate::sys::lock;
use crate::sys::process::{Ancestor, ancestors, arguments};
use crate::sys::socket::peer_of;

const NO_ROOT: &str = "this job spans several servers; set MASTER_ADDR to that of rank 0";

/// A job's identity, and a rank in it.
type JobRank = (Vec<String>, usize);

/// Counted for each rank, since several may be threads of this process.
static BOOTSTRAPS: PerProcess<Mutex<BTreeMap<JobRank, u64>>> = PerProcess::new(Mutex::default);

/// This process's place in a job that a launcher started.
#[derive(Debug, PartialEq, Eq)]
pub struct Launch {
    /// This process's number.
    pub rank: usize,
    /// How many processes there are.
    pub ranks: usize,
    job: Vec<String>,
    /// Whether that includes a random key.
    is_job_secret: bool,
    /// Where the root is, if the job may span servers.
    root: Option<RootServer>,
    role: Role,
    super_pod: Option<String>,
    backup: Option<IpAddr>,
    whereabouts: Option<Arc<Whereabouts>>,
}

impl Launch {
    /// Reads the environment. `None` means that no launcher started this process.
    pub fn from_env() -> Result<Option<Self>, Refusal> {
        let variable = |name: &str| match name {
            MPICH_LAUNCHER => mpich_launcher(),
            _ => std::env::var(name).ok(),
        };
        Self::read(&variable, ancestors)
    }

    /// The place of `rank` in the job of all who hold this `table`.
    pub fn in_table(table: &Table, rank: usize) -> Self {
        let root = table.root(master(&|name| std::env::var(name).ok()));
        Self {
            rank,
            ranks: table.ranks(),
            job: vec![table.meaning.clone()],
            is_job_secret: false,
            root,
            role: by_rank(rank),
            super_pod: table.super_pod(rank).map(Into::into),
            backup: table.backup(rank),
            whereabouts: Some(table.whereabouts.clone()),
        }
    }

    pub(super) fn read(
        variable: Variables<'_>,
        ancestors: impl FnOnce() -> Vec<Ancestor>,
    ) -> Result<Option<Self>, Refusal> {
        let Some(launcher) = innermost(variable, ancestors)? else { return Ok(None) };
        if *launcher == TABLE {
            return read_table(variable).map(|(table, rank)| Some(Self::in_table(&table, rank)));
        }
        let (rank, ranks) = launcher.place(variable)?;
        let number = |name| number(variable, name);
        let on_one_server = launcher.spread.iter().find_map(|spread| match *spread {
            Spread::LocalRanks(name) => Some(number(name).ok()? == ranks),
            Spread::Servers(name) => Some(number(name).ok()? == 1),
            Spread::Master => Some(master(variable)?.is_loopback()),
        });
        let identify = |&name: &&str| match (name, variable(name).unwrap_or_default()) {
            // MPICH names no job, but every rank's descriptor leads to the same launcher process.
            ("PMI_FD", fd) => fd.parse().ok().and_then(peer_of).map_or(0, |p| p.pid).to_string(),
            (RUN_ID, _) => torchruns_id(variable).unwrap_or_default(),
            (_, value) => value,
        };
        let (more, root, role) = match on_one_server == Some(false) && ranks > 1 {
            true => {
                // Loopback leads to no other server, so it yields to what the launcher offers.
                let master = master(variable);
                let is_needed = master.as_ref().is_none_or(RootServer::is_loopback);
                match (is_needed.then(|| launcher.root(rank, variable)).flatten(), master) {
                    (Some((root, role)), _) => (&[][..], Some(root), role),
                    (None, root @ Some(_)) => {
                        (&["MASTER_ADDR", "MASTER_PORT"][..], root, by_rank(rank))
                    }
                    (None, None) => return Err(Refusal::Launcher(NO_ROOT.into())),
                }
            }
            false => (launcher.local_job, None, by_rank(rank)),
        };
        let job = launcher.job.iter().chain(more).map(identify).collect();
        let is_set = |name| variable(name).is_some_and(|it| !it.is_empty());
        let is_job_secret = launcher.job.contains(&OPEN_MPI_KEY) && is_set(OPEN_MPI_KEY);
        Ok(Some(Self {
            rank,
            ranks,
            job,
            is_job_secret,
            root,
            role,
            super_pod: None,
            backup: None,
            whereabouts: None,
        }))
    }

    /// The handle for this job's next communicator. One rank starts the root. A table's super pod
    /// and backup address replace those of the `terms`.
    ///
    /// Other servers are admitted only on a secret that cannot be guessed: the `token`, or else the
    /// launcher's, or else the user's key.
    pub fn handle(&self, terms: &mut Terms, token: &str) -> Result<Handle> {
        let address = self.address(token, || self.count_bootstrap().to_string())?;
        address.describe(terms);
        Handle::agreed(address.key, address.root, self.role, terms)
    }

    /// Where this job is if it is elastic. That does not depend on what else this process has joined.
    pub fn elastic_address(&self, token: &str) -> Result<JobAddress> {
        let mut address = self.address(token, || "elastic".into())?;
        address.is_here = address.is_here || address.root.as_ref().is_some_and(RootServer::is_here);
        Ok(address)
    }

    fn address(&self, token: &str, bootstrap: impl FnOnce() -> String) -> Result<JobAddress> {
        let (mut root, mut token) = (self.root.clone(), token.to_owned());
        let mut key_use = KeyUse::Unneeded;
        if let Some(server) = root.as_ref().filter(|_| token.is_empty() && !self.is_job_secret) {
            match users_key() {
                Ok((key, path)) => (token, key_use) = (key, KeyUse::File(path)),
                // All ranks may turn out to be here, and then need no secret.
                Err(why) if self.role == Role::Root || server.is_here() => {
                    (root, key_use) = (None, KeyUse::Missing(why))
                }
                Err(why) => return Err(Refusal::Launcher(why).into()),
            }
        }
        let bootstrap = format!("{} {:?}", bootstrap(), self.job);
        let name = Sha256::digest(format!("name {bootstrap}"));
        let key = Credential {
            name: std::array::from_fn(|index| name[index]),
            secret: Sha256::digest(format!("secret {bootstrap}")).into(),
        };
        Ok(JobAddress {
            key: key.with_token(&token),
            is_here: root.is_none() || self.role != Role::Peer,
            root,
            key_use,
            super_pod: self.super_pod.clone(),
            backup: self.backup,
            whereabouts: self.whereabouts.clone(),
        })
    }

    fn count_bootstrap(&self) -> u64 {
        let mut bootstraps = lock(&BOOTSTRAPS);
        let count = bootstraps.entry((self.job.clone(), self.rank)).or_default();
        *count += 1;
        *count
    }
}

impl Launcher {
    /// The rank, and the number of ranks.
    fn place(&self, variable: Variables<'_>) -> Result<(usize, usize), Refusal> {
        if *self == TABLE {
            return read_table(variable).map(|(table, rank)| (rank, table.ranks()));
        }
        let (rank, ranks) = (number(variable, self.rank)?, number(variable, self.ranks)?);
        if rank >= ranks {
            let (name, limit) = (self.rank, self.ranks);
            let advice = format!("{name} is {rank}; it must be below {limit}, which is {ranks}");
            return Err(Refusal::Launcher(advice));
        }
        Ok((rank, ranks))
    }

    /// The server that it offers for the root of a job on several, and whether `rank` starts it.
    fn root(&self, rank: usize, variable: Variables<'_>) -> Option<(RootServer, Role)> {
        let is_first = |local_rank| variable(local_rank).as_deref() == Some("0");
        let if_first = |is_so| if is_so { Role::RootIfFirst } else { Role::Peer };
        match self.root_source.as_ref()? {
            RootSource::Pmi if variable("SLURM_STEP_NODELIST").is_none() => {
                let contact = variable(MPICH_LAUNCHER)?;
                let (host, _) = contact.rsplit_once(':')?;
                let root = RootServer::at(host, on_launchers_server(host));
                let role = if_first(is_first("MPI_LOCALRANKID") && root.is_here());
                Some((root, role))
            }
            root_source @ (RootSource::SlurmNode | RootSource::Pmi) => {
                let node = first_slurm_node(&variable("SLURM_STEP_NODELIST")?);
                // MPICH may hand every rank the `SLURMD_NODENAME` of its `mpirun`.
                let own = variable("SLURMD_NODENAME").filter(|_| *root_source != RootSource::Pmi);
                let role = match own {
                    Some(own) => if_first(own == node && is_first("SLURM_LOCALID")),
                    None => by_rank(rank),
                };
                let origin = format!("SLURM_STEP_NODELIST starts with {node:?}");
                Some((RootServer::at(&node, origin), role))
            }
            RootSource::OpenMpi => {
                let contact = variable(OPEN_MPI_LAUNCHER)?;
                let hosts = open_mpi_addresses(&contact);
                let is_there = variable("OMPI_MCA_orte_local_daemon_uri") == Some(contact);
                let origin = on_launchers_server(&hosts.join(" or "));
                let role = if_first(is_there && is_first("OMPI_COMM_WORLD_LOCAL_RANK"));
                Some((RootServer { hosts, port: None, origin }, role))
            }
        }
    }
}

fn number(variable: Variables<'_>, name: &str) -> Result<usize, Refusal> {
    let text = variable(name).unwrap_or_default();
    let advice = || format!("{name} is {text:?}; set it to a whole number");
    text.trim().parse().map_err(|_| Refusal::Launcher(advice()))
}

fn by_rank(rank: usize) -> Role {
    if rank == 0 { Role::Root } else { Role::Peer }
}

fn on_launchers_server(name: &str) -> String {
    format!("without MASTER_ADDR, some rank must be on mpirun's own server, {name}")
}

/// MPICH tells its ranks nothing of `mpirun`, but the proxy at the other end of their descriptor
/// has it among its arguments. PMI itself is no use: after one word of it the proxy kills the job
/// unless the rank signs off, and signing off closes the descriptor to the program's own MPI.
fn mpich_launcher() -> Option<String> {
    let proxy = peer_of(std::env::var("PMI_FD").ok()?.parse().ok()?)?.pid;
    arguments(proxy).into_iter().skip_while(|argument| argument != MPICH_LAUNCHER).nth(1)
}

fn master(variable: Variables<'_>) -> Option<RootServer> {
    let host = variable("MASTER_ADDR").filter(|host| !host.trim().is_empty())?;
    Some(RootServer::at(&host, format!("MASTER_ADDR is {host:?}")))
}

fn read_table(variable: Variables<'_>) -> Result<(Table, usize), Refusal> {
    let table = Table::read(variable(TABLE.ranks).unwrap_or_default().as_ref())?;
    let rank = rank_in(&table, variable).map_err(Refusal::Launcher)?;
    Ok((table, rank))
}

/// The rank that `RANK_ID` names, by number or by pod.
fn rank_in(table: &Table, variable: Variables<'_>) -> Result<usize, String> {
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
            let advice = match table.has_pods() {
                true => "set it to a pod_name of the table, or a rank",
                false => "the table has no pod_name, so set it to a rank",
            };
            format!("RANK_ID is {id:?}; {advice} below {ranks}")
        }),
    }
}

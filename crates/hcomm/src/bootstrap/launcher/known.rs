//! The variables that each launcher sets.

/// Gives the value of a variable, if it is set.
pub(super) type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(PartialEq)]
pub(super) struct Launcher {
    pub rank: &'static str,
    pub ranks: &'static str,
    /// How the names of the programs start that are its ranks' parents.
    pub parents: &'static [&'static str],
    /// The first of these that is set shows whether the job fits on one server.
    pub spread: &'static [Spread],
    /// Together, these tell the job from the user's others. Every rank must have the same.
    pub job: &'static [&'static str],
    /// These help to, but differ from server to server.
    pub local_job: &'static [&'static str],
    /// Where the root of a job on several servers is, unless `MASTER_ADDR` says so.
    pub root_source: Option<RootSource>,
}

#[derive(PartialEq)]
pub(super) enum RootSource {
    /// The step's first node, which need not run rank 0.
    SlurmNode,
    /// That node, or else the server of MPICH's `mpirun`, which must run some rank.
    Pmi,
    /// The server of `mpirun`, which must run some rank. PMIx knows where rank 0 is, but once it
    /// has been used in a rank's name, that rank's later `MPI_Init` can fail.
    OpenMpi,
}

/// A variable that counts the ranks on this server or the job's servers, or names rank 0's server.
#[derive(PartialEq)]
pub(super) enum Spread {
    LocalRanks(&'static str),
    Servers(&'static str),
    Master,
}

pub(super) const OPEN_MPI_LAUNCHER: &str = "OMPI_MCA_orte_hnp_uri";
/// Random bits, which Open MPI 4 gives every rank of a job.
pub(super) const OPEN_MPI_KEY: &str = "OMPI_MCA_orte_precondition_transports";
/// Not a variable, but read like one: the `host:port` of MPICH's `mpirun`.
pub(super) const MPICH_LAUNCHER: &str = "--control-port";

pub(super) const RUN_ID: &str = "TORCHELASTIC_RUN_ID";
/// How the run id starts that `hccl run` sets for PyTorch.
pub const RUN_ID_PREFIX: &str = "hccl-run-";

/// The run id, if `torchrun` or a script has set it.
pub(super) fn torchruns_id(variable: Variables<'_>) -> Option<String> {
    variable(RUN_ID).filter(|id| !id.starts_with(RUN_ID_PREFIX))
}

/// Of those that are equally near and agree, the first is used.
pub(super) const LAUNCHERS: [&Launcher; 6] = [&HCCL_RUN, &TABLE, &TORCHRUN, &OPEN_MPI, &SRUN, &PMI];

pub(super) const HCCL_RUN: Launcher =
    Launcher { rank: "HCCL_RANK", ranks: "HCCL_RANKS", job: &["HCCL_JOB"], ..TABLE };

/// A script with a rank table, which holds all but the rank.
pub(super) const TABLE: Launcher = Launcher {
    rank: "RANK_ID",
    ranks: "RANK_TABLE_FILE",
    parents: &[],
    spread: &[],
    job: &[],
    local_job: &[],
    root_source: None,
};

/// Or a script. Each agent counts only the restarts that its own ranks caused.
pub(super) const TORCHRUN: Launcher = Launcher {
    rank: "RANK",
    ranks: "WORLD_SIZE",
    parents: &[],
    spread: &[Spread::LocalRanks("LOCAL_WORLD_SIZE"), Spread::Master],
    job: &[RUN_ID],
    local_job: &["TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT"],
    root_source: None,
};

/// Its job ids can collide, but its address and its random key cannot.
const OPEN_MPI: Launcher = Launcher {
    rank: "OMPI_COMM_WORLD_RANK",
    ranks: "OMPI_COMM_WORLD_SIZE",
    parents: &["mpirun", "mpiexec", "orte", "prte"],
    spread: &[Spread::LocalRanks("OMPI_COMM_WORLD_LOCAL_SIZE"), Spread::Master],
    job: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", OPEN_MPI_LAUNCHER, OPEN_MPI_KEY],
    local_job: &["PMIX_SERVER_URI2"],
    root_source: Some(RootSource::OpenMpi),
};

/// It has a port for each 48 nodes, and for each component of a heterogeneous job.
pub(super) const SRUN: Launcher = Launcher {
    rank: "SLURM_PROCID",
    ranks: "SLURM_STEP_NUM_TASKS",
    parents: &["slurmstepd"],
    spread: &[Spread::Servers("SLURM_STEP_NUM_NODES"), Spread::Master],
    job: &["SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID"],
    local_job: &["SLURM_SRUN_COMM_PORT"],
    root_source: Some(RootSource::SlurmNode),
};

/// MPICH's and Intel's `mpirun`, and others that speak PMI.
const PMI: Launcher = Launcher {
    rank: "PMI_RANK",
    ranks: "PMI_SIZE",
    parents: &["hydra_pmi_proxy"],
    spread: &[
        Spread::LocalRanks("MPI_LOCALNRANKS"),
        Spread::Servers("SLURM_STEP_NUM_NODES"),
        Spread::Master,
    ],
    job: &["PMI_JOBID", MPICH_LAUNCHER],
    local_job: &["PMI_FD"],
    root_source: Some(RootSource::Pmi),
};

/// Variables that show a job without describing it, each with the least value that does: halves of
/// the pairs above, and those of launchers that we cannot read. A batch script has
/// `SLURM_PROCID=0`.
pub(super) const HINTS: [(&str, usize); 21] = [
    (HCCL_RUN.rank, 1),
    (HCCL_RUN.ranks, 2),
    (TABLE.rank, 1),
    ("RANK_SIZE", 2),
    ("CM_WORKER_SIZE", 2),
    (TORCHRUN.rank, 1),
    (TORCHRUN.ranks, 2),
    (OPEN_MPI.rank, 0),
    (OPEN_MPI.ranks, 2),
    (SRUN.rank, 1),
    (SRUN.ranks, 2),
    (PMI.rank, 0),
    (PMI.ranks, 2),
    // With `-pmi-port`, MPICH tells the job's size only to those who speak PMI.
    ("PMI_ID", 0),
    ("MPI_LOCALNRANKS", 2),
    ("PMIX_RANK", 0),
    ("MV2_COMM_WORLD_RANK", 0),
    ("PALS_RANKID", 0),
    ("ALPS_APP_PE", 0),
    ("FLUX_TASK_RANK", 0),
    ("JSM_NAMESPACE_RANK", 0),
];

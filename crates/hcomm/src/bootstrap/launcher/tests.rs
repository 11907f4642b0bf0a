use super::*;

const ALONE: &str = "RANK=0 WORLD_SIZE=1";
const SLURM: &str = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2";
const MPICH: &str = "PMI_RANK=2 PMI_SIZE=3";

fn read(environment: &str) -> Result<Option<Launch>, Refusal> {
    read_below(&format!("program {environment}"))
}

/// `line` has the outermost process first: each one's name, and the variables that it was given
/// besides its parent's. A `?` hides them, and a `$` makes it a prompt.
fn read_below(line: &str) -> Result<Option<Launch>, Refusal> {
    let (mut variables, mut ancestors) = (BTreeMap::<String, String>::new(), Vec::new());
    for process in line.split(" > ") {
        let words = Vec::from_iter(process.split(' '));
        let pairs = words.iter().filter_map(|pair| pair.split_once('='));
        variables.extend(pairs.map(|(name, value)| (name.into(), value.into())));
        let shown = if words.contains(&"?") { BTreeMap::new() } else { variables.clone() };
        let (program, is_prompt) = (words[0].into(), words.contains(&"$"));
        ancestors.insert(0, Ancestor { program, variables: shown, is_prompt });
    }
    Launch::read(&|name| variables.get(name).cloned(), || ancestors)
}

#[track_caller]
fn assert_place(line: &str, place: Option<(usize, usize)>) {
    let found = read_below(line).map(|launch| launch.map(|it| (it.rank, it.ranks)));
    assert_eq!(found, Ok(place), "{line}");
}

#[track_caller]
fn assert_refused(line: &str, words: &[&str]) {
    let message = read_below(line).expect_err(line).to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{line}: {message}");
}

#[test]
fn the_innermost_launcher_wins() {
    let launchers = [
        ("HCCL_RANK=0 HCCL_RANKS=5", (0, 5)),
        ("RANK=3 WORLD_SIZE=4", (3, 4)),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0", (0, 1)),
        (SLURM, (1, 2)),
        (MPICH, (2, 3)),
    ];
    for (inner, place) in launchers {
        for outer in launchers.map(|it| it.0).into_iter().filter(|&outer| outer != inner) {
            assert_place(&format!("a {outer} > b > c {inner}"), Some(place));
            assert_place(&format!("a {outer} > b ? > c {inner} > d ?"), Some(place));
        }
        assert_place(&format!("a RANK_ID=1 RANK_TABLE_FILE=none > b {inner}"), Some(place));
    }
    // Only the run id shows that these are not the outermost's.
    let torchrun = format!("a {ALONE} > b {SLURM} > c {ALONE} TORCHELASTIC_RUN_ID=7");
    assert_place(&torchrun, Some((0, 1)));
}

#[test]
fn variables_that_a_daemon_hands_on_yield_to_its_own() {
    for outer in [ALONE, MPICH, "HCCL_RANK=0 HCCL_RANKS=4 RANK=0 WORLD_SIZE=4"] {
        assert_place(&format!("slurmstepd ? > task {outer} {SLURM}"), Some((1, 2)));
    }
    assert_place(&format!("slurmstepd ? > hydra_pmi_proxy > a {SLURM} {MPICH}"), Some((2, 3)));
    assert_place(&format!("slurmstepd ? > task {SLURM} RANK=1 WORLD_SIZE=2"), Some((1, 2)));
    let one_task = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1";
    assert_place(&format!("slurmstepd ? > task {one_task} RANK=2 WORLD_SIZE=4"), Some((2, 4)));
}

#[test]
fn launchers_that_disagree_and_are_equally_near_are_named() {
    assert_refused(&format!("a {ALONE} {MPICH}"), &[ALONE, MPICH]);
    assert_refused(&format!("a {SLURM} {MPICH}"), &[SLURM, MPICH]);
    let pod = "RANK=0 WORLD_SIZE=4";
    assert_refused(&format!("slurmstepd ? > task {pod} {SLURM}"), &[pod, SLURM]);
}

#[test]
fn a_process_that_shows_a_job_is_no_job_of_one() {
    for hint in ["PMI_ID=0", "PMIX_RANK=0", "PMI_RANK=0", "SLURM_PROCID=1", "RANK_SIZE=2"] {
        let words = hint.replace('=', " is ");
        for before in ["a", "a RANK=0 WORLD_SIZE=1", "a RANK=0 WORLD_SIZE=1 > b"] {
            assert_refused(&format!("{before} {hint}"), &[&words]);
        }
        assert_place(&format!("a {hint} > b {ALONE}"), Some((0, 1)));
        assert_place(&format!("a {hint} RANK=0 WORLD_SIZE=2"), Some((0, 2)));
    }
    assert_refused("a RANK=3", &["RANK is 3"]);
    assert_refused("a WORLD_SIZE=4", &["WORLD_SIZE is 4"]);
    assert_refused(&format!("a {SLURM} > b PMI_ID=0"), &["PMI_ID is 0", "-pmi-port"]);
    // A batch script, and a program that has called `MPI_Init` without a launcher.
    assert_place("a SLURM_PROCID=0 SLURM_NTASKS=4", None);
    assert_place("a > b ? PMIX_RANK=0", None);
}

#[test]
fn what_is_typed_in_a_steps_terminal_is_not_part_of_the_step() {
    let step = format!("slurmstepd ? > bash {SLURM} PMIX_RANK=1 SLURM_PTY_PORT=1");
    assert_place(&format!("{step} $ > a"), None);
    assert_place(&format!("{step} > a"), Some((1, 2)));
    assert_place(&format!("{step} $ > a {MPICH}"), Some((2, 3)));
    assert_place(&format!("{step} $ > srun > slurmstepd ? > a SLURM_STEP_ID=1"), Some((1, 2)));
}

#[test]
fn what_differs_between_servers_is_no_part_of_a_jobs_identity() {
    let slurm = format!("{SLURM} SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=a,b");
    let torchrun = "RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=1 MASTER_ADDR=a";
    for (launcher, name, is_part) in [
        (&*slurm, "SLURM_SRUN_COMM_PORT", false),
        (&slurm, "SLURM_CLUSTER_NAME", true),
        (&slurm, "SLURM_STEP_ID", true),
        (torchrun, "TORCHELASTIC_RESTART_COUNT", false),
        (torchrun, "MASTER_PORT", true),
    ] {
        let job = |value| read(&format!("{launcher} {name}={value}")).unwrap().unwrap().job;
        assert_eq!(job(1) != job(2), is_part, "{name}");
    }
}

#[test]
fn the_run_id_of_hccl_run_is_not_taken_for_torchruns() {
    let run = |id| {
        let ours = "HCCL_RANK=0 HCCL_RANKS=4 RANK=0 WORLD_SIZE=4 LOCAL_WORLD_SIZE=4";
        format!("{ours} {RUN_ID}={RUN_ID_PREFIX}{id}")
    };
    assert_place(&format!("slurmstepd ? > task {} {SLURM}", run(1)), Some((1, 2)));
    // A script joins the ranks of one `hccl run` on each server into one job.
    let script = "RANK=4 WORLD_SIZE=8 MASTER_ADDR=a";
    let job = |id| read_below(&format!("a {} > b {script}", run(id))).unwrap().unwrap().job;
    assert_eq!(job(1), job(2));
}

#[test]
fn a_child_counts_bootstraps_although_its_parent_held_the_lock() {
    let (launch, _held) = (read(ALONE).unwrap().unwrap(), BOOTSTRAPS.lock());
    let mut status = -1;
    // SAFETY: the child only allocates, which the C library allows, and never returns from here.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(60);
            libc::_exit((launch.count_bootstrap() != 1).into());
        }
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
    }
    assert_eq!(status, 0);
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
fn each_launcher_gives_the_roots_server_and_rank() {
    let open_mpi = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=1 \
                        OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_MCA_orte_hnp_uri=7.0;tcp://a:1";
    let mpich = "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALNRANKS=1 MPI_LOCALRANKID=0";
    let slurm = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2";
    for (environment, host, is_root) in [
        ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=[2001:db8::1]".into(), Some("2001:db8::1"), false),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost".into(), None, true),
        ("RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=a".into(), None, true),
        (format!("{slurm} SLURM_STEP_NODELIST=n[03-04]"), Some("n03"), true),
        (format!("{slurm} SLURM_STEP_NODELIST=n[03-04] MASTER_ADDR=b"), Some("b"), true),
        (format!("{slurm} SLURM_STEP_NODELIST=a,b MASTER_ADDR=localhost"), Some("a"), true),
        (format!("{slurm} SLURM_STEP_NODELIST=a,b SLURMD_NODENAME=b"), Some("a"), false),
        ("PMI_RANK=1 PMI_SIZE=2 MASTER_ADDR=a".into(), Some("a"), false),
        (format!("{open_mpi} OMPI_MCA_orte_local_daemon_uri=7.0;tcp://a:1"), Some("a"), true),
        (format!("{open_mpi} OMPI_MCA_orte_local_daemon_uri=7.1;tcp://b:1"), Some("a"), false),
        (format!("{mpich} {MPICH_LAUNCHER}=127.0.0.1:1"), Some("127.0.0.1"), true),
    ] {
        let launch = read(&environment).unwrap().unwrap();
        let found = launch.root.as_ref().map(|root| &*root.hosts[0]);
        assert_eq!((found, launch.role != Role::Peer), (host, is_root), "{environment}");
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

#[test]
fn a_launchers_one_task_may_call_itself_a_job_of_one() {
    let open_mpi = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0";
    assert_place(&format!("mpirun > program {open_mpi} {ALONE}"), Some((0, 1)));
    assert_refused(&format!("other > program PMIX_RANK=0 {ALONE}"), &["PMIX_RANK"]);
}

#[test]
fn a_copy_of_a_tables_variables_does_not_hide_the_table() {
    let table = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/c/rank_table.json");
    let script = format!("script RANK_TABLE_FILE={table} RANK_ID=1");
    let own = read_below(&script).unwrap().unwrap();
    let copied = read_below(&format!("{script} > program RANK=1 WORLD_SIZE={}", own.ranks));
    assert_eq!(copied, Ok(Some(own)));
}

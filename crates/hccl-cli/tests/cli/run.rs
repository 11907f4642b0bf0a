//! `hccl run`.

use std::collections::HashSet;
use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};
use rustix::thread::{CpuSet, sched_getaffinity};
use tempfile::TempDir;

use crate::process::{Finished, HCCL, Running, command, hccl, wait_until};

fn shell_ranks(flags: &str, script: &str) -> Command {
    // The tests themselves may run under `nohup`.
    let mut run = command("env", "--default-signal=HUP");
    run.args([HCCL, "run"]).args(flags.split_whitespace()).args(["sh", "-c", script]);
    run
}

fn run(flags: &str, script: &str) -> Finished {
    Running::start(&mut shell_ranks(flags, script)).finish()
}

/// A folder in which each process of a job leaves its id, as a file's name.
struct Roll(TempDir);

impl Roll {
    /// Starts two ranks, and waits until `processes` have signed.
    fn start(processes: usize, script: &str) -> (Self, Running) {
        let roll = Self(tempfile::tempdir().unwrap());
        let job = Running::start(shell_ranks("-n 2", script).current_dir(&roll.0));
        wait_until("all have started", || roll.signed().count() == processes);
        (roll, job)
    }

    fn signed(&self) -> impl Iterator<Item = i32> {
        let files = fs::read_dir(&self.0).unwrap();
        files.filter_map(|file| file.unwrap().file_name().to_str()?.parse().ok())
    }

    /// A zombie has no working folder, and a stranger with a reused id has another.
    fn alive(&self) -> Vec<i32> {
        let folder = self.0.path().canonicalize().unwrap();
        let is_here =
            |pid: &i32| fs::read_link(format!("/proc/{pid}/cwd")).is_ok_and(|d| d == folder);
        self.signed().filter(is_here).collect()
    }
}

impl Drop for Roll {
    fn drop(&mut self) {
        for pid in self.alive().into_iter().filter_map(Pid::from_raw) {
            let _ = kill_process(pid, Signal::KILL);
        }
    }
}

#[test]
fn ranks_learn_their_places_and_their_job() {
    let places = "echo $HCCL_RANK $RANK $LOCAL_RANK $HCCL_RANKS $WORLD_SIZE $LOCAL_WORLD_SIZE";
    let job = run("-n 3", places).exited_with(0);
    assert_eq!(job.sorted_lines(), ["0 0 0 3 3 3", "1 1 1 3 3 3", "2 2 2 3 3 3"]);
    assert_eq!(job.stderr, "");

    let [first, second] = [(); 2].map(|()| run("-n 2", "echo $HCCL_JOB"));
    assert_eq!(first.sorted_lines()[0], first.sorted_lines()[1]);
    assert_ne!(first.stdout, second.stdout);
}

/// The values of the variables with these `names` on each rank, where the user has set `preset`.
fn values(flags: &str, preset: &[(&str, &str)], names: &str) -> Vec<String> {
    let mut job = shell_ranks(flags, &format!("echo ${}", names.replace(' ', " $")));
    let job = Running::start(job.env_remove("OMP_NUM_THREADS").envs(preset.to_vec())).finish();
    job.exited_with(0).sorted_lines().into_iter().map(Into::into).collect()
}

#[test]
fn ranks_get_torchruns_variables() {
    let names = "ROLE_RANK ROLE_WORLD_SIZE ROLE_NAME GROUP_RANK GROUP_WORLD_SIZE MASTER_ADDR \
        TORCHELASTIC_MAX_RESTARTS TORCHELASTIC_USE_AGENT_STORE OMP_NUM_THREADS HCCL_REPLACE_GLOO";
    let expected = [0, 1].map(|rank| format!("{rank} 2 default 0 1 127.0.0.1 3 False 1 1"));
    assert_eq!(values("-n 2 --bind --restart 3 --replace-gloo", &[], names), expected);
    assert_eq!(values("-n 1", &[], "OMP_NUM_THREADS HCCL_REPLACE_GLOO"), [""]);

    let [first, second] = [(); 2].map(|()| values("-n 2", &[], "TORCHELASTIC_RUN_ID HCCL_JOB"));
    let (id, secret) = first[0].split_once(' ').unwrap();
    assert!(first[0] == first[1] && !second[0].contains(id) && !id.contains(&secret[..16]));
}

#[test]
fn the_users_address_is_kept_but_not_an_outer_launchers() {
    let names = "MASTER_ADDR MASTER_PORT OMP_NUM_THREADS";
    let mut preset = vec![("MASTER_ADDR", "::1"), ("MASTER_PORT", "7"), ("OMP_NUM_THREADS", "5")];
    assert_eq!(values("-n 2", &preset, names), ["::1 7 5"; 2]);
    preset.push(("TORCHELASTIC_RUN_ID", "outer"));
    let inner = &values("-n 2", &preset, names)[0];
    assert!(inner.starts_with("127.0.0.1 ") && !inner.contains(" 7 ") && inner.ends_with(" 5"));
}

#[test]
fn the_port_is_free_for_a_server() {
    let (roll, _job) = Roll::start(2, "echo $MASTER_PORT > port$RANK; touch $$; exec sleep 600");
    let [first, second] = ["port0", "port1"].map(|it| fs::read_to_string(roll.0.path().join(it)));
    let port = first.unwrap();
    assert_eq!(port, second.unwrap());
    TcpListener::bind((Ipv4Addr::LOCALHOST, port.trim().parse().unwrap())).unwrap();
}

#[test]
fn flags_after_the_program_are_the_programs() {
    assert_eq!(hccl("run -n 1 echo --bind -n 2 --help").stdout, "--bind -n 2 --help\n");
}

#[test]
fn only_rank_zero_has_the_input() {
    let mut job = shell_ranks("-n 3", "echo $RANK $(readlink /proc/$$/fd/0)");
    let job = Running::start(job.stdin(File::open("/dev/zero").unwrap())).finish();
    assert_eq!(job.sorted_lines(), ["0 /dev/zero", "1 /dev/null", "2 /dev/null"]);
}

#[test]
fn bad_commands_are_explained() {
    hccl("run true").exited_with(2).said("--ranks");
    hccl("run -n 0 true").exited_with(2).said("--ranks");
    hccl("run -n 2").exited_with(2).said("PROGRAM");
    hccl("run -n 2 ./absent").exited_with(1).said("check that \"./absent\" can be run");
}

#[test]
fn a_rank_that_succeeds_early_ends_nobody() {
    assert_eq!(
        run("-n 2", "[ $RANK = 0 ] || { sleep 2; echo done; }").exited_with(0).stdout,
        "done\n"
    );
}

#[test]
fn a_failure_ends_every_process_however_stubborn() {
    let script = "trap '' TERM; setsid sleep 600 & touch $! $$
                  [ $RANK = 0 ] && wait; until [ -e go ]; do sleep 0.01; done; exit 7";
    let (roll, job) = Roll::start(4, script);
    File::create(roll.0.path().join("go")).unwrap();
    job.finish().exited_with(7).said("rank 1 exited with status 7");
    assert_eq!(roll.alive(), [0; 0]);
}

#[test]
fn a_killed_rank_is_named_with_its_signal() {
    let job = run("-n 3", "[ $RANK = 2 ] && kill -KILL $$; exec sleep 600");
    job.exited_with(128 + 9).said("rank 2 was killed by SIGKILL");
}

#[test]
fn keeping_going_forgives_killed_ranks_if_any_other_succeeds() {
    // Longer than the ranks of a job that is being ended are given.
    let outliving = "[ $RANK = 1 ] && kill -9 $$; sleep 2; echo $RANK";
    let job = run("-n 3 --keep-going", outliving).exited_with(0);
    assert_eq!(job.sorted_lines(), ["0", "2"]);
    job.said("rank 1 was killed by SIGKILL; the other ranks go on");

    run("-n 2 --keep-going", "exit $((RANK * 7))").exited_with(7).said("rank 1 exited");
    run("-n 2 --keep-going", "kill -9 $$").exited_with(128 + 9);
}

#[test]
fn a_failed_rank_is_started_again_until_its_restarts_are_used_up() {
    let folder = tempfile::tempdir().unwrap();
    let once = format!(
        "cd {:?}; [ $RANK = 1 ] && mkdir first 2> /dev/null && kill -9 $$
        [ $RANK = 1 ] && touch second; until [ -e second ]; do sleep 0.01; done; echo $RANK",
        folder.path()
    );
    let job = run("-n 2 --restart 1", &once).exited_with(0);
    assert_eq!(job.sorted_lines(), ["0", "1"]);
    job.said("rank 1 was killed by SIGKILL; starting it again (1 of 1)");

    let job =
        run("-n 2 --restart 2", "echo $RANK$TORCHELASTIC_RESTART_COUNT; exit 7").exited_with(7);
    assert_eq!(job.sorted_lines(), ["00", "01", "02", "10", "11", "12"]);
}

#[test]
fn a_signal_ends_the_job_politely() {
    for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
        let script = "trap 'echo asked; exit' TERM; sleep 600 & touch $! $$; wait";
        let (roll, job) = Roll::start(4, script);
        job.signal(signal);
        let job = job.finish().said("ending the job");
        assert_eq!(job.status.signal(), Some(signal.as_raw()));
        assert_eq!(job.stdout, "asked\nasked\n");
        assert_eq!(roll.alive(), [0; 0]);
    }
}

#[test]
fn under_nohup_a_hangup_ends_nothing() {
    let mut job = command("nohup", "");
    job.args([HCCL, "run", "-n", "1", "sh", "-c", "kill -HUP $PPID $$; sleep 0.2; echo alive"]);
    assert_eq!(Running::start(&mut job).finish().exited_with(0).stdout, "alive\n");
}

#[test]
fn ranks_die_with_their_launcher() {
    let (roll, job) = Roll::start(2, "touch $$; exec sleep 600");
    assert_eq!(roll.alive().len(), 2);
    job.signal(Signal::KILL);
    wait_until("the ranks have died", || roll.alive().is_empty());
}

#[test]
fn bound_ranks_share_out_the_allowed_cores() {
    let show = "sed -n 's/^Cpus_allowed_list:\t//p' /proc/self/status";
    let mask = sched_getaffinity(None).unwrap();
    let allowed = (0..CpuSet::MAX_CPU).filter(|&core| mask.is_set(core));
    let allowed: Vec<_> = allowed.map(|core| core.to_string()).collect();

    let job = run(&format!("--bind -n {}", 2 * allowed.len()), show).exited_with(0);
    for core in &allowed {
        assert_eq!(job.stdout.lines().filter(|line| line == core).count(), 2, "{}", job.stdout);
    }

    let last = allowed.last().unwrap();
    let mut confined = command("taskset", &format!("-c {last}"));
    confined.args([HCCL, "run", "--bind", "-n", "2", "sh", "-c", show]);
    assert_eq!(Running::start(&mut confined).finish().sorted_lines(), [last, last]);

    let unbound = run("-n 2", show).exited_with(0);
    assert_eq!(unbound.stdout.lines().collect::<HashSet<_>>().len(), 1);
}

//! Starting one rank.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, getpid, getppid, set_parent_process_death_signal};
use rustix::rand::{GetRandomFlags, getrandom};
use rustix::thread::{CpuSet, sched_setaffinity};

use super::{Arguments, cores};

pub const RANK_VARIABLE: &str = "HCCL_RANK";

pub struct Spawner<'a> {
    arguments: &'a Arguments,
    job: String,
    cores: Option<Vec<usize>>,
}

impl<'a> Spawner<'a> {
    pub fn new(arguments: &'a Arguments) -> Result<Self> {
        // The ranks make their secret from the job's name.
        let mut name = [0; 16];
        getrandom(&mut name, GetRandomFlags::empty()).context("cannot get random bytes")?;
        let job = format!("{:032x}", u128::from_ne_bytes(name));
        Ok(Self { arguments, job, cores: arguments.bind.then(cores::allowed).transpose()? })
    }

    pub fn ranks(&self) -> usize {
        self.arguments.ranks
    }

    /// Call this on the main thread: the rank is killed when the calling thread ends.
    pub fn spawn(&self, rank: usize) -> Result<Pid> {
        let (program, words) = self.arguments.program.split_first().context("name a program")?;
        let mut command = Command::new(program);
        command
            .args(words)
            .env("HCCL_JOB", &self.job)
            .envs([RANK_VARIABLE, "RANK", "LOCAL_RANK"].map(|name| (name, rank.to_string())))
            .envs(
                ["HCCL_RANKS", "WORLD_SIZE", "LOCAL_WORLD_SIZE"]
                    .map(|name| (name, self.ranks().to_string())),
            )
            .stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });

        let (launcher, core) = (getpid(), self.core_of(rank));
        let prepare = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            if getppid() != Some(launcher) {
                return Err(io::ErrorKind::Interrupted.into());
            }
            Ok(core.map_or(Ok(()), |core| sched_setaffinity(None, &core))?)
        };
        // SAFETY: `prepare` only makes system calls, so it needs no lock that the fork left held.
        unsafe { command.pre_exec(prepare) };

        let advice = || format!("cannot start rank {rank}; check that {program:?} can be run");
        Ok(Pid::from_child(&command.spawn().with_context(advice)?))
    }

    fn core_of(&self, rank: usize) -> Option<CpuSet> {
        let mut mask = CpuSet::new();
        mask.set(*self.cores.as_ref()?.iter().cycle().nth(rank)?);
        Some(mask)
    }
}

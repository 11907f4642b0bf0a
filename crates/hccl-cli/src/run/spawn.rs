//! Starting one rank.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, getpid, getppid, set_parent_process_death_signal};
use rustix::thread::{CpuSet, sched_setaffinity};

use super::variables::Variables;
use super::{Arguments, cores};

pub struct Spawner<'a> {
    arguments: &'a Arguments,
    variables: Variables,
    cores: Option<Vec<usize>>,
}

impl<'a> Spawner<'a> {
    pub fn new(arguments: &'a Arguments) -> Result<Self> {
        let variables = Variables::new(arguments)?;
        Ok(Self { arguments, variables, cores: arguments.bind.then(cores::allowed).transpose()? })
    }

    pub fn ranks(&self) -> usize {
        self.arguments.ranks
    }

    /// Call this on the main thread: the rank is killed when the calling thread ends.
    pub fn spawn(&self, rank: usize, restarts: usize) -> Result<Pid> {
        let (program, words) = self.arguments.program.split_first().context("name a program")?;
        let mut command = Command::new(program);
        command.args(words).envs(self.variables.of(rank, restarts)).stdin(if rank == 0 {
            Stdio::inherit()
        } else {
            Stdio::null()
        });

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

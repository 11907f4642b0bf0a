//! The `hccl` program, run as users run it.

mod launchers;
mod plan;
mod process;
mod run;
mod slurm;
mod test;
mod tester;

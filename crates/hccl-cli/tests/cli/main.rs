//! The `hccl` program, run as users run it.

mod cluster_launchers;
mod clusters;
mod examples;
mod launchers;
mod plan;
mod process;
mod run;
mod scale;
mod slurm;
mod status;
mod test;
mod tester;
mod topo;
mod trace;

//! The `hccl` program.

use std::env;
use std::process::ExitCode;

fn main() -> ExitCode {
    let this = env::current_exe().unwrap_or_else(|_| "hccl".into());
    let copy: Vec<_> = [this.into_os_string()].into_iter().chain(env::args_os().skip(1)).collect();
    hccl_cli::main(&copy[1..], &copy)
}

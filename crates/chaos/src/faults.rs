//! What a victim does to itself.

use std::path::Path;
use std::process::{self, Command};
use std::time::SystemTime;
use std::{fs, mem};

use hccl::Communicator;

use crate::report::{self, CHILD, STRUCK};
use crate::scenario::Fault;

pub fn note_time(folder: &Path) {
    report::post(folder, STRUCK, &SystemTime::now());
}

/// For the faults that come at any point of a call. Call it on a thread of its own.
pub fn strike(fault: &Fault, world: &Communicator, folder: &Path) {
    if let Fault::Kill { leaves_child: true } = fault {
        report::post(folder, CHILD, &fork_an_idler());
    }
    note_time(folder);
    match fault {
        Fault::Kill { .. } => signal(process::id(), libc::SIGKILL),
        Fault::Freeze => signal(process::id(), libc::SIGSTOP),
        Fault::Exit => process::exit(0),
        Fault::Abort => world.abort(),
        Fault::Reset => reset_connections(),
        Fault::Cut => {
            let cut = Command::new("ip").args(["link", "set", "eth0", "down"]).status();
            assert!(cut.unwrap().success());
        }
        _ => unreachable!("{fault:?} comes between calls"),
    }
}

pub fn signal(process: u32, signal: i32) {
    // SAFETY: the call touches no memory.
    unsafe { libc::kill(process as i32, signal) };
}

/// Ends this rank if the supervisor is killed.
pub fn die_with_parent() {
    // SAFETY: the call touches no memory.
    unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
}

fn fork_an_idler() -> u32 {
    // SAFETY: the child makes only system calls.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::sleep(3 * crate::supervise::DEADLINE.as_secs() as u32);
            libc::_exit(0);
        }
        child.try_into().expect("fork fails")
    }
}

/// Connecting a TCP socket to no address resets it, as a firewall would, and leaves it open.
fn reset_connections() {
    let names = fs::read_dir("/proc/self/fd").unwrap().flatten().map(|file| file.file_name());
    for socket in names.filter_map(|name| name.to_str()?.parse().ok()).collect::<Vec<i32>>() {
        // SAFETY: zeroes are the address of no family, and the calls are given its true size.
        unsafe {
            let [mut peer, nowhere] = [mem::zeroed::<libc::sockaddr>(); 2];
            let mut len = size_of_val(&peer) as libc::socklen_t;
            if libc::getpeername(socket, &mut peer, &mut len) == 0
                && i32::from(peer.sa_family) != libc::AF_UNIX
            {
                libc::connect(socket, &nowhere, size_of_val(&nowhere) as libc::socklen_t);
            }
        }
    }
}

//! What a victim does to itself.

use std::ops::Range;
use std::path::Path;
use std::time::{Duration, SystemTime};
use std::{process, thread};

use fastrand::Rng;
use hccl::Communicator;
use test_servers::faults::{Connection, Nic};

use crate::report::{self, CHILD, OVER, STRUCK};
use crate::scenario::{Fault, Scenario};

pub fn note_time(folder: &Path) {
    report::post(folder, STRUCK, &SystemTime::now());
}

/// For the faults that come at any point of a call. Call it on a thread of its own.
pub fn strike(scenario: &Scenario, world: &Communicator, folder: &Path) {
    let Scenario { fault, networks, fails_silently, seed, .. } = scenario;
    let fail = |networks: Range<u8>, length: Option<Duration>| {
        let set = |is_broken: bool| match fails_silently {
            true => networks.clone().for_each(|network| Nic(network).set_cut(is_broken)),
            false => networks.clone().for_each(|network| Nic(network).set_up(!is_broken)),
        };
        set(true);
        if let Some(length) = length {
            thread::sleep(length);
            set(false);
        }
    };
    if let Fault::Kill { leaves_child: true } = fault {
        report::post(folder, CHILD, &fork_an_idler());
    }
    note_time(folder);
    match fault {
        Fault::Kill { .. } => signal(process::id(), libc::SIGKILL),
        Fault::Freeze => signal(process::id(), libc::SIGSTOP),
        Fault::Exit => process::exit(0),
        Fault::Abort => world.abort(),
        Fault::Cut | Fault::LastingCut => fail(0..*networks, None),
        Fault::Outage(length) => fail(0..*networks, Some(*length)),
        Fault::NicFailure(network, length) => fail(*network..network + 1, *length),
        Fault::Resets(pauses) => {
            let mut random = Rng::with_seed(*seed);
            for &pause in pauses {
                thread::sleep(pause);
                Connection::all().iter().filter(|_| random.u8(..3) > 0).for_each(Connection::reset);
            }
        }
        // A connection that has yet to open is dialled again even so.
        Fault::FinalReset => {
            while world.check().is_ok() {
                Connection::all().iter().for_each(Connection::reset);
                thread::sleep(Duration::from_secs(5));
            }
        }
        _ => unreachable!("{fault:?} comes between calls"),
    }
    report::post(folder, OVER, &());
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

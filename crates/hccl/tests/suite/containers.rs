//! Tight quarters: small mounts, forbidden calls, low limits, signals and sudden ends.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use std::{env, iter, thread};

use hccl::ErrorKind::{OutOfMemory, PeerLost, System};
use hccl::Reduction::Sum;
use hccl::{Buffer, Communicator, Config, Stream};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::failures::assert_works;
use crate::harness::{Child, Job, Spawn, assert_error, eventually, machine};
use crate::short_calls::repeat_copies_of_plain_memory;
use crate::streams::{assert_filled, filled};

fn move_much_data(world: &Communicator) {
    assert_works(world);
    let (mut plain, buffer) = (vec![1_u32; 4 << 20], filled(1, 4 << 20));
    world.all_reduce(&mut plain, Sum).unwrap();
    world.all_reduce(&mut buffer.write().unwrap(), Sum).unwrap();
    assert!(plain.iter().all(|&sum| sum == world.size() as u32));
    assert_filled(&buffer, world.size() as u32);
}

/// So its size cannot affect the speed, and nothing can be left there.
#[test]
fn a_dev_shm_of_1_mib_is_not_even_touched() {
    let job = Job::on_servers(&[0, 0, 0]);
    job.after(|servers| drop(servers.run(0, "mount -t tmpfs -o size=1m,ro none /dev/shm"))).run(
        |rank| {
            let world = rank.join();
            assert_eq!(world.servers(), [0; 3]);
            move_much_data(&world);
        },
    );
}

#[test]
fn under_a_filter_no_rank_reaches_into_another_process() {
    Job::processes(3).run(|rank| {
        let calls = [
            libc::SYS_process_vm_readv,
            libc::SYS_process_vm_writev,
            libc::SYS_pidfd_getfd,
            libc::SYS_ptrace,
        ];
        let (rules, arch) = (calls.map(|call| (call, vec![])).into(), env::consts::ARCH.try_into());
        let (allow, kill) = (SeccompAction::Allow, SeccompAction::KillProcess);
        let filter = SeccompFilter::new(rules, allow, kill, arch.unwrap()).unwrap();
        seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter).unwrap()).unwrap();
        let world = rank.join();
        move_much_data(&world);
        repeat_copies_of_plain_memory(&world, &[1 << 20]);
    });
}

/// The kernel frees memory that has no name with its last user.
#[test]
fn all_that_a_rank_holds_is_nameless_and_a_killed_one_is_let_go() {
    let shared_files = || -> BTreeSet<String> {
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let shared = maps.lines().map(|line| Vec::from_iter(line.split_whitespace()));
        shared.filter(|fields| fields[1].ends_with('s')).map(|it| it[4..].join(" ")).collect()
    };
    let open_files = || -> BTreeSet<String> {
        let links = fs::read_dir("/proc/self/fd").unwrap().flatten();
        let paths = links.filter_map(|link| fs::read_link(link.path()).ok());
        paths.map(|path| path.display().to_string()).collect()
    };
    Job::processes(3).losing(0).run(move |rank| {
        drop(filled(0, 1));
        let (own_heap, inherited) = (shared_files(), open_files());
        let world = rank.join();
        move_much_data(&world);
        for file in shared_files().iter().chain(open_files().difference(&inherited)) {
            let is_nameless =
                ["memfd:", "socket:", "anon_inode:"].iter().any(|it| file.contains(it));
            assert!(is_nameless, "{file}");
        }
        rank.meet();
        match rank.index {
            0 => rank.hang(),
            1 => rank.kill(0),
            _ => {}
        }
        assert_error(world.barrier(), PeerLost, &["rank 0"]);
        drop(world);
        eventually("the others' memory to be unmapped", || shared_files() == own_heap);
    });
}

#[test]
fn signals_and_a_fatal_sigpipe_change_nothing() {
    static CAUGHT: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn count(_: i32) {
        CAUGHT.fetch_add(1, Relaxed);
    }
    fn interrupt_every_thread() {
        for task in fs::read_dir("/proc/self/task").unwrap().flatten() {
            let id: i32 = task.file_name().to_str().unwrap().parse().unwrap();
            // SAFETY: the call touches no memory, and reaches only this process.
            unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), id, libc::SIGUSR1) };
        }
    }
    Job::processes(3).losing(2).run(|rank| {
        // SAFETY: zeroes are a valid `sigaction`, without SA_RESTART. The handler only counts.
        unsafe {
            let sa_sigaction = count as extern "C" fn(i32) as usize;
            let action = libc::sigaction { sa_sigaction, ..std::mem::zeroed() };
            assert_eq!(libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut()), 0);
            libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        }
        thread::spawn(|| {
            loop {
                interrupt_every_thread();
                thread::sleep(Duration::from_micros(500));
            }
        });
        let world = rank.join();
        move_much_data(&world);
        rank.meet();
        match rank.index {
            2 => rank.hang(),
            0 => rank.kill(2),
            _ => {}
        }
        // It writes to sockets that are being closed.
        let sent = (0..).try_for_each(|_| world.send(&[0_u8; 50_000], 2));
        assert_eq!(assert_error(sent, PeerLost, &[]).ranks(), [2]);
        assert!(CAUGHT.load(Relaxed) > 0);
    });
}

#[test]
fn exiting_with_everything_open_is_clean() {
    Job::processes(1).run(|rank| {
        let exit_in_mid_call = || {
            let mut worlds = Communicator::for_threads(2, &Config::new()).unwrap();
            let (streams, other) = ([Stream::new(), Stream::new()], worlds.pop().unwrap());
            let buffers = [filled(1, 2 << 20), filled(1, 2 << 20)];
            for _ in 0..20 {
                worlds[0].all_reduce(streams[0].with(&buffers[0]), Sum).unwrap();
                other.all_reduce(streams[1].with(&buffers[1]), Sum).unwrap();
            }
            std::process::exit(0)
        };
        (0..20).for_each(|_| Child::start(Spawn::Fork, exit_in_mid_call).succeeds());
        assert_eq!(rank.log(), "");
    });
}

#[test]
fn running_out_of_descriptors_says_so_whenever_it_happens() {
    Job::processes(2).run(|rank| {
        let config = Config::new().connect_timeout(Duration::from_secs(2));
        for spare in 0.. {
            let root = rank.root_info();
            rank.meet();
            let (mut hoard, before) = (Vec::new(), machine::limit(libc::RLIMIT_NOFILE, 200));
            if rank.index == 1 {
                hoard.extend(iter::from_fn(|| File::open("/dev/null").ok()));
                hoard.truncate(hoard.len() - spare);
            }
            let world = Communicator::with_config(&root, rank.index, 2, &config);
            let result = world.and_then(|world| world.barrier().and_then(|()| world.barrier()));
            machine::limit(libc::RLIMIT_NOFILE, before);
            match (rank.index, result) {
                (_, Ok(())) => return assert!(spare > 0),
                (0, Err(error)) => assert_eq!(error.ranks(), [1], "{error}"),
                (_, failure) => drop(assert_error(failure, System, &["ulimit -n"])),
            }
        }
    });
}

#[test]
fn pending_root_infos_outlast_a_lack_of_descriptors() {
    Job::processes(2).run(|rank| {
        let roots = [rank.root_info(), rank.root_info()];
        // A folder, since making one takes no descriptor.
        let sign = Path::new(&rank.job_name()).join("full");
        if rank.index == 0 {
            let before = machine::limit(libc::RLIMIT_NOFILE, 3);
            fs::create_dir(sign).unwrap();
            // Most likely the other has called by then, though it need not have.
            thread::sleep(Duration::from_millis(300));
            machine::limit(libc::RLIMIT_NOFILE, before);
        } else {
            eventually("the root to run out", || sign.exists());
        }
        for root in &roots {
            assert_works(&Communicator::new(root, rank.index, 2).unwrap());
        }
    });
}

#[test]
fn running_out_of_memory_says_so_and_spoils_nothing() {
    Job::processes(2).run(|rank| {
        machine::limit(libc::RLIMIT_AS, 4 << 30);
        let world = rank.join();
        assert_error(Buffer::<u8>::zeroed(2 << 30), OutOfMemory, &["2147483648 bytes"]);
        assert_works(&world);
    });
}

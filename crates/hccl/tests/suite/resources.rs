//! What a rank costs in memory, processor time and handles.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, thread};

use hccl::ErrorKind::OutOfMemory;
use hccl::Reduction::Sum;
use hccl::{Buffer, Communicator, Config, RootInfo, Stream};

use crate::allocations::allocated_by;
use crate::harness::{Child, Job, Rank, Spawn, assert_error, eventually, machine};
use crate::streams::{assert_filled, filled};

const RANKS: usize = 8;
const MIB: f64 = (1 << 20) as f64;

/// Shows the worst rank's figure, and checks it.
fn assert_under(limit: f64, unit: &str, what: &str, reports: &[String]) {
    let figures = reports.iter().map(|report| report.parse().unwrap());
    let worst = figures.reduce(f64::max).unwrap();
    machine::show(format!("{what}: {worst:.3} {unit} on the worst of {} ranks", reports.len()));
    assert!(worst < limit, "{what}: {reports:?} {unit}");
}

/// Taken while all ranks stand still, since mapping a page changes its other users' shares.
fn settled_footprint(rank: &Rank) -> f64 {
    rank.meet();
    let bytes = machine::footprint();
    rank.meet();
    bytes as f64 / MIB
}

fn make_small_calls(world: &Communicator) {
    // Enough rounds to touch every cell of every link.
    for len in [8, 128, 1024].into_iter().cycle().take(60) {
        let mut data = vec![1_u32; len];
        world.all_reduce(&mut data, Sum).unwrap();
        world.all_to_all(&mut data).unwrap();
        world.broadcast(&mut data, len % 7).unwrap();
        assert_eq!(data[0], world.size() as u32);
    }
}

#[test]
fn a_communicator_that_has_only_done_small_calls_takes_under_2_mib() {
    let reports = Job::processes(RANKS).run(|rank| {
        let (mut worlds, mut before, mut most) = (Vec::new(), settled_footprint(rank), 0.0);
        for _ in 0..4 {
            worlds.push(rank.join());
            make_small_calls(worlds.last().unwrap());
            let after = settled_footprint(rank);
            (before, most) = (after, f64::max(most, after - before));
        }
        rank.report(most);
    });
    assert_under(2.0, "MiB", "a communicator after small calls", &reports);
}

fn measure_a_1_gib_all_reduce(shareable: bool, what: &str) {
    const LEN: usize = 1 << 28;
    let Some(_turn) = machine::reserve(RANKS << 30) else { return };
    let reports = Job::processes(RANKS).run(move |rank| {
        let world = rank.join();
        let lengths = if shareable { (0, LEN) } else { (LEN, 0) };
        let (mut plain, buffer) = (vec![0_u32; lengths.0], Buffer::zeroed(lengths.1).unwrap());
        let mut guard = buffer.write().unwrap();
        let data = if shareable { &mut guard[..] } else { &mut plain[..] };
        data.fill(1 + rank.index as u32);
        make_small_calls(&world);

        // Ranks read equal parts of one another's buffers, so each one's share of them stays 1 GiB.
        let before = settled_footprint(rank);
        // Counted even if freed again, which the footprint would miss.
        let heap = allocated_by(|| world.all_reduce(&mut *data, Sum).unwrap());
        rank.report(settled_footprint(rank) - before + heap as f64 / MIB);
        assert!(data.chunks(1024).all(|chunk| chunk == [36; 1024]));
    });
    assert_under(32.0, "MiB", what, &reports);
}

#[test]
fn a_1_gib_all_reduce_of_plain_memory_takes_under_32_mib_more() {
    measure_a_1_gib_all_reduce(false, "a 1 GiB AllReduce of plain memory");
}

#[test]
fn a_1_gib_all_reduce_of_a_buffer_takes_under_32_mib_more() {
    measure_a_1_gib_all_reduce(true, "a 1 GiB AllReduce of a Buffer");
}

#[test]
fn a_rank_that_waits_10_s_uses_under_a_fifth_of_a_second() {
    let reports = Job::processes(RANKS).run(|rank| {
        let (world, stream, buffer) = (rank.join(), Stream::new(), filled(1, 1 << 20));
        world.barrier().unwrap();
        let (before, nap) = (machine::cpu_time(), || thread::sleep(Duration::from_secs(10)));
        if rank.index == 0 {
            nap();
        }
        match rank.index % 2 {
            0 => world.all_reduce(&mut buffer.write().unwrap(), Sum).unwrap(),
            _ => world.all_reduce(stream.with(&buffer), Sum).unwrap(),
        }
        // This one leaves the waiting to its progress thread.
        if rank.index == 1 {
            nap();
        }
        stream.synchronize().unwrap();
        rank.report((machine::cpu_time() - before).as_secs_f64());
        assert_filled(&buffer, RANKS as u32);
    });
    assert_under(0.2, "s of CPU", "a wait of 10 s", &reports);
}

/// Descriptors, threads, mappings of shared memory, and all mappings.
fn handles() -> [usize; 4] {
    let entries = |path| fs::read_dir(path).unwrap().count();
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let shared = maps.matches("memfd:").count();
    [entries("/proc/self/fd"), entries("/proc/self/task"), shared, maps.lines().count()]
}

#[test]
fn descriptors_threads_and_mappings_are_all_given_back() {
    const ROUNDS: usize = 60;
    Job::processes(RANKS).run(|rank| {
        // The process's heap of shareable memory is made once, and stays.
        drop(filled(0, 1));
        let before = handles();
        for round in 0..ROUNDS {
            let (world, stream, buffer) = (rank.join(), Stream::new(), filled(1, 80_000));
            let subset = world.subset(&Vec::from_iter(0..RANKS), &Config::new()).unwrap();
            subset.all_reduce(stream.with(&buffer), Sum).unwrap();
            assert_filled(&buffer, RANKS as u32);
            if round % 2 == 0 {
                // A call that never finishes must not keep anything alive either.
                world.recv(stream.with(&buffer), rank.index).ok();
                world.abort();
            }
        }
        // The root's thread ends in its own time.
        eventually(&format!("{before:?} again"), || handles()[..3] == before[..3]);
        // The C library keeps some thread stacks and arenas, but not one for each round.
        assert!(handles()[3] < before[3] + ROUNDS / 2, "{before:?} became {:?}", handles());
    });
}

#[test]
fn unused_root_infos_share_a_thread_and_two_descriptors() {
    Job::processes(1).run(|_| {
        let make = |count| Vec::from_iter((0..count).map(|_| RootInfo::new().unwrap().to_bytes()));
        let (before, mut roots) = (handles(), Vec::new());
        for count in [100, 900] {
            roots.extend(make(count));
            assert_eq!(handles()[..2], [before[0] + 2, before[1] + 1]);
        }
        // Two bootstraps at once, each of which waits while the other is served.
        let roots = [roots[0], roots[999]].map(|bytes| RootInfo::from_bytes(&bytes).unwrap());
        let joining = [(0, 0), (1, 0), (1, 1), (0, 1)]
            .map(|(root, rank)| hccl::Joining::start(&roots[root], rank, 2, &Config::new()));
        assert_eq!(joining.map(|it| it.unwrap().wait().unwrap().rank()), [0, 0, 1, 1]);
        let used = Communicator::new(&roots[0], 0, 1);
        assert_error(used, hccl::ErrorKind::InvalidArgument, &["used up"]);
    });
}

#[test]
fn unused_root_infos_expire_and_leave_nothing() {
    Job::processes(1).run(|_| {
        let (before, brief) = (handles(), Config::new().connect_timeout(Duration::from_millis(50)));
        let roots = [(); 3].map(|()| RootInfo::with_config(&brief).unwrap());
        eventually("the root's thread to end", || handles()[..2] == before[..2]);
        let expired = Communicator::new(&roots[1], 0, 1);
        assert_error(expired, hccl::ErrorKind::InvalidArgument, &["expired"]);
    });
}

#[test]
fn a_root_info_expires_before_an_older_one_that_lasts_longer() {
    Job::processes(1).run(|_| {
        let (lasting, timeout) = (RootInfo::new().unwrap(), Duration::from_millis(20));
        thread::sleep(timeout);
        let brief = RootInfo::with_config(&Config::new().connect_timeout(timeout)).unwrap();
        thread::sleep(timeout);
        let expired = Communicator::new(&brief, 0, 1);
        assert_error(expired, hccl::ErrorKind::InvalidArgument, &["expired"]);
        Communicator::new(&lasting, 0, 1).unwrap();
    });
}

#[test]
fn subsets_streams_and_buffers_give_their_memory_back() {
    let reports = Job::processes(2).run(|rank| {
        let world = rank.join();
        let round = |_| {
            let subset = world.subset(&[0, 1], &Config::new()).unwrap();
            let (stream, buffer) = (Stream::new(), filled(1, 10_000));
            subset.all_reduce(stream.with(&buffer), Sum).unwrap();
        };
        (0..100).for_each(round);
        let before = settled_footprint(rank);
        (0..2000).for_each(round);
        rank.report(settled_footprint(rank) - before);
    });
    assert_under(1.0, "MiB", "2,000 subsets, streams and buffers, all dropped", &reports);
}

fn mebibytes(field: &str) -> usize {
    machine::size("/proc/self/smaps_rollup", field) >> 20
}

#[test]
fn a_large_buffer_takes_memory_and_huge_pages_only_where_it_is_used() {
    let policy = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/shmem_enabled");
    if policy
        .is_ok_and(|it| ["[always]", "[within_size]", "[force]"].iter().any(|on| it.contains(on)))
    {
        return test_skip::skip_on_this_machine("this machine gives all shared memory huge pages");
    }
    let reports = Job::processes(1).run(|rank| {
        let (world, buffer) = (rank.join(), Buffer::<u8>::zeroed(1 << 30).unwrap());
        let (mut bytes, before) = (buffer.write().unwrap(), mebibytes("Pss_Shmem"));
        assert!(before < 4, "{before} MiB");
        for chunk in bytes.chunks_mut(64 << 20) {
            world.all_reduce(&mut chunk[..32 << 10], Sum).unwrap();
        }
        assert!(mebibytes("Pss_Shmem") < before + 2);

        // The kernel may have no huge pages to give, which `from_slice` shows.
        if (filled(1, 1 << 19), mebibytes("ShmemPmdMapped")).1 == 0 {
            return rank.report("the kernel gives shared memory no huge pages");
        }
        // Two pages that one call covers, and one that is full though the call is short.
        bytes[2 << 20..8 << 20].fill(1);
        world.all_reduce(&mut bytes[2 << 20..6 << 20], Sum).unwrap();
        world.all_reduce(&mut bytes[6 << 20..][..32 << 10], Sum).unwrap();
        assert!(bytes[2 << 20..8 << 20].iter().all(|&byte| byte == 1));
        assert_eq!(mebibytes("ShmemPmdMapped"), 6);
    });
    reports.iter().filter(|report| !report.is_empty()).for_each(test_skip::skip_on_this_machine);
}

/// A cgroup below this process's own, whose limits thus still hold.
struct Cgroup(PathBuf);

impl Cgroup {
    fn with_limit(bytes: usize) -> Option<Self> {
        let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
        let own = |key| memberships.lines().find_map(|line| Some(line.split_once(key)?.1));
        let (parent, limit, no_swap) = match own(":memory:/") {
            Some(path) => (format!("memory/{path}"), "memory.limit_in_bytes", "memory.swappiness"),
            None => (own("0::/")?.to_owned(), "memory.max", "memory.swap.max"),
        };
        let name = format!("hccl-test-{}", std::process::id());
        let cgroup = Self(Path::new("/sys/fs/cgroup").join(parent).join(name));
        fs::create_dir(&cgroup.0).ok()?;
        cgroup.set(limit, bytes)?;
        cgroup.set(no_swap, 0).map(|()| cgroup)
    }

    fn set(&self, file: &str, value: usize) -> Option<()> {
        let path = self.0.join(file);
        path.exists().then(|| fs::write(path, value.to_string()).ok())?
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}

#[test]
fn what_a_cgroup_cannot_supply_is_refused_and_kills_nobody() {
    let zeroed = |bytes| Buffer::<u8>::zeroed(bytes);
    let reports = Job::processes(1).run(move |rank| {
        let Some(cgroup) = Cgroup::with_limit(128 << 20) else {
            return rank.report("cannot make a cgroup with a memory limit");
        };
        let within_the_limit = || {
            cgroup.set("cgroup.procs", 0).unwrap();
            assert_error(zeroed(129 << 20), OutOfMemory, &["135266304 bytes", "container's limit"]);
            // Memory counts before it is touched, and not again afterwards.
            let large = zeroed(80 << 20).unwrap();
            assert_error(zeroed(64 << 20), OutOfMemory, &["cgroup"]);
            large.write().unwrap().fill(1);
            zeroed(32 << 20).unwrap();
            let read = || drop(assert_error(large.read(), OutOfMemory, &["could not be copied"]));
            Child::start(Spawn::Fork, read).succeeds();
            drop(large);
            let plain = std::hint::black_box(vec![1_u8; 64 << 20]);
            let small = Vec::from_iter((0..2000).map_while(|_| zeroed(64 << 10).ok()));
            assert!((700..1024).contains(&small.len()), "{} beside {}", small.len(), plain.len());
        };
        Child::start(Spawn::Fork, within_the_limit).succeeds();
    });
    reports.iter().filter(|report| !report.is_empty()).for_each(test_skip::skip_on_this_machine);
}

#[test]
fn the_kernels_cache_of_file_names_does_not_count_against_a_cgroup() {
    let reports = Job::processes(1).run(|rank| {
        let Some(cgroup) = Cgroup::with_limit(32 << 20) else {
            return rank.report("cannot make a cgroup with a memory limit");
        };
        // On a disk, where a name that is not found is cached too. This makes about 20 MiB.
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(cgroup.0.file_name().unwrap());
        fs::create_dir(&folder).unwrap();
        let within_the_limit = || {
            cgroup.set("cgroup.procs", 0).unwrap();
            assert!((0..50_000).all(|name| !folder.join(format!("{name:0200}")).exists()));
            Buffer::<u8>::zeroed(20 << 20).unwrap();
        };
        let status = Child::start(Spawn::Fork, within_the_limit).wait();
        fs::remove_dir(&folder).unwrap();
        assert_eq!(status, 0);
    });
    reports.iter().filter(|report| !report.is_empty()).for_each(test_skip::skip_on_this_machine);
}

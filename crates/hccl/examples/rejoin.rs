//! Times how soon 8 ranks on 2 servers go on after a kill and take the replacement back, and shows
//! what 1,000 rounds of that leave behind. The servers are network namespaces. An argument gives
//! another number of rounds.

use std::io::{BufRead, BufReader, Lines, PipeReader, PipeWriter};
use std::process::{Child, Command};
use std::time::Duration;
use std::{env, fs, io, thread};

use hccl::{Communicator, Config, Reduction};
use hcomm::sys::machine::now;
use test_servers::Servers;

const RANKS: usize = 8;

fn main() -> hccl::Result<()> {
    if env::var_os("RANK").is_some() {
        return play();
    }
    let rounds = env::args().nth(1).map_or(1000, |it| it.parse().expect("a number of rounds"));
    let servers = Servers::make(2).expect("user namespaces and iproute2");

    let mut job = Job::start(&servers);
    let times = Vec::from_iter((0..10 * RANKS).map(|round| job.replace(round % RANKS)));
    show("each rank in turn, the keeper of the waiting list too", &times);
    drop(job);

    let (mut job, mut times, mut held) = (Job::start(&servers), Vec::new(), Vec::new());
    for round in 1..=rounds {
        times.push(job.replace(1 + round % (RANKS - 2)));
        if [10, rounds / 2, rounds].contains(&round) {
            // The threads that look up names end within this.
            thread::sleep(Duration::from_secs(1));
            held.extend([0, RANKS - 1].map(|rank| (rank, round, job.held_by(rank))));
        }
    }
    show("all but the first and the last", &times);
    held.sort();
    for (rank, round, held) in held {
        println!("rank {rank} after {round} rounds: {held}");
    }
    Ok(())
}

/// Prints a line as each communicator's first AllReduce ends: its rank, the bytes that it has
/// allocated, when it asked to join if it has just done so, and the time.
fn play() -> hccl::Result<()> {
    // SAFETY: the call touches no memory. It ends this rank even if the benchmark is killed.
    unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
    let mut asked = now();
    let mut world = Communicator::join(&Config::new())?;
    loop {
        let mut work = || -> hccl::Result<Communicator> {
            let mut data = [0.0_f32; 256];
            world.all_reduce(&mut data, Reduction::Sum)?;
            let [asked, now] = [std::mem::take(&mut asked), now()].map(|it| it.as_micros());
            // SAFETY: the call only reads the allocator's own state, under its locks.
            let heap = unsafe { libc::mallinfo() };
            println!("{} {} {asked} {now}", world.rank(), heap.uordblks + heap.hblkhd);
            loop {
                data[0] = world.waiting() as f32;
                world.all_reduce(&mut data, Reduction::Sum)?;
                if data[0] > 0.0
                    && let Some(grown) = world.grow()?
                {
                    return Ok(grown);
                }
            }
        };
        world = work().or_else(|_| world.shrink(&world.lost_ranks()))?;
    }
}

struct Job<'a> {
    servers: &'a Servers,
    ranks: Vec<Child>,
    allocated: [u64; RANKS],
    pipe: PipeWriter,
    lines: Lines<BufReader<PipeReader>>,
}

impl<'a> Job<'a> {
    fn start(servers: &'a Servers) -> Self {
        let (reader, pipe) = io::pipe().unwrap();
        let mut job = Self {
            servers,
            ranks: Vec::new(),
            allocated: [0; RANKS],
            pipe,
            lines: BufReader::new(reader).lines(),
        };
        job.ranks = (0..RANKS).map(|rank| job.spawn(rank)).collect();
        job.latest_of(RANKS);
        job
    }

    fn spawn(&self, rank: usize) -> Child {
        let mut command = Command::new("/proc/self/exe");
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", RANKS.to_string());
        command.env("MASTER_ADDR", "server0").stdout(self.pipe.try_clone().unwrap());
        self.servers.place(2 * rank / RANKS, &mut command).spawn().unwrap()
    }

    /// The latest of each of the two times on the next lines.
    fn latest_of(&mut self, lines: usize) -> [Duration; 2] {
        let mut latest = [Duration::ZERO; 2];
        for line in self.lines.by_ref().take(lines) {
            let numbers =
                Vec::from_iter(line.unwrap().split(' ').map(|it| it.parse::<u64>().unwrap()));
            self.allocated[numbers[0] as usize] = numbers[1];
            for (latest, &time) in latest.iter_mut().zip(&numbers[2..]) {
                *latest = Duration::from_micros(time).max(*latest);
            }
        }
        latest
    }

    /// From the kill and from the request, until the last rank has finished an AllReduce.
    fn replace(&mut self, rank: usize) -> [Duration; 2] {
        let killed = now();
        self.ranks[rank].kill().unwrap();
        let [_, recovered] = self.latest_of(RANKS - 1);
        self.ranks[rank].wait().unwrap();
        self.ranks[rank] = self.spawn(rank);
        let [asked, admitted] = self.latest_of(RANKS);
        [recovered - killed, admitted - asked]
    }

    fn held_by(&self, rank: usize) -> String {
        let path = |name| format!("/proc/{}/{name}", self.ranks[rank].id());
        let [threads, files] = ["task", "fd"].map(|it| fs::read_dir(path(it)).unwrap().count());
        let status = fs::read_to_string(path("status")).unwrap();
        let [private, shared] = ["RssAnon:", "RssShmem:"]
            .map(|field| status.lines().find_map(|line| line.strip_prefix(field)).unwrap().trim());
        format!(
            "{} kB allocated; {private} private and {shared} shared are resident; \
             {threads} threads, {files} descriptors",
            self.allocated[rank] >> 10
        )
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        self.ranks.iter_mut().for_each(|rank| drop(rank.kill()));
        self.ranks.iter_mut().for_each(|rank| drop(rank.wait()));
    }
}

fn show(victims: &str, times: &[[Duration; 2]]) {
    println!("{} rounds of killing {victims}", times.len());
    for (index, name) in ["kill to next AllReduce", "request to first AllReduce"].iter().enumerate()
    {
        let mut times = Vec::from_iter(times.iter().map(|it| it[index]));
        times.sort();
        let [median, most, worst] = [50, 99, 100].map(|it| times[(times.len() - 1) * it / 100]);
        println!("  {name}: median {median:.1?}, 99th percentile {most:.1?}, worst {worst:.1?}");
    }
}

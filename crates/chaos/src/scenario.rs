//! What a seed stands for.

use std::time::Duration;

use fastrand::Rng;
use hccl::Algorithm;

use crate::steps::{Op, Step};

/// For the faults that only a timeout reveals. The rest get none, so that it cannot hide a hang.
pub const TIMEOUT: Duration = Duration::from_secs(4);
pub const STALL_WARNING: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub struct Scenario {
    pub seed: u64,
    pub size: usize,
    pub links: Links,
    pub algorithm: Option<Algorithm>,
    pub steps: Vec<Step>,
    pub fault: Fault,
    pub victim: usize,
    /// The fault comes with this step, or this long after it has begun.
    pub moment: (usize, Duration),
    /// Whether the survivors shrink. Otherwise each exits at its first error.
    pub regroups: bool,
}

#[derive(Debug, PartialEq)]
pub enum Links {
    SharedMemory,
    Loopback,
    /// Each rank's server.
    Servers(Vec<usize>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Fault {
    None,
    Kill {
        leaves_child: bool,
    },
    Exit,
    Abort,
    Freeze,
    Cut,
    Reset,
    Late,
    /// What the victim does in place of the step.
    Mismatch(Step),
    /// Each of these receives from the next.
    Cycle(Vec<usize>),
    /// The victim uses two communicators in the opposite order from the rest.
    Crossed {
        shares_links: bool,
    },
    Absent,
    /// The victim joins under this number.
    Twice(usize),
    BadSetting,
}

impl Fault {
    pub fn name(&self) -> String {
        format!("{self:?}").chars().take_while(char::is_ascii_alphabetic).collect()
    }

    pub fn needs_timeout(&self) -> bool {
        matches!(self, Self::Freeze | Self::Cut | Self::Cycle(_) | Self::Crossed { .. })
    }

    pub fn loses_victim(&self) -> bool {
        matches!(self, Self::Kill { .. } | Self::Exit | Self::Freeze | Self::Cut)
    }
}

impl Scenario {
    pub fn new(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let size = random.usize(2..=8);
        let victim = if random.u8(..4) == 0 { 0 } else { random.usize(..size) };
        let other = (victim + random.usize(1..size)) % size;
        let mut steps: Vec<_> =
            (0..random.usize(2..8)).map(|_| Step::random(random, size)).collect();
        let moment = (random.usize(..steps.len()), Duration::from_micros(random.u64(..3000)));
        // So that no rank can get far ahead of the victim.
        steps.push(Step { op: Op::AllReduce, ..Step::random(random, size) });

        // In turn, so that even a few runs have them all.
        let fault = match seed % 17 {
            0 => Fault::None,
            1..=3 => Fault::Kill { leaves_child: seed % 17 == 3 },
            4 => Fault::Exit,
            5 => Fault::Abort,
            6 => Fault::Freeze,
            7 => Fault::Cut,
            8 => Fault::Reset,
            9 => Fault::Late,
            10 | 11 => Fault::Mismatch(steps[moment.0].altered(random, size)),
            12 => {
                let mut members = Vec::from_iter(0..size);
                random.shuffle(&mut members);
                Fault::Cycle(members[..random.usize(2..=size)].to_vec())
            }
            13 => Fault::Crossed { shares_links: random.bool() },
            14 => Fault::Absent,
            15 => Fault::Twice(other),
            _ => Fault::BadSetting,
        };
        // The victim has a server to itself, as a rank that shared a cut could not tell who is cut.
        let mut servers: Vec<_> = (0..size).map(|_| random.usize(1..=size / 3 + 1)).collect();
        (servers[victim], servers[other]) = (0, 1);
        let links = match (&fault, random.u8(..4)) {
            (Fault::Cut, _) | (_, 0) => Links::Servers(servers),
            (Fault::Reset, _) | (_, 1) => Links::Loopback,
            _ => Links::SharedMemory,
        };
        let algorithm = random.choice(Algorithm::ALL).copied().filter(|_| random.bool());
        let regroups = fault.loses_victim() && random.bool();
        Self { seed, size, links, algorithm, steps, fault, victim, moment, regroups }
    }
}

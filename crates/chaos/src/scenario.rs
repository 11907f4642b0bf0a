//! What a seed stands for.

use std::time::Duration;

use fastrand::Rng;
use hccl::Algorithm;

use crate::steps::{Op, Step};

/// For the faults that only a timeout reveals. The rest get none, so that it cannot hide a hang.
pub const TIMEOUT: Duration = Duration::from_secs(4);
pub const STALL_WARNING: Duration = Duration::from_secs(2);
/// A job whose links heal never waits this long.
pub const LONGEST_HEALING: Duration = Duration::from_secs(15);

#[derive(Clone, Debug)]
pub struct Scenario {
    pub seed: u64,
    pub size: usize,
    pub links: Links,
    /// How many join the servers, if it has any.
    pub networks: u8,
    /// Whether a NIC fails at the switch, so that its server is not told.
    pub fails_silently: bool,
    pub algorithm: Option<Algorithm>,
    pub steps: Vec<Step>,
    pub fault: Fault,
    pub victim: usize,
    /// The fault comes with this step, or this long after it has begun.
    pub moment: (usize, Duration),
    /// Whether the survivors shrink. Otherwise each exits at its first error.
    pub regroups: bool,
}

#[derive(Clone, Debug, PartialEq)]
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
    /// The victim's server is cut off, and the call's timeout comes first.
    Cut,
    /// The same, but the link's timeout comes first.
    LastingCut,
    /// The victim's server is cut off for this long.
    Outage(Duration),
    /// One of the victim's two NICs fails, for a while or for good.
    NicFailure(u8, Option<Duration>),
    /// After each of these pauses, some of the victim's connections are reset.
    Resets(Vec<Duration>),
    /// All of them are, with retries off.
    FinalReset,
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
        matches!(self, Self::Kill { .. } | Self::Exit | Self::Freeze | Self::Cut | Self::LastingCut)
    }

    pub fn heals(&self) -> bool {
        matches!(self, Self::Outage(_) | Self::NicFailure(..) | Self::Resets(_))
    }

    pub fn is_harmless(&self) -> bool {
        self.heals() || matches!(self, Self::None | Self::Late)
    }

    fn needs_servers(&self) -> bool {
        matches!(self, Self::Cut | Self::LastingCut | Self::Outage(_) | Self::NicFailure(..))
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

        let a_while = |random: &mut Rng| Duration::from_millis(random.u64(..700));
        // In turn, so that even a few runs have them all. Turns 2 and 23 go to jobs with churn.
        let fault = match seed % 24 {
            0 => Fault::None,
            1..=3 => Fault::Kill { leaves_child: seed % 24 == 3 },
            4 => Fault::Exit,
            5 => Fault::Abort,
            6 => Fault::Freeze,
            7 => Fault::Cut,
            8 => Fault::FinalReset,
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
            16 => Fault::BadSetting,
            17 => Fault::LastingCut,
            // Few are long enough for a link to give its connections up, since those take seconds.
            18 if random.u8(..8) == 0 => Fault::Outage(Duration::from_secs(7)),
            18 => Fault::Outage(a_while(random)),
            19 | 20 => Fault::NicFailure(
                random.u8(..2),
                Some(a_while(random)).filter(|_| random.u8(..3) > 0),
            ),
            _ => {
                let pauses = (0..random.u8(1..8)).map(|_| 20_000 >> random.u32(..8));
                Fault::Resets(pauses.map(Duration::from_micros).collect())
            }
        };
        // The victim has a server to itself, as a rank that shared a cut could not tell who is cut.
        let mut servers: Vec<_> = (0..size).map(|_| random.usize(1..=size / 3 + 1)).collect();
        (servers[victim], servers[other]) = (0, 1);
        let links = match (&fault, random.u8(..4)) {
            (_, draw) if draw == 0 || fault.needs_servers() => Links::Servers(servers),
            (Fault::Resets(_), 1) => Links::Servers(servers),
            (Fault::Resets(_) | Fault::FinalReset, _) | (_, 1) => Links::Loopback,
            _ => Links::SharedMemory,
        };
        let algorithm = random.choice(Algorithm::ALL).copied().filter(|_| random.bool());
        let regroups = fault.loses_victim() && random.bool();
        let networks = 1 + u8::from(matches!(fault, Fault::NicFailure(..)) || random.u8(..3) == 0);
        let fails_silently = random.bool();
        Self {
            seed,
            size,
            links,
            networks,
            fails_silently,
            algorithm,
            steps,
            fault,
            victim,
            moment,
            regroups,
        }
    }
}

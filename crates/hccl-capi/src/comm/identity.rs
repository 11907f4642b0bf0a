//! Communicators' names, which are unique on each device.

use std::sync::{Arc, Mutex, Weak};

use hcomm::sys::fork::PerProcess;
use hcomm::wire::hash_of;

use crate::acl::device::Device;
use crate::failure::{Result, require};
use crate::lock;

/// `COMM_NAME_MAX_LENGTH`, which counts the terminator.
pub const NAME_BYTES: usize = 128;

/// What a communicator was made from, as a hash that all its ranks share.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    RankTable(u64),
    Other(u64),
}

impl Origin {
    /// That of a communicator which is made from this one's with these numbers.
    pub fn derive(self, numbers: &[usize]) -> Self {
        let (Self::RankTable(parent) | Self::Other(parent)) = self;
        Self::Other(hash_of(&(parent, numbers)))
    }
}

/// One rank of one communicator, on its device.
#[derive(Clone, Copy)]
pub struct Seat {
    pub device: Device,
    pub origin: Origin,
    pub rank: usize,
}

/// A name, which is taken for as long as this lives.
pub struct Identity {
    pub seat: Seat,
    pub name: Vec<u8>,
}

static IDENTITIES: PerProcess<Mutex<Vec<Weak<Identity>>>> = PerProcess::new(Mutex::default);

impl Identity {
    /// Takes the `given` name, or if that is empty, `stem` and `ending` made unique and short
    /// enough.
    pub fn claim(seat: Seat, given: &[u8], (stem, ending): (&[u8], &str)) -> Result<Arc<Self>> {
        let Seat { device, origin, rank } = seat;
        let mut identities = lock(&IDENTITIES);
        identities.retain(|identity| identity.strong_count() > 0);
        let mut others: Vec<_> = identities.iter().filter_map(Weak::upgrade).collect();
        others.retain(|other| other.seat.device == device);
        let has_table = matches!(origin, Origin::RankTable(_))
            && others.iter().any(|other| other.seat.origin == origin);
        require!(
            !has_table,
            "device {device} already has a communicator from this rank table; destroy that first"
        );

        // Threads that never set a device are all on device 0, and may be one communicator's ranks.
        others.retain(|other| other.seat.origin != origin || other.seat.rank == rank);
        let is_free = |name: &[u8]| others.iter().all(|other| other.name != name);
        let mut name = given.to_vec();
        if name.is_empty() {
            name = joined(stem, ending);
            let mut repeat = 1;
            while !is_free(&name) {
                repeat += 1;
                name = joined(stem, &format!("{ending}_{repeat}"));
            }
        }
        require!(
            is_free(&name),
            "hcclCommName is {:?}, which a communicator on device {device} has; choose another",
            String::from_utf8_lossy(&name)
        );
        let identity = Arc::new(Self { seat, name });
        identities.push(Arc::downgrade(&identity));
        Ok(identity)
    }
}

/// As much of `stem` as leaves room for `ending`, cut between characters.
fn joined(stem: &[u8], ending: &str) -> Vec<u8> {
    let is_continuation = |index: usize| stem.get(index).is_some_and(|byte| byte >> 6 == 0b10);
    let room = stem.len().min(NAME_BYTES - 1 - ending.len());
    let kept = (0..=room).rfind(|&index| !is_continuation(index)).unwrap_or(0);
    [&stem[..kept], ending.as_bytes()].concat()
}

//! Devices' registrations of large allocations, which end before their memory does.

use std::collections::BTreeMap;
use std::ops::Range;

/// Smaller allocations are never registered.
pub(super) const PIN_FROM: usize = 256 << 10;

/// What a device, and its peers, call registered memory.
#[derive(Clone, Copy)]
pub(crate) struct Keys {
    pub local: u32,
    pub remote: u32,
}

/// A registration, which lasts until it is dropped.
pub(crate) trait Pin: Send {
    fn keys(&self) -> Keys;
}

struct Entry {
    end: usize,
    /// By owner. `None` records a refusal, which is too slow to meet again for every slice.
    pins: Vec<(usize, Option<Box<dyn Pin>>)>,
}

/// The large allocations, by offset.
#[derive(Default)]
pub(super) struct Pins(BTreeMap<usize, Entry>);

impl Pins {
    pub fn add(&mut self, allocation: &Range<usize>) {
        self.0.insert(allocation.start, Entry { end: allocation.end, pins: Vec::new() });
    }

    pub fn remove(&mut self, allocation: &Range<usize>) {
        self.0.remove(&allocation.start);
    }

    /// The keys of `owner`'s pin on the allocation around `part`, which is made on first use.
    pub fn get(
        &mut self,
        part: Range<usize>,
        owner: usize,
        make: impl FnOnce(Range<usize>) -> Option<Box<dyn Pin>>,
    ) -> Option<Keys> {
        let nearest = self.0.range_mut(..=part.start).next_back();
        let (&start, Entry { end, pins }) = nearest.filter(|(_, entry)| part.end <= entry.end)?;
        let index = pins.iter().position(|pin| pin.0 == owner).unwrap_or_else(|| {
            pins.push((owner, make(start..*end)));
            pins.len() - 1
        });
        pins[index].1.as_ref().map(|pin| pin.keys())
    }

    pub fn forget_owner(&mut self, owner: usize) {
        self.0.values_mut().for_each(|entry| entry.pins.retain(|pin| pin.0 != owner));
    }
}

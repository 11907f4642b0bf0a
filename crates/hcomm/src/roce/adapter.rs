//! One endpoint's use of an RDMA device.

use std::net::IpAddr;
use std::sync::{Arc, Once};

use super::verbs::{Device, KeyedAddress, Registration};
use super::{Settings, Usage, ports};
use crate::log::{self, Level};
use crate::memory::{Heap, Pin};

pub(crate) struct Adapter {
    pub(super) device: Arc<Device>,
    pub rank: usize,
    pub is_required: bool,
    heap: &'static Heap,
    warning: Once,
}

impl Adapter {
    /// Opens the best port that it can for the `rank` whose TCP address is `ip`, or tells why it cannot.
    pub fn open(settings: &Settings, rank: usize, ip: IpAddr) -> Result<Self, String> {
        if settings.usage == Usage::Never {
            return Err("it is switched off".into());
        }
        // A container may see devices that it is not allowed to open.
        let mut ports = ports::choose(ports::SYSFS.as_ref(), settings, Some(ip))?.into_iter();
        let mut open_next = || ports.next().map(|port| Device::open(port, settings));
        let device = match open_next().ok_or("it has no port")? {
            Ok(device) => device,
            Err(why) => std::iter::from_fn(open_next).find_map(Result::ok).ok_or(why)?,
        };
        Ok(Self {
            device: Arc::new(device),
            rank,
            is_required: settings.usage == Usage::Always,
            heap: Heap::get().map_err(|error| error.to_string())?,
            warning: Once::new(),
        })
    }

    pub fn port(&self) -> String {
        self.device.port.to_string()
    }

    /// The place of `len` bytes for this device and for peers, if they lie in a large allocation.
    /// That is registered whole on first use, and stays so until it is freed.
    pub(super) fn locate(&self, start: *const u8, len: usize) -> Option<[KeyedAddress; 2]> {
        let (address, keys) = self.heap.pin(start, len, self.id(), |start, len| {
            // SAFETY: the heap drops a pin before it frees the allocation.
            let registration = unsafe { Registration::new(&self.device, start, len) };
            Some(Box::new(registration.inspect_err(|why| self.warn(why)).ok()?) as Box<dyn Pin>)
        })?;
        Some(
            [keys.local, keys.remote]
                .map(|key| KeyedAddress { address: address.addr() as u64, key }),
        )
    }

    fn warn(&self, why: &str) {
        if log::enabled(Level::Warning) {
            let line = format!("rank {}: RDMA will copy some buffers: {why}", self.rank);
            self.warning.call_once(|| log::write(Level::Warning, line));
        }
    }

    fn id(&self) -> usize {
        Arc::as_ptr(&self.device).addr()
    }
}

impl Drop for Adapter {
    fn drop(&mut self) {
        self.heap.unpin(self.id());
    }
}

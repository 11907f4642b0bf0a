//! One endpoint's use of the RDMA devices.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Once};

use super::ffi::Library;
use super::verbs::{Device, Event, KeyedAddress, Registration};
use super::{Settings, Usage, ports};
use crate::error::Error;
use crate::link::token;
use crate::log::{self, Level};
use crate::memory::{Heap, Pin};
use crate::sys::poller::{Interest, Poller};
use crate::sys::rdma::{SYSFS, entries};

pub(crate) struct Adapter {
    /// One for each port.
    pub(super) devices: Vec<Arc<Device>>,
    /// For each, whether the user was last told that it is down.
    is_down: Vec<AtomicBool>,
    pub(super) rank: usize,
    pub is_required: bool,
    pub(super) poller: Arc<Poller>,
    heap: &'static Heap,
    warning: Once,
}

impl Adapter {
    /// As [`open`](Self::open), but the outer result fails if RDMA is required.
    pub fn open_if_able(
        settings: &Settings,
        (rank, ip): (usize, IpAddr),
        poller: &Arc<Poller>,
    ) -> Result<Result<Arc<Self>, String>, Error> {
        let adapter = Self::open(settings, (rank, ip), poller).map(Arc::new);
        match (&adapter, settings.usage) {
            (Err(why), Usage::Always) => return Err(Error::NoRdma(why.clone())),
            (Err(why), Usage::IfPossible) => {
                // On most machines that is no news.
                let has_none = entries::<String>(SYSFS.as_ref()).is_empty();
                let level = if has_none { Level::Info } else { Level::Warning };
                log_for(rank, level, || format!("using TCP between servers, not RDMA: {why}"));
            }
            _ => {}
        }
        Ok(adapter)
    }

    /// Opens the ports for the `rank` whose TCP address is `ip`, or tells why it can open none.
    pub(super) fn open(
        settings: &Settings,
        (rank, ip): (usize, IpAddr),
        poller: &Arc<Poller>,
    ) -> Result<Self, String> {
        if settings.usage == Usage::Never {
            return Err("it is switched off".into());
        }
        let (mut devices, mut reasons) = (Vec::new(), Vec::new());
        // A container may see devices that it is not allowed to open.
        for port in ports::choose(SYSFS.as_ref(), settings, Some(ip))? {
            match Device::open(Library::get()?, port, settings) {
                Ok(device) => devices.push(Arc::new(device)),
                Err(why) => reasons.push(why),
            }
        }
        if devices.is_empty() {
            return Err(reasons.swap_remove(0));
        }
        for why in reasons {
            log_for(rank, Level::Info, || format!("passing over an RDMA port: {why}"));
        }
        let adapter = Self {
            is_down: devices.iter().map(|_| AtomicBool::new(false)).collect(),
            devices,
            rank,
            is_required: settings.usage == Usage::Always,
            poller: poller.clone(),
            heap: Heap::get().map_err(|error| error.to_string())?,
            warning: Once::new(),
        };
        adapter.read_events().map_err(|error| error.to_string())?;
        Ok(adapter)
    }

    pub fn ports(&self) -> String {
        Vec::from_iter(self.devices.iter().map(|it| it.port.to_string())).join("; ")
    }

    /// Tells the user of the ports that have gone down or come back, and has the poller report the
    /// next event.
    pub fn read_events(&self) -> crate::Result<()> {
        for (device, is_down) in self.devices.iter().zip(&self.is_down) {
            let is_present = device.read_events(|event| {
                let is_up = event == Event::PortUp;
                let news = match event {
                    Event::PortUp => "is back",
                    Event::PortDown => "is down; check its cable and its switch",
                    Event::Fatal => "is down, since the device has failed; see `dmesg`",
                };
                if is_down.swap(!is_up, Relaxed) == is_up && log::enabled(Level::Error) {
                    let (rank, port) = (self.rank, &device.port);
                    log::write(Level::Warning, format_args!("rank {rank}: RDMA on {port} {news}"));
                }
            });
            if is_present {
                self.poller.watch_once(&device.events, token::PORTS, Interest::READABLE)?;
            }
        }
        Ok(())
    }

    /// The place of some bytes for a device and for its peers, if they lie in a large allocation.
    /// That is registered whole on first use, and stays so until it is freed.
    pub(super) fn locate(
        &self,
        device: &Arc<Device>,
        (start, len): (*const u8, usize),
    ) -> Option<[KeyedAddress; 2]> {
        let (address, keys) = self.heap.pin(start, len, id(device), |start, len| {
            // SAFETY: `Heap::pin` gives a live allocation, and drops the pin before it is freed.
            let registration = unsafe { Registration::new(device, start, len) };
            Some(Box::new(registration.inspect_err(|why| self.warn(why)).ok()?) as Box<dyn Pin>)
        })?;
        Some(KeyedAddress::both(address, keys))
    }

    pub fn log(&self, level: Level, line: impl FnOnce() -> String) {
        log_for(self.rank, level, line);
    }

    fn warn(&self, why: &str) {
        let line = || format!("RDMA will copy some buffers: {why}");
        self.warning.call_once(|| self.log(Level::Warning, line));
    }
}

fn id(device: &Arc<Device>) -> usize {
    Arc::as_ptr(device).addr()
}

fn log_for(rank: usize, level: Level, line: impl FnOnce() -> String) {
    if log::enabled(level) {
        log::write(level, format_args!("rank {rank}: {}", line()));
    }
}

impl Drop for Adapter {
    fn drop(&mut self) {
        self.devices.iter().for_each(|device| self.heap.unpin(id(device)));
    }
}

//! Owners for the objects of `libibverbs`. Each keeps alive those that it was made from.

use std::ffi::{CStr, c_int};
use std::io;
use std::net::Ipv6Addr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Settings;
use super::fault::{PORT_DOWN, refusal};
use super::ffi::*;
use super::ports::{FULL_MEMBER, Fabric, Port};
use crate::memory::{Access, Keys, Mapping, Pin, Segment};
use crate::sys::fork::{Descriptor, Maker};
use crate::sys::rdma::{keep_from_children, set_nonblocking};
use crate::sys::span::SpanMut;

pub(super) type Result<T> = std::result::Result<T, String>;

/// HCCL's defaults. The first two are for Ethernet.
const TRAFFIC_CLASS: u8 = 132;
const SERVICE_LEVEL: u8 = 4;
const TIMEOUT: u8 = 20;
const RETRIES: u8 = 7;

/// In bytes.
pub(super) const LEAST_MTU: u32 = 256;
pub(super) const MOST_MTU: u32 = 4096;

/// Devices do not tell how much they take inline, so these are tried in turn.
const INLINE_BYTES: [u32; 3] = [220, 64, 0];

struct Owned<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    maker: Maker,
}

// SAFETY: libibverbs ties no object to the thread that made it.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: libibverbs locks inside each verb, since no pair is made in a thread domain.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes what a verb has just returned.
    fn new(
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
        action: &str,
    ) -> Result<Self> {
        let object =
            NonNull::new(object).ok_or_else(|| refusal(action, io::Error::last_os_error()))?;
        Ok(Self { object, destroy, maker: Maker::default() })
    }

    fn get(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.maker.is_this_process() {
            // SAFETY: `new` paired the object with its destructor. What was made from it has gone:
            // that holds an `Arc` of this owner, or is an earlier field of it.
            unsafe { (self.destroy)(self.get()) };
        }
    }
}

/// For the verbs that return an error number.
fn check(status: c_int, action: &str) -> Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(refusal(action, io::Error::from_raw_os_error(status.abs()))),
    }
}

/// One of the library's descriptors, which a forked child closes.
type File = Descriptor<BorrowedFd<'static>>;

/// What a device reports of its own accord. The failure of a queue pair shows in its completions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Event {
    PortUp,
    PortDown,
    Fatal,
}

/// An open device, with a protection domain, for the use of one port.
pub(super) struct Device {
    pub library: &'static Library,
    pub port: Port,
    /// The most bytes in one write.
    pub max_message: usize,
    outages: AtomicU32,
    settings: Settings,
    operations: ibv_context_ops,
    domain: Owned<ibv_pd>,
    pub events: File,
    _commands: File,
    context: Owned<ibv_context>,
}

impl Device {
    pub fn open(library: &'static Library, port: Port, settings: &Settings) -> Result<Self> {
        let context = open_by_name(library, &port.device)?;
        // SAFETY: `open_by_name` opened the context, and `Device` drops it after the domain and the
        // borrowed descriptors.
        let (domain, operations, [commands, events]) = unsafe {
            let domain = (library.ibv_alloc_pd)(context.get());
            let domain = Owned::new(domain, library.ibv_dealloc_pd, "make a protection domain")?;
            let ibv_context { ops, cmd_fd, async_fd, .. } = *context.get();
            (domain, ops, [cmd_fd, async_fd].map(|file| File::from(BorrowedFd::borrow_raw(file))))
        };
        let mut device = Self {
            library,
            port,
            max_message: 0,
            outages: AtomicU32::new(0),
            settings: settings.clone(),
            operations,
            domain,
            events,
            _commands: commands,
            context,
        };
        set_nonblocking(&device.events).map_err(|error| refusal("read its events", error))?;
        device.max_message = longest_write(&device.query()?);
        Ok(device)
    }

    /// The port as it is now: its LID and its MTU may change while it is down.
    fn query(&self) -> Result<ibv_port_attr> {
        // `ibv_query_port` fills in the struct of its own release, which may have grown.
        let (mut room, query) = ([ibv_port_attr::default(); 2], self.library.ibv_query_port);
        // SAFETY: `self` owns the context, and the output is a local that is large enough.
        let status = unsafe { query(self.context.get(), self.port.number, room.as_mut_ptr()) };
        check(status, "query the port").map(|()| room[0])
    }

    /// Takes the events that are waiting, and tells whether there can be more.
    pub fn read_events(&self, mut take: impl FnMut(Event)) -> bool {
        let mut event = ibv_async_event::default();
        // SAFETY: `self` owns the context, and the event is a local of the header's type.
        while unsafe { (self.library.ibv_get_async_event)(self.context.get(), &mut event) } == 0 {
            // SAFETY: it was just read, and what it names cannot be destroyed until this is done.
            unsafe { (self.library.ibv_ack_async_event)(&mut event) };
            let is_ours = event.element__port_num == c_int::from(self.port.number);
            let event = match event.event_type {
                IBV_EVENT_PORT_ACTIVE if is_ours => Event::PortUp,
                IBV_EVENT_PORT_ERR if is_ours => Event::PortDown,
                IBV_EVENT_DEVICE_FATAL => Event::Fatal,
                _ => continue,
            };
            self.outages.fetch_add((event != Event::PortUp).into(), Relaxed);
            take(event);
        }
        io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock
    }

    /// How many of the events that have been read ended the port's use.
    pub fn outages(&self) -> u32 {
        self.outages.load(Relaxed)
    }

    /// How long a lost packet waits to be sent again.
    pub fn resend_time(&self) -> Duration {
        Duration::from_nanos(4096 << self.settings.timeout.unwrap_or(TIMEOUT))
    }

    /// How often it is to be sent again.
    pub fn retries(&self) -> u8 {
        self.settings.retries.unwrap_or(RETRIES)
    }
}

/// A provider that leaves the limit at 0 has not filled it in.
fn longest_write(port: &ibv_port_attr) -> usize {
    if port.max_msg_sz == 0 { usize::MAX } else { port.max_msg_sz as usize }
}

fn open_by_name(library: &Library, name: &str) -> Result<Owned<ibv_context>> {
    // SAFETY: libibverbs gives a list of `count` devices, each with a terminated name, and keeps
    // an open one valid after the list is freed.
    unsafe {
        let mut count = 0;
        let list = (library.ibv_get_device_list)(&mut count);
        if list.is_null() {
            return Err(refusal("list the RDMA devices", io::Error::last_os_error()));
        }
        let is_named = |&device: &*mut ibv_device| {
            CStr::from_ptr((library.ibv_get_device_name)(device)).to_bytes() == name.as_bytes()
        };
        let context = match (0..count as usize).map(|index| *list.add(index)).find(is_named) {
            Some(device) => {
                let action = format!("open {name}");
                Owned::new((library.ibv_open_device)(device), library.ibv_close_device, &action)
            }
            None => Err(format!(
                "libibverbs does not list {name}; install its provider (ibverbs-providers), \
                 and give a container /dev/infiniband"
            )),
        };
        (library.ibv_free_device_list)(list);
        context
    }
}

/// Memory that the device may read, and that peers with its key may write.
pub(super) struct Registration {
    region: Option<Owned<ibv_mr>>,
    keys: Keys,
    addresses: std::ops::Range<usize>,
    _device: Arc<Device>,
}

impl Registration {
    /// # Safety
    /// The bytes lie in a writable [`Mapping`], and are not freed first.
    pub unsafe fn new(device: &Arc<Device>, start: *mut u8, len: usize) -> Result<Self> {
        let (library, access) = (device.library, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
        // SAFETY: the caller keeps the bytes mapped, and `_device` the domain. `Owned::new` has
        // refused a null region before it is read.
        unsafe {
            let region = (library.ibv_reg_mr)(device.domain.get(), start, len, access);
            let region = Owned::new(region, library.ibv_dereg_mr, "register memory")?;
            let keys = Keys { local: (*region.get()).lkey, remote: (*region.get()).rkey };
            let addresses = start.addr()..start.addr() + len;
            Ok(Self { region: Some(region), keys, addresses, _device: device.clone() })
        }
    }
}

impl Pin for Registration {
    fn keys(&self) -> Keys {
        self.keys
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.region = None;
        // Every mapping of ours is kept from them, and after `ibv_fork_init` the library lifts that
        // from what it deregisters.
        keep_from_children(&self.addresses);
    }
}

/// Registered memory of a rail's own. Drop it after the queue pairs that use it.
pub(super) struct Buffer {
    registration: Registration,
    mapping: Mapping,
}

impl Buffer {
    pub fn new(device: &Arc<Device>, len: usize) -> Result<Self> {
        let mapping = Segment::new("hccl-rdma", len).and_then(|it| it.map(0, len, Access::Write));
        let mapping = mapping.map_err(|error| error.to_string())?;
        // SAFETY: `map` gave this many writable bytes, and the fields' order unmaps them last.
        let registration = unsafe { Registration::new(device, mapping.start(), len)? };
        Ok(Self { registration, mapping })
    }

    pub fn span(&self) -> SpanMut<'_> {
        // SAFETY: `new` registered this much of the mapping, which `self` keeps. Only spans and
        // the device ever reach it.
        unsafe { SpanMut::new(self.mapping.start(), self.registration.addresses.len()) }
    }

    /// Its start, for this device and for peers.
    pub fn places(&self) -> [KeyedAddress; 2] {
        KeyedAddress::both(self.mapping.start(), self.registration.keys)
    }
}

/// A completion queue, and the channel on which it ends a sleep.
pub(super) struct Completions {
    queue: Owned<ibv_cq>,
    file: File,
    channel: Owned<ibv_comp_channel>,
    pub device: Arc<Device>,
}

impl Completions {
    pub fn new(device: &Arc<Device>, room: usize) -> Result<Self> {
        let (library, context) = (device.library, device.context.get());
        // SAFETY: `device` keeps the context open, and the fields' order drops the channel after
        // its descriptor and the queue.
        unsafe {
            let channel = (library.ibv_create_comp_channel)(context);
            let channel = Owned::new(channel, library.ibv_destroy_comp_channel, "make a channel")?;
            let file = File::from(BorrowedFd::borrow_raw((*channel.get()).fd));
            set_nonblocking(&file).map_err(|error| refusal("make a channel", error))?;
            let queue = (library.ibv_create_cq)(context, room as _, null_mut(), channel.get(), 0);
            let queue = Owned::new(queue, library.ibv_destroy_cq, "make a completion queue")?;
            Ok(Self { queue, file, channel, device: device.clone() })
        }
    }

    /// Fills the start of `room`, and returns that.
    pub fn poll<'a>(&self, room: &'a mut [ibv_wc]) -> Result<&'a [ibv_wc]> {
        // SAFETY: `self` owns the queue, and the verb writes at most the `room.len()` that it is
        // told.
        let poll =
            |poll: PollCq| unsafe { poll(self.queue.get(), room.len() as _, room.as_mut_ptr()) };
        let count = self.device.operations.poll_cq.map_or(-1, poll);
        room.get(..count as usize).ok_or_else(|| "the completion queue has failed".into())
    }

    /// Makes the channel readable at the next completion, though not for those that are queued.
    pub fn arm(&self) -> Result<()> {
        let (library, mut queue, mut context) = (self.device.library, null_mut(), null_mut());
        // SAFETY: `self` owns the channel and its only queue, so that is the queue of each event.
        // Each is acknowledged here, without which the queue could not be destroyed.
        let status = unsafe {
            while (library.ibv_get_cq_event)(self.channel.get(), &mut queue, &mut context) == 0 {
                (library.ibv_ack_cq_events)(queue, 1);
            }
            let notify = self.device.operations.req_notify_cq;
            notify.map_or(libc::ENOSYS, |notify| notify(self.queue.get(), 0))
        };
        check(status, "wait for completions")
    }
}

impl AsFd for Completions {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// What a peer needs to connect to a queue pair.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Address {
    gid: Ipv6Addr,
    is_infiniband: bool,
    /// Whether its port takes only packets with a global route header, as a virtual one may.
    needs_grh: bool,
    partition: u16,
    lid: u16,
    /// In bytes.
    mtu: u32,
    number: u32,
    first_packet: u32,
}

impl Address {
    /// In bytes.
    pub(super) fn path_mtu(&self, peer: &Self) -> u32 {
        1 << self.mtu.min(peer.mtu).clamp(LEAST_MTU, MOST_MTU).ilog2()
    }

    /// InfiniBand routes by LID within a subnet, which the first half of a GID names.
    fn is_global(&self, peer: &Self) -> bool {
        let is_other_subnet = self.gid.octets()[..8] != peer.gid.octets()[..8];
        !self.is_infiniband || self.needs_grh || peer.needs_grh || is_other_subnet
    }

    /// Two ports talk only in one partition, of which at least one is a full member.
    fn check_partition(&self, peer: &Self) -> Result<()> {
        let (ours, theirs) = (self.partition, peer.partition);
        if (ours ^ theirs) & !FULL_MEMBER == 0 && (ours | theirs) & FULL_MEMBER != 0 {
            return Ok(());
        }
        Err(format!(
            "the partition keys {ours:#06x} and {theirs:#06x} do not admit each other; choose \
             others with HCCL_RDMA_PKEY_INDEX"
        ))
    }
}

/// A place in registered memory, here or at a peer.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct KeyedAddress {
    pub address: u64,
    pub key: u32,
}

impl KeyedAddress {
    /// For this device, and for peers.
    pub(super) fn both(start: *const u8, keys: Keys) -> [Self; 2] {
        [keys.local, keys.remote].map(|key| Self { address: start.addr() as u64, key })
    }

    pub fn plus(self, offset: usize) -> Self {
        Self { address: self.address.wrapping_add(offset as u64), ..self }
    }
}

/// One RDMA write, which ends with a completion.
pub(super) struct Write {
    pub id: u64,
    pub from: KeyedAddress,
    pub to: KeyedAddress,
    pub len: usize,
    /// If there is one, it uses up a receive, whose completion brings it to the peer.
    pub immediate: Option<u32>,
}

/// One end of a reliable connection. Once it is dropped, the device touches no memory for it.
pub(super) struct QueuePair {
    pair: Owned<ibv_qp>,
    pub address: Address,
    inline_bytes: usize,
    completions: Arc<Completions>,
}

impl QueuePair {
    /// One that has room for so many unfinished `writes` and `receives`, and whose packets have at
    /// most `mtu` bytes.
    pub fn new(
        completions: &Arc<Completions>,
        (writes, receives): (usize, usize),
        mtu: u32,
    ) -> Result<Self> {
        let Device { library, ref port, ref settings, ref domain, .. } = *completions.device;
        let ibv_port_attr { state, lid, active_mtu, flags, .. } = completions.device.query()?;
        if state != IBV_PORT_ACTIVE {
            return Err(PORT_DOWN.into());
        }
        let create = |max_inline_data| {
            let (max_send_wr, max_recv_wr) = (writes as u32, receives as u32);
            let (max_send_sge, max_recv_sge) = (1, 1);
            let mut wishes = ibv_qp_init_attr {
                send_cq: completions.queue.get(),
                recv_cq: completions.queue.get(),
                cap: ibv_qp_cap {
                    max_send_wr,
                    max_recv_wr,
                    max_send_sge,
                    max_recv_sge,
                    max_inline_data,
                },
                qp_type: IBV_QPT_RC,
                ..Default::default()
            };
            // SAFETY: the pair keeps an `Arc` of `completions`, which owns the queue and the
            // domain.
            let pair = unsafe { (library.ibv_create_qp)(domain.get(), &mut wishes) };
            let pair = Owned::new(pair, library.ibv_destroy_qp, "make a queue pair")?;
            Ok((pair, wishes.cap.max_inline_data as usize))
        };
        let [most, less, none] = INLINE_BYTES;
        let (pair, inline_bytes) =
            create(most).or_else(|_: String| create(less)).or_else(|_| create(none))?;
        let address = Address {
            gid: port.gid,
            is_infiniband: port.fabric == Fabric::InfiniBand,
            needs_grh: u32::from(flags) & IBV_QPF_GRH_REQUIRED != 0,
            partition: port.partition.key,
            lid,
            mtu: bytes_of(active_mtu).min(mtu).min(settings.mtu.unwrap_or(MOST_MTU)),
            // SAFETY: `Owned::new` has refused a null pair, and keeps this one.
            number: unsafe { (*pair.get()).qp_num },
            // So that the late packets of an earlier pair with this number are refused.
            first_packet: crate::sys::machine::now().subsec_nanos() & 0xff_ffff,
        };
        let made = Self { pair, address, inline_bytes, completions: completions.clone() };
        let attributes = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            pkey_index: port.partition.index,
            port_num: port.number,
            qp_access_flags: IBV_ACCESS_REMOTE_WRITE,
            ..Default::default()
        };
        made.modify(attributes, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)?;
        Ok(made)
    }

    /// On Ethernet the kernel first looks for the peer, which takes a second if it is not there.
    pub fn connect(&self, peer: &Address) -> Result<()> {
        let (Device { port, settings, .. }, own) = (&*self.completions.device, &self.address);
        own.check_partition(peer)?;
        let mut attributes = ibv_qp_attr {
            qp_state: IBV_QPS_RTR,
            path_mtu: IBV_MTU_256 + (own.path_mtu(peer) / LEAST_MTU).ilog2(),
            dest_qp_num: peer.number,
            rq_psn: peer.first_packet,
            sq_psn: own.first_packet,
            max_rd_atomic: 1,
            max_dest_rd_atomic: 1,
            min_rnr_timer: 12,
            timeout: settings.timeout.unwrap_or(TIMEOUT),
            retry_cnt: self.completions.device.retries(),
            // Credits rule out a receiver that is not ready, so a retry would only hide a bug.
            rnr_retry: 0,
            ah_attr: ibv_ah_attr {
                grh: ibv_global_route {
                    dgid: bytemuck::cast(peer.gid.octets()),
                    sgid_index: port.gid_index,
                    hop_limit: 64,
                    traffic_class: settings
                        .traffic_class
                        .unwrap_or(self.on_ethernet(TRAFFIC_CLASS)),
                    ..Default::default()
                },
                dlid: peer.lid,
                sl: self.service_level(),
                is_global: own.is_global(peer).into(),
                port_num: port.number,
                ..Default::default()
            },
            ..Default::default()
        };
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        self.modify(attributes, path | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)?;
        attributes.qp_state = IBV_QPS_RTS;
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.modify(attributes, retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC)
    }

    /// From now on it acknowledges nothing, and its completions can still be polled.
    pub fn halt(&self) {
        // It fails only if the device has.
        let _ = self.modify(ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() }, 0);
    }

    /// The connection's settings, as the device has them.
    pub fn describe(&self) -> Result<String> {
        let (mut now, mut made_with) = Default::default();
        let mask = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT;
        let query = self.completions.device.library.ibv_query_qp;
        // SAFETY: `self` owns the pair, and both outputs are locals of the header's types.
        let status = unsafe { query(self.pair.get(), &mut now, mask, &mut made_with) };
        check(status, "query a queue pair")?;
        let ibv_qp_attr { path_mtu, ah_attr, timeout, retry_cnt, .. } = now;
        Ok(format!(
            "MTU {}, traffic class {}, service level {}, timeout {timeout}, retry count {retry_cnt}",
            bytes_of(path_mtu),
            ah_attr.grh.traffic_class,
            // Soft-RoCE has no use for it, and forgets it.
            self.service_level()
        ))
    }

    /// Makes room for one write with an immediate.
    pub fn expect(&self, id: u64) -> Result<()> {
        let mut request = ibv_recv_wr { wr_id: id, ..Default::default() };
        self.post(self.completions.device.operations.post_recv, &mut request)
    }

    /// # Safety
    /// The source is readable, and stays so until the completion or until this pair is dropped.
    pub unsafe fn write(&self, Write { id, from, to, len, immediate }: Write) -> Result<()> {
        let mut source = ibv_sge { addr: from.address, length: len as u32, lkey: from.key };
        let inline = if len <= self.inline_bytes { IBV_SEND_INLINE } else { 0 };
        let mut request = ibv_send_wr {
            wr_id: id,
            sg_list: &mut source,
            // To some devices, a length of 0 means 2 GiB.
            num_sge: (len > 0).into(),
            opcode: immediate.map_or(IBV_WR_RDMA_WRITE, |_| IBV_WR_RDMA_WRITE_WITH_IMM),
            send_flags: IBV_SEND_SIGNALED | inline,
            imm_data: immediate.unwrap_or(0).to_be(),
            wr__rdma__remote_addr: to.address,
            wr__rdma__rkey: to.key,
            ..Default::default()
        };
        self.post(self.completions.device.operations.post_send, &mut request)
    }

    fn service_level(&self) -> u8 {
        self.completions.device.settings.service_level.unwrap_or(self.on_ethernet(SERVICE_LEVEL))
    }

    fn on_ethernet(&self, value: u8) -> u8 {
        if self.address.is_infiniband { 0 } else { value }
    }

    fn post<Request>(&self, verb: Option<Post<Request>>, request: &mut Request) -> Result<()> {
        // SAFETY: `self` owns the pair, and the verb copies the request. Only a write's names
        // memory, which the caller of `write` keeps readable.
        let post = |post: Post<Request>| unsafe { post(self.pair.get(), request, &mut null_mut()) };
        check(verb.map_or(libc::ENOSYS, post), "post to a queue pair")
    }

    fn modify(&self, mut attributes: ibv_qp_attr, mask: u32) -> Result<()> {
        let modify = self.completions.device.library.ibv_modify_qp;
        // SAFETY: `self` owns the pair, and the attributes are a local of the header's type.
        let status = unsafe { modify(self.pair.get(), &mut attributes, IBV_QP_STATE | mask) };
        check(status, "connect a queue pair")
    }
}

fn bytes_of(mtu: u32) -> u32 {
    LEAST_MTU << (mtu.clamp(IBV_MTU_256, IBV_MTU_4096) - IBV_MTU_256)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PORT: Address = Address {
        gid: Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1),
        is_infiniband: true,
        needs_grh: false,
        partition: 0xffff,
        lid: 1,
        mtu: MOST_MTU,
        number: 2,
        first_packet: 3,
    };

    #[test]
    fn infiniband_has_a_route_header_between_subnets() {
        assert!(PORT.is_global(&Address { gid: Ipv6Addr::LOCALHOST, ..PORT }));
        assert!(!PORT.is_global(&PORT));
    }

    #[test]
    fn a_path_has_the_lower_mtu_whatever_the_peer_says() {
        let with = |mtu| PORT.path_mtu(&Address { mtu, ..PORT });
        assert_eq!([0, 1024, 1500, u32::MAX].map(with), [256, 1024, 1024, 4096]);
    }
}

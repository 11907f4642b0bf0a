//! Tests on a mock of `libibverbs`, for what Soft-RoCE never reports. It moves no data.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::{c_char, c_int, c_void};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::ptr::dangling_mut;
use std::sync::Arc;

use super::super::Settings;
use super::super::ffi::*;
use super::super::pipe::Pipe;
use super::super::ports::{Fabric, Partition, Port};
use super::super::verbs::{Completions, Device, Event, MOST_MTU, Result};

#[derive(Default)]
struct Mock {
    /// What it reports.
    port: ibv_port_attr,
    events: VecDeque<ibv_async_event>,
    /// What it has been told.
    acknowledged_events: usize,
    modifications: Vec<(ibv_qp_attr, u32)>,
    writes: Vec<u32>,
    /// What its objects' descriptors stand for.
    files: Vec<UnixStream>,
}

thread_local!(static MOCK: RefCell<Mock> = RefCell::default());

/// A verb that ignores its arguments.
macro_rules! verb {
    (fn($($kind:ty),*) -> $result:ty $body:block) => {{
        extern "C" fn verb($(_: $kind),*) -> $result $body
        verb
    }};
}

extern "C" fn destroy<T>(_: *mut T) -> c_int {
    0
}

fn leak<T>(object: T) -> *mut T {
    Box::into_raw(Box::new(object))
}

fn file() -> c_int {
    let (file, _) = UnixStream::pair().unwrap();
    let number = file.as_raw_fd();
    MOCK.with_borrow_mut(|mock| mock.files.push(file));
    number
}

extern "C" fn open(_: *mut ibv_device) -> *mut ibv_context {
    let ops = ibv_context_ops {
        post_recv: Some(verb!(fn(*mut ibv_qp,
                               *mut ibv_recv_wr,
                               *mut *mut ibv_recv_wr)
         -> c_int { 0 })),
        post_send: Some(post_send),
        ..Default::default()
    };
    leak(ibv_context { ops, cmd_fd: file(), async_fd: file(), ..Default::default() })
}

unsafe extern "C" fn list(count: *mut c_int) -> *mut *mut ibv_device {
    // SAFETY: the verb's caller gives room for the count.
    unsafe { *count = 1 };
    leak(dangling_mut())
}

unsafe extern "C" fn query(_: *mut ibv_context, _: u8, port: *mut ibv_port_attr) -> c_int {
    // SAFETY: the verb's caller gives room for the attributes.
    unsafe { *port = MOCK.with_borrow(|mock| mock.port) };
    0
}

unsafe extern "C" fn next_event(_: *mut ibv_context, event: *mut ibv_async_event) -> c_int {
    let next = MOCK.with_borrow_mut(|mock| mock.events.pop_front());
    // SAFETY: the verb's caller gives room for an event, and libc this thread's error number.
    unsafe { (*event, *libc::__errno_location()) = (next.unwrap_or_default(), libc::EAGAIN) };
    next.map_or(-1, |_| 0)
}

unsafe extern "C" fn modify(_: *mut ibv_qp, attributes: *mut ibv_qp_attr, mask: u32) -> c_int {
    // SAFETY: the verb's caller gives readable attributes.
    MOCK.with_borrow_mut(|mock| mock.modifications.push((unsafe { *attributes }, mask)));
    0
}

unsafe extern "C" fn post_send(
    _: *mut ibv_qp,
    request: *mut ibv_send_wr,
    _: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: `QueuePair::write` gives a request with one source.
    MOCK.with_borrow_mut(|mock| mock.writes.push(unsafe { (*(*request).sg_list).length }));
    0
}

static LIBRARY: Library = Library {
    ibv_get_device_list: list,
    ibv_open_device: open,
    ibv_query_port: query,
    ibv_get_async_event: next_event,
    ibv_modify_qp: modify,
    ibv_ack_async_event: verb!(fn(*mut ibv_async_event) -> () {
        MOCK.with_borrow_mut(|mock| mock.acknowledged_events += 1);
    }),
    ibv_get_device_name: verb!(fn(*mut ibv_device) -> *const c_char { c"mock0".as_ptr() }),
    ibv_alloc_pd: verb!(fn(*mut ibv_context) -> *mut ibv_pd { dangling_mut() }),
    ibv_reg_mr: verb!(fn(*mut ibv_pd, *mut u8, usize, u32) -> *mut ibv_mr {
        leak(ibv_mr::default())
    }),
    ibv_create_comp_channel: verb!(fn(*mut ibv_context) -> *mut ibv_comp_channel {
        leak(ibv_comp_channel { fd: file(), ..Default::default() })
    }),
    ibv_create_cq: verb!(
        fn(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int)
        -> *mut ibv_cq { dangling_mut() }
    ),
    ibv_create_qp: verb!(fn(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp {
        leak(ibv_qp::default())
    }),
    ibv_free_device_list: verb!(fn(*mut *mut ibv_device) -> () {}),
    ibv_close_device: destroy,
    ibv_dealloc_pd: destroy,
    ibv_dereg_mr: destroy,
    ibv_destroy_comp_channel: destroy,
    ibv_destroy_cq: destroy,
    ibv_destroy_qp: destroy,
    ibv_fork_init: verb!(fn() -> c_int { unreachable!() }),
    ibv_get_cq_event: verb!(
        fn(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int {
            unreachable!()
        }
    ),
    ibv_ack_cq_events: verb!(fn(*mut ibv_cq, u32) -> () { unreachable!() }),
    ibv_query_qp: verb!(
        fn(*mut ibv_qp, *mut ibv_qp_attr, u32, *mut ibv_qp_init_attr) -> c_int {
            unreachable!()
        }
    ),
    ibv_wc_status_str: verb!(fn(u32) -> *const c_char { unreachable!() }),
};

const DEFAULT_PARTITION: Partition = Partition { index: 0, key: 0xffff };

/// Port 1 of an InfiniBand device, which is active and has these other attributes.
fn device(attributes: ibv_port_attr, partition: Partition) -> Arc<Device> {
    MOCK.with_borrow_mut(|mock| mock.port = ibv_port_attr { state: IBV_PORT_ACTIVE, ..attributes });
    let (gid, fabric) = ("fe80::1".parse().unwrap(), Fabric::InfiniBand);
    let port = Port {
        device: "mock0".into(),
        number: 1,
        gid_index: 0,
        gid,
        fabric,
        partition,
        speed: None,
    };
    Arc::new(Device::open(&LIBRARY, port, &Settings::default()).unwrap())
}

fn pipe(attributes: ibv_port_attr, partition: Partition) -> Pipe {
    let completions = Completions::new(&device(attributes, partition), 1).unwrap();
    Pipe::new(&Arc::new(completions), MOST_MTU).unwrap()
}

fn connect([ours, theirs]: [Pipe; 2]) -> Result<()> {
    ours.pair.connect(&theirs.pair.address)
}

/// The attributes of the last change that had this bit in its mask.
fn last_set(bit: u32) -> ibv_qp_attr {
    MOCK.with_borrow(|mock| mock.modifications.iter().rfind(|it| it.1 & bit != 0).unwrap().0)
}

#[test]
fn a_size_limit_of_zero_is_no_limit() {
    let writes = |max_msg_sz| {
        let mut pipe = pipe(ibv_port_attr { max_msg_sz, ..Default::default() }, DEFAULT_PARTITION);
        assert_eq!(pipe.write(&[[0; 5000][..].into()]), Ok(5000));
        MOCK.with_borrow_mut(|mock| std::mem::take(&mut mock.writes))
    };
    assert_eq!(writes(0), [5000]);
    assert_eq!(writes(2048), [2048, 2048, 904]);
}

#[test]
fn infiniband_has_a_route_header_if_either_port_requires_one() {
    let is_global = |flags: [u32; 2]| {
        let with = |flags| ibv_port_attr { flags: flags as u8, ..Default::default() };
        connect(flags.map(|flags| pipe(with(flags), DEFAULT_PARTITION))).unwrap();
        last_set(IBV_QP_AV).ah_attr.is_global
    };
    let required = IBV_QPF_GRH_REQUIRED;
    assert_eq!([[0, 0], [required, 0], [0, required]].map(is_global), [0, 1, 1]);
}

#[test]
fn a_pair_is_in_its_ports_partition_and_needs_a_peer_that_admits_it() {
    let of = |key| pipe(ibv_port_attr::default(), Partition { index: 3, key });
    connect([0x8001, 0x0001].map(of)).unwrap();
    assert_eq!(last_set(IBV_QP_PKEY_INDEX).pkey_index, 3);
    for keys in [[0x7fff, 0x7fff], [0x8001, 0x8002]] {
        assert!(connect(keys.map(of)).unwrap_err().contains("HCCL_RDMA_PKEY_INDEX"));
    }
}

#[test]
fn every_event_is_acknowledged_and_those_of_the_port_are_reported() {
    const OF_A_QUEUE_PAIR: u32 = 1;
    let device = device(ibv_port_attr::default(), DEFAULT_PARTITION);
    let events = [
        (IBV_EVENT_PORT_ERR, 2),
        (IBV_EVENT_PORT_ERR, 1),
        (OF_A_QUEUE_PAIR, 1),
        (IBV_EVENT_PORT_ACTIVE, 2),
        (IBV_EVENT_PORT_ACTIVE, 1),
        (IBV_EVENT_DEVICE_FATAL, 0),
    ]
    .map(|(event_type, port)| ibv_async_event {
        event_type,
        element__port_num: port,
        ..Default::default()
    });
    MOCK.with_borrow_mut(|mock| mock.events.extend(events));
    let mut reported = Vec::new();
    assert!(device.read_events(|event| reported.push(event)));
    assert_eq!(reported, [Event::PortDown, Event::PortUp, Event::Fatal]);
    assert_eq!((device.outages(), MOCK.with_borrow(|mock| mock.acknowledged_events)), (2, 6));
}

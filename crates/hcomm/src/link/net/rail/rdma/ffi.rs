//! The part of `<infiniband/verbs.h>` that is used, under its own names. A test compares the two.

#![allow(non_camel_case_types, non_snake_case)]

use std::ffi::{c_char, c_int, c_void};

use crate::sys::fork::PerProcess;

/// Declares structs of which all zeroes is a valid value, and constants. A field whose name starts
/// with `_` stands for unused ones, and a struct with `..` may be longer in C.
macro_rules! declare {
    (
        $(struct $name:ident { $($field:ident: $kind:ty,)* } $(..$open:tt)?)*
        $(const $constant:ident = $value:expr;)*
    ) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name { $(pub $field: $kind,)* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: each struct that is declared below has only numbers, raw pointers and
                    // optional functions, for which zeroes are valid.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*
        $(pub const $constant: u32 = $value;)*

        /// Expressions in C that must be true.
        #[cfg(all(test, not(loom)))]
        pub fn assumptions() -> Vec<String> {
            let mut all = vec![$(format!("{} == {}", stringify!($constant), $constant)),*];
            $(
                let name = stringify!($name);
                let relation = if stringify!($($open)?).is_empty() { "==" } else { ">=" };
                all.push(format!("sizeof(struct {name}) {relation} {}", size_of::<$name>()));
                $(if !stringify!($field).starts_with('_') {
                    let (field, at) = (stringify!($field), std::mem::offset_of!($name, $field));
                    let field = field.replace("__", ".");
                    all.push(format!("offsetof(struct {name}, {field}) == {at}"));
                    all.push(format!("sizeof(((struct {name} *)0)->{field}) == {}", size_of::<$kind>()));
                })*
            )*
            all
        }
    };
}

pub enum ibv_device {}
pub enum ibv_pd {}
pub enum ibv_cq {}

pub type PollCq = unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int;
pub type NotifyCq = unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int;
pub type Post<Request> =
    unsafe extern "C" fn(*mut ibv_qp, *mut Request, *mut *mut Request) -> c_int;

declare! {
    struct ibv_context_ops {
        _before: [usize; 11],
        poll_cq: Option<PollCq>,
        req_notify_cq: Option<NotifyCq>,
        _between: [usize; 12],
        post_send: Option<Post<ibv_send_wr>>,
        post_recv: Option<Post<ibv_recv_wr>>,
        _after: [usize; 5],
    }
    struct ibv_context { _device: usize, ops: ibv_context_ops, cmd_fd: c_int, async_fd: c_int, } .._
    struct ibv_comp_channel { _context: usize, fd: c_int, } .._
    struct ibv_mr { _before: [usize; 4], _handle: u32, lkey: u32, rkey: u32, }
    struct ibv_qp { _before: [usize; 6], _handle: u32, qp_num: u32, } .._
    struct ibv_port_attr {
        state: u32,
        _max_mtu: u32,
        active_mtu: u32,
        _between: [u32; 2],
        max_msg_sz: u32,
        _counters: [u16; 5],
        lid: u16,
        _sm_lid: u16,
        _link: [u8; 9],
        flags: u8,
        _after: u32,
    } .._
    struct ibv_async_event {
        _alignment: [usize; 0],
        element__port_num: c_int,
        _rest_of_a_pointer: u32,
        event_type: u32,
    }
    struct ibv_qp_cap {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }
    struct ibv_qp_init_attr {
        _context: usize,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        _srq: usize,
        cap: ibv_qp_cap,
        qp_type: u32,
        sq_sig_all: c_int,
    }
    struct ibv_global_route {
        dgid: [u64; 2],
        _flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
    }
    struct ibv_ah_attr {
        grh: ibv_global_route,
        dlid: u16,
        sl: u8,
        _between: [u8; 2],
        is_global: u8,
        port_num: u8,
    }
    struct ibv_qp_attr {
        qp_state: u32,
        _cur_qp_state: u32,
        path_mtu: u32,
        _between: [u32; 2],
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        _cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr,
        _alt_ah_attr: ibv_ah_attr,
        pkey_index: u16,
        _draining: [u8; 4],
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        _after: [u32; 2],
    }
    struct ibv_sge { addr: u64, length: u32, lkey: u32, }
    struct ibv_send_wr {
        wr_id: u64,
        _next: usize,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
        opcode: u32,
        send_flags: u32,
        imm_data: u32,
        wr__rdma__remote_addr: u64,
        wr__rdma__rkey: u32,
        _after: [u64; 9],
    }
    struct ibv_recv_wr { wr_id: u64, _next: usize, _sg_list: usize, num_sge: c_int, }
    struct ibv_wc {
        wr_id: u64,
        status: u32,
        _opcode: u32,
        vendor_err: u32,
        _byte_len: u32,
        imm_data: u32,
        _after: [u32; 5],
    }

    const IBV_ACCESS_LOCAL_WRITE = 1;
    const IBV_ACCESS_REMOTE_WRITE = 2;
    const IBV_EVENT_DEVICE_FATAL = 8;
    const IBV_EVENT_PORT_ACTIVE = 9;
    const IBV_EVENT_PORT_ERR = 10;
    const IBV_FORK_UNNEEDED = 2;
    const IBV_MTU_256 = 1;
    const IBV_MTU_4096 = 5;
    const IBV_NODE_RNIC = 4;
    const IBV_NODE_USNIC = 5;
    const IBV_NODE_USNIC_UDP = 6;
    const IBV_NODE_UNSPECIFIED = 7;
    const IBV_PORT_ACTIVE = 4;
    const IBV_QPF_GRH_REQUIRED = 1;
    const IBV_QPT_RC = 2;
    const IBV_QPS_INIT = 1;
    const IBV_QPS_RTR = 2;
    const IBV_QPS_RTS = 3;
    const IBV_QPS_ERR = 6;
    const IBV_QP_STATE = 1;
    const IBV_QP_ACCESS_FLAGS = 1 << 3;
    const IBV_QP_PKEY_INDEX = 1 << 4;
    const IBV_QP_PORT = 1 << 5;
    const IBV_QP_AV = 1 << 7;
    const IBV_QP_PATH_MTU = 1 << 8;
    const IBV_QP_TIMEOUT = 1 << 9;
    const IBV_QP_RETRY_CNT = 1 << 10;
    const IBV_QP_RNR_RETRY = 1 << 11;
    const IBV_QP_RQ_PSN = 1 << 12;
    const IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13;
    const IBV_QP_MIN_RNR_TIMER = 1 << 15;
    const IBV_QP_SQ_PSN = 1 << 16;
    const IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17;
    const IBV_QP_DEST_QPN = 1 << 20;
    const IBV_WR_RDMA_WRITE = 0;
    const IBV_WR_RDMA_WRITE_WITH_IMM = 1;
    const IBV_SEND_SIGNALED = 2;
    const IBV_SEND_INLINE = 8;
    const IBV_WC_SUCCESS = 0;
    const IBV_WC_LOC_LEN_ERR = 1;
    const IBV_WC_LOC_QP_OP_ERR = 2;
    const IBV_WC_LOC_PROT_ERR = 4;
    const IBV_WC_WR_FLUSH_ERR = 5;
    const IBV_WC_REM_INV_REQ_ERR = 9;
    const IBV_WC_REM_ACCESS_ERR = 10;
    const IBV_WC_RETRY_EXC_ERR = 12;
}

macro_rules! library {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// `libibverbs`, which stays loaded.
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Library {
            fn bind(file: &libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: the list below has the types that `verbs.h` gives these functions, and
                // `load` never unloads the file.
                unsafe { Ok(Self { $($name: *file.get(stringify!($name).as_bytes())?,)* }) }
            }
        }
    };
}

library! {
    ibv_fork_init() -> c_int;
    ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list(*mut *mut ibv_device);
    ibv_get_device_name(*mut ibv_device) -> *const c_char;
    ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    ibv_ack_async_event(*mut ibv_async_event);
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_reg_mr(*mut ibv_pd, *mut u8, usize, u32) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events(*mut ibv_cq, u32);
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, u32) -> c_int;
    ibv_query_qp(*mut ibv_qp, *mut ibv_qp_attr, u32, *mut ibv_qp_init_attr) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
    ibv_wc_status_str(u32) -> *const c_char;
}

impl Library {
    pub fn get() -> Result<&'static Self, String> {
        static LIBRARY: PerProcess<Result<Library, String>> = PerProcess::new(|| {
            Library::load().map_err(|error| format!("{error}; install rdma-core's libibverbs"))
        });
        LIBRARY.as_ref().map_err(String::clone)
    }

    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: loading it and the two calls about forks have no conditions. It is leaked, so
        // the bound functions stay valid.
        unsafe {
            let file = Box::leak(Box::new(libloading::Library::new("libibverbs.so.1")?));
            let library = Self::bind(file)?;
            // On older kernels, a fork would part a driver's queues from the pages that the device
            // uses. It is too late for this if another library has registered memory.
            let status = file.get::<unsafe extern "C" fn() -> u32>(b"ibv_is_fork_initialized");
            if !status.is_ok_and(|status| status() == IBV_FORK_UNNEEDED) {
                (library.ibv_fork_init)();
            }
            Ok(library)
        }
    }
}

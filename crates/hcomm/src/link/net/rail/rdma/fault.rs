//! Putting RDMA's failures into words.

use std::ffi::CStr;
use std::io;

use super::ffi::*;
use crate::sys::rdma::lock_limit;

/// The sentence for a refused verb.
pub(super) fn refusal(action: &str, error: io::Error) -> String {
    let advice = match (error.raw_os_error(), lock_limit()) {
        (Some(libc::ENOMEM | libc::EPERM | libc::EAGAIN), Some(limit)) => format!(
            "; RDMA locks memory, and `ulimit -l` allows {} KiB, so make it unlimited",
            limit >> 10
        ),
        (Some(libc::EMFILE), _) => "; raise the descriptor limit with `ulimit -n`".into(),
        (Some(libc::ETIMEDOUT | libc::ENETUNREACH | libc::EHOSTUNREACH), _) => {
            format!("; {NO_PATH}")
        }
        _ => String::new(),
    };
    format!("cannot {action}: {error}{advice}")
}

pub(super) const PORT_DOWN: &str = "the port is down; check its cable and its switch";

pub(super) const NO_PATH: &str = "the two GIDs may have no path between them, so check \
    HCCL_RDMA_DEVICE, HCCL_RDMA_GID_INDEX, and that UDP port 4791 is open";

/// The sentence for a failed completion.
pub(super) fn failure(library: &Library, completion: &ibv_wc) -> String {
    // SAFETY: libibverbs returns a static string for any number, and is never unloaded.
    let status = unsafe { CStr::from_ptr((library.ibv_wc_status_str)(completion.status)) };
    let cause = match completion.status {
        IBV_WC_RETRY_EXC_ERR => {
            format!("{NO_PATH}; on a congested network, raise HCCL_RDMA_TIMEOUT")
        }
        IBV_WC_LOC_LEN_ERR | IBV_WC_REM_INV_REQ_ERR => {
            "the ends may disagree on the packet size, so try a lower HCCL_RDMA_MTU".into()
        }
        IBV_WC_LOC_PROT_ERR | IBV_WC_REM_ACCESS_ERR => {
            "a buffer may have been freed while a call was using it".into()
        }
        IBV_WC_LOC_QP_OP_ERR | IBV_WC_WR_FLUSH_ERR => {
            "the port may have gone down or lost its address, so see `ibv_devinfo -v`".into()
        }
        _ => "the device may have failed, so see `dmesg` on both hosts".into(),
    };
    format!("{} (vendor code {:#x}); {cause}", status.to_string_lossy(), completion.vendor_err)
}

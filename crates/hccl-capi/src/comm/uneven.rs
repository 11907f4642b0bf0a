//! The collectives whose blocks the caller lays out.

use std::borrow::Cow;
use std::ffi::{c_int, c_void};

use hccl::{Blocks, DataType, Operands};

use super::collectives::queue;
use super::communicator::COMMUNICATORS;
use super::types::{data_type, reduction};
use crate::acl::stream;
use crate::failure::{Result, hccl_call};
use crate::handles::Handle;
use crate::pointers::In;

/// An array of `uint64_t`.
type Counts = In<usize>;
const _: () = assert!(size_of::<usize>() == size_of::<u64>());

/// The type in which an all-to-all is counted, and how many of it make an element of each side.
struct Units {
    element: DataType,
    per_sent: usize,
    per_received: usize,
}

impl Units {
    fn new(sent: c_int, received: c_int) -> Result<Self> {
        let (sent, received) = (data_type("sendType", sent)?, data_type("recvType", received)?);
        Ok(match sent == received {
            true => Self { element: sent, per_sent: 1, per_received: 1 },
            false => {
                Self { element: DataType::U8, per_sent: sent.size(), per_received: received.size() }
            }
        })
    }
}

/// A product that saturates is refused later, as too large for any buffer.
fn scaled(counts: &[usize], factor: usize) -> Cow<'_, [usize]> {
    match factor {
        1 => counts.into(),
        _ => counts.iter().map(|count| count.saturating_mul(factor)).collect(),
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclAllGatherV(
    input: *const c_void,
    count: u64,
    output: *mut c_void,
    counts: Counts,
    displacements: Counts,
    element: c_int,
    comm: Handle,
    stream: Handle,
) -> c_int {
    // SAFETY: the C caller gives both arrays an entry for each rank, and keeps the buffers valid
    // for those until the stream is past this.
    unsafe {
        queue("HcclAllGatherV", (input, output, count, element), (comm, stream), |comm, data| {
            let counts = counts.array("recvCounts", comm.size())?;
            let displacements = displacements.array("recvDispls", comm.size())?;
            Ok(comm.all_gather_v(data, Blocks::displaced(counts, displacements))?)
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclReduceScatterV(
    input: *const c_void,
    counts: Counts,
    displacements: Counts,
    output: *mut c_void,
    count: u64,
    element: c_int,
    op: c_int,
    comm: Handle,
    stream: Handle,
) -> c_int {
    let buffers = (input, output, count, element);
    // SAFETY: the C caller gives both arrays an entry for each rank, and keeps the buffers valid
    // for those until the stream is past this.
    unsafe {
        queue("HcclReduceScatterV", buffers, (comm, stream), |comm, data| {
            let counts = counts.array("sendCounts", comm.size())?;
            let blocks = Blocks::displaced(counts, displacements.array("sendDispls", comm.size())?);
            Ok(comm.reduce_scatter_v(data, blocks, reduction(op)?)?)
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclAlltoAllV(
    input: *const c_void,
    send_counts: Counts,
    send_displacements: Counts,
    send_element: c_int,
    output: *mut c_void,
    recv_counts: Counts,
    recv_displacements: Counts,
    recv_element: c_int,
    comm: Handle,
    stream: Handle,
) -> c_int {
    hccl_call("HcclAlltoAllV", || {
        let (comm, stream) = (COMMUNICATORS.get(comm)?, stream::get(stream)?);
        let Units { element, per_sent, per_received } = Units::new(send_element, recv_element)?;
        // SAFETY: the C caller gives each array an entry for each rank.
        let read = |name, array, factor| unsafe {
            Counts::array(array, name, comm.size()).map(|counts| scaled(counts, factor))
        };
        let send_counts = read("sendCounts", &send_counts, per_sent)?;
        let send_displacements = read("sdispls", &send_displacements, per_sent)?;
        let recv_counts = read("recvCounts", &recv_counts, per_received)?;
        let recv_displacements = read("rdispls", &recv_displacements, per_received)?;
        // SAFETY: the C caller keeps the buffers valid for these counts while the call is queued.
        let data = unsafe { Operands::raw(input.cast(), output.cast(), 0, element, Some(&stream)) };
        Ok(comm.all_to_all_v(
            data,
            Blocks::displaced(&send_counts, &send_displacements),
            Blocks::displaced(&recv_counts, &recv_displacements),
        )?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclAlltoAllVC(
    input: *const c_void,
    matrix: Counts,
    send_element: c_int,
    output: *mut c_void,
    recv_element: c_int,
    comm: Handle,
    stream: Handle,
) -> c_int {
    hccl_call("HcclAlltoAllVC", || {
        let (comm, stream) = (COMMUNICATORS.get(comm)?, stream::get(stream)?);
        let Units { element, per_sent, .. } = Units::new(send_element, recv_element)?;
        // SAFETY: the C caller gives the matrix an entry for each pair of ranks.
        let matrix = unsafe { matrix.array("sendCountMatrix", comm.size() * comm.size()) }?;
        // SAFETY: the C caller keeps the buffers valid for these counts while the call is queued.
        let data = unsafe { Operands::raw(input.cast(), output.cast(), 0, element, Some(&stream)) };
        Ok(comm.all_to_all_vc(data, &scaled(matrix, per_sent))?)
    })
}

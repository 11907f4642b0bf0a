//! Windows: memory of the runtime that the ranks of one server reach through pointers.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hccl::internal::SharedWindow;
use hcomm::Allocation;

use super::communicator::COMMUNICATORS;
use crate::acl::memory::allocation_holding;
use crate::acl::virtual_memory::mapped_allocation;
use crate::address_map::{Region, Span};
use crate::failure::{Code, Failure, Result, hccl_call, invalid, require};
use crate::handles::{Handle, Handles};
use crate::pointers::{In, Out};

/// How long a communicator's end waits for peers to let go of its windows.
const LONGEST_PARTING: Duration = Duration::from_secs(5);

struct Window {
    comm: Handle,
    region: Region,
    shared: SharedWindow,
}

/// Shared, so that a thread that waits for a peer does not hold up the others.
static WINDOWS: Handles<Arc<Window>> = Handles::new("window", 0x57);

fn get(window: Handle) -> Result<Arc<Window>> {
    WINDOWS.get(window).map(|window| Arc::clone(&window))
}

fn get_of(comm: Handle, window: Handle) -> Result<Arc<Window>> {
    COMMUNICATORS.get(comm)?;
    let window = get(window)?;
    require!(window.comm == comm, "the window is another communicator's; pass that one");
    Ok(window)
}

fn memory_holding(span: Span) -> Option<(Region, Arc<Allocation>)> {
    mapped_allocation(span).or_else(|| allocation_holding(span))
}

fn register(comm: Handle, start: *mut c_void, size: u64, is_symmetric: bool) -> Result<Handle> {
    on_gpus!(crate::gpu::refuse("registered memory", "make the calls without it"));
    let (member, span) = (COMMUNICATORS.get(comm)?, Span::new("addr", start, size as usize)?);
    let limit = member.inherited.window_gibibytes;
    require!(
        !is_symmetric || size.div_ceil(1 << 30) <= limit,
        "size is {size}, above the limit of {limit} GB; raise hcclSymWinMaxMemSizePerRank"
    );
    let (region, memory) = memory_holding(span).ok_or_else(|| {
        invalid(format!("{span} are not in one mapping or allocation of the runtime"))
    })?;
    let shared =
        SharedWindow::new(&member, (memory, region.span.len()), region.span.start, is_symmetric)?;
    WINDOWS.insert(Arc::new(Window { comm, region, shared }))
}

fn deregister(window: Handle) -> Result {
    get(window)?.shared.close(None)?;
    WINDOWS.remove(window).map(drop)
}

pub fn deregister_all(comm: Handle) {
    let deadline = Instant::now() + LONGEST_PARTING;
    let own = WINDOWS.iter().filter(|(_, window)| window.comm == comm).map(|(handle, _)| handle);
    // Another thread may have come first.
    for window in own.collect::<Vec<_>>().into_iter().flat_map(|it| WINDOWS.remove(it)) {
        // If a peer has not let go, the memory is never reused.
        let _ = window.shared.close(Some(deadline.saturating_duration_since(Instant::now())));
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclCommSymWinRegister(
    comm: Handle,
    start: *mut c_void,
    size: u64,
    window: Out<Handle>,
    flag: u32,
) -> c_int {
    hccl_call("HcclCommSymWinRegister", || {
        require!(flag <= 1, "flag is {flag}; pass 0 or 1");
        window.set_with("winHandle", || register(comm, start, size, true))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclCommSymWinDeregister(window: Handle) -> c_int {
    hccl_call("HcclCommSymWinDeregister", || deregister(window))
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclCommRegister(
    comm: Handle,
    start: *mut c_void,
    size: u64,
    window: Out<Handle>,
    _flag: u32,
) -> c_int {
    hccl_call("HcclCommRegister", || {
        window.set_with("handle", || register(comm, start, size, false))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclCommExchangeMem(
    comm: Handle,
    window: Handle,
    peers: In<u32>,
    count: u32,
) -> c_int {
    hccl_call("HcclCommExchangeMem", || {
        let (count, size) = (count as usize, COMMUNICATORS.get(comm)?.size());
        let window = get_of(comm, window)?;
        require!(count <= size, "peerRankNum is {count}, but the communicator has {size} ranks");
        // SAFETY: the C caller gives `peerRanks` `peerRankNum` entries.
        let peers = unsafe { peers.array("peerRanks", count) }?;
        Ok(window.shared.exchange(&Vec::from_iter(peers.iter().map(|&rank| rank as usize)))?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclCommDeregister(comm: Handle, window: Handle) -> c_int {
    hccl_call("HcclCommDeregister", || get_of(comm, window).and_then(|_| deregister(window)))
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclSymWinGetPeerPointer(
    window: Handle,
    offset: usize,
    rank: u32,
    pointer: Out<*mut u8>,
) -> c_int {
    hccl_call("HcclSymWinGetPeerPointer", || {
        let (window, rank) = (get(window)?, rank as usize);
        pointer.set_with("ptr", || {
            let own = std::ptr::with_exposed_provenance_mut(window.region.span.start);
            let (start, len) = match rank == window.shared.rank() {
                true => (own, window.region.span.len()),
                false => window.shared.peer(rank)?,
            };
            require!(offset < len, "offset is {offset}, but rank {rank}'s window has {len} bytes");
            Ok(start.wrapping_add(offset))
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclCommSymWinGet(
    comm: Handle,
    start: *mut c_void,
    size: usize,
    window: Out<Handle>,
    offset: Out<usize>,
) -> c_int {
    hccl_call("HcclCommSymWinGet", || {
        COMMUNICATORS.get(comm)?;
        let span = Span::new("ptr", start, size)?;
        let (window, offset) = (window.target("winHandle")?, offset.target("offset")?);
        let region = memory_holding(span).map(|(region, _)| region);
        let found = WINDOWS.iter().find(|(_, own)| own.comm == comm && Some(own.region) == region);
        let (handle, found) = found.ok_or_else(|| {
            let message = format!("no window of this communicator holds {span}; register one");
            Failure::new(Code::NOT_FOUND, message)
        })?;
        window.set(handle);
        offset.set(span.start - found.region.span.start);
        Ok(())
    })
}

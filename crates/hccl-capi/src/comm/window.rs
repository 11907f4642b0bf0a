//! Symmetric windows. Peers read all runtime memory in place anyway, so a window is only a record.

use std::ffi::{c_int, c_void};

use super::communicator::COMMUNICATORS;
use crate::acl::memory::allocation_holding;
use crate::acl::virtual_memory::mapping_holding;
use crate::address_map::{Region, Span};
use crate::failure::{Code, Failure, hccl_call, invalid, require};
use crate::handles::{Handle, Handles};
use crate::pointers::Out;

struct Window {
    comm: Handle,
    region: Region,
}

static WINDOWS: Handles<Window> = Handles::new("symmetric window", 0x57);

fn region_holding(span: Span) -> Option<Region> {
    mapping_holding(span).map(|(mapping, _)| mapping).or_else(|| allocation_holding(span))
}

pub fn deregister_all(comm: Handle) {
    let own = WINDOWS.iter().filter(|(_, window)| window.comm == comm).map(|(handle, _)| handle);
    for handle in own.collect::<Vec<_>>() {
        // Another thread may have come first.
        let _ = WINDOWS.remove(handle);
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
        let (member, span) = (COMMUNICATORS.get(comm)?, Span::new("addr", start, size as usize)?);
        require!(flag <= 1, "flag is {flag}; pass 0 or 1");
        let limit = member.window_gibibytes;
        require!(
            size.div_ceil(1 << 30) <= limit,
            "size is {size}, above the limit of {limit} GB; raise hcclSymWinMaxMemSizePerRank"
        );
        let region = region_holding(span).ok_or_else(|| {
            invalid(format!("{span} are not in one mapping or allocation of the runtime"))
        })?;
        window.set_with("winHandle", || WINDOWS.insert(Window { comm, region }))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclCommSymWinDeregister(window: Handle) -> c_int {
    hccl_call("HcclCommSymWinDeregister", || WINDOWS.remove(window).map(drop))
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
        let region = region_holding(span);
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

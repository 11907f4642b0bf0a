//! Announced ranges and their active blocks. Peers read all runtime memory in place anyway, so
//! these calls only keep HCCL's rules, which a program must keep to be portable.

use std::ffi::{c_int, c_void};
use std::sync::Mutex;

use hcomm::sys::fork::PerProcess;

use super::communicator::COMMUNICATORS;
use crate::acl::virtual_memory::{mapping_holding, reservation_holding};
use crate::address_map::{AddressMap, Region, Span, address};
use crate::failure::{hccl_call, invalid, require};
use crate::handles::Handle;
use crate::lock;

struct Registry {
    /// Each with the reservation that it is in.
    announced: AddressMap<Region>,
    /// Each with the mapping that it is in.
    active: AddressMap<Region>,
}

static REGISTRY: PerProcess<Mutex<Registry>> = PerProcess::new(|| {
    Mutex::new(Registry { announced: AddressMap::new(), active: AddressMap::new() })
});

impl Registry {
    /// Forgets what has been released or unmapped, since its addresses may come again.
    fn prune(&mut self) {
        self.announced.retain(|&range| reservation_holding(range.span) == Some(range));
        self.active.retain(|&mapping| {
            mapping_holding(mapping.span).is_some_and(|(current, _)| current == mapping)
        });
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclCommSetMemoryRange(
    comm: Handle,
    base: *mut c_void,
    size: usize,
    alignment: usize,
    flags: u64,
) -> c_int {
    hccl_call("HcclCommSetMemoryRange", || {
        COMMUNICATORS.get(comm)?;
        let span = Span::new("baseVirPtr", base, size)?;
        require!(
            (alignment, flags) == (0, 0),
            "alignment is {alignment} and flags {flags}; pass 0 for both"
        );
        let reservation = reservation_holding(span).ok_or_else(|| {
            invalid(format!("{span} are not in one range from aclrtReserveMemAddress"))
        })?;
        let mut registry = lock(&REGISTRY);
        registry.prune();
        let is_new = registry.announced.overlapping(span).is_none();
        require!(is_new, "some of {span} are announced already; unset that range first");
        registry.announced.insert(span, reservation);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclCommUnsetMemoryRange(comm: Handle, base: *mut c_void) -> c_int {
    hccl_call("HcclCommUnsetMemoryRange", || {
        COMMUNICATORS.get(comm)?;
        let mut registry = lock(&REGISTRY);
        let unknown = || invalid(format!("{base:p} is not the start of an announced range"));
        let range = registry.announced.starting_at(address("baseVirPtr", base)?);
        let span = range.ok_or_else(unknown)?.0.span;
        registry.prune();
        if let Some((block, _)) = registry.active.overlapping(span) {
            return Err(invalid(format!("{} are still active; deactivate them first", block.span)));
        }
        registry.announced.remove(span.start);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclCommActivateCommMemory(
    comm: Handle,
    start: *mut c_void,
    size: usize,
    offset: usize,
    physical: Handle,
    flags: u64,
) -> c_int {
    hccl_call("HcclCommActivateCommMemory", || {
        COMMUNICATORS.get(comm)?;
        let span = Span::new("virPtr", start, size)?;
        require!(
            (offset, flags) == (0, 0),
            "offset is {offset} and flags {flags}; pass 0 for both"
        );
        let mut registry = lock(&REGISTRY);
        registry.prune();
        let is_announced = registry.announced.holding(span).is_some();
        require!(is_announced, "{span} are not in one range; call HcclCommSetMemoryRange first");
        let (mapping, backing) = mapping_holding(span)
            .ok_or_else(|| invalid(format!("{span} are not in one mapping; map them first")))?;
        require!(backing == physical, "handle is not the memory that is mapped at {start:p}");
        let is_new = registry.active.overlapping(span).is_none();
        require!(is_new, "some of {span} are active already; deactivate that block first");
        registry.active.insert(span, mapping);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclCommDeactivateCommMemory(comm: Handle, start: *mut c_void) -> c_int {
    hccl_call("HcclCommDeactivateCommMemory", || {
        COMMUNICATORS.get(comm)?;
        let block = lock(&REGISTRY).active.remove(address("virPtr", start)?);
        require!(block.is_some(), "{start:p} is not the start of an active block");
        Ok(())
    })
}

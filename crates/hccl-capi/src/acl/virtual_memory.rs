//! Address ranges, physical memory, and mappings of the one into the other.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex};

use hcomm::sys::fork::PerProcess;
use hcomm::{Allocation, Reservation};

use super::{context, memory, retired};
use crate::address_map::{AddressMap, Region, Span, address};
use crate::failure::{Code, Failure, Result, acl_call, invalid, not_in_enum, require};
use crate::handles::{Handle, Handles};
use crate::lock;
use crate::pointers::{In, Out};

const GRANULARITY: usize = Reservation::GRANULARITY;

/// `aclrtPhysicalMemProp`
#[repr(C)]
pub struct Properties {
    handle_type: c_int,
    allocation_type: c_int,
    attribute: c_int,
    location_id: u32,
    location_type: c_int,
    reserved: u64,
}

struct Physical {
    allocation: Arc<Allocation>,
    size: usize,
}

/// It keeps its reservation alive, since it may outlast the release as retired memory.
struct Mapping {
    reservation: Arc<Mutex<Reservation>>,
    offset: usize,
    physical: Handle,
    allocation: Arc<Allocation>,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        lock(&self.reservation).vacate(self.offset);
    }
}

struct Space {
    reservations: AddressMap<Arc<Mutex<Reservation>>>,
    mappings: AddressMap<Mapping>,
}

static PHYSICAL: Handles<Physical> = Handles::new("physical memory handle", 0x50);
static SPACE: PerProcess<Mutex<Space>> = PerProcess::new(|| {
    Mutex::new(Space { reservations: AddressMap::new(), mappings: AddressMap::new() })
});

/// The reservation that holds all of `span`.
pub fn reservation_holding(span: Span) -> Option<Region> {
    Some(lock(&SPACE).reservations.holding(span)?.0)
}

/// The mapping that holds all of `span`, and the physical memory behind it.
pub fn mapping_holding(span: Span) -> Option<(Region, Handle)> {
    lock(&SPACE).mappings.holding(span).map(|(region, mapping)| (*region, mapping.physical))
}

/// The mapping that holds all of `span`, and the allocation that it shows.
pub fn mapped_allocation(span: Span) -> Option<(Region, Arc<Allocation>)> {
    lock(&SPACE).mappings.holding(span).map(|(region, it)| (*region, it.allocation.clone()))
}

impl Properties {
    fn check(&self) -> Result {
        for (name, value, is_known, kind) in [
            ("handleType", self.handle_type, self.handle_type == 0, "aclrtMemHandleType"),
            (
                "allocationType",
                self.allocation_type,
                self.allocation_type == 0,
                "aclrtMemAllocationType",
            ),
            (
                "location.type",
                self.location_type,
                matches!(self.location_type, 0..=2 | 4),
                "aclrtMemLocationType",
            ),
        ] {
            if !is_known {
                return Err(not_in_enum(name, value, kind));
            }
        }
        memory::check_attribute("memAttr", self.attribute)
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtMemGetAllocationGranularity(
    properties: In<Properties>,
    option: c_int,
    granularity: Out<usize>,
) -> c_int {
    acl_call("aclrtMemGetAllocationGranularity", || {
        properties.get("prop")?;
        require!(matches!(option, 0 | 1), "option is {option}; ask for the minimum or recommended");
        granularity.set("granularity", GRANULARITY)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtReserveMemAddress(
    start: Out<*mut c_void>,
    size: usize,
    alignment: usize,
    _hint: *mut c_void,
    _flags: u64,
) -> c_int {
    acl_call("aclrtReserveMemAddress", || {
        require!(size > 0, "size is 0; ask for at least one byte");
        require!(
            alignment == 0 || GRANULARITY.is_multiple_of(alignment),
            "alignment is {alignment}; pass 0, which aligns to {GRANULARITY} bytes"
        );
        start.set_with("virPtr", || {
            let reservation =
                Reservation::new(size).map_err(|error| Failure::new(Code::MEMORY, error))?;
            let addresses = reservation.addresses();
            let span = Span { start: addresses.start.addr(), end: addresses.end.addr() };
            lock(&SPACE).reservations.insert(span, Arc::new(Mutex::new(reservation)));
            Ok(addresses.start.cast())
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtReleaseMemAddress(start: *mut c_void) -> c_int {
    acl_call("aclrtReleaseMemAddress", || {
        let mut space = lock(&SPACE);
        let unknown = || invalid(format!("{start:p} is not the start of a reserved range"));
        let span =
            space.reservations.starting_at(address("virPtr", start)?).ok_or_else(unknown)?.0.span;
        if let Some((mapped, _)) = space.mappings.overlapping(span) {
            return Err(invalid(format!("{} are still mapped; unmap them first", mapped.span)));
        }
        space.reservations.remove(span.start);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtMallocPhysical(
    handle: Out<Handle>,
    size: usize,
    properties: In<Properties>,
    flags: u64,
) -> c_int {
    acl_call("aclrtMallocPhysical", || {
        properties.get("prop")?.check()?;
        require!(flags == 0, "flags is {flags}; pass 0");
        let size = size.checked_next_multiple_of(GRANULARITY).unwrap_or(size);
        handle.set_with("handle", || {
            PHYSICAL.insert(Physical { allocation: Arc::new(memory::allocate(size)?), size })
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtFreePhysical(handle: Handle) -> c_int {
    acl_call("aclrtFreePhysical", || PHYSICAL.remove(handle).map(drop))
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtMapMem(
    start: *mut c_void,
    size: usize,
    offset: usize,
    handle: Handle,
    flags: u64,
) -> c_int {
    acl_call("aclrtMapMem", || {
        let span = Span::new("virPtr", start, size)?;
        let (allocation, room) =
            PHYSICAL.get(handle).map(|physical| (physical.allocation.clone(), physical.size))?;
        require!(
            (offset, flags) == (0, 0),
            "offset is {offset} and flags {flags}; pass 0 for both"
        );
        require!(size <= room, "size is {size}, but the physical memory has only {room} bytes");
        require!(
            (span.start | size).is_multiple_of(GRANULARITY),
            "{span} must start and end at multiples of {GRANULARITY}"
        );
        let unreserved = || invalid(format!("{span} are not in one range; reserve them first"));
        reservation_holding(span).ok_or_else(unreserved)?;
        retired::evict(span, context::device()?);

        let mut space = lock(&SPACE);
        let (range, reservation) = space.reservations.holding(span).ok_or_else(unreserved)?;
        let (offset, reservation) = (span.start - range.span.start, reservation.clone());
        let placed = lock(&reservation).place(offset, size, allocation.clone());
        let was_vacant = placed.map_err(|error| Failure::new(Code::MEMORY, error))?;
        require!(was_vacant, "some of {span} are mapped already; unmap them first");
        space.mappings.insert(span, Mapping { reservation, offset, physical: handle, allocation });
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtUnmapMem(start: *mut c_void) -> c_int {
    acl_call("aclrtUnmapMem", || {
        let mapping = lock(&SPACE).mappings.remove(address("virPtr", start)?);
        let unknown = || invalid(format!("{start:p} is not the start of a mapping"));
        let (region, mapping) = mapping.ok_or_else(unknown)?;
        retired::add(region.span, mapping);
        Ok(())
    })
}

//! Copies and fills. All memory is the host's, so a copy's kind means nothing.

use std::ffi::{c_int, c_void};

use super::{capture, stream};
use crate::address_map::Span;
use crate::failure::{Result, acl_call, require};
use crate::handles::Handle;
use crate::pointers::check_bounds;

/// Checks a call on `count` bytes of each named buffer, and tells whether it has work to do.
fn has_work(
    count: usize,
    (limit, room): (&str, usize),
    buffers: &[(&str, *const c_void)],
) -> Result<bool> {
    require!(count <= room, "count is {count}, but {limit} is only {room}");
    for &(name, start) in buffers.iter().filter(|_| count > 0) {
        Span::new(name, start, count)?;
        check_bounds(name, start, count)?;
        hcomm::note_use(start.cast(), count);
    }
    Ok(count > 0)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtMemcpy(
    into: *mut c_void,
    room: usize,
    from: *const c_void,
    count: usize,
    _kind: c_int,
) -> c_int {
    acl_call("aclrtMemcpy", || {
        capture::check_synchronous_write()?;
        if has_work(count, ("destMax", room), &[("dst", into), ("src", from)])? {
            // SAFETY: the C caller gives both buffers `count` bytes.
            unsafe { into.cast::<u8>().copy_from(from.cast(), count) };
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtMemcpyAsync(
    into: *mut c_void,
    room: usize,
    from: *const c_void,
    count: usize,
    _kind: c_int,
    stream: Handle,
) -> c_int {
    acl_call("aclrtMemcpyAsync", || {
        let stream = stream::get(stream)?;
        if has_work(count, ("destMax", room), &[("dst", into), ("src", from)])? {
            // SAFETY: the C caller gives both buffers `count` bytes while it is queued.
            unsafe { stream.copy_raw(from.cast(), into.cast(), count) }?;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtMemset(
    into: *mut c_void,
    room: usize,
    value: i32,
    count: usize,
) -> c_int {
    acl_call("aclrtMemset", || {
        capture::check_synchronous_write()?;
        if has_work(count, ("maxCount", room), &[("devPtr", into)])? {
            // SAFETY: the C caller gives the buffer `count` bytes.
            unsafe { into.cast::<u8>().write_bytes(value as u8, count) };
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtMemsetAsync(
    into: *mut c_void,
    room: usize,
    value: i32,
    count: usize,
    stream: Handle,
) -> c_int {
    acl_call("aclrtMemsetAsync", || {
        let stream = stream::get(stream)?;
        if has_work(count, ("maxCount", room), &[("devPtr", into)])? {
            // SAFETY: the C caller gives the buffer `count` bytes while it is queued.
            unsafe { stream.fill_raw(into.cast(), value as u8, count) }?;
        }
        Ok(())
    })
}

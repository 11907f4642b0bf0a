//! Copies and fills. An address tells where its memory is, so a copy's kind means nothing.

use std::ffi::{c_int, c_void};

use hccl::internal::StreamExt;

use super::{capture, stream};
use crate::address_map::Span;
use crate::failure::{Result, acl_call, invalid, require};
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
            // SAFETY: the C caller gives both buffers `count` bytes, and `now` waits for the copy.
            on_gpus!(crate::gpu::now(|it| unsafe { it.copy_raw(from.cast(), into.cast(), count) }));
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

/// As [`has_work`], for `height` rows of `width` bytes. Each side is a start and a pitch.
fn has_rows(
    into: (*const c_void, usize),
    from: (*const c_void, usize),
    (width, height): (usize, usize),
) -> Result<bool> {
    for (names, (start, pitch)) in [(["dst", "dpitch"], into), (["src", "spitch"], from)] {
        require!(width <= pitch, "width is {width}, but {} is only {pitch}", names[1]);
        if width > 0 && height > 0 {
            let len = pitch.checked_mul(height - 1).and_then(|rows| rows.checked_add(width));
            let len = len.ok_or_else(|| {
                invalid(format!("{height} rows of {pitch} bytes do not fit in the address space"))
            })?;
            Span::new(names[0], start, len)?;
            check_bounds(names[0], start, len)?;
        }
    }
    Ok(width > 0 && height > 0)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtMemcpy2d(
    into: *mut c_void,
    into_pitch: usize,
    from: *const c_void,
    from_pitch: usize,
    width: usize,
    height: usize,
    _kind: c_int,
) -> c_int {
    acl_call("aclrtMemcpy2d", || {
        capture::check_synchronous_write()?;
        if has_rows((into, into_pitch), (from, from_pitch), (width, height))? {
            let (into, from) = (into.cast::<u8>(), from.cast::<u8>());
            // SAFETY: as below, `has_rows` has checked the pitches, and `now` waits for the copy.
            on_gpus!(crate::gpu::now(|stream| unsafe {
                stream.copy_rows((from, from_pitch), (into, into_pitch), (width, height))
            }));
            for row in 0..height {
                // SAFETY: the C caller gives both buffers these rows.
                unsafe { into.add(row * into_pitch).copy_from(from.add(row * from_pitch), width) };
            }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtMemcpy2dAsync(
    into: *mut c_void,
    into_pitch: usize,
    from: *const c_void,
    from_pitch: usize,
    width: usize,
    height: usize,
    _kind: c_int,
    stream: Handle,
) -> c_int {
    const MOST_ROWS: usize = 5 << 20;
    acl_call("aclrtMemcpy2dAsync", || {
        let (stream, shape) = (stream::get(stream)?, (width, height));
        require!(height <= MOST_ROWS, "height is {height}; copy at most {MOST_ROWS} rows at once");
        if has_rows((into, into_pitch), (from, from_pitch), shape)? {
            let (from, into) = ((from.cast(), from_pitch), (into.cast(), into_pitch));
            // SAFETY: the C caller gives both buffers these rows while it is queued, and `has_rows`
            // has checked the pitches.
            unsafe { stream.copy_rows(from, into, shape) }?;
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
            // SAFETY: the C caller gives the buffer `count` bytes, and `now` waits for the fill.
            on_gpus!(crate::gpu::now(|it| unsafe { it.fill_raw(into.cast(), value as u8, count) }));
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

//! The functions that JAX calls.
//!
//! Each trusts its pointers as MPI's does: they are valid for what the standard says of them.

use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{ptr, slice};

use crate::communicators::{self, entry, find};
use crate::constants::{COMM_NULL, COMM_WORLD, Handle, REQUEST_NULL, SUCCESS, THREAD_MULTIPLE};
use crate::error::{self, Error, Result, code_of};
use crate::reduction::{Collective, Elements, reduce};
use crate::transfers;

/// The size of `MPI_Error_string`'s buffer.
const MAX_ERROR_STRING: usize = 1024;

/// A pointer through which a function gives a result.
type Out<'a, T> = Option<&'a mut T>;

fn put<T>(out: Out<'_, T>, value: T) -> Result<()> {
    *out.ok_or(Error::Invalid("a null pointer"))? = value;
    Ok(())
}

fn ignore(status: *mut c_void) -> Result<()> {
    status
        .is_null()
        .then_some(())
        .ok_or(Error::Unsupported("a status other than MPI_STATUS_IGNORE"))
}

static IS_LOADED: AtomicBool = AtomicBool::new(false);

/// Whether MPItrampoline has loaded this library. It looks only once, when jaxlib is loaded.
pub fn is_loaded() -> bool {
    IS_LOADED.load(Relaxed)
}

/// MPItrampoline calls this as it loads the library.
#[unsafe(no_mangle)]
extern "C" fn mpiwrapper_export_fortran_constants_() {
    IS_LOADED.store(true, Relaxed);
}

/// Python has joined the job before, where a failure can be an exception.
#[unsafe(no_mangle)]
extern "C" fn MPIABI_Init_thread(
    _argc: *mut c_void,
    _argv: *mut c_void,
    _required: c_int,
    provided: Out<c_int>,
) -> c_int {
    code_of(|| {
        put(provided, THREAD_MULTIPLE).and(entry(COMM_WORLD)).map(drop).inspect_err(Error::print)
    })
}

/// JAX refuses collectives on other threads than the main one, and any will do here.
#[unsafe(no_mangle)]
extern "C" fn MPIABI_Is_thread_main(flag: Out<c_int>) -> c_int {
    code_of(|| put(flag, 1))
}

/// It closes nothing: computations that the script did not wait for may be running, and peers need them.
#[unsafe(no_mangle)]
extern "C" fn MPIABI_Finalize() -> c_int {
    SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPIABI_Error_string(
    code: c_int,
    buffer: *mut c_char,
    length: Out<c_int>,
) -> c_int {
    let mut text = error::text_of(code);
    while text.len() >= MAX_ERROR_STRING {
        text.pop();
    }
    code_of(|| {
        put(length.filter(|_| !buffer.is_null()), text.len() as c_int)?;
        text.push('\0');
        // SAFETY: the buffer has `MAX_ERROR_STRING` bytes, and the text has no more.
        unsafe { ptr::copy_nonoverlapping(text.as_ptr(), buffer.cast(), text.len()) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn MPIABI_Comm_rank(communicator: Handle, rank: Out<c_int>) -> c_int {
    code_of(|| put(rank, entry(communicator)?.rank))
}

#[unsafe(no_mangle)]
extern "C" fn MPIABI_Comm_size(communicator: Handle, size: Out<c_int>) -> c_int {
    code_of(|| put(size, entry(communicator)?.size))
}

#[unsafe(no_mangle)]
extern "C" fn MPIABI_Comm_split(
    parent: Handle,
    color: c_int,
    key: c_int,
    made: Out<Handle>,
) -> c_int {
    let (handle, outcome) = communicators::split(parent, color, key);
    code_of(|| put(made, handle).and(outcome).inspect_err(Error::print))
}

#[unsafe(no_mangle)]
extern "C" fn MPIABI_Comm_free(communicator: Out<Handle>) -> c_int {
    code_of(|| {
        communicators::free(communicator.as_deref().copied().unwrap_or(COMM_NULL))?;
        put(communicator, COMM_NULL)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPIABI_Allreduce(
    input: *const u8,
    output: *mut u8,
    count: c_int,
    datatype: Handle,
    op: Handle,
    communicator: Handle,
) -> c_int {
    code_of(|| {
        let (communicator, elements) = (find(communicator)?, Elements::new(count, datatype)?);
        // SAFETY: the caller's buffers each hold these elements.
        unsafe { reduce(&communicator, Collective::AllReduce, (input, output), elements, op) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPIABI_Reduce_scatter(
    input: *const u8,
    output: *mut u8,
    counts: *const c_int,
    datatype: Handle,
    op: Handle,
    communicator: Handle,
) -> c_int {
    code_of(|| {
        let communicator = find(communicator)?;
        if counts.is_null() {
            return Err(Error::Invalid("a null pointer"));
        }
        // SAFETY: the caller gives a count for each rank.
        let counts = unsafe { slice::from_raw_parts(counts, communicator.size()) };
        if counts.iter().any(|&count| count != counts[0]) {
            return Err(Error::Unsupported("MPI_Reduce_scatter with unequal counts"));
        }
        let elements = Elements::new(counts[0], datatype)?;
        // SAFETY: the caller's output holds these elements, and its input as many for each rank.
        unsafe { reduce(&communicator, Collective::ReduceScatter, (input, output), elements, op) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPIABI_Allgather(
    input: *const u8,
    input_count: c_int,
    input_type: Handle,
    output: *mut u8,
    output_count: c_int,
    output_type: Handle,
    communicator: Handle,
) -> c_int {
    code_of(|| {
        let elements = Elements::new(input_count, input_type)?;
        if elements != Elements::new(output_count, output_type)? {
            return Err(Error::Unsupported("MPI_Allgather with two counts or types"));
        }
        // SAFETY: the caller's input holds these elements, and its output as many for each rank.
        Ok(find(communicator)?.all_gather(unsafe { elements.at(input, output) }?)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPIABI_Sendrecv(
    input: *mut u8,
    input_count: c_int,
    input_type: Handle,
    destination: c_int,
    send_tag: c_int,
    output: *mut u8,
    output_count: c_int,
    output_type: Handle,
    source: c_int,
    receive_tag: c_int,
    communicator: Handle,
    status: *mut c_void,
) -> c_int {
    code_of(|| {
        ignore(status)?;
        // SAFETY: the caller's input holds these elements, and the batch blocks.
        let input = unsafe { Elements::new(input_count, input_type)?.at(input, input) }?;
        // SAFETY: so does its output.
        let output = unsafe { Elements::new(output_count, output_type)?.at(output, output) }?;
        Ok(find(communicator)?.batch_send_recv([
            transfers::send(input, destination, send_tag)?,
            transfers::receive(output, source, receive_tag)?,
        ])?)
    })
}

/// A request's handle is that of its communicator.
#[unsafe(no_mangle)]
unsafe extern "C" fn MPIABI_Isend(
    input: *mut u8,
    count: c_int,
    datatype: Handle,
    destination: c_int,
    tag: c_int,
    communicator: Handle,
    request: Out<Handle>,
) -> c_int {
    let describe = || {
        put(request, communicator)?;
        // SAFETY: the caller's input holds these elements until it has waited for the request.
        let data = unsafe { Elements::new(count, datatype)?.at(input, input) }?;
        transfers::send(data, destination, tag)
    };
    code_of(|| transfers::post(communicator, describe()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPIABI_Irecv(
    output: *mut u8,
    count: c_int,
    datatype: Handle,
    source: c_int,
    tag: c_int,
    communicator: Handle,
    request: Out<Handle>,
) -> c_int {
    let describe = || {
        put(request, communicator)?;
        // SAFETY: the caller's output holds these elements until it has waited for the request.
        let data = unsafe { Elements::new(count, datatype)?.at(output, output) }?;
        transfers::receive(data, source, tag)
    };
    code_of(|| transfers::post(communicator, describe()))
}

#[unsafe(no_mangle)]
extern "C" fn MPIABI_Wait(request: Out<Handle>, status: *mut c_void) -> c_int {
    code_of(|| {
        let request = request.ok_or(Error::Invalid("a null pointer"))?;
        match std::mem::replace(request, REQUEST_NULL) {
            REQUEST_NULL => Ok(()),
            communicator => transfers::finish(communicator),
        }?;
        ignore(status)
    })
}

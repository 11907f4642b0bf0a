//! The words for each `HcclResult`.

use std::ffi::{CStr, c_char, c_int};

/// By code.
const TEXTS: [&CStr; 25] = [
    c"success",
    c"an argument or a setting is wrong, or differs between ranks",
    c"a pointer is null",
    c"a memory access failed",
    c"the library met a fault of its own",
    c"the feature is not supported",
    c"no such resource was found",
    c"a resource is not available",
    c"a system call failed",
    c"a wait timed out",
    c"a file could not be opened",
    c"a TCP connection could not be made",
    c"a RoCE connection could not be made",
    c"a TCP transfer failed",
    c"a RoCE transfer failed",
    c"a runtime call failed",
    c"a driver call failed",
    c"a profiler call failed",
    c"a CCE call failed",
    c"a network call failed",
    c"the resource is busy; try again",
    c"a rank has gone, or has given up",
    c"the communicator is suspended",
    c"the operator cannot be retried",
    c"memory ran out",
];

#[unsafe(no_mangle)]
pub extern "C" fn HcclGetErrorString(code: c_int) -> *const c_char {
    let text = usize::try_from(code).ok().and_then(|code| TEXTS.get(code));
    text.unwrap_or(&c"an unknown result code").as_ptr()
}

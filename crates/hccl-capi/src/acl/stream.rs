//! Streams.

use std::ffi::c_int;

use hccl::Stream;

use crate::failure::{acl_call, out};
use crate::handles::{Handle, Handles};

pub static STREAMS: Handles<Stream> = Handles::new("stream", 0x51);

#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtCreateStream(stream: *mut Handle) -> c_int {
    acl_call("aclrtCreateStream", || {
        // SAFETY: the header's contract.
        unsafe { out("stream", stream) }?.write(STREAMS.insert(Stream::new())?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtDestroyStream(stream: Handle) -> c_int {
    acl_call("aclrtDestroyStream", || STREAMS.remove(stream).map(drop))
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtSynchronizeStream(stream: Handle) -> c_int {
    acl_call("aclrtSynchronizeStream", || Ok(STREAMS.get(stream)?.synchronize()?))
}

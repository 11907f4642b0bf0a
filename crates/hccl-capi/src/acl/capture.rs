//! Stream capture, which this library does not have.

use std::ffi::c_int;

use super::stream;
use crate::failure::{acl_call, unsupported};
use crate::handles::Handle;
use crate::pointers::Out;

fn refuse(function: &str) -> c_int {
    acl_call(function, || {
        Err(unsupported("streams cannot be captured into graphs; queue the calls each time"))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclmdlRICaptureGetInfo(
    stream: Handle,
    status: Out<c_int>,
    graph: Out<Handle>,
) -> c_int {
    const NOT_CAPTURING: c_int = 0;
    acl_call("aclmdlRICaptureGetInfo", || {
        stream::get(stream)?;
        graph.optional().inspect(|graph| graph.set(Handle::NULL));
        status.set("status", NOT_CAPTURING)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclmdlRICaptureBegin(_stream: Handle, _mode: c_int) -> c_int {
    refuse("aclmdlRICaptureBegin")
}

#[unsafe(no_mangle)]
pub extern "C" fn aclmdlRICaptureEnd(_stream: Handle, _graph: Out<Handle>) -> c_int {
    refuse("aclmdlRICaptureEnd")
}

#[unsafe(no_mangle)]
pub extern "C" fn aclmdlRICaptureThreadExchangeMode(_mode: Out<c_int>) -> c_int {
    refuse("aclmdlRICaptureThreadExchangeMode")
}

#[unsafe(no_mangle)]
pub extern "C" fn aclmdlRIExecuteAsync(_graph: Handle, _stream: Handle) -> c_int {
    refuse("aclmdlRIExecuteAsync")
}

#[unsafe(no_mangle)]
pub extern "C" fn aclmdlRIDestroy(_graph: Handle) -> c_int {
    refuse("aclmdlRIDestroy")
}

//! Engine contexts.

use std::ffi::{c_int, c_void};

use hccl::Buffer;

use super::check_engine;
use crate::comm::communicator::COMMUNICATORS;
use crate::failure::{Code, Failure, Printed, Result, hccl_call, require};
use crate::handles::Handle;
use crate::pointers::{In, Out};

pub(super) const TAG_BYTES: usize = 256;

fn name(tag: &In<u8>, engine: c_int) -> Result<String> {
    check_engine(engine)?;
    Ok(format!("{} of engine {engine}", tag.text("ctxTag", TAG_BYTES)?.escape_ascii()))
}

fn find(comm: Handle, name: &str, if_missing: Printed) -> Result<Buffer<u8>> {
    COMMUNICATORS.get(comm)?.context(name)?.ok_or_else(|| {
        let message = format!("there is no context {name:?}; create it first");
        Failure::new(Code::NOT_FOUND, message).printed(if_missing)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclEngineCtxCreate(
    comm: Handle,
    tag: In<u8>,
    engine: c_int,
    size: u64,
    context: Out<*mut c_void>,
) -> c_int {
    hccl_call("HcclEngineCtxCreate", || {
        let (member, name) = (COMMUNICATORS.get(comm)?, name(&tag, engine)?);
        require!(size > 0, "size is 0; ask for at least one byte");
        context.set_with("ctx", || Ok(member.create_context(&name, size as usize)?.as_ptr().cast()))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclEngineCtxGet(
    comm: Handle,
    tag: In<u8>,
    engine: c_int,
    context: Out<*mut c_void>,
    size: Out<u64>,
) -> c_int {
    hccl_call("HcclEngineCtxGet", || {
        let (context, size) = (context.target("ctx")?, size.target("size")?);
        // An operator's first call always looks in vain.
        let block = find(comm, &name(&tag, engine)?, Printed::Never)?;
        context.set(block.as_ptr().cast());
        size.set(block.len() as u64);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclEngineCtxCopy(
    comm: Handle,
    engine: c_int,
    tag: In<u8>,
    source: In<u8>,
    size: u64,
    offset: u64,
) -> c_int {
    hccl_call("HcclEngineCtxCopy", || {
        let block = find(comm, &name(&tag, engine)?, Printed::Always)?;
        let room = block.len() as u64;
        require!(
            offset.checked_add(size).is_some_and(|end| end <= room),
            "size is {size} and dstCtxOffset {offset}, but the context has {room} bytes"
        );
        if size > 0 {
            let source = source.start_of("srcCtx", size as usize)?;
            // SAFETY: the C caller gives the source `size` bytes, and the check above keeps the
            // target within `block`. They may overlap.
            unsafe { block.as_ptr().add(offset as usize).copy_from(source, size as usize) };
        }
        Ok(())
    })
}

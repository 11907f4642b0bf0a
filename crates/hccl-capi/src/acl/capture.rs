//! Stream capture, and the graphs that it makes.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::{Mutex, OnceLock};
use std::thread::{self, ThreadId};

use hccl::internal::StreamExt;
use hccl::{Capture, Graph};
use hcomm::sys::fork::PerProcess;

use super::stream;
use crate::failure::{Result, acl_call, invalid, not_in_enum, require};
use crate::handles::{Handle, Handles};
use crate::lock;
use crate::pointers::Out;

/// `aclmdlRICaptureMode`: who is kept from copies and fills that a capture would miss.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Global,
    ThreadLocal,
    Relaxed,
}

struct Session {
    capture: Capture,
    /// The handle that its graph will have.
    graph: Handle,
    /// Where it began.
    stream: Handle,
    thread: ThreadId,
    mode: Mode,
}

/// Each is empty until its capture has ended.
static GRAPHS: Handles<OnceLock<Graph>> = Handles::new("graph", 0x47);
static SESSIONS: PerProcess<Mutex<Vec<Session>>> = PerProcess::new(Mutex::default);

thread_local!(static THREAD_MODE: Cell<Mode> = const { Cell::new(Mode::Global) });

impl Mode {
    fn of(mode: c_int) -> Result<Self> {
        let mut modes = [Self::Global, Self::ThreadLocal, Self::Relaxed].into_iter();
        let known = modes.find(|&known| known as c_int == mode);
        known.ok_or_else(|| not_in_enum("mode", mode, "aclmdlRICaptureMode"))
    }
}

/// Refuses a copy or a fill that runs at once, if a capture's mode and this thread's forbid it.
pub(super) fn check_synchronous_write() -> Result {
    let forbids = |session: &Session| match (session.mode, THREAD_MODE.get()) {
        (Mode::Relaxed, _) | (_, Mode::Relaxed) => false,
        (Mode::Global, Mode::Global) => true,
        _ => session.thread == thread::current().id(),
    };
    require!(
        !lock(&SESSIONS).iter().any(forbids),
        "a stream is being captured, and its graph would lack this call; use the Async form, or \
         ACL_MODEL_RI_CAPTURE_MODE_RELAXED"
    );
    Ok(())
}

/// Discards the capture that began on a stream that is being destroyed, if there is one.
pub(super) fn abandon(stream: Handle) {
    let begun_there: Vec<_> = lock(&SESSIONS).extract_if(.., |it| it.stream == stream).collect();
    begun_there.iter().for_each(|session| drop(GRAPHS.remove(session.graph)));
}

fn finished(graph: &OnceLock<Graph>) -> Result<&Graph> {
    graph.get().ok_or_else(|| invalid("the graph is still being captured; end that first"))
}

#[unsafe(no_mangle)]
pub extern "C" fn aclmdlRICaptureBegin(stream: Handle, mode: c_int) -> c_int {
    acl_call("aclmdlRICaptureBegin", || {
        on_gpus!(crate::gpu::refuse("stream capture", "make the calls each time"));
        let (stream, mode) = (stream::resolve(stream)?, Mode::of(mode)?);
        let capture = stream::get(stream)?.begin_capture()?;
        let (graph, thread) = (GRAPHS.insert(OnceLock::new())?, thread::current().id());
        lock(&SESSIONS).push(Session { capture, graph, stream, thread, mode });
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclmdlRICaptureEnd(stream: Handle, graph: Out<Handle>) -> c_int {
    acl_call("aclmdlRICaptureEnd", || {
        let (target, handle) = (graph.target("modelRI")?, stream::resolve(stream)?);
        drop(stream::get(handle)?);
        let mut sessions = lock(&SESSIONS);
        let index = sessions.iter().position(|session| session.stream == handle);
        let index = index.ok_or_else(|| {
            invalid("no capture began on this stream; end one on the stream that began it")
        })?;
        require!(
            sessions[index].mode == Mode::Relaxed
                || sessions[index].thread == thread::current().id(),
            "another thread began this capture; end it there, or use \
             ACL_MODEL_RI_CAPTURE_MODE_RELAXED"
        );
        let Session { capture, graph, .. } = sessions.swap_remove(index);
        drop(sessions);
        target.set(Handle::NULL);
        let captured = capture.end().inspect_err(|_| drop(GRAPHS.remove(graph)))?;
        GRAPHS.get(graph)?.get_or_init(|| captured);
        target.set(graph);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclmdlRICaptureGetInfo(
    stream: Handle,
    status: Out<c_int>,
    graph: Out<Handle>,
) -> c_int {
    const NONE: c_int = 0;
    const ACTIVE: c_int = 1;
    const INVALIDATED: c_int = 2;
    acl_call("aclmdlRICaptureGetInfo", || {
        let (stream, sessions) = (stream::get(stream)?, lock(&SESSIONS));
        let (state, handle) = match sessions.iter().find(|it| stream.is_part_of(&it.capture)) {
            Some(session) if hccl::internal::check_capture(&session.capture).is_ok() => {
                (ACTIVE, session.graph)
            }
            Some(session) => (INVALIDATED, session.graph),
            None => (NONE, Handle::NULL),
        };
        graph.optional().inspect(|graph| graph.set(handle));
        status.set("status", state)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclmdlRICaptureThreadExchangeMode(mode: Out<c_int>) -> c_int {
    acl_call("aclmdlRICaptureThreadExchangeMode", || {
        let mode = mode.target("mode")?;
        // SAFETY: the header says that the caller puts the new mode there.
        let new = Mode::of(unsafe { mode.get() })?;
        mode.set(THREAD_MODE.replace(new) as c_int);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclmdlRIExecuteAsync(graph: Handle, stream: Handle) -> c_int {
    acl_call("aclmdlRIExecuteAsync", || {
        let graph = GRAPHS.get(graph)?;
        Ok(stream::get(stream)?.replay(finished(&graph)?)?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclmdlRIDestroy(graph: Handle) -> c_int {
    acl_call("aclmdlRIDestroy", || {
        finished(&*GRAPHS.get(graph)?)?;
        GRAPHS.remove(graph).map(drop)
    })
}

//! Host functions in stream order, and the threads that subscribe to run them.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::ffi::{c_int, c_void};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Condvar, Mutex, PoisonError};

use hccl::Event;
use hcomm::sys::fork::PerProcess;

use super::{stream, time_limit};
use crate::failure::{Code, Failure, Printed, acl_call, not_in_enum, null, require};
use crate::handles::Handle;
use crate::lock;

type Function = unsafe extern "C" fn(*mut c_void);

#[derive(Clone, Copy)]
struct Callback {
    function: Function,
    argument: *mut c_void,
}

// SAFETY: the C caller hands the argument over for use on another thread, as the header says.
unsafe impl Send for Callback {}

/// A callback whose turn has come, waiting for its subscriber.
struct Report {
    stream: Handle,
    thread: u64,
    callback: Callback,
    done: Sender<()>,
}

struct Reports {
    subscribers: BTreeMap<Handle, u64>,
    due: VecDeque<Report>,
}

static REPORTS: PerProcess<Mutex<Reports>> =
    PerProcess::new(|| Mutex::new(Reports { subscribers: BTreeMap::new(), due: VecDeque::new() }));
static POSTED: PerProcess<Condvar> = PerProcess::new(Condvar::new);

thread_local! {
    static IS_RUNNING: Cell<bool> = const { Cell::new(false) };
}

impl Callback {
    fn run(self) {
        let was_running = IS_RUNNING.replace(true);
        // SAFETY: the caller of `aclrtLaunchCallback` gave this function for this argument.
        unsafe { (self.function)(self.argument) };
        IS_RUNNING.set(was_running);
    }

    /// Has the stream's subscriber run it. Without one, or if that leaves first, it runs here.
    fn deliver(self, stream: Handle) {
        let (done, outcome) = channel();
        let mut reports = lock(&REPORTS);
        let subscriber = reports.subscribers.get(&stream).copied();
        reports.due.extend(subscriber.map(|thread| Report {
            stream,
            thread,
            callback: self,
            done,
        }));
        drop(reports);
        POSTED.notify_all();
        if outcome.recv().is_err() {
            self.run();
        }
    }
}

/// Whether this thread is inside a callback.
pub fn is_running() -> bool {
    IS_RUNNING.get()
}

pub fn unsubscribe(stream: Handle) {
    let mut reports = lock(&REPORTS);
    reports.subscribers.remove(&stream);
    reports.due.retain(|report| report.stream != stream);
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtLaunchCallback(
    function: Option<Function>,
    argument: *mut c_void,
    block_type: c_int,
    stream: Handle,
) -> c_int {
    const NO_BLOCK: c_int = 0;
    const BLOCK: c_int = 1;
    acl_call("aclrtLaunchCallback", || {
        let callback = Callback { function: function.ok_or_else(|| null("fn"))?, argument };
        let handle = stream::resolve(stream)?;
        let (stream, deliver) = (stream::get(handle)?, move || callback.deliver(handle));
        match block_type {
            BLOCK => Ok(stream.call(deliver)?),
            // It is refused, and the stream beside this one stays out of the capture.
            NO_BLOCK if stream.is_capturing() => Ok(stream.call(deliver)?),
            NO_BLOCK => {
                let aside = match stream.aside.get() {
                    Some(aside) => aside,
                    None => {
                        let new = Box::new(stream::new_queue(stream.device, &stream.halt)?);
                        stream.aside.get_or_init(|| new)
                    }
                };
                let turn = Event::new();
                stream.record(&turn)?;
                aside.wait(&turn)?;
                Ok(aside.call(deliver)?)
            }
            _ => Err(not_in_enum("blockType", block_type, "aclrtCallbackBlockType")),
        }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtSubscribeReport(thread: u64, stream: Handle) -> c_int {
    acl_call("aclrtSubscribeReport", || {
        let handle = stream::resolve(stream)?;
        let _alive = stream::get(handle)?;
        let subscriber = *lock(&REPORTS).subscribers.entry(handle).or_insert(thread);
        require!(subscriber == thread, "thread {subscriber} has the stream; unsubscribe it first");
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtUnSubscribeReport(thread: u64, stream: Handle) -> c_int {
    acl_call("aclrtUnSubscribeReport", || {
        let handle = stream::resolve(stream)?;
        let _alive = stream::get(handle)?;
        let is_subscribed = lock(&REPORTS).subscribers.get(&handle) == Some(&thread);
        require!(is_subscribed, "thread {thread} is not subscribed to the stream");
        unsubscribe(handle);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtProcessReport(timeout: i32) -> c_int {
    acl_call("aclrtProcessReport", || {
        // SAFETY: neither call has a precondition.
        let own_ids = unsafe { [libc::pthread_self() as u64, libc::gettid() as u64] };
        let next = |reports: &Reports| {
            reports.due.iter().position(|report| own_ids.contains(&report.thread))
        };
        let limit = time_limit(timeout)?;
        let (mut reports, _) = POSTED
            .wait_timeout_while(lock(&REPORTS), limit, |reports| next(reports).is_none())
            .unwrap_or_else(PoisonError::into_inner);
        let report = next(&reports).and_then(|index| reports.due.remove(index));
        drop(reports);
        let Report { callback, done, .. } = report.ok_or_else(|| {
            let message = format!("no callback was due within {timeout} ms");
            Failure::new(Code::STILL_WAITING, message).printed(Printed::Never)
        })?;
        callback.run();
        // `deliver` is waiting for this.
        let _ = done.send(());
        Ok(())
    })
}

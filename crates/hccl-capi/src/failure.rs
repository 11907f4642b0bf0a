//! From errors and panics to result codes and sentences.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::{CString, c_char, c_int};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use hccl::ErrorKind;
use hcomm::log::{self, Level};
use hcomm::sys::fork::PerProcess;

use crate::lock;

/// A failure's code in each of the two interfaces.
#[derive(Clone, Copy)]
pub struct Code {
    pub hccl: c_int,
    acl: c_int,
}

impl Code {
    pub const ARGUMENT: Self = Self { hccl: 1, acl: 100_000 };
    pub const UNINITIALIZED: Self = Self { hccl: 1, acl: 100_001 };
    pub const REINITIALIZED: Self = Self { hccl: 1, acl: 100_002 };
    pub const HANDLE: Self = Self { hccl: 1, acl: 107_017 };
    pub const DEVICE: Self = Self { hccl: 1, acl: 107_001 };
    pub const NULL: Self = Self { hccl: 2, acl: 100_000 };
    pub const INTERNAL: Self = Self { hccl: 4, acl: 507_000 };
    pub const UNSUPPORTED: Self = Self { hccl: 5, acl: 207_000 };
    pub const NOT_FOUND: Self = Self { hccl: 6, acl: 100_000 };
    pub const SYSTEM: Self = Self { hccl: 8, acl: 507_000 };
    pub const TIMEOUT: Self = Self { hccl: 9, acl: 507_000 };
    pub const FILE: Self = Self { hccl: 10, acl: 100_000 };
    pub const CONTEXT: Self = Self { hccl: 15, acl: 107_002 };
    pub const EVENT_PENDING: Self = Self { hccl: 20, acl: 507_006 };
    pub const STILL_WAITING: Self = Self { hccl: 20, acl: 507_046 };
    pub const REMOTE: Self = Self { hccl: 21, acl: 507_000 };
    pub const SUSPENDED: Self = Self { hccl: 22, acl: 507_900 };
    pub const RETRY: Self = Self { hccl: 23, acl: 507_000 };
    pub const MEMORY: Self = Self { hccl: 24, acl: 207_001 };
}

/// When a failure's sentence is printed.
#[derive(Clone, Copy)]
pub enum Printed {
    Always,
    /// For a state that every later call, or every turn of a polling loop, meets again.
    Once,
    Never,
}

pub struct Failure(Box<(Code, String, Printed)>);

pub type Result<T = ()> = std::result::Result<T, Failure>;

/// The gist of the latest sentences that were printed [`Printed::Once`].
static SAID: PerProcess<Mutex<VecDeque<String>>> = PerProcess::new(Mutex::default);
const SAID_KEPT: usize = 256;

thread_local! {
    static RECENT: RefCell<Option<CString>> = const { RefCell::new(None) };
}

impl Failure {
    #[cold]
    pub fn new(code: Code, message: impl Display) -> Self {
        Self(Box::new((code, message.to_string(), Printed::Always)))
    }

    pub fn message(&self) -> &str {
        &self.0.1
    }

    pub fn printed(mut self, printed: Printed) -> Self {
        self.0.2 = printed;
        self
    }

    /// Prints the sentence, and keeps it for `aclGetRecentErrMsg`.
    #[cold]
    pub fn report(self, function: &str) -> Code {
        let (code, message, printed) = *self.0;
        let sentence = format!("{function}: {message}");
        let is_due = match printed {
            Printed::Always => true,
            Printed::Once => is_news(&message),
            Printed::Never => false,
        };
        if is_due && log::enabled(Level::Error) {
            log::write(Level::Error, &sentence);
        }
        // A static destructor runs after the thread's storage has gone.
        let _ = RECENT.try_with(|recent| recent.replace(CString::new(sentence).ok()));
        code
    }
}

impl From<hccl::Error> for Failure {
    #[cold]
    fn from(error: hccl::Error) -> Self {
        let (code, printed) = match error.kind() {
            ErrorKind::InvalidArgument | ErrorKind::Busy => (Code::ARGUMENT, Printed::Always),
            ErrorKind::NullBuffer => (Code::NULL, Printed::Always),
            ErrorKind::Unsupported => (Code::UNSUPPORTED, Printed::Always),
            ErrorKind::Mismatch => (Code::ARGUMENT, Printed::Once),
            ErrorKind::PeerLost | ErrorKind::Aborted => (Code::REMOTE, Printed::Once),
            ErrorKind::Suspended => (Code::SUSPENDED, Printed::Once),
            ErrorKind::RetryFailed => (Code::RETRY, Printed::Once),
            ErrorKind::Timeout => (Code::TIMEOUT, Printed::Once),
            ErrorKind::OutOfMemory => (Code::MEMORY, Printed::Once),
            ErrorKind::System => (Code::SYSTEM, Printed::Once),
            _ => (Code::INTERNAL, Printed::Once),
        };
        Self::new(code, error).printed(printed)
    }
}

fn is_news(message: &str) -> bool {
    // In "rank 1: Barrier #7: cause", only the call differs when a failure is met again.
    let gist = match message.splitn(3, ": ").collect::<Vec<_>>()[..] {
        [rank, call, cause] if call.contains('#') => format!("{rank}: {}", without_call(cause)),
        _ => without_call(message).to_owned(),
    };
    let mut said = lock(&SAID);
    // A poll meets the bare cause, without the rank.
    let is_news = !said.iter().any(|earlier| earlier.ends_with(&gist));
    if is_news {
        said.truncate(SAID_KEPT - 1);
        said.push_front(gist);
    }
    is_news
}

/// A mismatch starts "in Barrier #7, " unless it is met in that very call.
fn without_call(cause: &str) -> &str {
    let parts = cause.strip_prefix("in ").and_then(|rest| rest.split_once(", "));
    parts.filter(|(call, _)| call.contains('#')).map_or(cause, |(_, rest)| rest)
}

/// For when a communicator or a stream is made or recovers: it may fail anew in the words of an older one.
pub fn forget_what_was_said() {
    lock(&SAID).clear();
}

/// Runs the body of a function that returns an `HcclResult`.
#[inline(always)]
pub fn hccl_call(function: &str, body: impl FnOnce() -> Result) -> c_int {
    guarded(function, body).map_or_else(|code| code.hccl, |()| 0)
}

/// Runs the body of a function that returns an `aclError`.
#[inline(always)]
pub fn acl_call(function: &str, body: impl FnOnce() -> Result) -> c_int {
    guarded(function, body).map_or_else(|code| code.acl, |()| 0)
}

/// Runs the body of an exported function, and reports its failure or panic.
#[inline(always)]
pub fn guarded<T>(
    function: &str,
    body: impl FnOnce() -> Result<T>,
) -> std::result::Result<T, Code> {
    let result = catch_unwind(AssertUnwindSafe(body))
        .unwrap_or_else(|_| Err(Failure::new(Code::INTERNAL, "a bug in hccl; please report it")));
    result.map_err(|failure| failure.report(function))
}

#[unsafe(no_mangle)]
pub extern "C" fn aclGetRecentErrMsg() -> *const c_char {
    let recent = RECENT.try_with(|recent| recent.borrow().as_ref().map(|text| text.as_ptr()));
    recent.ok().flatten().unwrap_or(std::ptr::null())
}

/// Returns a bad-argument failure with this message, unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::failure::invalid(format_args!($($message)+)));
        }
    };
}
pub(crate) use require;

#[cold]
pub fn invalid(message: impl Display) -> Failure {
    Failure::new(Code::ARGUMENT, message)
}

#[cold]
pub fn unsupported(reason: impl Display) -> Failure {
    Failure::new(Code::UNSUPPORTED, reason)
}

#[cold]
pub fn null(name: &str) -> Failure {
    Failure::new(Code::NULL, format!("{name} is null"))
}

#[cold]
pub fn not_in_enum(name: &str, value: c_int, kind: &str) -> Failure {
    invalid(format!("{name} is {value}, which is no {kind}"))
}

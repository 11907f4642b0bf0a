//! From errors and panics to result codes.

use std::ffi::c_int;
use std::fmt::Display;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

use hccl::ErrorKind;

/// A failure's code in each of the two interfaces.
#[derive(Clone, Copy)]
pub struct Code {
    hccl: c_int,
    acl: c_int,
}

impl Code {
    pub const ARGUMENT: Self = Self { hccl: 1, acl: 100_000 };
    pub const NULL: Self = Self { hccl: 2, acl: 100_000 };
    pub const HANDLE: Self = Self { hccl: 1, acl: 107_017 };
    pub const DEVICE: Self = Self { hccl: 1, acl: 107_001 };
    pub const INTERNAL: Self = Self { hccl: 4, acl: 507_000 };
    pub const UNSUPPORTED: Self = Self { hccl: 5, acl: 207_000 };
    pub const SYSTEM: Self = Self { hccl: 8, acl: 507_000 };
    pub const TIMEOUT: Self = Self { hccl: 9, acl: 507_000 };
    pub const REMOTE: Self = Self { hccl: 21, acl: 507_000 };
    pub const MEMORY: Self = Self { hccl: 24, acl: 207_001 };
}

pub struct Failure(Box<(Code, String)>);

pub type Result<T = ()> = std::result::Result<T, Failure>;

impl Failure {
    #[cold]
    pub fn new(code: Code, message: impl Display) -> Self {
        Self(Box::new((code, message.to_string())))
    }
}

impl From<hccl::Error> for Failure {
    #[cold]
    fn from(error: hccl::Error) -> Self {
        let code = match error.kind() {
            ErrorKind::InvalidArgument | ErrorKind::Mismatch | ErrorKind::Busy => Code::ARGUMENT,
            ErrorKind::NullBuffer => Code::NULL,
            ErrorKind::Unsupported => Code::UNSUPPORTED,
            ErrorKind::PeerLost | ErrorKind::Aborted => Code::REMOTE,
            ErrorKind::Timeout => Code::TIMEOUT,
            ErrorKind::OutOfMemory => Code::MEMORY,
            ErrorKind::System => Code::SYSTEM,
            _ => Code::INTERNAL,
        };
        Self::new(code, error)
    }
}

/// Runs the body of a function that returns an `HcclResult`.
#[inline(always)]
pub fn hccl_call(function: &str, body: impl FnOnce() -> Result) -> c_int {
    guarded(function, body).map_or(0, |code| code.hccl)
}

/// Runs the body of a function that returns an `aclError`.
#[inline(always)]
pub fn acl_call(function: &str, body: impl FnOnce() -> Result) -> c_int {
    guarded(function, body).map_or(0, |code| code.acl)
}

#[inline(always)]
fn guarded(function: &str, body: impl FnOnce() -> Result) -> Option<Code> {
    let result = catch_unwind(AssertUnwindSafe(body))
        .unwrap_or_else(|_| Err(Failure::new(Code::INTERNAL, "a bug in hccl; please report it")));
    result.err().map(|failure| report(function, failure))
}

#[cold]
fn report(function: &str, failure: Failure) -> Code {
    let (code, message) = *failure.0;
    // One write, so that ranks' lines do not mix.
    let _ = std::io::stderr().write_all(format!("hccl: {function}: {message}\n").as_bytes());
    code
}

/// The place that the argument `name` points to.
///
/// # Safety
/// `pointer` is null, or valid for writing.
#[inline]
pub unsafe fn out<'a, T>(name: &str, pointer: *mut T) -> Result<&'a mut std::mem::MaybeUninit<T>> {
    // SAFETY: the caller's.
    unsafe { pointer.cast::<std::mem::MaybeUninit<T>>().as_mut() }.ok_or_else(|| null(name))
}

#[cold]
pub fn null(name: &str) -> Failure {
    Failure::new(Code::NULL, format!("{name} is null"))
}

//! Failures, in TensorFlow's categories.

use std::fmt::Display;

use hccl::ErrorKind;

/// The result of everything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The values of `TF_Code` that ops end with.
///
/// `ABORTED` and `UNAVAILABLE` are not among them: a `MonitoredSession` takes those for a
/// preemption, and would run a failed group's ops again for ever.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Code {
    Unknown = 2,
    InvalidArgument = 3,
    DeadlineExceeded = 4,
    ResourceExhausted = 8,
    FailedPrecondition = 9,
}

/// A failure, with a message for the user.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// Its category.
    pub code: Code,
    message: String,
}

impl Error {
    /// One of this category.
    pub fn new(code: Code, message: impl Display) -> Self {
        Self { code, message: message.to_string() }
    }

    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new(Code::InvalidArgument, message)
    }
}

impl From<hccl::Error> for Error {
    fn from(error: hccl::Error) -> Self {
        use ErrorKind::*;
        let code = match error.kind() {
            InvalidArgument | Unsupported | Mismatch => Code::InvalidArgument,
            Timeout => Code::DeadlineExceeded,
            OutOfMemory => Code::ResourceExhausted,
            _ => Code::Unknown,
        };
        Self::new(code, error)
    }
}

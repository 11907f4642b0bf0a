//! What the user has said about connections that break.

use std::time::Duration;

/// When a link dials again, and when it gives up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Healing {
    /// A server that stops answering is named within this time.
    pub timeout: Duration,
    /// For peers in this rank's super pod.
    pub within_pod: Retry,
    /// For the others.
    pub between_pods: Retry,
}

impl Default for Healing {
    fn default() -> Self {
        let retry = Retry::UntilTimeout;
        Self { timeout: Duration::from_secs(60), within_pod: retry, between_pods: retry }
    }
}

/// What follows the break of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    /// It is dialled again at once, and then at growing intervals.
    UntilTimeout,
    /// It is dialled again this often.
    Counted {
        /// At least 1.
        attempts: u32,
        /// The time before the first.
        hold: Duration,
        /// The time after each that fails.
        interval: Duration,
    },
    /// The communicators that share it fail.
    Never,
}

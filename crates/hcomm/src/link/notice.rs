//! What links report to an endpoint's user.

/// Something that a peer has told this endpoint's user.
pub enum Notice {
    /// From [`Endpoint::post`](crate::Endpoint::post).
    Control {
        /// The sender.
        from: usize,
        /// What it says.
        bytes: Vec<u8>,
    },
    /// There is now an [announcement](crate::Endpoint::announcement) for this context.
    Announcement(u64),
    /// A rank that this one was linked to has gone, and all that it sent has been picked up.
    Exit(usize),
    /// The link to this rank has a [fault](crate::Endpoint::fault), and messages may have been lost.
    Broken(usize),
}

/// Why a link has been given up, though its peer may be alive.
#[derive(Clone, Debug)]
pub enum Fault {
    /// A connection was reset, and healing is switched off.
    Reset,
    /// The peer sent what no version of this library sends.
    Damaged,
    /// RDMA has failed, and TCP may not take its place.
    Rdma {
        /// On which port, and how.
        why: String,
        /// Whether healing was allowed.
        may_heal: bool,
    },
    /// No connection could be made.
    Unreachable {
        /// For how long it was tried, and with what outcome on each path.
        why: String,
        /// Whether its server has given no answer of any kind.
        is_silent: bool,
    },
}

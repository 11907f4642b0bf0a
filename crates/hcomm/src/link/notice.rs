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
    /// A connection between this rank and that one was reset, and messages may have been lost.
    Reset(usize),
}

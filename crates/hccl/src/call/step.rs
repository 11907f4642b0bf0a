//! The checked form of a custom operator's calls.
//!
//! A step holds no sequence number and no state of a run, so it can be kept and queued again.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use hcomm::Fingerprint;
use hcomm::rma::Transfer;
use strum::VariantArray;

use super::{Op, Signature};
use crate::DataType;
use crate::base::{Access, Storage, Use};

/// How many notifies a thread has, and each end of a channel.
pub const NOTIFIES: usize = 64;

/// What messages call a step. These are HCOMM's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, VariantArray)]
pub(crate) enum Primitive {
    ChannelAcquire,
    LocalCopy,
    LocalReduce,
    Write,
    WriteReduce,
    Read,
    ReadReduce,
    ThreadNotifyRecord,
    ThreadNotifyWait,
    ChannelNotifyRecord,
    ChannelNotifyWait,
}

impl Primitive {
    /// `count` is a transfer's bytes, or a notify's index.
    pub fn signature(self, count: usize) -> Signature {
        let (root, count) = (self as usize, count as u64);
        Signature { op: Op::Primitive, data_type: DataType::U8, reduction: None, root, count }
    }

    /// The primitive that a fingerprint stands for, if any, and its notify, if it has one.
    pub fn from_fingerprint(fingerprint: Fingerprint) -> Option<(Self, Option<u64>)> {
        let call = Signature::from_fingerprint(fingerprint).filter(|it| it.op == Op::Primitive)?;
        let has_notify = call.root >= Self::ThreadNotifyRecord as usize;
        Some((*Self::VARIANTS.get(call.root)?, has_notify.then_some(call.count)))
    }
}

/// A thread's notifies. They change only under its runtime's lock.
pub(crate) struct Notifies {
    /// The records that no wait has taken.
    counts: [AtomicU64; NOTIFIES],
    /// The context in which they were made.
    context: AtomicU64,
    pub has_sleeper: AtomicBool,
}

impl Default for Notifies {
    fn default() -> Self {
        let counts = [const { AtomicU64::new(0) }; NOTIFIES];
        Self { counts, context: 0.into(), has_sleeper: false.into() }
    }
}

impl Notifies {
    /// The records of one notify. Those from before its communicator was resumed are forgotten.
    pub fn count(&self, index: usize, context: u64) -> &AtomicU64 {
        if self.context.load(Relaxed) != context {
            self.context.store(context, Relaxed);
            self.counts.iter().for_each(|count| count.store(0, Relaxed));
        }
        &self.counts[index]
    }
}

/// Peers are known by their endpoints.
#[derive(Clone)]
pub(crate) enum Action {
    /// It is sound to run, for as long as its raw memory lasts.
    Transfer(Transfer),
    RecordHere(Arc<Notifies>, usize),
    WaitHere(Arc<Notifies>, usize),
    /// With a peer and a signal.
    Record(usize, u32),
    Wait(usize, u32),
    Offer(usize),
    Attach(usize),
}

#[derive(Clone)]
pub(crate) struct Step {
    pub signature: Signature,
    pub action: Action,
    /// What replaces its stream's timeout.
    pub timeout: Option<Duration>,
    /// The buffers that it reads and writes.
    pub source: Option<Arc<Storage>>,
    pub target: Option<Arc<Storage>>,
}

impl Step {
    pub fn new(signature: Signature, action: Action) -> Self {
        Self { signature, action, timeout: None, source: None, target: None }
    }

    pub fn uses(&self) -> impl Iterator<Item = Use<'_>> + Clone {
        let source = self.source.as_ref().zip(Some(Access::Read));
        source.into_iter().chain(self.target.as_ref().zip(Some(Access::Write)))
    }

    pub fn bytes(&self) -> usize {
        if let Action::Transfer(transfer) = &self.action { transfer.len } else { 0 }
    }

    /// The bytes that it writes outside the windows.
    pub fn output_bytes(&self) -> usize {
        match &self.action {
            Action::Transfer(transfer) if transfer.into.owner.is_none() => transfer.len,
            _ => 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fingerprint_names_every_primitive_and_its_notify() {
        for &primitive in Primitive::VARIANTS {
            let notify = format!("{primitive:?}").contains("Notify").then_some(5);
            let fingerprint = primitive.signature(5).fingerprint(u32::MAX);
            assert_eq!(Primitive::from_fingerprint(fingerprint), Some((primitive, notify)));
        }
    }
}

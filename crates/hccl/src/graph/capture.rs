//! Recording what streams are given, instead of running it.

use std::cell::RefCell;
use std::mem;
use std::sync::{Arc, Weak};

use super::Graph;
use super::recorder::{Frontier, Recorder, Recording, ended};
use super::replay::Shared;
use super::stream::StreamState;
use crate::base::{Error, Lock, Maker, Result, check_maker};
use crate::sched::Member;

/// A capture that is under way, from [`Stream::begin_capture`](crate::Stream::begin_capture). Dropping it discards what it has.
///
/// A stream that [waits](crate::Stream::wait) for an event that was recorded in the capture becomes part
/// of it, until it ends.
#[derive(derive_more::Debug)]
#[debug("Capture {{ .. }}")]
#[must_use]
pub struct Capture {
    recorder: Arc<Lock<Recorder>>,
    maker: Maker,
}

/// Captures, each with the process that began it.
type Begun = RefCell<Vec<(Maker, Weak<Lock<Recorder>>)>>;

thread_local! {
    /// The captures that this thread of the system has begun. Some may have ended.
    static BEGUN: Begun = const { RefCell::new(Vec::new()) };
}

/// The point in a capture at which an event was recorded.
pub(crate) struct CapturePoint(Weak<Lock<Recorder>>, Frontier);

impl Capture {
    pub(crate) fn begin(stream: &Arc<StreamState>) -> Result<Self> {
        stream.queue.check_maker()?;
        let capture = Self { recorder: Arc::default(), maker: Maker::default() };
        capture.recorder.lock().branch(&capture.recorder, stream)?;
        let own = (capture.maker, Arc::downgrade(&capture.recorder));
        let _ = BEGUN.try_with(|begun| {
            let mut begun = begun.borrow_mut();
            begun.retain(|(maker, other)| maker.is_this_process() && other.strong_count() > 0);
            begun.push(own);
        });
        Ok(capture)
    }

    /// Ends the capture on all its streams. This never waits for a peer.
    pub fn end(self) -> Result<Graph> {
        self.finish().map(|recording| Graph(Arc::new(Shared::new(recording))))
    }

    /// The error that has spoilt it, if one has.
    pub(crate) fn status(&self) -> Result<()> {
        check_maker(self.maker, "capture")?;
        self.recorder.lock().spoilt_by.clone().map_or(Ok(()), Err)
    }

    /// Whether `stream` is part of it.
    pub(crate) fn has(&self, stream: &StreamState) -> bool {
        self.maker.is_this_process() && self.recorder.lock().frontier(stream).is_some()
    }

    pub(super) fn finish(self) -> Result<Recording> {
        self.status()?;
        let mut recorder = self.recorder.lock();
        recorder.release();
        Ok(mem::take(&mut recorder.recording))
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        if !self.maker.is_this_process() {
            return mem::forget(self.recorder.clone());
        }
        self.recorder.lock().release();
    }
}

impl StreamState {
    /// Joins the capture that the calling thread has begun, if that is under way. An operator may
    /// give a thread of its own a wait before it queues the notify that would draw it in.
    pub fn join_callers_capture(self: &Arc<Self>, member: &Arc<Member>) -> Result<()> {
        let under_way = |begun: &Begun| {
            let begun = begun.borrow();
            let own = begun.iter().filter(|(maker, _)| maker.is_this_process());
            Vec::from_iter(own.filter_map(|(_, recorder)| recorder.upgrade()))
        };
        let mut recorders = BEGUN.try_with(under_way).unwrap_or_default();
        if recorders.is_empty() || self.is_capturing() {
            return Ok(());
        }
        recorders.retain(|recorder| !recorder.lock().has_another_rank_of(member));
        let has_it = |recorder: &Arc<Lock<Recorder>>| recorder.lock().find(member).is_some();
        if recorders.iter().any(has_it) {
            recorders.retain(has_it);
        }
        match &recorders[..] {
            [] => Ok(()),
            [only] => CapturePoint(Arc::downgrade(only), Frontier::default()).lead(self).map(drop),
            _ => Err(Error::invalid(
                "this thread has begun several captures that the step could be part of; give the \
                 operator's first step to its thread on the captured stream, or end the others",
            )
            .met_by(member.position.rank, "capturing a step")),
        }
    }

    /// Where this stream has got to in its capture.
    #[cold]
    pub fn capture_point(&self) -> Result<CapturePoint> {
        let frontier = self.with_recorder(|recorder| {
            let frontier = recorder.frontier(self).ok_or_else(ended)?;
            frontier.open_script = None;
            Ok(frontier.clone())
        })?;
        Ok(CapturePoint(self.recorder.lock().clone(), frontier))
    }
}

impl CapturePoint {
    /// Has what `stream` is given from now on follow this point, and tells whether its capture is
    /// still under way.
    pub fn lead(&self, stream: &Arc<StreamState>) -> Result<bool> {
        stream.queue.check_maker()?;
        let led = self.while_active(|recorder, this| {
            recorder.branch(this, stream)?.follow(&self.1);
            Ok(())
        });
        led.transpose().map(|led| led.is_some())
    }

    /// Fails and spoils its capture, if that is still under way.
    pub fn check_synchronize(&self) -> Result<()> {
        self.while_active(|recorder, _| recorder.spoil()).map_or(Ok(()), Err)
    }

    fn while_active<T>(
        &self,
        action: impl FnOnce(&mut Recorder, &Arc<Lock<Recorder>>) -> T,
    ) -> Option<T> {
        let this = self.0.upgrade()?;
        let mut recorder = this.lock();
        recorder.is_active().then(|| action(&mut recorder, &this))
    }
}

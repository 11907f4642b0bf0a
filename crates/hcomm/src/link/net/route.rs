//! Which rails carry a link's frames: RDMA's while any is open, and else TCP's.
//!
//! The frames are the same on both, and so are the matching and the credit.

use std::time::{Duration, Instant};

use super::channel::{Channel, Class, Message};
use super::rail::rdma::{Destination, Note, Rdma};
use super::rail::tcp::Loss;
use super::{NetLink, Network, Retry};
use crate::error::{Error, Result};
use crate::link::Fault;

/// Before a message this long, it pays to look for a grant.
const LOOK_FROM: usize = 16 << 10;

/// How long a link that fails waits for its peer to learn why.
const FAREWELL: Duration = Duration::from_secs(1);

pub(super) enum Route {
    /// A link of the overlay may never carry a message.
    Unused,
    Rdma(Box<Rdma>),
    /// RDMA has failed the link, which ends when the peer answers that, or at this time.
    Failing(Fault, Instant),
    /// One end has no RDMA, or the link has ended.
    Settled,
}

impl Route {
    /// Where RDMA is required, messages wait for it.
    pub fn new(channel: &mut Channel, network: &Network) -> Self {
        let Ok(adapter) = &network.adapter else { return Self::Settled };
        if adapter.is_required {
            channel.require(Class::Rdma);
        }
        Self::Unused
    }

    #[inline]
    pub fn rdma(&mut self) -> Option<&mut Rdma> {
        if let Self::Rdma(rdma) = self { Some(rdma) } else { None }
    }

    /// Whether this end's frames go by RDMA.
    #[inline]
    pub fn is_open(&self) -> bool {
        matches!(self, Self::Rdma(rdma) if rdma.is_open())
    }

    /// When the link is next to be reviewed for RDMA's sake.
    pub fn deadline(&self) -> Option<Instant> {
        match self {
            Self::Rdma(rdma) => rdma.deadline(),
            Self::Failing(_, end) => Some(*end),
            Self::Unused | Self::Settled => None,
        }
    }

    /// Once RDMA has failed the link, whatever TCP then shows is only an effect of that.
    pub fn explain(&self, loss: Loss) -> Loss {
        if let Self::Failing(fault, _) = self { Loss::Fault(fault.clone()) } else { loss }
    }
}

impl NetLink {
    /// # Safety
    /// As for [`Endpoint::expect`](crate::Endpoint::expect).
    pub unsafe fn expect(
        &mut self,
        destination: Destination,
        start: *mut u8,
        network: &mut Network,
    ) {
        // SAFETY: the caller leaves the memory to the peer until each piece is folded or the
        // context is closed, which `take` and `purge` pass on as `finish` and `revoke`.
        self.with_rdma(network, |rdma| unsafe { rdma.grant(destination, start) });
    }

    /// Takes what the user is to be told: each is what "the connection to the peer" does.
    pub fn take_warnings(&mut self) -> Vec<String> {
        let mut warnings = self.tcp.take_warnings();
        self.route.rdma().into_iter().for_each(|rdma| warnings.append(&mut rdma.warnings));
        warnings
    }

    /// Acts on the RDMA rails, if there are any, and does what that calls for.
    #[inline]
    pub(super) fn with_rdma(&mut self, network: &mut Network, action: impl FnOnce(&mut Rdma)) {
        if let Some(rdma) = self.route.rdma() {
            action(rdma);
            self.settle(network);
        }
    }

    /// Tells the peer our ports, unless that has been done.
    #[inline]
    pub(super) fn want_rdma(&mut self, network: &mut Network) {
        if let (Route::Unused, Ok(adapter)) = (&self.route, &network.adapter) {
            let peer = self.channel.peer;
            let healing = (network.retry(peer), network.healing.timeout);
            self.route = Route::Rdma(Box::new(Rdma::new(adapter, peer, healing)));
            self.settle(network);
        }
    }

    /// Writes a message straight to its destination, or else queues it.
    pub(super) fn send_by_rdma(&mut self, message: Message, network: &mut Network) -> Result<()> {
        self.want_rdma(network);
        if message.bytes.span().len() >= LOOK_FROM {
            self.read_rdma(network)?;
        }
        let mut unsent = Some(message);
        self.with_rdma(network, |rdma| unsent = unsent.take().and_then(|it| rdma.place(it)));
        unsent.into_iter().for_each(|message| self.channel.send(message));
        Ok(())
    }

    #[inline]
    pub(super) fn has_rdma_output(&self) -> bool {
        matches!(&self.route, Route::Rdma(rdma) if rdma.has_output(&self.channel))
    }

    pub(super) fn write_rdma(&mut self, network: &mut Network) {
        if let Some(rdma) = self.route.rdma() {
            rdma.send(&mut self.channel, &mut network.shared);
            self.settle(network);
        }
    }

    /// Takes all that the devices have brought.
    #[inline]
    pub(super) fn read_rdma(&mut self, network: &mut Network) -> Result<()> {
        while let Some(rdma) = self.route.rdma() {
            let has_more = rdma.receive(&mut self.channel, &mut network.shared);
            self.settle(network);
            if !self.check_read(has_more, network)? {
                break;
            }
        }
        Ok(())
    }

    /// Heals the rails that have broken. Call it with all rails just read.
    pub(super) fn review_rdma(&mut self, network: &mut Network) -> Result<()> {
        match &mut self.route {
            Route::Rdma(rdma) => {
                let read = rdma.review(&mut self.channel, &mut network.shared);
                self.settle(network);
                self.check_read(read.map(|()| false), network)?;
            }
            Route::Failing(_, end) if *end <= Instant::now() => self.end_in_failure(network),
            _ => {}
        }
        Ok(())
    }

    /// Call it before a message that has come is used: a note may stop late writes to its place.
    pub(super) fn heed_notes(&mut self, network: &mut Network) -> Result<()> {
        // Closing a rail reads it, which may bring more.
        while !self.channel.notes.is_empty() {
            for bytes in std::mem::take(&mut self.channel.notes) {
                let note =
                    postcard::from_bytes(&bytes).or(Err(Error::Damaged(self.channel.peer)))?;
                self.heed(note, network)?;
            }
        }
        Ok(())
    }

    /// The frames that its rails have not delivered go by TCP.
    pub(super) fn end_rdma(&mut self) {
        if let Route::Rdma(rdma) = std::mem::replace(&mut self.route, Route::Settled) {
            rdma.end(&mut self.channel);
        }
    }

    fn heed(&mut self, note: Note, network: &mut Network) -> Result<()> {
        match (note, &network.adapter) {
            (Note::Ports(_), Err(why)) => {
                let note = Note::Refusal(format!("on rank {}, {why}", network.rank));
                self.channel.note(&note.encode(), None, &mut network.shared.pool);
            }
            (Note::Refusal(why), _) => {
                self.with_rdma(network, |rdma| rdma.fall_back(&why));
                if self.route.rdma().is_some() {
                    self.end_rdma();
                }
            }
            (Note::Failure(why), _) => {
                self.fail(why, network);
                self.end_in_failure(network);
            }
            (note, _) => {
                self.want_rdma(network);
                if let Some(rdma) = self.route.rdma() {
                    rdma.heed(note, &mut self.channel, &mut network.shared)?;
                    self.settle(network);
                }
            }
        }
        Ok(())
    }

    /// Does what RDMA's last step calls for.
    #[inline]
    fn settle(&mut self, network: &mut Network) {
        let Some(rdma) = self.route.rdma() else { return };
        network.needs_service |= rdma.hand_over(&mut self.channel, &mut network.shared);
        network.needs_service |= !rdma.warnings.is_empty();
        if let Some(why) = rdma.failure.take() {
            self.fail(why, network);
        } else if !rdma.is_watched() && self.resting_since.is_none() {
            // So that a new rail comes to be watched.
            self.rest();
            network.needs_service = true;
        }
    }

    /// Drops the rails and tells the peer why, unless that has been done.
    #[cold]
    fn fail(&mut self, why: String, network: &mut Network) {
        if !matches!(self.route, Route::Failing(..)) {
            self.end_rdma();
            self.channel.note(&Note::Failure(why.clone()).encode(), None, &mut network.shared.pool);
            let may_heal = network.retry(self.channel.peer) != Retry::Never;
            self.route = Route::Failing(Fault::Rdma { why, may_heal }, Instant::now() + FAREWELL);
            network.needs_service = true;
        }
    }

    fn end_in_failure(&mut self, network: &mut Network) {
        self.tcp.send(&mut self.channel, &mut network.shared);
        if let Route::Failing(fault, _) = &self.route {
            self.end(Loss::Fault(fault.clone()), network);
        }
        self.end_rdma();
    }
}

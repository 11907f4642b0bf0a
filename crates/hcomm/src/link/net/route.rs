//! Which rail carries a link's messages: RDMA if both ends can set it up, and else TCP.
//!
//! The frames are the same on both, and so are the matching and the credit. TCP carries them all
//! until RDMA is open.

use super::channel::{Channel, Class, Message};
use super::rail::rdma::{Destination, Note, Rdma, Trouble};
use super::rail::tcp::Loss;
use super::{NetLink, Network};
use crate::error::{Error, Result};
use crate::link::Fault;
use crate::log::Level;

/// Before a message this long, it pays to look for a grant.
const LOOK_FROM: usize = 16 << 10;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Route {
    /// A link of the overlay may never carry a message.
    Unused,
    /// RDMA is to be offered once the peer has proved itself.
    Wanted,
    Offered,
    Rdma,
    /// RDMA is not used, or no longer.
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
        if self.rdma.as_ref().is_some_and(|rdma| rdma.is_open()) {
            // SAFETY: the caller leaves the memory to the peer until each piece is folded or the
            // context is closed, which `take` and `purge` pass on as `finish` and `revoke`.
            self.with_rdma(network, |rdma| unsafe { rdma.direct.grant(destination, start) });
        }
    }

    /// Acts on the RDMA rail, if there is one, and does what that calls for.
    #[inline]
    pub(super) fn with_rdma(&mut self, network: &mut Network, action: impl FnOnce(&mut Rdma)) {
        if let Some(rdma) = &mut self.rdma {
            action(rdma);
            self.settle(network);
        }
    }

    /// Makes our offer, unless it has been made or the peer has yet to prove itself.
    #[inline]
    pub(super) fn want_rdma(&mut self, network: &mut Network) {
        if self.route <= Route::Wanted {
            self.route = Route::Wanted;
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
        self.with_rdma(network, |rdma| unsent = unsent.take().and_then(|it| rdma.direct.send(it)));
        unsent.into_iter().for_each(|message| self.channel.send(message));
        Ok(())
    }

    #[inline]
    pub(super) fn has_rdma_output(&self) -> bool {
        self.rdma.as_ref().is_some_and(|rdma| self.channel.has_output(rdma.stream))
    }

    pub(super) fn write_rdma(&mut self, network: &mut Network) {
        if let Some(rdma) = self.rdma.as_mut().filter(|rdma| rdma.is_open()) {
            rdma.send(&mut self.channel, &mut network.shared);
            self.settle(network);
        }
    }

    /// Takes all that the device has brought. Nothing lands: the peer may write that place too.
    pub(super) fn read_rdma(&mut self, network: &mut Network) -> Result<()> {
        network.shared.moved |= self.rdma.as_mut().is_some_and(|rdma| rdma.poll());
        while let Some(rdma) = &mut self.rdma {
            let has_more = rdma.receive(&mut self.channel, &mut network.shared);
            if !self.check_read(has_more, network)? {
                break;
            }
        }
        self.settle(network);
        Ok(())
    }

    /// Ends RDMA if it has failed. Call it with both rails just read.
    pub(super) fn review_rdma(&mut self, network: &mut Network) {
        match self.rdma.as_mut().and_then(|rdma| rdma.trouble()) {
            Some(Trouble::Unusable(why)) => self.refuse(&why, network),
            Some(Trouble::Broken(why)) => self.break_down(why, network),
            None => self.settle(network),
        }
    }

    pub(super) fn heed_notes(&mut self, network: &mut Network) -> Result<()> {
        for bytes in std::mem::take(&mut self.channel.notes) {
            let note = postcard::from_bytes(&bytes).or(Err(Error::Damaged(self.channel.peer)))?;
            match (&note, &network.adapter) {
                (Note::Offer { .. }, Err(why)) => drop(self.tell_refusal(&why.clone(), network)),
                (Note::Offer { .. }, Ok(_)) => self.want_rdma(network),
                (Note::Refusal(why), _) if self.route < Route::Rdma => self.fall_back(why, network),
                _ => {}
            }
            if let Some(rdma) = &mut self.rdma {
                rdma.heed(note, &mut self.channel);
                self.settle(network);
            }
        }
        Ok(())
    }

    /// The frames that it has not delivered go by TCP.
    pub(super) fn end_rdma(&mut self) {
        self.rdma.take().into_iter().for_each(|rdma| self.channel.close_stream(rdma.stream));
        self.route = Route::Settled;
    }

    /// Does what RDMA's last step calls for.
    fn settle(&mut self, network: &mut Network) {
        if let (Route::Wanted, Ok(adapter)) = (self.route, &network.adapter)
            && self.tcp.is_open()
        {
            match Rdma::offer(adapter, &mut self.channel) {
                Ok(rdma) => (self.rdma, self.route) = (Some(Box::new(rdma)), Route::Offered),
                Err(why) => return self.refuse(&why, network),
            }
            // So that its completions come to be watched.
            self.rest();
            network.needs_service = true;
        }
        let Some(rdma) = &mut self.rdma else { return };
        network.needs_service |= rdma.hand_over(&mut self.channel, &mut network.shared.pool);
        if self.route == Route::Offered && rdma.is_open() {
            self.route = Route::Rdma;
            self.channel.open_stream(rdma.stream);
            rdma.log_opening();
        }
    }

    fn tell_refusal(&mut self, why: &str, network: &mut Network) -> String {
        let why = format!("on rank {}, {why}", network.rank);
        let note = Note::Refusal(why.clone()).encode();
        self.channel.note(&note, None, &mut network.shared.pool);
        why
    }

    fn refuse(&mut self, why: &str, network: &mut Network) {
        let why = self.tell_refusal(why, network);
        self.fall_back(&why, network);
    }

    fn fall_back(&mut self, why: &str, network: &mut Network) {
        let Some(adapter) = network.adapter.as_ref().ok().filter(|it| !it.is_required) else {
            return self.break_down(format!("HCCL_LINK is roce, but {why}"), network);
        };
        let peer = self.channel.peer;
        adapter.log(Level::Warning, || format!("using TCP to rank {peer}, not RDMA: {why}"));
        self.end_rdma();
        network.shared.moved = true;
    }

    fn break_down(&mut self, why: String, network: &mut Network) {
        self.end(Loss::Fault(Fault::Rdma(why)), network);
    }
}

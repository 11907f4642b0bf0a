//! A link whose messages go by RDMA, or may once that is set up.
//!
//! The frames are the same, and so are the matching and the credit. The link's writer feeds the
//! pipe, and a second one feeds the socket with control packets and the notes of the set-up.

use std::io::{self, IoSlice};
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::frame::Frame;
use super::link::{Common, Connection, TcpLink};
use super::reader::Reader;
use super::writer::{Bytes, Message, Sink, Writer};
use crate::error::Result;
use crate::log::{self, Level};
use crate::roce::{self, Adapter, Destination, Note, Outgoing, Step, Trouble};
use crate::wire::{Fingerprint, Key, Wanted};

/// Before a message this long, it pays to look for a grant.
const LOOK_FROM: usize = 16 << 10;

pub(super) type Rdma = roce::Connection<Message>;

pub(super) struct RdmaRail {
    pub control: Writer,
    pub rdma: Option<Rdma>,
    phase: Phase,
    reader: Reader,
    /// The messages that are at their destination, with its address and length.
    placed: FxHashMap<Key, (Fingerprint, usize, usize)>,
    /// The deadline that the progress thread was last woken for.
    known_deadline: Option<Instant>,
    adapter: Arc<Adapter>,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Phase {
    /// A link of the overlay may never carry a message.
    Unused,
    /// Waiting for the peer to prove itself.
    Wanted,
    Offered,
    Open,
    Over,
}

impl RdmaRail {
    pub fn new(adapter: Arc<Adapter>, control: Writer) -> Self {
        let (phase, reader, placed) = (Phase::Unused, Reader::new(), FxHashMap::default());
        Self { control, rdma: None, phase, reader, placed, known_deadline: None, adapter }
    }

    pub fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }

    /// The payload of the wanted message, if the peer has written it to its destination.
    pub fn find(&self, peer: usize, key: Key, wanted: &Wanted<'_>) -> Result<Option<*const u8>> {
        let Some(&(fingerprint, address, len)) = self.placed.get(&key) else { return Ok(None) };
        wanted.check(peer, fingerprint, len)?;
        Ok(Some(std::ptr::with_exposed_provenance(address)))
    }
}

impl Outgoing for Message {
    fn label(&self) -> (Key, Fingerprint) {
        (self.key, self.fingerprint)
    }

    fn bytes(&self) -> &[u8] {
        self.bytes.get()
    }
}

impl Sink for &mut Rdma {
    fn take(&mut self, slices: &mut [IoSlice<'_>]) -> io::Result<usize> {
        Ok(self.write(slices))
    }

    fn receipt(&self) -> Option<u64> {
        Some(self.pipe.progress().0)
    }
}

impl TcpLink {
    pub fn rdma(&mut self) -> Option<&mut Rdma> {
        self.rail.as_mut()?.rdma.as_mut()
    }

    /// When the progress thread is next to look at the link.
    pub fn deadline(&self) -> Option<Instant> {
        let rdma = self.rail.as_ref().and_then(|rail| rail.rdma.as_ref()?.deadline);
        self.state.deadline().into_iter().chain(rdma).min()
    }

    /// Makes our offer, unless it has been made or the peer has yet to prove itself.
    pub(super) fn want_rdma(&mut self, common: &mut Common) {
        if let Some(rail) = self.rail.as_mut().filter(|it| it.phase <= Phase::Wanted) {
            rail.phase = Phase::Wanted;
            self.settle(common);
        }
    }

    /// Writes a message straight to its destination, or returns it.
    pub(super) fn send_directly(
        &mut self,
        message: Message,
        common: &mut Common,
    ) -> Result<Option<Message>> {
        self.want_rdma(common);
        if message.bytes.get().len() >= LOOK_FROM {
            self.read_pipe(common)?;
        }
        let Some(rdma) = self.rdma() else { return Ok(Some(message)) };
        let unsent = rdma.direct.send(message);
        self.settle(common);
        Ok(unsent)
    }

    /// # Safety
    /// As for [`Endpoint::expect`](crate::Endpoint::expect).
    pub unsafe fn expect(&mut self, destination: Destination, start: *mut u8, common: &mut Common) {
        if let Some(rdma) = self.rdma().filter(|rdma| rdma.is_open()) {
            // SAFETY: the caller's.
            unsafe { rdma.direct.grant(destination, start) };
            self.settle(common);
        }
    }

    pub(super) fn finish_directly(&mut self, key: Key, common: &mut Common) {
        let Some(rail) = &mut self.rail else { return };
        rail.placed.remove(&key);
        rail.rdma.iter_mut().for_each(|rdma| rdma.direct.finish(key));
        self.settle(common);
    }

    pub(super) fn revoke(&mut self, context: u64, common: &mut Common) {
        let Some(rail) = &mut self.rail else { return };
        rail.placed.retain(|key, _| key.context != context);
        rail.rdma.iter_mut().for_each(|rdma| rdma.direct.revoke(context));
        self.settle(common);
    }

    pub(super) fn write_pipe(&mut self, common: &mut Common) {
        let Some(RdmaRail { rdma: Some(rdma), .. }) = self.rail.as_deref_mut() else { return };
        if rdma.is_open() && self.writer.has_ready() {
            common.moved |= self.writer.write(rdma, &mut common.pool).unwrap_or(false);
            self.settle(common);
        }
    }

    /// Takes all that the device has brought.
    pub(super) fn read_pipe(&mut self, common: &mut Common) -> Result<()> {
        common.moved |= self.rdma().is_some_and(Rdma::poll);
        while let Some(RdmaRail { rdma: Some(rdma), reader, .. }) = self.rail.as_deref_mut() {
            match reader.next(&mut common.pool) {
                Ok(Some((frame, payload))) => {
                    common.moved = true;
                    self.take(frame, payload, common)?;
                }
                Ok(None) if rdma.pipe.has_input() && reader.fill(&mut rdma.pipe, None).is_ok() => {}
                Ok(None) => {
                    rdma.repay();
                    self.writer.confirm(rdma.pipe.progress().1);
                    break;
                }
                Err(_) => return Err(self.damaged()),
            }
        }
        self.settle(common);
        Ok(())
    }

    /// Ends RDMA if the peer has gone or it has failed. Call it with socket and pipe just read.
    pub(super) fn review_rdma(&mut self, common: &mut Common) {
        if let Connection::Ended(_) = self.incoming {
            // The peer may have taken a message and gone before its acknowledgement came.
            if !self.state.is_reset && self.state.fault.is_none() {
                self.writer.confirm(u64::MAX);
            }
            return self.end_rdma();
        }
        match self.rdma().and_then(Rdma::trouble) {
            Some(Trouble::Unusable(why)) => self.refuse(why, common),
            Some(Trouble::Broken(why)) => self.break_down(why, common),
            None => self.settle(common),
        }
    }

    pub(super) fn heed(&mut self, note: Note, common: &mut Common) {
        let is_undecided = self.rail.as_ref().is_some_and(|it| it.phase < Phase::Open);
        match (&note, &common.adapter) {
            (Note::Offer { .. }, Err(why)) => {
                let note = Note::Refusal(format!("on rank {}, {why}", common.rank));
                tell(&mut self.writer, &note, common);
            }
            (Note::Offer { .. }, Ok(_)) => self.want_rdma(common),
            (Note::Refusal(why), _) if is_undecided => self.do_without(why.clone(), common),
            _ => {}
        }
        let Some(RdmaRail { rdma: Some(rdma), placed, .. }) = self.rail.as_deref_mut() else {
            return;
        };
        match note {
            Note::Placed(key) => {
                // There is no grant if the call has failed since.
                placed.extend(rdma.direct.granted(key).map(|place| (key, place)));
                self.note_arrival(key);
            }
            note => rdma.heed(note),
        }
        self.settle(common);
    }

    /// Does what RDMA's last step calls for.
    pub(super) fn settle(&mut self, common: &mut Common) {
        let Some(rail) = self.rail.as_deref_mut() else { return };
        if rail.phase == Phase::Wanted && self.incoming.stream().is_some() {
            match Rdma::offer(&rail.adapter) {
                Ok(rdma) => (rail.rdma, rail.phase) = (Some(rdma), Phase::Offered),
                Err(why) => return self.refuse(why, common),
            }
            common.needs_service = true;
        }
        let Some(rdma) = &mut rail.rdma else { return };
        rdma.notes.drain(..).for_each(|note| tell(&mut rail.control, &note, common));
        while let Some(step) = rdma.direct.steps.pop_front() {
            match step {
                Step::Tell(note) => tell(&mut self.writer, &note, common),
                Step::Announce(Message { serial, key, bytes, .. }) => {
                    let (frame, payload) = Frame::note(&Note::Placed(key), &mut common.pool);
                    self.writer.stand_in(frame, payload, (serial, key));
                    if let Bytes::Owned(copy) = bytes {
                        common.pool.give(copy);
                    }
                }
                Step::Resend(message) => self.writer.send(message),
                Step::Warn(why) if log::enabled(Level::Warning) => {
                    let (rank, peer, route) = (common.rank, self.peer, rdma.route());
                    log::write(
                        Level::Warning,
                        format_args!(
                            "rank {rank}: copying a message to rank {peer}, because a write in place \
                         {route} failed: {why}"
                        ),
                    );
                }
                Step::Warn(_) => {}
            }
        }
        if rail.known_deadline != rdma.deadline {
            (rail.known_deadline, common.needs_service) = (rdma.deadline, true);
        }
        if rail.phase == Phase::Offered && rdma.is_open() {
            rail.phase = Phase::Open;
            if log::enabled(Level::Info) {
                let (rank, peer, route) = (common.rank, self.peer, rdma.describe());
                log::write(
                    Level::Info,
                    format_args!("rank {rank}: using RDMA to rank {peer}, {route}"),
                );
            }
        }
    }

    fn refuse(&mut self, why: String, common: &mut Common) {
        let why = format!("on rank {}, {why}", common.rank);
        tell(self.socket_writer(), &Note::Refusal(why.clone()), common);
        self.do_without(why, common);
    }

    fn do_without(&mut self, why: String, common: &mut Common) {
        let Some(rail) = self.rail.take_if(|it| !it.adapter.is_required) else {
            return self.break_down(format!("HCCL_LINK is roce, but {why}"), common);
        };
        self.writer.follow(rail.control);
        common.moved = true;
        if log::enabled(Level::Warning) {
            let (rank, peer) = (common.rank, self.peer);
            log::write(
                Level::Warning,
                format_args!("rank {rank}: using TCP to rank {peer}, not RDMA: {why}"),
            );
        }
    }

    fn break_down(&mut self, why: String, common: &mut Common) {
        self.end_rdma();
        (self.state.is_reset, self.state.fault, common.moved) = (true, Some(why), true);
    }

    /// The messages that are not yet delivered never will be.
    pub(super) fn end_rdma(&mut self) {
        let Some(rail) = &mut self.rail else { return };
        rail.phase = Phase::Over;
        if let Some(rdma) = rail.rdma.take().filter(|_| log::enabled(Level::Info)) {
            let (rank, peer) = (rail.adapter.rank, self.peer);
            let (piped, direct) = (rdma.pipe.progress().0, rdma.direct.total);
            log::write(
                Level::Info,
                format_args!(
                    "rank {rank}: RDMA took to rank {peer} {direct} bytes in place and {piped} by copy"
                ),
            );
        }
    }
}

impl Drop for TcpLink {
    fn drop(&mut self) {
        self.end_rdma();
    }
}

fn tell(writer: &mut Writer, note: &Note, common: &mut Common) {
    let (frame, payload) = Frame::note(note, &mut common.pool);
    writer.signal(frame, payload);
}

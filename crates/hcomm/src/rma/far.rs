//! Windows on other servers: asking their owners, and answering such requests in order.
//!
//! A write's data follows its request, and gets an empty reply. A read's data is its reply.

use std::collections::VecDeque;

use bytemuck::{Pod, Zeroable};

use super::{Advance, Carrier, Channels, Cursor, Lane, Transfer, TransferEnd};
use crate::error::{Error, Result};
use crate::kernel::{DataType, Reducer, Reduction, Store};
use crate::{Delivery, Envelope, Loan, MAX_MESSAGE, Operand, Outcome, Target};

const READ: u16 = 0;
const WRITE: u16 = 1;
const REDUCE: u16 = 2;

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
struct Request {
    offset: u64,
    len: u64,
    kind: u16,
    data_type: u16,
    reduction: u32,
}

/// What has passed between this rank and one on another server.
#[derive(Clone, Copy, Default)]
pub(super) struct Traffic {
    asked: u32,
    served: u32,
    /// A write that is coming in, and how much of it has.
    incoming: Option<(Transfer, usize)>,
}

impl Request {
    /// What it does to the window of `len` bytes at `own`, if a peer could have meant it.
    fn check(self, own: TransferEnd, len: usize) -> Option<Transfer> {
        self.offset.checked_add(self.len).filter(|&end| self.len > 0 && end <= len as u64)?;
        let reduction = match self.kind {
            READ | WRITE => None,
            REDUCE => {
                let data_type = *DataType::ALL.get(usize::from(self.data_type))?;
                let reduction = *Reduction::ALL.get(self.reduction as usize)?;
                let is_whole = self.len.is_multiple_of(data_type.size() as u64);
                Reducer::new(data_type, reduction).filter(|_| is_whole)?;
                Some((data_type, reduction))
            }
            _ => return None,
        };
        let place = TransferEnd { start: own.start.wrapping_add(self.offset as usize), ..own };
        Some(Transfer { from: place, into: place, len: self.len as usize, reduction })
    }
}

impl Channels {
    /// # Safety
    /// As for [`transfer`](Self::transfer), whose source is in `peer`'s far window.
    pub(super) unsafe fn read_far(
        &mut self,
        on: &mut Carrier<'_>,
        peer: usize,
        transfer: &Transfer,
        store: Store,
        cursor: &mut Cursor,
    ) -> Result<Advance> {
        let Some(number) = cursor.sent else {
            let request = self.request(peer, transfer.from, transfer.len);
            self.ask(on, peer, Request { kind: READ, ..request }, cursor)?;
            cursor.loans.clear();
            return Ok(Advance::Moved(0));
        };
        let reply = self.envelope(Lane::Replies, number);
        // SAFETY: the caller keeps the target valid, and allows only the source to be far.
        unsafe { self.receive_part(on, (&reply, peer), transfer, store, &mut cursor.done) }
    }

    /// # Safety
    /// As for [`transfer`](Self::transfer), whose target is in `peer`'s far window.
    pub(super) unsafe fn write_far(
        &mut self,
        on: &mut Carrier<'_>,
        peer: usize,
        transfer: &Transfer,
        cursor: &mut Cursor,
    ) -> Result<Advance> {
        let Some(number) = cursor.sent else {
            let mut request = self.request(peer, transfer.into, transfer.len);
            (request.kind, request.data_type, request.reduction) = match transfer.reduction {
                Some((data_type, reduction)) => (REDUCE, data_type as u16, reduction as u32),
                None => (WRITE, 0, 0),
            };
            let envelope = self.ask(on, peer, request, cursor)?;
            // SAFETY: the caller keeps the source valid until the transfer is over, and below it is
            // not over before these loans are back.
            unsafe { lend(on, (&envelope, peer), transfer, &mut cursor.loans)? };
            return Ok(Advance::Moved(0));
        };
        match on.reclaim(&mut cursor.loans)? {
            Some(advance) => Ok(advance),
            None => on.hear(&self.envelope(Lane::Replies, number), peer, &mut []).map(Into::into),
        }
    }

    /// Carries out what has come from peers on other servers. Their exit is no error here.
    pub fn serve(&mut self, on: &mut Carrier<'_>) -> Result<()> {
        let mut far = std::mem::take(&mut self.far);
        let result = far.iter_mut().try_for_each(|(&peer, traffic)| {
            self.serve_peer(on, peer, traffic).or_else(|error| match *error {
                Error::Exited(_) | Error::Broken(_) => Ok(()),
                _ => Err(error),
            })
        });
        self.far = far;
        result
    }

    fn serve_peer(&self, on: &mut Carrier<'_>, peer: usize, traffic: &mut Traffic) -> Result<()> {
        // A peer that has its reply has all that was lent for it, so nobody waits for these.
        let loans = &mut VecDeque::new();
        loop {
            let asking = self.envelope(Lane::Requests, traffic.served);
            let reply = self.envelope(Lane::Replies, traffic.served);
            if let Some((transfer, done)) = &mut traffic.incoming {
                let source = (&asking, peer);
                // SAFETY: `Request::check` has bounded it by this rank's window, which `self` maps.
                match unsafe { self.receive_part(on, source, transfer, Store::Cached, done)? } {
                    Advance::Waiting(_) => return Ok(()),
                    Advance::Moved(_) => continue,
                    Advance::Over(_) => on.tell(&reply, peer, &[], loans)?,
                };
            } else {
                let mut request = Request::default();
                if on.hear(&asking, peer, bytemuck::bytes_of_mut(&mut request))? != Outcome::Done {
                    return Ok(());
                }
                let (start, len) = self.window(self.rank);
                let own = TransferEnd { start, owner: Some(self.rank), is_far: false };
                let transfer = request.check(own, len).ok_or(Error::Damaged(peer))?;
                if request.kind != READ {
                    traffic.incoming = Some((transfer, 0));
                    continue;
                }
                // SAFETY: `Request::check` has bounded it by this rank's window. The owner of these
                // channels closes the context before it drops them.
                unsafe { lend(on, (&reply, peer), &transfer, loans)? };
            }
            (traffic.served, traffic.incoming) = (traffic.served.wrapping_add(1), None);
        }
    }

    fn request(&self, peer: usize, place: TransferEnd, len: usize) -> Request {
        let offset = place.start.addr() - self.windows[&peer].start().addr();
        Request { offset: offset as u64, len: len as u64, ..Request::default() }
    }

    /// The network takes any message at once.
    fn ask(
        &mut self,
        on: &mut Carrier<'_>,
        peer: usize,
        request: Request,
        cursor: &mut Cursor,
    ) -> Result<Envelope> {
        let asked = &mut self.far.entry(peer).or_default().asked;
        let number = *cursor.sent.insert(std::mem::replace(asked, asked.wrapping_add(1)));
        let envelope = self.envelope(Lane::Requests, number);
        on.tell(&envelope, peer, bytemuck::bytes_of(&request), &mut cursor.loans)?;
        Ok(envelope)
    }

    /// # Safety
    /// As for [`transfer`](Self::transfer). Its source is ignored, and its target is not far.
    unsafe fn receive_part(
        &self,
        on: &mut Carrier<'_>,
        (envelope, rank): (&Envelope, usize),
        transfer: &Transfer,
        store: Store,
        done: &mut usize,
    ) -> Result<Advance> {
        self.write_part(on, transfer, done, |on, offset, len, _turn| {
            let (into, store) = transfer.target(offset, store);
            let reduction = transfer.reducer().map(|reducer| (reducer, None));
            let operands = (reduction.map(|_| Operand::Local(into)).into_iter())
                .chain([Operand::Peer(part(rank, offset))]);
            // SAFETY: `write_part` gives a part of the target, which the caller keeps valid. The
            // only local operand is that part.
            unsafe { on.endpoint.fold(envelope, (into, len), operands, reduction, store) }
        })
    }
}

/// Step 0 is the request's.
fn part(rank: usize, offset: usize) -> Target {
    Target { rank, step: 1 + (offset / MAX_MESSAGE) as u32 }
}

/// Queues all of a transfer's source for a rank on another server.
///
/// # Safety
/// The source is valid until the `loans` are back, or the context is closed.
unsafe fn lend(
    on: &mut Carrier<'_>,
    (envelope, rank): (&Envelope, usize),
    transfer: &Transfer,
    loans: &mut VecDeque<Loan>,
) -> Result<()> {
    for offset in (0..transfer.len).step_by(MAX_MESSAGE) {
        let start = transfer.from.start.wrapping_add(offset).cast_const();
        let (to, len) = ([part(rank, offset)].into_iter(), MAX_MESSAGE.min(transfer.len - offset));
        // SAFETY: the part lies in the source, which the caller keeps valid for as long as it is
        // lent.
        unsafe {
            on.endpoint.send(on.context, envelope, to, (start, len), Delivery::MayLend, loans)?
        };
    }
    Ok(())
}

#[test]
fn requests_are_as_recorded() {
    let samples = [("read", READ), ("write", WRITE), ("reduce", REDUCE)].map(|(label, kind)| {
        let request = Request { offset: 1, len: 2, kind, data_type: 3, reduction: 4 };
        (label, bytemuck::bytes_of(&request).to_vec())
    });
    test_golden::bytes("window-request", samples);
}

#[cfg(test)]
mod fuzz {
    use super::*;

    #[test]
    fn a_request_that_is_accepted_stays_within_the_window() {
        const LEN: usize = 1 << 20;
        let own = TransferEnd { start: std::ptr::dangling_mut(), owner: Some(0), is_far: false };
        let samples = [READ, WRITE, REDUCE].map(|kind| {
            let request =
                Request { offset: LEN as u64 - 64, len: 64, kind, data_type: 4, reduction: 0 };
            bytemuck::bytes_of(&request).to_vec()
        });
        test_fuzz::fuzz(20_000, &samples, |bytes| {
            let Ok(request) = bytemuck::try_pod_read_unaligned::<Request>(bytes) else {
                return false;
            };
            let Some(transfer) = request.check(own, LEN) else { return false };
            let offset = transfer.into.start.addr() - own.start.addr();
            assert!(offset < LEN && (1..=LEN - offset).contains(&transfer.len));
            assert_eq!(transfer.reducer().is_some(), request.kind == REDUCE);
            assert!(transfer.reduction.is_none_or(|(it, _)| transfer.len % it.size() == 0));
            true
        });
    }
}

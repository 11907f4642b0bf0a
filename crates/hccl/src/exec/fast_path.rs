//! The backend for a short call, which keeps all its state on the stack.
//!
//! Setting up a job, and coming back to it, takes several times as long as a cache line takes to
//! cross between cores. So a call of one stage and one chunk first runs without one. It becomes a
//! job only if a peer keeps it waiting, and goes on from where its cursor has got to.

use std::collections::VecDeque;

use hcomm::kernel::{Reducer, Store};
use hcomm::{Context, Endpoint, Envelope, Loan, Operand, Outcome, Staging};

use super::executor::Backend;
use super::program::{Block, FoldTask, SendTask, Source};
use super::short::ShortCall;
use crate::call::Summary;

/// How often a call may look for its peers before it is left for later: a microsecond or two.
pub(super) const SPINS: usize = 48;
/// The same, where each look may be a system call.
const REMOTE_SPINS: usize = 4;
/// Where ranks share cores, an exchange gives its core to the others so often before it gives up.
pub(super) const YIELDS: usize = 3;

/// How far a call has got as the repeat of an earlier one. Unless that is declined, it is the latest
/// in its group's history.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Repeat {
    Declined,
    Numbered,
    Sent { may_spin: bool },
    Over,
}

#[inline(always)]
pub(super) fn spins(endpoint: &Endpoint, is_local: bool) -> usize {
    match endpoint.is_oversubscribed() {
        true => 0,
        false if is_local => SPINS,
        false => REMOTE_SPINS,
    }
}

/// A short call's memory, and what folds it.
#[derive(Clone, Copy)]
pub(super) struct Blocks {
    input: *mut u8,
    output: *mut u8,
    len: usize,
    reducer: Option<Reducer>,
}

impl Blocks {
    #[inline(always)]
    pub fn of(&Summary { buffers: [input, output], .. }: &Summary, call: &ShortCall) -> Self {
        Self { input, output, len: call.block, reducer: call.reducer }
    }

    #[inline(always)]
    fn locate(&self, block: Block) -> *mut u8 {
        match block {
            Block::Input(index) => self.input.wrapping_add(index * self.len),
            Block::Output(index) => self.output.wrapping_add(index * self.len),
            _ => unreachable!("a program that has scratch runs as a job"),
        }
    }

    #[inline(always)]
    fn operands(&self, task: &FoldTask) -> impl Iterator<Item = Operand> {
        task.sources.iter().map(
            #[inline(always)]
            |source| match *source {
                Source::Local(block) => Operand::Local(self.locate(block)),
                Source::Peer(from) if task.sources.len() == 1 => Operand::Copied(from.in_chunk(0)),
                Source::Peer(from) => Operand::Peer(from.in_chunk(0)),
            },
        )
    }
}

pub(super) struct FastPath<'a> {
    pub endpoint: &'a mut Endpoint,
    pub context: &'a Context,
    pub envelope: &'a Envelope,
    pub blocks: Blocks,
    pub loans: &'a mut VecDeque<Loan>,
    pub spins: usize,
    /// The block that staging has filled as a twin.
    pub copied: Option<Block>,
}

impl Backend for FastPath<'_> {
    type Task = SendTask;
    type Fold = FoldTask;
    type Error = Box<hcomm::Error>;

    #[inline(always)]
    fn run(&mut self, task: &SendTask, _: usize) -> hcomm::Result<bool> {
        let Self { endpoint, context, envelope, loans, blocks, copied, .. } = self;
        let payload = (blocks.locate(task.block).cast_const(), blocks.len);
        let (targets, mut staging) = (task.to.iter().map(|it| it.in_chunk(0)), Staging::default());
        // SAFETY: as in `Host::run`. If `settle` leaves loans out, a job takes them over.
        let outcome = unsafe {
            match task.twin {
                Some(twin)
                    if endpoint.start_send(
                        &mut staging,
                        targets.clone(),
                        payload,
                        task.delivery,
                    )? =>
                {
                    *copied =
                        staging.add_twin((blocks.locate(twin), Store::Cached)).then_some(twin);
                    staging.fill();
                    let outcome =
                        endpoint.finish_send(&mut staging, context, envelope, targets, loans);
                    endpoint.cancel_send(&mut staging);
                    outcome?
                }
                _ => endpoint.send(context, envelope, targets, payload, task.delivery, loans)?,
            }
        };
        Ok(outcome == Outcome::Done)
    }

    #[inline(always)]
    fn fold(&mut self, task: &FoldTask, _: usize) -> hcomm::Result<bool> {
        if self.copied == Some(task.into) {
            return Ok(true);
        }
        let Self { endpoint, envelope, blocks, spins, .. } = self;
        let (into, reduction) =
            ((blocks.locate(task.into), blocks.len), task.reduction(blocks.reducer));
        while let Outcome::Waiting(peer) =
            // SAFETY: as in `Host::fold`, since the request and the program are the same.
            unsafe {
                endpoint.fold(envelope, into, blocks.operands(task), reduction, Store::Cached)?
            }
        {
            if !watch(endpoint, peer, spins) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl FastPath<'_> {
    /// Takes back its loans and returns its `senders`', and tells whether the call is over.
    #[inline(always)]
    pub fn settle(&mut self, senders: &[usize]) -> hcomm::Result<bool> {
        while let Some(&loan) = self.loans.front() {
            match self.endpoint.reclaim(loan)? {
                Outcome::Done => _ = self.loans.pop_front(),
                Outcome::Waiting(peer) if watch(self.endpoint, peer, &mut self.spins) => {}
                Outcome::Waiting(_) => return Ok(false),
            }
        }
        for &sender in senders {
            if self.endpoint.repay(sender)? != Outcome::Done {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// A socket that has been found empty is read again only after a flush.
#[inline(always)]
fn watch(endpoint: &mut Endpoint, peer: usize, spins: &mut usize) -> bool {
    if endpoint.is_remote(peer) {
        endpoint.flush();
    }
    endpoint.watch(peer, spins)
}

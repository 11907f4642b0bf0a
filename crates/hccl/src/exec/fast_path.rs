//! The backend for a short call, which keeps all its state on the stack.
//!
//! Setting up a job, and coming back to it, takes several times as long as a cache line takes to
//! cross between cores. So a call of one stage and one chunk first runs without one. It becomes a
//! job only if a peer keeps it waiting, and goes on from where its cursor has got to.

use std::collections::VecDeque;

use hcomm::kernel::{Reducer, Store};
use hcomm::{Context, Endpoint, Envelope, Loan, Operand, Outcome};

use super::chunks::Grid;
use super::executor::Backend;
use super::program::{Block, FoldTask, SendTask, Source, Stage};

/// How often a call may look for its peers before it is left for later: a microsecond or two.
pub(super) const SPINS: usize = 48;

pub(super) struct FastPath<'a, F> {
    pub endpoint: &'a mut Endpoint,
    pub context: &'a Context,
    pub envelope: &'a Envelope,
    pub reducer: Option<Reducer>,
    pub input: Grid,
    pub output: Grid,
    pub loans: &'a mut VecDeque<Loan>,
    pub spins: usize,
    /// The call's bookkeeping, which is done while its messages are on their way.
    pub meanwhile: Option<F>,
}

impl<F: FnOnce()> Backend for FastPath<'_, F> {
    type Task = SendTask;
    type Fold = FoldTask;
    type Error = Box<hcomm::Error>;

    #[inline(always)]
    fn run(&mut self, task: &SendTask, _: usize) -> hcomm::Result<bool> {
        let Self { endpoint, context, envelope, loans, input, output, .. } = self;
        let (data, len) = locate(task.block, input, output);
        let targets = task.to.iter().map(|message| message.in_chunk(0));
        // SAFETY: as in `Host::run`. If `settle` leaves loans out, a job takes them over.
        let outcome = unsafe {
            endpoint.send(context, envelope, targets, (data, len), task.delivery, loans)?
        };
        Ok(outcome == Outcome::Done)
    }

    #[inline(always)]
    fn before_folds(&mut self, _: &Stage, _: usize) -> hcomm::Result<bool> {
        self.meanwhile.take().into_iter().for_each(|it| it());
        Ok(true)
    }

    #[inline(always)]
    fn fold(&mut self, task: &FoldTask, _: usize) -> hcomm::Result<bool> {
        let Self { endpoint, envelope, input, output, reducer, spins, .. } = self;
        let (into, reduction) = (locate(task.into, input, output), task.reduction(*reducer));
        let operands = task.sources.iter().map(|source| match *source {
            Source::Local(block) => Operand::Local(locate(block, input, output).0),
            Source::Peer(message) => Operand::Peer(message.in_chunk(0)),
        });
        while let Outcome::Waiting(peer) =
            // SAFETY: as in `Host::fold`, since the request and the program are the same.
            unsafe {
                endpoint.fold(envelope, into, operands.clone(), reduction, Store::Cached)?
            }
        {
            if !endpoint.watch(peer, spins) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl<F> FastPath<'_, F> {
    /// Takes back its loans and returns its `senders`', and tells whether the call is over.
    #[inline(always)]
    pub fn settle(&mut self, senders: &[usize]) -> hcomm::Result<bool> {
        while let Some(&loan) = self.loans.front() {
            match self.endpoint.reclaim(loan)? {
                Outcome::Done => _ = self.loans.pop_front(),
                Outcome::Waiting(peer) if self.endpoint.watch(peer, &mut self.spins) => {}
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

#[inline(always)]
fn locate(block: Block, input: &Grid, output: &Grid) -> (*mut u8, usize) {
    match block {
        Block::Input(index) => input.block(index),
        Block::Output(index) => output.block(index),
        _ => unreachable!("a program that has scratch runs as a job"),
    }
}

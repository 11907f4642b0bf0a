//! Which calls are short enough for the fast path. That is worked out once for each shape.

use hcomm::kernel::Reducer;
use hcomm::{Exchange, Place, Term};

use super::chunks::{CACHE_LINE, Grid};
use super::group::Group;
use super::program::{Block, Program, Source, Stage};
use crate::base::Effort;
use crate::call::{Pattern, Request, Shape};

/// A layer of a model makes about so many different calls in turn.
const REMEMBERED: usize = 4;

/// With more, one of the peers is likely to be late.
const MOST_MESSAGES: usize = 32;

/// A call of one stage and one chunk, whose blocks all have one length.
#[derive(Clone, Copy)]
pub(super) struct ShortCall {
    pub program: usize,
    pub block: usize,
    /// The size of its larger buffer.
    pub bytes: usize,
    pub reducer: Option<Reducer>,
}

/// The latest shapes.
#[derive(Default)]
pub(super) struct ShortCalls {
    known: [Known; REMEMBERED],
    oldest: usize,
}

#[derive(Default)]
struct Known {
    shape: Shape,
    call: Option<ShortCall>,
    /// Whether it is simple enough to run as the `exchange`.
    is_exchange: bool,
    exchange: Exchange,
}

impl ShortCalls {
    #[inline(always)]
    pub fn exchange(&mut self, shape: &Shape) -> Option<&mut Exchange> {
        let known = self.known.iter_mut().find(|known| known.shape == *shape)?;
        known.is_exchange.then_some(&mut known.exchange)
    }
}

impl Group {
    /// How to run the request, if it is short.
    #[inline(always)]
    pub fn short_call(&mut self, request: &Request<'_>) -> Option<ShortCall> {
        let shape = request.summary().shape;
        match self.short_calls.known.iter().find(|known| known.shape == shape) {
            Some(&Known { call, .. }) => {
                let plan = |call: ShortCall| (call.program, call.block, call.bytes);
                debug_assert_eq!(call.map(plan), self.find_short_call(request).map(plan));
                call
            }
            None => self.remember(shape, request),
        }
    }

    #[inline(never)]
    fn remember(&mut self, shape: Shape, request: &Request<'_>) -> Option<ShortCall> {
        let call = self.find_short_call(request);
        let ShortCalls { known, oldest } = &mut self.short_calls;
        let known = &mut known[std::mem::replace(oldest, (*oldest + 1) % REMEMBERED)];
        let lay_out = |call: ShortCall| {
            lay_out(&mut known.exchange, &self.programs[call.program].stages[0], call)
        };
        known.is_exchange = call.filter(|_| self.is_local).and_then(lay_out).is_some();
        (known.shape, known.call) = (shape, call);
        call
    }

    fn find_short_call(&mut self, request: &Request<'_>) -> Option<ShortCall> {
        if self.settings.diagnostics.logs_calls || request.pattern == Pattern::RecvAny {
            return None;
        }
        let program = self.program_for(request);
        let Program { blocks, ref stages, scratch_slots, compression, .. } = self.programs[program];
        let grid = |layout| Grid::of(layout, blocks, CACHE_LINE).map(|it| (it.unit, it.total));
        let (block, bytes) = grid(&request.input)?;
        let is_short = grid(&request.output)? == (block, bytes)
            && bytes <= Effort::Glance.budget()
            && block * blocks == bytes
            && self.piece_length(request.pattern, block) == block
            && (stages.len(), scratch_slots, compression) == (1, 0, None);
        is_short.then_some(ShortCall {
            program,
            block,
            bytes,
            reducer: request.signature.reducer(),
        })
    }
}

fn lay_out(exchange: &mut Exchange, stage: &Stage, call: ShortCall) -> Option<()> {
    let place = |block: Block| Place {
        is_output: matches!(block, Block::Output(_)),
        offset: block.index() * call.block,
    };
    let term = |source: &Source| match *source {
        Source::Local(block) => Term::Local(place(block)),
        Source::Peer(message) => Term::Peer(message.in_chunk(0)),
    };
    let messages = stage.tasks.iter().map(|send| send.to.len()).sum::<usize>();
    (messages.max(stage.folds.len()) <= MOST_MESSAGES).then(|| exchange.reset(call.block))??;
    for send in &stage.tasks {
        exchange.send(place(send.block), send.to.iter().map(|message| message.in_chunk(0)))?;
    }
    stage.folds.iter().try_for_each(|fold| {
        exchange.fold(place(fold.into), fold.sources.iter().map(term), fold.reduction(call.reducer))
    })
}

//! Turns schedules into events, pairs each block sent with its taker, and checks on the way all
//! that can be checked without running.

use std::collections::VecDeque;

use super::{Block, Contract, Fault, Site};
use crate::chunking::MESSAGE_BITS;
use crate::schedule::{Fold, Operand, Round, Schedule, Span};

const MAX_MESSAGES: usize = 1 << MESSAGE_BITS;

/// An index into the list of events.
pub(super) type EventId = usize;

/// Something that a rank does in one step.
pub(super) struct Event {
    pub at: Site,
    pub action: Action,
    pub waits_for: Vec<EventId>,
}

pub(super) enum Action {
    /// Starts a round, reading the blocks that it sends.
    Begin { sends: Vec<Block> },
    /// Writes one block of a fold.
    Fold { into: Block, sources: Vec<Source>, completes: bool },
    /// Ends a round, once its folds are done and all that it sends is taken.
    End,
}

pub(super) enum Source {
    Local(Block),
    /// The `nth` block read by the event that began a peer's round.
    Sent {
        begin: EventId,
        nth: usize,
    },
}

/// The events that open and close a round.
#[derive(Clone, Copy)]
struct Bounds {
    begin: EventId,
    end: EventId,
}

struct Message {
    round: Bounds,
    nth: usize,
    block: Block,
}

/// The way from one rank to another.
#[derive(Default)]
struct Mailbox {
    untaken: VecDeque<Message>,
    last_taker: Option<EventId>,
}

pub(super) fn unroll(contract: Contract<'_>, schedules: &[Schedule]) -> Result<Vec<Event>, Fault> {
    let links = (0..contract.ranks * contract.ranks).map(|_| Mailbox::default()).collect();
    let mut unroller = Unroller { contract, events: Vec::new(), links };
    // All sends come first, so that every fold finds its messages.
    let mut folds = Vec::new();
    for (rank, schedule) in schedules.iter().enumerate() {
        let mut previous = None;
        for (index, round) in schedule.rounds.iter().enumerate() {
            let bounds = unroller.add_round(Site { rank, round: index }, round, previous)?;
            folds.extend(round.folds().map(|fold| (bounds, fold)));
            previous = Some(bounds.end);
        }
    }
    for (round, fold) in folds {
        unroller.add_fold(round, &fold)?;
    }
    unroller.finish()
}

struct Unroller<'a> {
    contract: Contract<'a>,
    events: Vec<Event>,
    /// By sender, then by receiver.
    links: Vec<Mailbox>,
}

impl Unroller<'_> {
    fn add_round(
        &mut self,
        at: Site,
        transfers: &Round,
        previous: Option<EventId>,
    ) -> Result<Bounds, Fault> {
        let round = Bounds { begin: self.events.len(), end: self.events.len() + 1 };
        let mut sent = Vec::new();
        for send in transfers.sends() {
            self.contract.check_peer(at, send.to)?;
            self.contract.check_span(at, send.blocks)?;
            for block in blocks(send.blocks) {
                let message = Message { round, nth: sent.len(), block };
                self.link(at.rank, send.to).untaken.push_back(message);
                sent.push(block);
            }
            if self.link(at.rank, send.to).untaken.len() > MAX_MESSAGES {
                return Err(Fault::TooManyMessages { at, peer: send.to, limit: MAX_MESSAGES });
            }
        }
        let waits_for = Vec::from_iter(previous);
        self.events.push(Event { at, action: Action::Begin { sends: sent }, waits_for });
        self.events.push(Event { at, action: Action::End, waits_for: vec![round.begin] });
        Ok(round)
    }

    fn add_fold(&mut self, round: Bounds, fold: &Fold) -> Result<(), Fault> {
        let at = self.events[round.begin].at;
        self.contract.check_fold(at, fold)?;
        for (k, into) in blocks(fold.into).enumerate() {
            let mut waits_for = vec![round.begin];
            let source = |operand: &Operand| match *operand {
                Operand::Local(span) => {
                    let block = Block::of(span, k);
                    self.contract.check_move(at, block, at, into).map(|()| Source::Local(block))
                }
                Operand::Peer(peer) => self.take(at, peer, into, &mut waits_for),
            };
            let sources = fold.operands.iter().map(source).collect::<Result<_, _>>()?;
            let id = self.events.len();
            let action = Action::Fold { into, sources, completes: fold.completes };
            self.events.push(Event { at, action, waits_for });
            self.events[round.end].waits_for.push(id);
        }
        Ok(())
    }

    /// Gives the next message from `peer` to the event about to be added.
    fn take(
        &mut self,
        at: Site,
        peer: usize,
        into: Block,
        waits_for: &mut Vec<EventId>,
    ) -> Result<Source, Fault> {
        let taker = self.events.len();
        let link = self.link(peer, at.rank);
        let previous_taker = link.last_taker.replace(taker);
        if previous_taker == Some(taker) {
            return Err(Fault::RepeatedPeer { at, peer });
        }
        let Some(Message { round, nth, block }) = link.untaken.pop_front() else {
            return Err(Fault::NeverSent { at, block: into, peer });
        };
        self.contract.check_move(self.events[round.begin].at, block, at, into)?;
        // A link holds nothing and keeps its order: the sender waits, and so do later messages.
        self.events[round.end].waits_for.push(taker);
        waits_for.push(round.begin);
        waits_for.extend(previous_taker);
        Ok(Source::Sent { begin: round.begin, nth })
    }

    fn finish(self) -> Result<Vec<Event>, Fault> {
        for (index, link) in self.links.iter().enumerate() {
            if let Some(&Message { round, block, .. }) = link.untaken.front() {
                let (at, peer) = (self.events[round.begin].at, index % self.contract.ranks);
                return Err(Fault::NeverTaken { at, block, peer });
            }
        }
        Ok(self.events)
    }

    fn link(&mut self, from: usize, to: usize) -> &mut Mailbox {
        &mut self.links[from * self.contract.ranks + to]
    }
}

fn blocks(span: Span) -> impl Iterator<Item = Block> {
    (0..span.count).map(move |k| Block::of(span, k))
}

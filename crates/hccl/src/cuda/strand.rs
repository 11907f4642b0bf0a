//! Putting one collective, send or receive on a stream: a state machine that never blocks.
//!
//! In each round it copies what it sends into its staging buffer and signals the receivers. Then it
//! waits for its senders' signals, folds straight from their staging buffers, and signals back.

use std::sync::Arc;
use std::time::Duration;

use hccl_plan::{Fold, Operand, Round};
use hcomm::cuda::{Address, Stream};
use smallvec::SmallVec;

use super::board::{MAX_RANKS, News};
use super::course::{Course, Piece};
use super::watchdog::{Label, Post};
use super::{Team, from_driver};
use crate::call::Signature;
use crate::engine::{Effort, Job, Progress, Vigil};
use crate::error::Result;
use crate::sync::Signal;

/// Nothing announces a change of the board, so a sleeper looks again this often.
pub(super) const NAP: Duration = Duration::from_micros(200);

pub(super) struct Strand<'a> {
    team: &'a Team,
    stream: &'a Stream,
    course: Course<'a>,
    pub label: Label,
    /// The empty call in which the engine has the ranks agree, until that is over.
    meeting: Option<Box<Job>>,
    passes: usize,
    pass: usize,
    round: usize,
    has_sent_round: bool,
    /// The peers that have been offered a piece in this pass.
    readers: SmallVec<[usize; MAX_RANKS]>,
    vigil: Vigil,
}

enum Step {
    Taken,
    Awaits(usize),
    Over,
}

impl<'a> Strand<'a> {
    /// Numbers the call. It must be polled to its end from here on, or the communicator fail.
    pub fn begin(team: &'a Team, stream: &'a Stream, course: Course<'a>) -> Result<Self> {
        let (meeting, envelope) =
            team.post().engine.lock().meet(team.post().group, course.request)?;
        Ok(Self {
            team,
            stream,
            label: Label(envelope, course.request.pattern),
            meeting: Some(meeting),
            passes: course.passes(),
            course,
            pass: 0,
            round: 0,
            has_sent_round: false,
            readers: SmallVec::new(),
            vigil: Vigil::new(),
        })
    }

    /// Queues what can be queued now. An error has failed the communicator.
    pub fn poll(&mut self, effort: Effort, alarm: &Arc<Signal>) -> Progress<Result<()>> {
        let post = self.team.post();
        if self.meeting.is_some() {
            self.vigil = Vigil::new();
            return match post.engine.lock().poll(&mut self.meeting, effort) {
                Progress::Done(Ok(())) => Progress::Moved,
                other => other,
            };
        }
        let step = self.step().and_then(|step| match step {
            Step::Awaits(peer) if effort >= Effort::Thorough => {
                post.judge(&mut self.vigil, peer, &self.label).map(|()| step)
            }
            _ => Ok(step),
        });
        match step {
            Ok(Step::Taken) => {
                self.vigil = Vigil::new();
                Progress::Moved
            }
            Ok(Step::Awaits(_)) => Progress::stuck_on(alarm, effort, NAP),
            Ok(Step::Over) => Progress::Done(Ok(())),
            Err(error) => {
                self.team.fail(&error);
                Progress::Done(Err(error.met_by(post.rank, self.label.name())))
            }
        }
    }

    /// Ends it, in a communicator that has failed.
    pub fn abandon(mut self) {
        let Post { engine, board, rank, .. } = self.team.post();
        engine.lock().poll(&mut self.meeting, Effort::Glance);
        if !self.readers.is_empty() {
            // Nothing will keep the staging buffer as it is until they have read it.
            board.spoil(*rank);
        }
    }

    fn step(&mut self) -> Result<Step> {
        let Post { board, rank, .. } = self.team.post();
        if self.pass == self.passes {
            return Ok(Step::Over);
        }
        if !self.has_sent_round
            && let Some(&reader) = self.readers.iter().find(|&&it| board.is_on_offer(*rank, it))
        {
            return Ok(Step::Awaits(reader));
        }
        match self.course.rounds().get(self.round).cloned() {
            Some(round) if !self.has_sent_round => {
                self.send(&round)?;
                self.has_sent_round = true;
            }
            Some(round) => {
                let senders = self.senders(&round);
                if let Some(&(sender, _)) =
                    senders.iter().find(|it| !board.is_on_offer(it.0, *rank))
                {
                    return Ok(Step::Awaits(sender));
                }
                self.receive(&round, &senders)?;
                (self.round, self.has_sent_round) = (self.round + 1, false);
            }
            None => {
                // The next pass reuses the slots, and after the last the process may exit.
                for &reader in &self.readers {
                    self.team.wait(self.stream, (News::Taken, reader), self.label)?;
                }
                self.readers.clear();
                (self.pass, self.round) = (self.pass + 1, 0);
            }
        }
        Ok(Step::Taken)
    }

    fn send(&mut self, round: &Round) -> Result<()> {
        let (own, mut filled) = (self.team.staging_of(self.team.post().rank), None);
        let sends =
            round.sends().filter_map(|it| Some((it, self.course.piece(it.blocks, self.pass)?)));
        for (send, piece) in sends {
            let slot = own + self.course.slot(send.blocks, send.to);
            if filled.replace(slot) != Some(slot) {
                // SAFETY: the request was checked, and a slot holds a slice. A `Buffer` is freed only
                // once its device is idle, and the staging buffer never.
                unsafe { self.stream.copy(slot, piece.address, piece.bytes) }
                    .map_err(from_driver)?;
            }
            if !self.readers.contains(&send.to) {
                self.readers.push(send.to);
            }
            self.team.signal(
                self.stream,
                (News::Staged, send.to, piece.block_bytes),
                self.label,
            )?;
        }
        Ok(())
    }

    fn folds(&self, round: &Round) -> impl Iterator<Item = (Fold, Piece)> {
        round
            .folds()
            .filter_map(|fold| self.course.piece(fold.into, self.pass).map(|it| (fold, it)))
    }

    /// Each with the length that its block should have.
    fn senders(&self, round: &Round) -> SmallVec<[(usize, usize); MAX_RANKS]> {
        let mut senders = SmallVec::new();
        for (fold, into) in self.folds(round) {
            senders.extend(fold.operands.iter().filter_map(|operand| match *operand {
                Operand::Peer(sender) => Some((sender, into.block_bytes)),
                Operand::Local(_) => None,
            }));
        }
        senders
    }

    fn receive(&self, round: &Round, senders: &[(usize, usize)]) -> Result<()> {
        let Post { engine, group, board, rank, .. } = self.team.post();
        // The meeting has compared all else, but only each pair knows an all-to-all's lengths.
        for &(sender, ours) in senders {
            let theirs = board.offered_bytes(sender, *rank);
            if theirs != ours {
                return Err(engine.lock().dispute(*group, self.label.0, sender, (ours, theirs)));
            }
        }
        // All waits come first, so that the kernels run in one turn on the GPU.
        for &(sender, _) in senders {
            self.team.wait(self.stream, (News::Staged, sender), self.label)?;
        }
        for (fold, into) in self.folds(round) {
            self.fold(&fold, into).map_err(from_driver)?;
        }
        for &(sender, bytes) in senders {
            self.team.signal(self.stream, (News::Taken, sender, bytes), self.label)?;
        }
        Ok(())
    }

    fn fold(&self, fold: &Fold, into: Piece) -> hcomm::cuda::Result<()> {
        let slot = self.course.slot(fold.into, self.team.post().rank);
        let inputs = fold.operands.iter().filter_map(|operand| match *operand {
            Operand::Local(block) => Some(self.course.piece(block, self.pass)?.address),
            Operand::Peer(sender) => Some(self.team.staging_of(sender) + slot),
        });
        let inputs: SmallVec<[Address; MAX_RANKS]> = inputs.collect();
        let Signature { data_type, reduction, .. } = self.course.request.signature;
        let divisor = if fold.completes { self.team.ranks() as u32 } else { 1 };
        // SAFETY: as in `send`, and the peers' staging buffers stay mapped until the latest call is
        // over. A fold's blocks have one length, are aligned, and are the same memory or apart.
        unsafe {
            match (&inputs[..], reduction) {
                (&[from], _) if from != into.address => {
                    self.stream.copy(into.address, from, into.bytes)
                }
                ([_, _, ..], Some(reduction)) => {
                    let memory = (into.address, &inputs[..], into.bytes);
                    self.stream.fold(memory, (data_type, reduction), divisor)
                }
                // A block that is in place already, or a barrier's.
                _ => Ok(()),
            }
        }
    }
}

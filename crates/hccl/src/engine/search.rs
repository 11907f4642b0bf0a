//! Receiving from any rank: the call poses as the next receive from each in turn, and becomes the
//! first of those that finds its message.

use hcomm::MAX_MESSAGE;

use super::Effort;
use super::execution::Means;
use super::job::Job;
use super::state::State;
use crate::call::{Cut, Layout, Pattern, Request, Sender, Signature};

/// A receive that has yet to find its sender.
pub(super) struct Search {
    signature: Signature,
    lane: u64,
    sender: Sender,
}

impl Search {
    #[inline(always)]
    pub fn of(requests: &[Request<'_>]) -> Option<Box<Self>> {
        let Request { signature, lane, sender, .. } = *requests.first()?;
        sender.map(|sender| Box::new(Self { signature, lane, sender: sender.clone() }))
    }

    /// As much of a receive from one rank as it takes to number it.
    fn request_from(&self, from: usize) -> Request<'static> {
        let nowhere = Layout { base: std::ptr::null_mut(), cut: Cut::Free { bytes: 0 } };
        Request {
            signature: self.signature,
            pattern: Pattern::Recv { from },
            lane: self.lane,
            reducer: None,
            shared_counts: 0,
            shared_bytes: 0,
            input: nowhere,
            output: nowhere,
            in_place: false,
            storage: [None; 2],
            sender: None,
        }
    }
}

impl Job {
    /// Looks for the sender, and tells whether it is found. If not, the call awaits all that may
    /// still send.
    #[cold]
    pub(super) fn find_sender(&mut self, state: &mut State, effort: Effort) -> bool {
        let found = self.try_each_rank(state, effort);
        found.unwrap_or_else(|error| {
            self.handle(error, state);
            false
        })
    }

    fn try_each_rank(&mut self, state: &mut State, effort: Effort) -> hcomm::Result<bool> {
        let State { endpoint, groups, .. } = state;
        let (group, call) = (groups.get(self.group), &mut self.calls[0]);
        let Some(search) = &self.search else { return Ok(true) };
        if effort >= Effort::Thorough {
            endpoint.drain()?;
        }
        let (own, position) = (call.envelope, group.position);
        let (mut present, mut lost) = (Vec::new(), None);
        // Each search starts one rank further, so that a busy sender cannot starve the rest.
        for turn in 0..position.ranks {
            let from = (own.key.sequence as usize + turn) % position.ranks;
            let (request, member) = (search.request_from(from), group.members[from]);
            call.program = group.program_for(&request);
            call.envelope = group.foresee(&request);
            let Ok(context) = &group.health else { break };
            let mut means =
                Means { endpoint, context, budget: MAX_MESSAGE, moved: false, exhausted: false };
            let outcome = call.advance(&group.programs[call.program], &mut means);
            let is_gone =
                matches!(&outcome, Err(error) if matches!(**error, hcomm::Error::Exited(_)));
            if means.moved || (outcome.is_err() && !is_gone) {
                (call.envelope, call.pattern) = (group.renumber(&request), Some(request.pattern));
                search.sender.set(from);
                self.search = None;
                return outcome.map(|_| true);
            }
            if is_gone || group.closed_by.contains(&member) {
                lost = Some(member);
            } else if from != position.rank || position.ranks == 1 {
                present.push(member);
            }
        }
        (call.envelope, call.awaited) = (own, present);
        match lost.filter(|_| call.awaited.is_empty()) {
            Some(member) => Err(hcomm::Error::Exited(member).into()),
            None => Ok(false),
        }
    }
}

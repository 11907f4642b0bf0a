//! What a job does when it makes no progress: it asks its peers why, warns, and in the end gives up.

use std::time::{Duration, Instant};

use hcomm::log::Level;
use hcomm::sys::machine;

use super::execution::{Execution, Kind};
use super::state::{GroupId, State};
use super::waits::{Thread, Waits};
use crate::base::{Error, ErrorKind, Timeout};
use crate::call::Primitive;
use crate::health::{Blame, Cause, Stopwatch, Wait, WaitEdge};

/// The first question also prompts a peer whose work is queued but not being driven. With more
/// ranks than cores, a wait of that length only means that the peer's turn has not come.
const FIRST_INQUIRY: Duration = Duration::from_millis(1);
const FIRST_INQUIRY_WHEN_OVERSUBSCRIBED: Duration = Duration::from_millis(10);
const LONGEST_INQUIRY_GAP: Duration = Duration::from_millis(250);

/// A peer that has gone may have seen another rank fail first, and one that disagrees can tell
/// which setting differs. Such news gets this long to come.
const GRACE: Duration = Duration::from_millis(200);

/// What hangs on a job. Sends and receives may stay posted for as long as no thread does.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Attention {
    /// The thread that polls it.
    #[default]
    Thread,
    /// Only the later tasks of its stream.
    Stream,
    Nothing,
}

/// Decides how long a job's calls may wait, and whom to blame.
#[derive(Default)]
pub(crate) struct Watch {
    pub group: GroupId,
    /// What replaces its communicator's timeout.
    pub timeout: Option<Duration>,
    pub attention: Attention,
    issuer: Thread,
    stall: Option<Stall>,
    /// The job will fail with this error at this time, unless a better one comes first.
    failing: Option<Box<(Error, Instant)>>,
}

/// A time without progress.
struct Stall {
    stopwatch: Stopwatch,
    /// How much of it counts toward no limit, because no thread was waiting.
    unattended: Duration,
    /// The stopwatch's last reading, and whether a thread was waiting then.
    last_look: (Duration, bool),
    /// Counted from its start.
    next_inquiry: Duration,
    /// Its number among the waits that peers are told of.
    wait: u64,
    warning: Warning,
    /// Which of the awaited peers its chain of waits is followed through.
    lead: usize,
}

impl Stall {
    /// Returns its length so far.
    fn look(&mut self, now: Duration, is_attended: bool) -> Duration {
        let waited = self.stopwatch.read(now);
        let (before, was_attended) = std::mem::replace(&mut self.last_look, (waited, is_attended));
        if !(was_attended && is_attended) {
            self.unattended += waited - before;
        }
        waited
    }

    /// The blame, once threads have waited for longer than `limit`.
    fn verdict(&self, waits: &mut Waits, limit: Duration) -> Option<Blame> {
        let (_, is_attended) = self.last_look;
        waits.get(self.wait).filter(|_| is_attended)?.verdict(limit.saturating_add(self.unattended))
    }
}

enum Warning {
    NotDue,
    /// The waiters are settling which of them gives it.
    Claimed,
    Settled,
}

impl Watch {
    #[inline(always)]
    pub(super) fn new(group: GroupId) -> Self {
        Self { group, issuer: Thread::current(), ..Self::default() }
    }

    pub(super) fn is_failing(&self) -> bool {
        self.failing.is_some()
    }

    /// Deals with the error of an attempt.
    #[cold]
    pub(super) fn handle(&mut self, error: Box<hcomm::Error>, state: &mut State) {
        let group = state.groups.get(self.group);
        match *error {
            // The ranks of an elastic job outlive failures, so one that has gone is the cause.
            hcomm::Error::Exited(peer) if !state.endpoint.elastic().is_empty() => {
                let error = state.loss_of(self.group, peer);
                state.fail(self.group, error)
            }
            hcomm::Error::Exited(peer) | hcomm::Error::Revoked(peer) => self.lose(peer, state),
            hcomm::Error::Broken(peer) => state.note_break(peer),
            hcomm::Error::Mismatch { peer, ours, theirs } => {
                match group.mismatch(&ours, peer, theirs) {
                    Ok(error) => state.fail(self.group, error),
                    Err(vague) if self.failing.is_none() => {
                        self.fail_soon(vague.clone());
                        state.ask_for_difference((self.group, ours.key.lane), peer, vague);
                    }
                    Err(_) => {}
                }
            }
            _ => state.fail_locally(self.group, &Error::from_hcomm(error)),
        }
    }

    fn lose(&mut self, peer: usize, state: &mut State) {
        if self.failing.is_none() {
            self.fail_soon(state.loss_of(self.group, peer));
        }
    }

    fn fail_soon(&mut self, error: Error) {
        self.failing = Some(Box::new((error, Instant::now() + GRACE)));
    }

    /// Looks into a wait, and fails the group if it is hopeless. Returns when to look again.
    #[cold]
    pub(super) fn review(&mut self, calls: &[Execution], state: &mut State) -> Duration {
        let closed_by = &state.groups.get(self.group).closed_by;
        let needy = calls.iter().filter(|call| !call.host.is_repaying);
        if let Some(&peer) =
            needy.flat_map(|call| &call.awaited).find(|peer| closed_by.contains(peer))
        {
            self.lose(peer, state);
        }
        if let Some(lost) = &self.failing {
            let left = lost.1.saturating_duration_since(Instant::now());
            if left.is_zero() {
                self.give_up(lost.0.clone(), &calls[0], state);
            }
            return left;
        }
        let pause = self.inquire(calls, state);
        state.send_outbox();
        pause
    }

    /// A member of a cycle that times out first is likely to exit, and that is not the cause.
    fn give_up(&mut self, error: Error, call: &Execution, state: &mut State) {
        let (timeout, is_attended) = (self.limit(call, state), self.is_attended(call));
        let cycle = self.stall.as_mut().and_then(|stall| {
            let cycle = state.waits.get(stall.wait)?.lasting_cycle()?;
            Some((cycle, stall.look(machine::now(), is_attended) - stall.unattended))
        });
        match cycle {
            Some((cycle, waited)) if waited + waited / 8 >= timeout.length => {
                state.time_out(self.group, cycle, timeout)
            }
            Some((cycle, waited)) => {
                let before = state.describe(self.group, cycle, waited);
                state.fail(self.group, error.with_note(format_args!("before that, {before}")));
            }
            None => state.fail(self.group, error),
        }
    }

    fn limit(&self, call: &Execution, state: &mut State) -> Timeout {
        let settings = &state.group(self.group).settings;
        let step = Primitive::from_fingerprint(call.envelope.fingerprint);
        let own = if let Kind::Steps(steps) = &call.kind { steps.timeout } else { None };
        match own.or(self.timeout) {
            _ if matches!(step, Some((Primitive::ChannelAcquire, _))) => settings.connect_timeout,
            Some(length) => Timeout { length, name: "this call's timeout" },
            None => settings.timeout,
        }
    }

    /// Whether its time counts. That of a collective always does, since other ranks are in it too.
    fn is_attended(&self, call: &Execution) -> bool {
        self.attention == Attention::Thread || !call.is_transfer()
    }

    fn inquire(&mut self, calls: &[Execution], state: &mut State) -> Duration {
        let (timeout, is_attended) = (self.limit(&calls[0], state), self.is_attended(&calls[0]));
        let (now, oversubscribed) = (machine::now(), state.endpoint.is_oversubscribed());
        let first_inquiry =
            if oversubscribed { FIRST_INQUIRY_WHEN_OVERSUBSCRIBED } else { FIRST_INQUIRY };
        let stall = self.stall.get_or_insert_with(|| Stall {
            stopwatch: Stopwatch::start(now),
            unattended: Duration::ZERO,
            last_look: (Duration::ZERO, is_attended),
            next_inquiry: first_inquiry,
            wait: state.waits.new_number(),
            warning: Warning::NotDue,
            lead: 0,
        });
        let (waited, group) = (stall.look(now, is_attended), state.groups.get(self.group));
        let warn_after = group.settings.stall_warning;
        let Some(first) = calls.iter().find(|call| !call.awaited.is_empty()) else {
            return first_inquiry;
        };
        // There may be thousands of posted transfers, and no chain of waits leads through them.
        if !is_attended
            && self.attention == Attention::Nothing
            && state.waits.get(stall.wait).is_none()
        {
            return match waited < first_inquiry {
                true => first_inquiry - waited,
                false => state.prompt(self.group, calls, now, waited.min(LONGEST_INQUIRY_GAP)),
            };
        }
        if waited >= stall.next_inquiry {
            let gap = waited.min(LONGEST_INQUIRY_GAP).min(timeout.length.min(warn_after) / 16);
            stall.next_inquiry = waited + gap.max(FIRST_INQUIRY);
            // Any one peer could end a receive from any rank, so one that waits for us is no cause.
            let is_cycle = |wait: &mut Wait| matches!(wait.blame().cause, Cause::Cycle(..));
            if matches!(first.kind, Kind::Search(..))
                && state.waits.get(stall.wait).is_some_and(is_cycle)
            {
                stall.lead += 1;
            }
            stall.lead = stall.lead.min(first.awaited.len() - 1);
            let link = WaitEdge {
                waiter: state.node,
                number: stall.wait,
                call: first.name().to_string(),
                communicator: group.label(),
                peer: first.awaited[stall.lead],
            };
            let (host, call) = (&*state.whereabouts(link.peer), (first.envelope.key, self.issuer));
            if state.waits.note((link, host), call, (waited, now), &mut state.outbox) {
                state.publish();
            }
            state.ask(stall.wait, calls);
        }
        state.warn_if_due(self.group, stall, waited);
        if let Some(blame) = stall.verdict(&mut state.waits, timeout.length) {
            let Some(blame) = state.with_last_call(blame) else { return FIRST_INQUIRY };
            state.time_out(self.group, blame, timeout);
        }
        stall.next_inquiry - waited
    }

    #[inline(always)]
    pub(super) fn end_stall(&mut self, state: &mut State) {
        if self.stall.is_some() {
            self.stall.take().into_iter().for_each(|stall| state.end_wait(stall.wait));
        }
    }
}

impl State {
    #[cold]
    fn end_wait(&mut self, wait: u64) {
        if self.waits.end(wait) {
            self.publish();
        }
        self.warnings.release(wait, &mut self.outbox);
        self.send_outbox();
    }

    fn warn_if_due(&mut self, id: GroupId, stall: &mut Stall, waited: Duration) {
        let settings = &self.groups.get(id).settings;
        let (warn_after, always_warns) =
            (settings.stall_warning, settings.diagnostics.always_warns);
        if matches!(stall.warning, Warning::Settled) {
            return;
        }
        let Some(blame) = stall.verdict(&mut self.waits, warn_after) else { return };
        // A stall that began among another job's endpoints is theirs to warn of.
        let origin = blame.origin().filter(|origin| origin.job == self.node.job);
        if let (Warning::NotDue, Some(origin)) = (&stall.warning, origin) {
            let silent = matches!(blame.cause, Cause::Silent { .. }).then_some(origin.endpoint);
            let is_absent = |judge| Some(judge) == silent || self.exits.contains(judge);
            let place = (self.node.endpoint, self.endpoint.servers().len());
            self.warnings.claim(stall.wait, origin, place, is_absent);
            stall.warning = Warning::Claimed;
        }
        let is_chosen = self.warnings.pursue(stall.wait, waited, &mut self.outbox);
        if always_warns || is_chosen == Some(true) {
            let Some(blame) = self.with_last_call(blame) else { return };
            let sentence = self.describe(id, blame, waited);
            self.group(id).log(Level::Warning, format_args!("stall warning: {sentence}"));
        }
        if always_warns || is_chosen.is_some() {
            stall.warning = Warning::Settled;
        }
    }

    /// A stopped rank cannot name its last call, but on this machine its status page can. This is
    /// `None` until that has been looked for.
    fn with_last_call(&mut self, mut blame: Blame) -> Option<Blame> {
        if let (Some(origin), Cause::Silent { last_call, .. }) = (blame.origin(), &mut blame.cause)
        {
            *last_call = self.lookups.last_call(origin)?.or(last_call.take());
        }
        Some(blame)
    }

    fn time_out(&mut self, id: GroupId, blame: Blame, timeout: Timeout) {
        let error = self.timeout_error(id, blame, timeout);
        self.fail(id, error);
    }

    pub(super) fn timeout_error(&mut self, id: GroupId, blame: Blame, timeout: Timeout) -> Error {
        let group = self.groups.get(id);
        let culprits = blame.culprits(self.node.job).into_iter();
        let culprits: Vec<_> = culprits.filter_map(|endpoint| group.rank_of(endpoint)).collect();
        let cause = blame.cause.clone();
        let sentence = self.describe(id, blame, timeout.length);
        let error = |advice: &str| Error::new(ErrorKind::Timeout, format!("{sentence}{advice}"));
        match cause {
            Cause::Silent { .. } => error("").losing(culprits),
            Cause::Late { .. } => error(&format!(", or raise {}", timeout.name)).blaming(culprits),
            Cause::Absent | Cause::Cycle(..) => error("").blaming(culprits),
        }
    }

    fn describe(&mut self, id: GroupId, blame: Blame, waited: Duration) -> String {
        let group = self.groups.get(id);
        blame.describe_stall(self.node.job, |endpoint| group.name(endpoint), waited)
    }
}

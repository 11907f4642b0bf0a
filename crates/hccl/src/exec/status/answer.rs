//! An engine's part in answering observers.

use std::time::Duration;

use hcomm::sys::machine;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use super::MOST_WAITS;
use crate::base::{Error, Result};
use crate::exec::control::{ControlMessage, post};
use crate::exec::state::{GroupId, State};
use crate::health::Cause;
use crate::health::report::{Awaited, Report, Row};
use crate::health::survey::{Message, Recipient, Surveys};

/// How much of a communicator's name a rank reports, in characters.
const LONGEST_NAME: usize = 64;

#[derive(Default)]
pub(crate) struct Status {
    surveys: Surveys,
    /// By endpoint. Empty while they are the endpoints' own numbers.
    global_ranks: Vec<usize>,
}

/// The first answer to an observer. [`Report`]s follow.
#[derive(Serialize, Deserialize)]
pub(super) struct Directory {
    /// By server.
    pub hosts: Vec<String>,
    /// These are by endpoint.
    pub servers: Vec<u32>,
    pub processes: Vec<u32>,
    pub global_ranks: Vec<usize>,
}

impl State {
    /// Takes the number by which observers are to call each of a group's ranks.
    pub fn set_global_ranks(&mut self, id: GroupId, numbers: &[usize]) -> Result<()> {
        let (members, all) = (&self.groups.get(id).members, &mut self.status.global_ranks);
        if numbers.len() != members.len() {
            let (given, ranks) = (numbers.len(), members.len());
            let message =
                format!("{given} global ranks are given for {ranks} ranks; give one each");
            return Err(Error::invalid(message));
        }
        all.extend(all.len()..self.endpoint.servers().len());
        members.iter().zip(numbers).for_each(|(&member, &number)| all[member] = number);
        Ok(())
    }

    pub(in crate::exec) fn hear_survey(&mut self, from: usize, message: Message) {
        let mut surveys = std::mem::take(&mut self.status.surveys);
        surveys.hear((from, message), self.place(), || self.own_report(), machine::now());
        self.status.surveys = surveys;
    }

    /// Takes the observers' questions and moves the surveys on. Returns when that is next due.
    pub(in crate::exec) fn survey(&mut self) -> Option<Duration> {
        for observer in self.endpoint.serve_observers() {
            let (directory, place, own) = (self.directory(), self.place(), self.own_report());
            self.endpoint.answer_observer(observer, &directory);
            self.status.surveys.begin(observer, place, own, machine::now());
        }
        if self.status.surveys.is_empty() {
            return None;
        }
        let Self { status, endpoint, exits, .. } = self;
        let send = |to, message: &Message| match (to, message) {
            (Recipient::Observer(number), Message::Report(_, report)) => {
                endpoint.answer_observer(number, report);
                true
            }
            (Recipient::Observer(_), Message::Question(..)) => false,
            (Recipient::Endpoint(to), _) => {
                post(endpoint, to, &ControlMessage::Survey(message.clone()))
            }
        };
        let due = status.surveys.advance(machine::now(), |it| exits.contains(it), send);
        self.endpoint.flush();
        due
    }

    fn place(&self) -> (usize, usize) {
        (self.node.endpoint, self.endpoint.servers().len())
    }

    fn directory(&self) -> Directory {
        let (servers, mut hosts) = (self.endpoint.servers().to_vec(), Vec::new());
        for (endpoint, &server) in servers.iter().enumerate() {
            if server as usize == hosts.len() {
                hosts.push(self.endpoint.host(endpoint).to_owned());
            }
        }
        let processes = self.endpoint.processes().to_vec();
        Directory { hosts, servers, processes, global_ranks: self.status.global_ranks.clone() }
    }

    fn own_report(&self) -> Report {
        let group_of = |context| self.groups.iter().map(|it| it.1).find(|it| it.id == context);
        let mut activity = self.page.activity(|context| group_of(context)?.label());
        let (mut row, mut blames) =
            (Row { endpoint: self.node.endpoint, waits: Vec::new() }, Vec::new());
        // Each communicator's oldest comes first, so that many waits in one do not hide another.
        let mut seen = FxHashSet::default();
        let (oldest, others): (Vec<_>, Vec<_>) =
            self.waits.lasting().partition(|&(_, context, _)| seen.insert(context));
        for (wait, context, since) in oldest.into_iter().chain(others).take(MOST_WAITS) {
            let (group, peer, blame) = (group_of(context), wait.link.peer, wait.blame());
            let name = group.and_then(|it| it.settings.name.as_ref());
            let name = name.map(|name| name.chars().take(LONGEST_NAME).collect());
            let (waited, origin) = (machine::now().saturating_sub(since), blame.origin());
            activity.waits.push((wait.link.full_call(), name));
            row.waits.push(Awaited {
                peer,
                milliseconds: waited.as_millis() as u64,
                in_group: group.and_then(|it| Some((it.position.rank, it.rank_of(peer)?))),
                culprit: origin.filter(|it| it.job == self.node.job).map(|it| it.endpoint),
            });
            let is_silent = matches!(blame.cause, Cause::Silent { .. });
            blames.extend(origin.map(|origin| ((origin, is_silent), waited, blame)));
        }
        Report { blames, ..Report::of(activity, row) }
    }
}

#[test]
fn the_directory_is_as_recorded() {
    test_golden::postcard::<Directory>("directory");
}

//! A rank's side of a meeting: it applies, waits in the tree, and relays for those below it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use super::lobby::Lobby;
use super::message::{Application, Door, Message, PackedRoster, Pass, Report};
use super::party::{Event, Line, Miss, Party, Route, Wires};
use super::search::Search;
use super::{ANSWER_TIME, FANOUT, Member, Refusal};

/// A busy parent may be slow to answer, or hang up on a rank that is slow to speak.
const TRIES_AT_PARENT: u32 = 3;

pub(super) struct Guest {
    application: Application,
    search: Search,
    host: Option<Door>,
    /// The host's welcome.
    pass: Option<Pass>,
    root: Option<Member>,
    /// The rank that this one was sent to wait at.
    parent: Option<Member>,
    stage: Stage,
    /// When the present stage gives up.
    until: Duration,
    lobby: Lobby,
    /// The ranks that wait here, by line.
    children: BTreeMap<Line, usize>,
    verdict: Option<Result<PackedRoster, Refusal>>,
}

#[derive(Clone, Copy)]
enum Stage {
    Searching,
    Applying { host: Line },
    Moving { host: Line, door: Door, line: Line, tries: u32 },
    Waiting { line: Line, above: Above, probe: Probe },
}

/// Who is at the other end of a waiting rank's line.
#[derive(Clone, Copy)]
enum Above {
    Host,
    Parent,
    HostInPlaceOfParent,
}

/// A rank whose time is up asks the one above, which asks the next, so only a silent one is blamed.
#[derive(Clone, Copy)]
enum Probe {
    Unsent,
    Sent,
    Answered,
}

impl Stage {
    fn waiting(line: Line, above: Above) -> Self {
        Self::Waiting { line, above, probe: Probe::Unsent }
    }
}

impl Guest {
    pub fn new(application: Application, search: Search) -> Self {
        Self {
            until: application.terms.time_to_search(),
            application,
            search,
            host: None,
            pass: None,
            root: None,
            parent: None,
            stage: Stage::Searching,
            lobby: Lobby::default(),
            children: BTreeMap::new(),
            verdict: None,
        }
    }

    pub fn into_verdict(self) -> Result<PackedRoster, Refusal> {
        self.verdict.unwrap_or(Err(Refusal::Silent { timeout: self.application.terms.timeout }))
    }

    pub fn has_applied(&self) -> bool {
        self.upstream().is_some()
    }

    /// Tells the others, if it can, why this rank cannot go on.
    pub fn fail(&self, reason: String, wires: &mut impl Wires) {
        let fault = Refusal::Failed { member: self.application.member(), reason };
        self.send_up(&Message::Report(Report::Fault(fault)), wires);
    }

    fn upstream(&self) -> Option<Line> {
        match self.stage {
            Stage::Searching => None,
            Stage::Applying { host } | Stage::Moving { host, .. } => Some(host),
            Stage::Waiting { line, .. } => Some(line),
        }
    }

    fn send_up(&self, message: &Message, wires: &mut impl Wires) {
        self.upstream().into_iter().for_each(|line| wires.send(line, message));
    }

    fn send_down(&self, message: &Message, wires: &mut impl Wires) {
        self.children.keys().for_each(|&line| wires.send(line, message));
    }

    fn apply(&mut self, line: Line, route: Option<Route>, now: Duration, wires: &mut impl Wires) {
        let Some(door) = self.search.end(line, wires) else { return };
        let Application { network, terms, .. } = &mut self.application;
        if let (Some(route), None, None) = (route, &network, &terms.failure) {
            let listening = wires.listen(Some(route.local));
            (*network, terms.failure) = (listening.as_ref().ok().copied(), listening.err());
        }
        let wait = if terms.failure.is_some() { ANSWER_TIME } else { terms.timeout };
        self.until = now.saturating_add(wait).saturating_add(terms.grace);
        wires.send(line, &Message::Apply(Box::new(self.application.clone())));
        (self.host, self.stage) = (Some(door), Stage::Applying { host: line });
    }

    fn attach(&self, door: Door, wires: &mut impl Wires) -> Line {
        let line = wires.dial(door);
        let (rank, pass) = (self.application.terms.rank, self.pass.unwrap_or_default());
        wires.send(line, &Message::Attach { rank, pass });
        line
    }

    fn hear(&mut self, from: Line, message: Message, now: Duration, wires: &mut impl Wires) {
        if self.lobby.leave(from).is_some() {
            match message {
                // Twice as many, since one that tries again may be seen before its old line ends.
                Message::Attach { rank, pass }
                    if self.pass == Some(pass) && self.children.len() < 2 * FANOUT =>
                {
                    self.children.insert(from, rank);
                    wires.send(from, &Message::Stay);
                }
                _ => wires.close(from),
            }
            return;
        }
        if self.children.contains_key(&from) {
            return match message {
                Message::Report(_) => self.send_up(&message, wires),
                Message::Probe => {
                    wires.send(from, &Message::Stay);
                    if let (Stage::Waiting { probe: Probe::Unsent, .. }, None) =
                        (self.stage, &self.verdict)
                    {
                        self.until = now;
                    }
                }
                Message::Done => {
                    self.children.remove(&from);
                    wires.close(from);
                }
                _ => self.lose(from, Miss::Dropped, now, wires),
            };
        }
        match (self.stage, message) {
            (Stage::Moving { host, line, .. }, Message::Stay) if from == line => {
                wires.send(host, &Message::Moved);
                wires.close(host);
                self.stage = Stage::waiting(line, Above::Parent);
            }
            _ if Some(from) != self.upstream() => {}
            (Stage::Applying { .. }, Message::Welcome { pass, root }) => {
                (self.pass, self.root) = (Some(pass), root);
            }
            (Stage::Applying { host }, Message::Stay) => {
                self.stage = Stage::waiting(host, Above::Host)
            }
            (Stage::Waiting { line, above, probe: Probe::Sent }, Message::Stay) => {
                self.stage = Stage::Waiting { line, above, probe: Probe::Answered };
                // Longer than the host waits for a rank that has fallen silent.
                self.until = now + 5 * ANSWER_TIME;
            }
            (Stage::Applying { host }, Message::Follow { parent, door }) => {
                let line = self.attach(door, wires);
                (self.parent, self.stage) =
                    (Some(parent), Stage::Moving { host, door, line, tries: 1 });
            }
            // Another run of this job is ending there, and the host of this one is still to come.
            (Stage::Applying { .. }, Message::Verdict(Err(Refusal::Stale)))
                if self.search.host_may_be_late =>
            {
                self.lose(from, Miss::Absent, now, wires);
            }
            (Stage::Waiting { .. }, Message::Listen(ip)) => self.listen(ip, wires),
            (_, Message::Verdict(verdict)) => self.conclude(verdict, now, wires),
            _ => self.lose(from, Miss::Dropped, now, wires),
        }
    }

    fn listen(&mut self, ip: Option<IpAddr>, wires: &mut impl Wires) {
        // Nobody gets the roster before all have answered, so no link is dropped as unknown.
        wires.stop_accepting();
        self.send_down(&Message::Listen(ip), wires);
        let rank = self.application.terms.rank;
        match self.application.network.map_or_else(|| wires.listen(ip), Ok) {
            Ok(at) => self.send_up(&Message::Report(Report::Listening { rank, at }), wires),
            Err(reason) => self.fail(reason, wires),
        }
    }

    fn lose(&mut self, lost: Line, miss: Miss, now: Duration, wires: &mut impl Wires) {
        wires.close(lost);
        self.lobby.leave(lost);
        if let Some(rank) = self.children.remove(&lost) {
            return self.send_up(&Message::Report(Report::Lost { rank }), wires);
        }
        let rank = self.application.terms.rank;
        let refusal = match (self.stage, &self.parent) {
            (Stage::Searching, _) => self.search.fail(lost, miss, now).err(),
            (Stage::Moving { host, door, line, tries }, Some(parent)) if lost == line => {
                if matches!(miss, Miss::Dropped | Miss::Silent) && tries < TRIES_AT_PARENT {
                    let line = self.attach(door, wires);
                    self.stage = Stage::Moving { host, door, line, tries: tries + 1 };
                } else {
                    // The host has the last word, since it may know why the parent has gone.
                    let details = format!("on {} ({door}, {miss})", parent.host);
                    let fault = Refusal::Unreachable { ranks: (rank, parent.rank), details };
                    self.send_up(&Message::Report(Report::Fault(fault)), wires);
                }
                None
            }
            _ if Some(lost) != self.upstream() => None,
            (Stage::Applying { .. }, _) => {
                (self.stage, self.until) =
                    (Stage::Searching, self.application.terms.time_to_search());
                self.search.fail(lost, miss, now).err()
            }
            (Stage::Waiting { above: Above::Parent, .. }, Some(parent)) => {
                let Some(line) = self.host.map(|door| wires.dial(door)) else { return };
                wires.send(line, &Message::Return { rank, lost: parent.rank });
                self.stage = Stage::waiting(line, Above::HostInPlaceOfParent);
                None
            }
            (Stage::Waiting { above: Above::HostInPlaceOfParent, .. }, Some(parent)) => {
                Some(Refusal::Left(parent.clone()))
            }
            _ => Some(self.root.clone().map_or(Refusal::Stale, Refusal::Left)),
        };
        if let Some(refusal) = refusal {
            self.conclude(Err(refusal), now, wires);
        }
    }

    fn give_up(&self) -> Refusal {
        let timeout = self.application.terms.timeout;
        let silent = match self.stage {
            Stage::Searching => return self.search.give_up(timeout),
            Stage::Waiting { probe: Probe::Sent, above: Above::Parent, .. } => &self.parent,
            Stage::Waiting { probe: Probe::Sent, .. } => &self.root,
            _ => &None,
        };
        silent.clone().map_or(Refusal::Silent { timeout }, |it| Refusal::Unresponsive(vec![it]))
    }

    /// The first verdict stands.
    fn conclude(
        &mut self,
        verdict: Result<PackedRoster, Refusal>,
        now: Duration,
        wires: &mut impl Wires,
    ) {
        if self.verdict.is_none() {
            if let Stage::Moving { line, .. } = self.stage {
                wires.close(line);
            }
            self.send_down(&Message::Verdict(verdict.clone()), wires);
            (self.verdict, self.until) = (Some(verdict), now + ANSWER_TIME);
        }
    }
}

impl Party for Guest {
    fn handle(&mut self, event: Event, now: Duration, wires: &mut impl Wires) {
        match event {
            Event::Found(doors) => self.search.add(doors),
            Event::Accepted(line, _, route) => self.lobby.enter(line, route, now),
            Event::Opened(line, route) if self.upstream().is_none() => {
                self.apply(line, route, now, wires)
            }
            Event::Opened(..) | Event::Misfit(..) => {}
            Event::Heard(line, message) => self.hear(line, message, now, wires),
            Event::Closed(line, miss) => self.lose(line, miss, now, wires),
        }
    }

    fn advance(&mut self, now: Duration, wires: &mut impl Wires) -> Option<Duration> {
        let is_late = now >= self.until;
        let next = match (&self.verdict, self.stage) {
            (Some(Err(_)), _) => return None,
            (Some(Ok(_)), _) if self.children.is_empty() || is_late => {
                self.send_up(&Message::Done, wires);
                return None;
            }
            (None, Stage::Waiting { line, above, probe: Probe::Unsent }) if is_late => {
                wires.send(line, &Message::Probe);
                self.stage = Stage::Waiting { line, above, probe: Probe::Sent };
                self.until = now + ANSWER_TIME;
                self.until
            }
            (None, _) if is_late => {
                self.conclude(Err(self.give_up()), now, wires);
                return None;
            }
            (None, Stage::Searching) => self.search.dial(now, wires),
            _ => self.lobby.make_room(now, wires),
        };
        Some(next.min(self.until))
    }

    fn has_room(&self) -> bool {
        self.pass.is_some() && self.lobby.has_room()
    }
}

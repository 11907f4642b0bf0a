//! A rank's side of a meeting: it applies, waits in the tree, and relays for those below it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use super::lobby::Lobby;
use super::message::{Application, Door, Message, PackedRoster, Report};
use super::party::{Event, Line, Miss, Party, Route, Wires};
use super::search::Search;
use super::{ANSWER_TIME, FANOUT, Refusal};

/// A busy parent may be slow to answer, or hang up on a rank that is slow to speak.
const TRIES_AT_PARENT: u32 = 3;

pub(super) struct Guest {
    application: Application,
    search: Search,
    host: Option<Door>,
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
    Moving { host: Line, parent: usize, door: Door, line: Line, tries: u32 },
    Waiting { line: Line, above: Above },
}

/// Who is at the other end of a waiting rank's line.
#[derive(Clone, Copy)]
enum Above {
    Host,
    Parent(usize),
    HostInPlaceOf(usize),
}

impl Guest {
    pub fn new(application: Application, search: Search) -> Self {
        Self {
            until: application.terms.timeout,
            application,
            search,
            host: None,
            stage: Stage::Searching,
            lobby: Lobby::default(),
            children: BTreeMap::new(),
            verdict: None,
        }
    }

    pub fn into_verdict(self) -> Result<PackedRoster, Refusal> {
        self.verdict.unwrap_or(Err(Refusal::Silent { timeout: self.application.terms.timeout }))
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
        if let (Some(route), None) = (route, self.application.network) {
            let listening = wires.listen(Some(route.local));
            self.application.network = listening.as_ref().ok().copied();
            self.application.failure = listening.err();
        }
        wires.send(line, &Message::Apply(Box::new(self.application.clone())));
        let terms = &self.application.terms;
        self.until = now.saturating_add(terms.timeout).saturating_add(terms.grace);
        (self.host, self.stage) = (Some(door), Stage::Applying { host: line });
    }

    fn attach(&self, door: Door, wires: &mut impl Wires) -> Line {
        let line = wires.dial(door);
        wires.send(line, &Message::Attach { rank: self.application.terms.rank });
        line
    }

    fn hear(&mut self, from: Line, message: Message, now: Duration, wires: &mut impl Wires) {
        if self.lobby.leave(from).is_some() {
            match message {
                // Twice as many, since one that tries again may be seen before its old line ends.
                Message::Attach { rank } if self.children.len() < 2 * FANOUT => {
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
                Message::Done => {
                    self.children.remove(&from);
                    wires.close(from);
                }
                _ => self.lose(from, Miss::Dropped, now, wires),
            };
        }
        match (self.stage, message) {
            (Stage::Moving { host, parent, line, .. }, Message::Stay) if from == line => {
                wires.send(host, &Message::Moved);
                wires.close(host);
                self.stage = Stage::Waiting { line, above: Above::Parent(parent) };
            }
            _ if Some(from) != self.upstream() => {}
            (Stage::Applying { host }, Message::Stay) => {
                self.stage = Stage::Waiting { line: host, above: Above::Host };
            }
            (Stage::Applying { host }, Message::Follow { parent, door }) => {
                let line = self.attach(door, wires);
                self.stage = Stage::Moving { host, parent, door, line, tries: 1 };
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
        // Nobody gets the roster before all have answered, so no link is taken for a stranger.
        wires.stop_accepting();
        self.send_down(&Message::Listen(ip), wires);
        let rank = self.application.terms.rank;
        let report = match self.application.network.map_or_else(|| wires.listen(ip), Ok) {
            Ok(at) => Report::Listening { rank, at },
            Err(reason) => Report::Fault(Refusal::Failed { rank, reason }),
        };
        self.send_up(&Message::Report(report), wires);
    }

    fn lose(&mut self, lost: Line, miss: Miss, now: Duration, wires: &mut impl Wires) {
        wires.close(lost);
        self.lobby.leave(lost);
        if let Some(rank) = self.children.remove(&lost) {
            return self.send_up(&Message::Report(Report::Lost { rank }), wires);
        }
        let rank = self.application.terms.rank;
        let refusal = match self.stage {
            Stage::Searching => self.search.fail(lost, miss, now).err(),
            Stage::Moving { host, parent, door, line, tries } if lost == line => {
                if matches!(miss, Miss::Dropped | Miss::Silent) && tries < TRIES_AT_PARENT {
                    let line = self.attach(door, wires);
                    self.stage = Stage::Moving { host, parent, door, line, tries: tries + 1 };
                } else {
                    // The host has the last word, since it may know why the parent has gone.
                    let details = format!("{door} ({miss})");
                    let fault = Refusal::Unreachable { ranks: (rank, parent), details };
                    self.send_up(&Message::Report(Report::Fault(fault)), wires);
                }
                None
            }
            _ if Some(lost) != self.upstream() => None,
            Stage::Applying { .. } => {
                (self.stage, self.until) = (Stage::Searching, self.application.terms.timeout);
                self.search.fail(lost, miss, now).err()
            }
            Stage::Waiting { above: Above::Parent(parent), .. } => {
                let Some(line) = self.host.map(|door| wires.dial(door)) else { return };
                wires.send(line, &Message::Return { rank, lost: parent });
                self.stage = Stage::Waiting { line, above: Above::HostInPlaceOf(parent) };
                None
            }
            Stage::Waiting { above: Above::HostInPlaceOf(rank), .. } => {
                Some(Refusal::Left { rank })
            }
            _ if self.search.host_may_be_late => Some(Refusal::Left { rank: 0 }),
            _ => Some(Refusal::Stale),
        };
        if let Some(refusal) = refusal {
            self.conclude(Err(refusal), now, wires);
        }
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
            Event::Accepted(line, route) => self.lobby.enter(line, route, now),
            Event::Opened(line, route) if self.upstream().is_none() => {
                self.apply(line, route, now, wires)
            }
            Event::Opened(..) => {}
            Event::Heard(line, message) => self.hear(line, message, now, wires),
            Event::Closed(line, miss) => self.lose(line, miss, now, wires),
        }
    }

    fn advance(&mut self, now: Duration, wires: &mut impl Wires) -> Option<Duration> {
        let (is_late, timeout) = (now >= self.until, self.application.terms.timeout);
        let next = match (&self.verdict, self.stage) {
            (Some(Err(_)), _) => return None,
            (Some(Ok(_)), _) if self.children.is_empty() || is_late => {
                self.send_up(&Message::Done, wires);
                return None;
            }
            (None, stage) if is_late => {
                let refusal = match stage {
                    Stage::Searching => self.search.give_up(timeout),
                    _ => Refusal::Silent { timeout },
                };
                self.conclude(Err(refusal), now, wires);
                return None;
            }
            (None, Stage::Searching) => self.search.dial(now, wires),
            _ => self.lobby.make_room(now, wires),
        };
        Some(next.min(self.until))
    }

    fn has_room(&self) -> bool {
        self.lobby.has_room()
    }
}

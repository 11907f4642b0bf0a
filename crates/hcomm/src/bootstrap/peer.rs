//! A rank's side of a bootstrap: it registers, waits in the tree, and relays for those below it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use super::io::{ConnId, Event, Io, StateMachine};
use super::message::{Contact, Cookie, Listeners, Message, Registration, Report, Verdict};
use super::pending::Pending;
use super::search::Search;
use super::{ANSWER_TIME, FANOUT, KeyUse, Member, Refusal, Terms};
use crate::secure::CloseReason;
use crate::sys::stream::Route;

/// A busy parent may be slow to answer, or hang up on a rank that is slow to speak.
const TRIES_AT_PARENT: u32 = 3;

pub(super) struct Peer {
    registration: Registration,
    search: Search,
    root: Option<Contact>,
    /// The root's welcome.
    cookie: Option<Cookie>,
    root_rank: Option<Member>,
    /// The rank that this one was sent to wait at.
    parent: Option<Member>,
    stage: Stage,
    /// When the present stage gives up.
    until: Duration,
    pending: Pending,
    /// The ranks that wait here, by connection.
    children: BTreeMap<ConnId, usize>,
    verdict: Option<Verdict>,
}

#[derive(Clone, Copy)]
enum Stage {
    Searching,
    Registering { root: ConnId },
    Moving { root: ConnId, contact: Contact, conn: ConnId, tries: u32 },
    Waiting { conn: ConnId, above: Above, probe: Probe },
}

/// Who is at the other end of a waiting rank's connection.
#[derive(Clone, Copy)]
enum Above {
    Root,
    Parent,
    RootInPlaceOfParent,
}

/// A rank whose time is up asks the one above, which asks the next, so only a silent one is blamed.
#[derive(Clone, Copy)]
enum Probe {
    Unsent,
    Sent,
    Answered,
}

impl Stage {
    fn waiting(conn: ConnId, above: Above) -> Self {
        Self::Waiting { conn, above, probe: Probe::Unsent }
    }
}

impl Peer {
    pub fn new(registration: Registration, search: Search) -> Self {
        Self {
            until: registration.terms.time_to_search(),
            registration,
            search,
            root: None,
            cookie: None,
            root_rank: None,
            parent: None,
            stage: Stage::Searching,
            pending: Pending::default(),
            children: BTreeMap::new(),
            verdict: None,
        }
    }

    pub fn into_verdict(self) -> Verdict {
        self.verdict.unwrap_or(Err(Refusal::Silent { timeout: self.registration.terms.timeout }))
    }

    pub fn has_registered(&self) -> bool {
        self.upstream().is_some()
    }

    /// Tells the others, if it can, why this rank cannot go on.
    pub fn fail(&self, reason: String, io: &mut impl Io) {
        let fault = Refusal::Failed { member: self.registration.member(), reason };
        self.send_up(&Message::Report(Report::Fault(fault)), io);
    }

    fn upstream(&self) -> Option<ConnId> {
        match self.stage {
            Stage::Searching => None,
            Stage::Registering { root } | Stage::Moving { root, .. } => Some(root),
            Stage::Waiting { conn, .. } => Some(conn),
        }
    }

    fn send_up(&self, message: &Message, io: &mut impl Io) {
        self.upstream().into_iter().for_each(|conn| io.send(conn, message));
    }

    fn send_down(&self, message: &Message, io: &mut impl Io) {
        self.children.keys().for_each(|&conn| io.send(conn, message));
    }

    fn register(&mut self, conn: ConnId, route: Option<Route>, now: Duration, io: &mut impl Io) {
        let Some(contact) = self.search.end(conn, io) else { return };
        let Registration { network, terms, .. } = &mut self.registration;
        if let (Some(route), None, None) = (route, &network, &terms.failure) {
            let listening = io.listen(Some(route.local));
            (*network, terms.failure) = (listening.as_ref().ok().copied(), listening.err());
        }
        let wait = if terms.failure.is_some() { ANSWER_TIME } else { terms.timeout };
        self.until = now.saturating_add(wait).saturating_add(terms.grace);
        io.send(conn, &Message::Register(Box::new(self.registration.clone())));
        (self.root, self.stage) = (Some(contact), Stage::Registering { root: conn });
    }

    fn attach(&self, contact: Contact, io: &mut impl Io) -> ConnId {
        let conn = io.dial(contact);
        let (rank, cookie) = (self.registration.terms.rank, self.cookie.unwrap_or_default());
        io.send(conn, &Message::Attach { rank, cookie });
        conn
    }

    fn receive(&mut self, from: ConnId, message: Message, now: Duration, io: &mut impl Io) {
        if self.pending.leave(from).is_some() {
            match message {
                // Twice as many, since one that tries again may be seen before its old connection
                // ends.
                Message::Attach { rank, cookie }
                    if self.cookie == Some(cookie) && self.children.len() < 2 * FANOUT =>
                {
                    self.children.insert(from, rank);
                    io.send(from, &Message::Stay);
                }
                _ => io.close(from),
            }
            return;
        }
        if self.children.contains_key(&from) {
            return match message {
                Message::Report(_) => self.send_up(&message, io),
                Message::Probe => {
                    io.send(from, &Message::Stay);
                    if let (Stage::Waiting { probe: Probe::Unsent, .. }, None) =
                        (self.stage, &self.verdict)
                    {
                        self.until = now;
                    }
                }
                Message::Done => {
                    self.children.remove(&from);
                    io.close(from);
                }
                _ => self.lose(from, CloseReason::Dropped, now, io),
            };
        }
        match (self.stage, message) {
            (Stage::Moving { root, conn, .. }, Message::Stay) if from == conn => {
                io.send(root, &Message::Moved);
                io.close(root);
                self.stage = Stage::waiting(conn, Above::Parent);
            }
            _ if Some(from) != self.upstream() => {}
            (Stage::Registering { .. }, Message::Admitted { cookie, root_rank }) => {
                (self.cookie, self.root_rank) = (Some(cookie), root_rank);
            }
            (Stage::Registering { root }, Message::Stay) => {
                self.stage = Stage::waiting(root, Above::Root)
            }
            (Stage::Waiting { conn, above, probe: Probe::Sent }, Message::Stay) => {
                self.stage = Stage::Waiting { conn, above, probe: Probe::Answered };
                // Longer than the root waits for a rank that has fallen silent.
                self.until = now + 5 * ANSWER_TIME;
            }
            (Stage::Registering { root }, Message::Follow { parent, contact }) => {
                let conn = self.attach(contact, io);
                (self.parent, self.stage) =
                    (Some(parent), Stage::Moving { root, contact, conn, tries: 1 });
            }
            // Another run of this job is ending there, and the root of this one is still to come.
            (Stage::Registering { .. }, Message::Verdict(Err(Refusal::Stale)))
                if self.search.root_may_be_late =>
            {
                self.lose(from, CloseReason::Absent, now, io);
            }
            (Stage::Waiting { .. }, Message::Listen { ip, at_spares }) => {
                self.listen(ip, at_spares, io)
            }
            (_, Message::Verdict(verdict)) => self.conclude(verdict, now, io),
            _ => self.lose(from, CloseReason::Dropped, now, io),
        }
    }

    fn listen(&mut self, ip: Option<IpAddr>, at_spares: bool, io: &mut impl Io) {
        // Nobody gets the roster before all have answered, so no link is dropped as unknown.
        io.stop_accepting();
        self.send_down(&Message::Listen { ip, at_spares }, io);
        let Terms { rank, backup, .. } = self.registration.terms;
        match self.registration.network.map_or_else(|| io.listen(ip), Ok) {
            Ok(main) => {
                let spares = if at_spares { io.listen_at_spares(main, backup) } else { Vec::new() };
                let at = Listeners { main, spares };
                self.send_up(&Message::Report(Report::Listening { rank, at }), io)
            }
            Err(reason) => self.fail(reason, io),
        }
    }

    fn lose(&mut self, lost: ConnId, reason: CloseReason, now: Duration, io: &mut impl Io) {
        io.close(lost);
        self.pending.leave(lost);
        if let Some(rank) = self.children.remove(&lost) {
            return self.send_up(&Message::Report(Report::Lost { rank }), io);
        }
        let rank = self.registration.terms.rank;
        let refusal = match (self.stage, &self.parent) {
            (Stage::Searching, _) => match (&self.registration.terms.key, reason) {
                // Servers without a shared home have each made their own, and waiting will not help.
                (KeyUse::File(path), CloseReason::WrongSecret) => Some(Refusal::Launcher(format!(
                    "the root holds another secret than this server's key; copy {path:?} from the \
                     root's server, or set HCCL_TOKEN to the same long random value on every rank"
                ))),
                (_, reason) => self.search.fail(lost, reason, now).err(),
            },
            (Stage::Moving { root, contact, conn, tries }, Some(parent)) if lost == conn => {
                if matches!(reason, CloseReason::Dropped | CloseReason::Silent)
                    && tries < TRIES_AT_PARENT
                {
                    let conn = self.attach(contact, io);
                    self.stage = Stage::Moving { root, contact, conn, tries: tries + 1 };
                } else {
                    // The root has the last word, since it may know why the parent has gone.
                    let details = format!("on {} ({contact}, {reason})", parent.host);
                    let fault = Refusal::Unreachable { ranks: (rank, parent.rank), details };
                    self.send_up(&Message::Report(Report::Fault(fault)), io);
                }
                None
            }
            _ if Some(lost) != self.upstream() => None,
            (Stage::Registering { .. }, _) => {
                (self.stage, self.until) =
                    (Stage::Searching, self.registration.terms.time_to_search());
                self.search.fail(lost, reason, now).err()
            }
            (Stage::Waiting { above: Above::Parent, .. }, Some(parent)) => {
                let Some(conn) = self.root.map(|contact| io.dial(contact)) else { return };
                io.send(conn, &Message::Return { rank, lost: parent.rank });
                self.stage = Stage::waiting(conn, Above::RootInPlaceOfParent);
                None
            }
            (Stage::Waiting { above: Above::RootInPlaceOfParent, .. }, Some(parent)) => {
                Some(Refusal::Left(parent.clone()))
            }
            _ => Some(self.root_rank.clone().map_or(Refusal::Stale, Refusal::Left)),
        };
        if let Some(refusal) = refusal {
            self.conclude(Err(refusal), now, io);
        }
    }

    fn give_up(&self) -> Refusal {
        let timeout = self.registration.terms.timeout;
        let silent = match self.stage {
            Stage::Searching => return self.search.give_up(timeout),
            Stage::Waiting { probe: Probe::Sent, above: Above::Parent, .. } => &self.parent,
            Stage::Waiting { probe: Probe::Sent, .. } => &self.root_rank,
            _ => &None,
        };
        silent.clone().map_or(Refusal::Silent { timeout }, |it| Refusal::Unresponsive(vec![it]))
    }

    /// The first verdict stands.
    fn conclude(&mut self, verdict: Verdict, now: Duration, io: &mut impl Io) {
        if self.verdict.is_none() {
            if let Stage::Moving { conn, .. } = self.stage {
                io.close(conn);
            }
            self.send_down(&Message::Verdict(verdict.clone()), io);
            (self.verdict, self.until) = (Some(verdict), now + ANSWER_TIME);
        }
    }
}

impl StateMachine for Peer {
    fn handle(&mut self, event: Event, now: Duration, io: &mut impl Io) {
        match event {
            Event::Found(contacts) => self.search.add(contacts),
            Event::Accepted(conn, _, route) => self.pending.enter(conn, route, now),
            Event::Opened(conn, route) if self.upstream().is_none() => {
                self.register(conn, route, now, io)
            }
            Event::Opened(..) | Event::Rejected(..) => {}
            Event::Received(conn, message) => self.receive(conn, message, now, io),
            Event::Closed(conn, reason) => self.lose(conn, reason, now, io),
        }
    }

    fn advance(&mut self, now: Duration, io: &mut impl Io) -> Option<Duration> {
        let limit = self.registration.terms.limit.unwrap_or(Duration::MAX);
        let is_late = now >= self.until.min(limit);
        let next = match (&self.verdict, self.stage) {
            (Some(Err(_)), _) => return None,
            (Some(Ok(_)), _) if self.children.is_empty() || is_late => {
                self.send_up(&Message::Done, io);
                return None;
            }
            (None, Stage::Waiting { conn, above, probe: Probe::Unsent }) if is_late => {
                io.send(conn, &Message::Probe);
                self.stage = Stage::Waiting { conn, above, probe: Probe::Sent };
                self.until = now + ANSWER_TIME;
                self.until
            }
            (None, _) if is_late => {
                self.conclude(Err(self.give_up()), now, io);
                return None;
            }
            (None, Stage::Searching) => self.search.dial(now, io),
            _ => self.pending.make_room(now, io),
        };
        Some(next.min(self.until).min(limit))
    }

    fn has_room(&self) -> bool {
        self.cookie.is_some() && self.pending.has_room()
    }
}

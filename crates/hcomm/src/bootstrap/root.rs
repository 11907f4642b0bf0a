//! The root's side of a bootstrap.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::time::Duration;

use super::io::{ConnId, Event, Io, StateMachine};
use super::message::{Contact, Cookie, Listeners, Message, PackedRoster, Registration, Report};
use super::network::check_listed;
use super::pending::Pending;
use super::place::{Place, Process};
use super::registry::Registry;
use super::{ANSWER_TIME, FANOUT, MAX_RANKS, Member, Refusal};
use crate::sys::stream::Route;
use crate::wire::SHOWN;

/// How long a refusal is kept from this process once as many have registered as were expected.
/// With a number used twice or a wrong size, more may be about to.
const REFUSAL_DELAY: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct Root {
    registry: Registry,
    process: Process,
    /// A rank of this process.
    root_rank: Option<Member>,
    cookie: Cookie,
    /// That of the first rank to come by the Unix socket.
    place: Option<Place>,
    allowed: Option<Vec<IpAddr>>,
    stage: Stage,
    /// When the present stage gives up, once all ranks have registered.
    until: Option<Duration>,
    /// How long this process's ranks will wait, so that the rest can come and hear of a refusal.
    grace: Option<Duration>,
    /// When this process hears of a refusal that came before all had registered.
    refusal_due: Option<Duration>,
    pending: Pending,
    /// The rank on each connection.
    ranks: BTreeMap<ConnId, usize>,
    /// The connections of this process's ranks. They hear the verdict last, since once they know,
    /// the process may exit and take the root along. So nobody waits at them.
    in_process: BTreeSet<ConnId>,
    /// The other ranks of this server and those of other servers, each in order of arrival.
    trees: [Vec<(usize, Contact)>; 2],
    /// Who waits at whom.
    children: HashMap<usize, Vec<usize>>,
    /// An address of this server that others have reached.
    reached_at: Option<IpAddr>,
}

#[derive(Default)]
enum Stage {
    #[default]
    Gathering,
    /// Learning where the ranks take TCP connections.
    Listening(BTreeMap<usize, Listeners>),
    /// Waiting for the `awaited` to say that all below them have the roster.
    Spreading { roster: PackedRoster, awaited: BTreeSet<usize> },
}

impl Root {
    pub fn new(
        registry: Registry,
        process: Process,
        root_rank: Option<Member>,
        cookie: Cookie,
        allowed: Option<Vec<IpAddr>>,
    ) -> Self {
        Self { registry, process, root_rank, cookie, allowed, ..Self::default() }
    }

    /// Ends the bootstrap, because its I/O has failed. Call [`finish`](Self::finish) next.
    pub fn fail(&mut self, reason: String) {
        self.registry.refuse(Refusal::Root(reason));
    }

    /// Takes a connection's first message.
    fn receive_first(
        &mut self,
        conn: ConnId,
        route: Option<Route>,
        message: Message,
        now: Duration,
        io: &mut impl Io,
    ) {
        let mut turn_away = |refusal| {
            io.send(conn, &Message::Verdict(Err(refusal)));
            io.close(conn);
        };
        if let Some(Route { remote, .. }) = route
            && let Err(refusal) = check_listed(self.allowed.as_deref(), route)
        {
            self.registry.turned_away = Some(format!("{remote}: it is not in HCCL_WHITELIST_FILE"));
            return turn_away(refusal);
        }
        match message {
            Message::Register(_) if !matches!(self.stage, Stage::Gathering) => {
                turn_away(Refusal::Stale)
            }
            Message::Register(mut it)
                if it.terms.rank < it.terms.ranks && it.terms.ranks <= MAX_RANKS =>
            {
                if route.is_none() {
                    // Having come this way settles it, even in a container that fakes its boot id.
                    it.place = *self.place.get_or_insert(it.place);
                }
                self.ranks.insert(conn, it.terms.rank);
                let order = self.assign_parent(conn, route, &it);
                self.registry.admit(*it, now);
                if self.registry.refusal().is_none() {
                    let (cookie, root_rank) = (self.cookie, self.root_rank.clone());
                    io.send(conn, &Message::Admitted { cookie, root_rank });
                    io.send(conn, &order);
                }
            }
            Message::Return { rank, lost } => {
                self.ranks.insert(conn, rank);
                self.pending.transient.insert(conn);
                self.lose(lost);
                if let Stage::Spreading { roster, .. } = &self.stage {
                    io.send(conn, &Message::Verdict(Ok(roster.clone())));
                }
            }
            Message::Running { list } => {
                // Otherwise the keeper tries again.
                if self.grace.is_some() && matches!(self.stage, Stage::Gathering) {
                    self.registry.redirect(list);
                }
                io.close(conn);
            }
            _ => io.close(conn),
        }
    }

    /// Decides where a peer waits.
    fn assign_parent(
        &mut self,
        conn: ConnId,
        route: Option<Route>,
        registration: &Registration,
    ) -> Message {
        if route.is_none() && registration.process == self.process {
            self.in_process.insert(conn);
            self.root_rank.get_or_insert_with(|| registration.member());
            self.grace = Some(registration.terms.grace);
            return Message::Stay;
        }
        if self.reached_at.is_none_or(|ip| ip.is_loopback()) {
            self.reached_at = route.map(|route| route.local).or(self.reached_at);
        }
        let (rank, tree) = (registration.terms.rank, &mut self.trees[usize::from(route.is_some())]);
        let parent = (tree.len() / FANOUT).checked_sub(1).map(|index| tree[index]);
        let own = registration.network.map_or(Contact::Unix(registration.address), Contact::Tcp);
        tree.push((rank, own));
        let Some((parent, contact)) = parent else { return Message::Stay };
        self.children.entry(parent).or_default().push(rank);
        // The connection stays open until the parent has taken over, so that no death goes unseen.
        self.pending.transient.insert(conn);
        Message::Follow { parent: self.registry.member(parent), contact }
    }

    fn receive(&mut self, conn: ConnId, message: Message, io: &mut impl Io) {
        match (message, &mut self.stage) {
            (Message::Report(Report::Lost { rank }), _) => self.lose(rank),
            (Message::Report(_), Stage::Spreading { .. }) => {}
            (Message::Report(Report::Fault(refusal)), _) => self.registry.refuse(refusal),
            (Message::Report(Report::Listening { rank, at }), Stage::Listening(network))
                if rank < self.registry.ranks() =>
            {
                network.insert(rank, at);
            }
            (Message::Probe, _) => io.send(conn, &Message::Stay),
            (Message::Moved, _) => drop(self.disconnect(conn, io)),
            (Message::Done, Stage::Spreading { awaited, .. }) => {
                awaited.remove(&self.ranks[&conn]);
                self.disconnect(conn, io);
            }
            _ => self.disconnect(conn, io).into_iter().for_each(|rank| self.lose(rank)),
        }
    }

    fn disconnect(&mut self, conn: ConnId, io: &mut impl Io) -> Option<usize> {
        io.close(conn);
        self.pending.leave(conn);
        self.pending.transient.remove(&conn);
        self.in_process.remove(&conn);
        self.ranks.remove(&conn)
    }

    /// Once some ranks may have the roster, all the living must get it. Those that waited at the
    /// lost rank come back for it.
    fn lose(&mut self, rank: usize) {
        match &mut self.stage {
            Stage::Spreading { awaited, .. } => {
                awaited.remove(&rank);
                awaited.extend(self.children.remove(&rank).unwrap_or_default());
            }
            _ => self.registry.refuse(Refusal::Left(self.registry.member(rank))),
        }
    }

    /// Takes a bootstrap to which all have registered one stage on, if it can.
    fn proceed(&mut self, now: Duration, io: &mut impl Io) {
        let is_late = now >= *self.until.get_or_insert(now + 4 * ANSWER_TIME);
        let network = match &self.stage {
            Stage::Spreading { .. } => return,
            Stage::Gathering if !self.pending.transient.is_empty() => {
                let movers = self.pending.transient.iter().map(|conn| self.ranks[conn]);
                return self.give_up_on(is_late.then(|| movers.collect()));
            }
            Stage::Gathering if self.registry.needs_tcp() => {
                let ip = self.reached_at.filter(|_| self.registry.spans_servers());
                let order = Message::Listen { ip, at_spares: self.registry.spans_machines() };
                self.ranks.keys().for_each(|&conn| io.send(conn, &order));
                self.stage = Stage::Listening(BTreeMap::new());
                return;
            }
            Stage::Gathering => Vec::new(),
            Stage::Listening(network) if network.len() < self.registry.ranks() => {
                let silent = (0..self.registry.ranks()).filter(|rank| !network.contains_key(rank));
                return self.give_up_on(is_late.then(|| silent.collect()));
            }
            Stage::Listening(network) => network.values().cloned().collect(),
        };
        match self.registry.roster(network) {
            Ok(roster) => {
                let mut awaited = BTreeSet::new();
                for (&conn, &rank) in self.ranks.iter().filter(|it| !self.in_process.contains(it.0))
                {
                    io.send(conn, &Message::Verdict(Ok(roster.clone())));
                    awaited.insert(rank);
                }
                (self.stage, self.until) =
                    (Stage::Spreading { roster, awaited }, Some(now + ANSWER_TIME));
            }
            Err(refusal) => self.registry.refuse(refusal),
        }
    }

    /// Gives up on ranks that registered and then fell silent, but not on those cut off below them.
    fn give_up_on(&mut self, silent: Option<BTreeSet<usize>>) {
        let Some(silent) = silent else { return };
        let below = silent.iter().filter_map(|rank| self.children.get(rank));
        let below = below.flatten().copied().collect();
        let members = silent.difference(&below).take(SHOWN).map(|&rank| self.registry.member(rank));
        self.registry.refuse(Refusal::Unresponsive(members.collect()));
    }

    /// Until when a refusal is kept from this process. A death is too urgent for that.
    fn delay_refusal(&mut self, now: Duration) -> Option<Duration> {
        let is_urgent = matches!(self.registry.refusal()?, Refusal::Left(_));
        let grace = self.grace.filter(|_| !is_urgent)?;
        let wait = if self.registry.awaits_more() { grace } else { grace.min(REFUSAL_DELAY) };
        let due = self.refusal_due.unwrap_or(Duration::MAX).min(now.saturating_add(wait));
        Some(*self.refusal_due.insert(due))
    }

    fn pass_on_refusal(&mut self, to_this_process: bool, io: &mut impl Io) {
        let Some(refusal) = self.registry.refusal() else { return };
        let verdict = Message::Verdict(Err(refusal.clone()));
        let mut conns: Vec<_> = self.ranks.keys().copied().collect();
        conns.retain(|conn| to_this_process || !self.in_process.contains(conn));
        conns.sort_by_key(|conn| self.in_process.contains(conn));
        for conn in conns {
            io.send(conn, &verdict);
            self.disconnect(conn, io);
        }
    }
}

impl StateMachine for Root {
    fn handle(&mut self, event: Event, now: Duration, io: &mut impl Io) {
        match event {
            Event::Accepted(conn, _, route) => self.pending.enter(conn, route, now),
            Event::Received(conn, message) => match self.pending.leave(conn) {
                Some(route) => self.receive_first(conn, route, message, now, io),
                None if self.ranks.contains_key(&conn) => self.receive(conn, message, io),
                None => {}
            },
            Event::Closed(conn, _) => {
                self.disconnect(conn, io).into_iter().for_each(|rank| self.lose(rank))
            }
            Event::Rejected(route, reason) => {
                let who =
                    route.map_or("a process on its server".into(), |it| it.remote.to_string());
                self.registry.turned_away = Some(format!("{who}: {reason}"));
            }
            Event::Found(_) | Event::Opened(..) => {}
        }
    }

    fn advance(&mut self, now: Duration, io: &mut impl Io) -> Option<Duration> {
        let eviction = self.pending.make_room(now, io);
        // This process's own rank must have come, or it would look for this root for ever.
        if self.grace.is_some() && self.registry.is_superseded() {
            return None;
        }
        if let Some(left) = self.registry.time_left(now) {
            let due = self.delay_refusal(now).filter(|&time| now < time);
            self.pass_on_refusal(due.is_none(), io);
            return Some(eviction.min(due.unwrap_or(Duration::MAX)).min(now.saturating_add(left)));
        }
        if self.registry.refusal().is_none() {
            self.proceed(now, io);
        }
        let until = self.until.unwrap_or_default();
        let has_spread = matches!(&self.stage, Stage::Spreading { awaited, .. }
            if awaited.is_empty() || now >= until);
        (!has_spread && self.registry.refusal().is_none()).then(|| eviction.min(until))
    }

    /// Only now, so that a rank of this process finds the address free again.
    fn finish(&mut self, io: &mut impl Io) {
        match (&self.stage, self.registry.refusal()) {
            (Stage::Spreading { roster, .. }, None) => {
                let verdict = Message::Verdict(Ok(roster.clone()));
                self.in_process.iter().for_each(|&conn| io.send(conn, &verdict));
            }
            _ => self.pass_on_refusal(true, io),
        }
    }

    fn has_room(&self) -> bool {
        self.pending.has_room()
    }
}

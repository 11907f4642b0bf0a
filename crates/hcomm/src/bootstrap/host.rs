//! The host's side of a meeting.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::lobby::Lobby;
use super::meeting::Meeting;
use super::message::{Application, Door, Message, PackedRoster, Pass, Report};
use super::party::{Event, Line, Party, Route, Wires};
use super::place::{Place, Process};
use super::{ANSWER_TIME, FANOUT, MAX_RANKS, Member, Refusal};
use crate::wire::SHOWN;

/// How long a refusal is kept from this process once as many have applied as were expected. With a
/// number used twice or a wrong size, more may be about to.
const LAST_CALL: Duration = Duration::from_secs(3);

pub(super) struct Host {
    meeting: Meeting,
    process: Process,
    /// A rank of this process.
    root: Option<Member>,
    pass: Pass,
    /// That of the first rank to come by the Unix socket.
    place: Option<Place>,
    allowed: Option<Vec<IpAddr>>,
    stage: Stage,
    /// When the present stage gives up, once all ranks have applied.
    until: Option<Duration>,
    /// How long this process's ranks will wait, so that the rest can come and hear of a refusal.
    grace: Option<Duration>,
    /// When this process hears of a refusal that came before all had applied.
    last_call: Duration,
    lobby: Lobby,
    /// The rank on each line.
    ranks: BTreeMap<Line, usize>,
    /// The lines of this process's ranks. They hear the verdict last, since once they know, the
    /// process may exit and take the host along. So nobody waits at them.
    housemates: BTreeSet<Line>,
    /// The other ranks of this server and those of other servers, each in order of arrival.
    trees: [Vec<(usize, Door)>; 2],
    /// Who waits at whom.
    children: HashMap<usize, Vec<usize>>,
    /// An address of this server that others have reached.
    reached_at: Option<IpAddr>,
}

enum Stage {
    Gathering,
    /// Learning where the ranks take TCP connections.
    Listening(BTreeMap<usize, SocketAddr>),
    /// Waiting for the `awaited` to say that all below them have the roster.
    Spreading {
        roster: PackedRoster,
        awaited: BTreeSet<usize>,
    },
}

impl Host {
    pub fn new(
        meeting: Meeting,
        process: Process,
        root: Option<Member>,
        pass: Pass,
        allowed: Option<Vec<IpAddr>>,
    ) -> Self {
        Self {
            meeting,
            process,
            root,
            pass,
            place: None,
            allowed,
            stage: Stage::Gathering,
            until: None,
            grace: None,
            last_call: Duration::MAX,
            lobby: Lobby::default(),
            ranks: BTreeMap::new(),
            housemates: BTreeSet::new(),
            trees: Default::default(),
            children: HashMap::new(),
            reached_at: None,
        }
    }

    /// Ends the meeting at once, because its I/O has failed.
    pub fn fail(&mut self, reason: String, wires: &mut impl Wires) {
        self.meeting.refuse(Refusal::Root(reason));
        wires.stop_accepting();
        self.pass_on_refusal(true, wires);
    }

    /// Takes a line's first message.
    fn greet(
        &mut self,
        line: Line,
        route: Option<Route>,
        message: Message,
        now: Duration,
        wires: &mut impl Wires,
    ) {
        let mut turn_away = |refusal| {
            wires.send(line, &Message::Verdict(Err(refusal)));
            wires.close(line);
        };
        if let (Some(Route { remote, .. }), Some(allowed)) = (route, &self.allowed)
            && !allowed.contains(&remote)
        {
            self.meeting.turned_away = Some(format!("{remote}: it is not in HCCL_WHITELIST_FILE"));
            return turn_away(Refusal::Network(format!(
                "the root admits only listed addresses; add {remote} to its HCCL_WHITELIST_FILE"
            )));
        }
        match message {
            Message::Apply(_) if !matches!(self.stage, Stage::Gathering) => {
                turn_away(Refusal::Stale)
            }
            Message::Apply(mut it)
                if it.terms.rank < it.terms.ranks && it.terms.ranks <= MAX_RANKS =>
            {
                if route.is_none() {
                    // Having come this way settles it, even in a container that fakes its boot id.
                    it.place = *self.place.get_or_insert(it.place);
                }
                self.ranks.insert(line, it.terms.rank);
                let seat = self.seat(line, route, &it);
                self.meeting.admit(*it, now);
                if self.meeting.refusal().is_none() {
                    wires
                        .send(line, &Message::Welcome { pass: self.pass, root: self.root.clone() });
                    wires.send(line, &seat);
                }
            }
            Message::Return { rank, lost } => {
                self.ranks.insert(line, rank);
                self.lobby.visitors.insert(line);
                self.lose(lost);
                if let Stage::Spreading { roster, .. } = &self.stage {
                    wires.send(line, &Message::Verdict(Ok(roster.clone())));
                }
            }
            _ => wires.close(line),
        }
    }

    /// Decides where an applicant waits.
    fn seat(&mut self, line: Line, route: Option<Route>, application: &Application) -> Message {
        if route.is_none() && application.process == self.process {
            self.housemates.insert(line);
            self.root.get_or_insert_with(|| application.member());
            self.grace = Some(application.terms.grace);
            return Message::Stay;
        }
        if self.reached_at.is_none_or(|ip| ip.is_loopback()) {
            self.reached_at = route.map(|route| route.local).or(self.reached_at);
        }
        let (rank, tree) = (application.terms.rank, &mut self.trees[usize::from(route.is_some())]);
        let parent = (tree.len() / FANOUT).checked_sub(1).map(|index| tree[index]);
        tree.push((rank, application.network.map_or(Door::Near(application.address), Door::Far)));
        let Some((parent, door)) = parent else { return Message::Stay };
        self.children.entry(parent).or_default().push(rank);
        // The line stays open until the parent has taken over, so that no death goes unseen.
        self.lobby.visitors.insert(line);
        Message::Follow { parent: self.meeting.member(parent), door }
    }

    fn hear(&mut self, line: Line, message: Message, wires: &mut impl Wires) {
        match (message, &mut self.stage) {
            (Message::Report(Report::Lost { rank }), _) => self.lose(rank),
            (Message::Report(_), Stage::Spreading { .. }) => {}
            (Message::Report(Report::Fault(refusal)), _) => self.meeting.refuse(refusal),
            (Message::Report(Report::Listening { rank, at }), Stage::Listening(network))
                if rank < self.meeting.ranks() =>
            {
                network.insert(rank, at);
            }
            (Message::Probe, _) => wires.send(line, &Message::Stay),
            (Message::Moved, _) => drop(self.hang_up(line, wires)),
            (Message::Done, Stage::Spreading { awaited, .. }) => {
                awaited.remove(&self.ranks[&line]);
                self.hang_up(line, wires);
            }
            _ => self.hang_up(line, wires).into_iter().for_each(|rank| self.lose(rank)),
        }
    }

    fn hang_up(&mut self, line: Line, wires: &mut impl Wires) -> Option<usize> {
        wires.close(line);
        self.lobby.leave(line);
        self.lobby.visitors.remove(&line);
        self.housemates.remove(&line);
        self.ranks.remove(&line)
    }

    /// Once some ranks may have the roster, all the living must get it. Those that waited at the
    /// lost rank come back for it.
    fn lose(&mut self, rank: usize) {
        match &mut self.stage {
            Stage::Spreading { awaited, .. } => {
                awaited.remove(&rank);
                awaited.extend(self.children.remove(&rank).unwrap_or_default());
            }
            _ => self.meeting.refuse(Refusal::Left(self.meeting.member(rank))),
        }
    }

    /// Takes a meeting to which all have applied one stage on, if it can.
    fn proceed(&mut self, now: Duration, wires: &mut impl Wires) {
        let is_late = now >= *self.until.get_or_insert(now + 4 * ANSWER_TIME);
        let network = match &self.stage {
            Stage::Spreading { .. } => return,
            Stage::Gathering if !self.lobby.visitors.is_empty() => {
                let movers = self.lobby.visitors.iter().map(|line| self.ranks[line]);
                return self.miss(is_late.then(|| movers.collect()));
            }
            Stage::Gathering if self.meeting.needs_tcp() => {
                let order =
                    Message::Listen(self.reached_at.filter(|_| self.meeting.spans_servers()));
                self.ranks.keys().for_each(|&line| wires.send(line, &order));
                self.stage = Stage::Listening(BTreeMap::new());
                return;
            }
            Stage::Gathering => Vec::new(),
            Stage::Listening(network) if network.len() < self.meeting.ranks() => {
                let silent = (0..self.meeting.ranks()).filter(|rank| !network.contains_key(rank));
                return self.miss(is_late.then(|| silent.collect()));
            }
            Stage::Listening(network) => network.values().copied().collect(),
        };
        match self.meeting.roster(network) {
            Ok(roster) => {
                let mut awaited = BTreeSet::new();
                for (&line, &rank) in self.ranks.iter().filter(|it| !self.housemates.contains(it.0))
                {
                    wires.send(line, &Message::Verdict(Ok(roster.clone())));
                    awaited.insert(rank);
                }
                (self.stage, self.until) =
                    (Stage::Spreading { roster, awaited }, Some(now + ANSWER_TIME));
            }
            Err(refusal) => self.meeting.refuse(refusal),
        }
    }

    /// Gives up on ranks that applied and then fell silent, but not on those cut off below them.
    fn miss(&mut self, silent: Option<BTreeSet<usize>>) {
        let Some(silent) = silent else { return };
        let below = silent.iter().filter_map(|rank| self.children.get(rank));
        let below = below.flatten().copied().collect();
        let members = silent.difference(&below).take(SHOWN).map(|&rank| self.meeting.member(rank));
        self.meeting.refuse(Refusal::Unresponsive(members.collect()));
    }

    /// Until when a refusal is kept from this process. A death is too urgent for that.
    fn last_call(&mut self, now: Duration) -> Option<Duration> {
        let is_urgent = matches!(self.meeting.refusal()?, Refusal::Left(_));
        let grace = self.grace.filter(|_| !is_urgent)?;
        let wait = if self.meeting.awaits_more() { grace } else { grace.min(LAST_CALL) };
        self.last_call = self.last_call.min(now.saturating_add(wait));
        Some(self.last_call)
    }

    fn pass_on_refusal(&mut self, to_housemates: bool, wires: &mut impl Wires) {
        let Some(refusal) = self.meeting.refusal() else { return };
        let verdict = Message::Verdict(Err(refusal.clone()));
        let mut lines: Vec<_> = self.ranks.keys().copied().collect();
        lines.retain(|line| to_housemates || !self.housemates.contains(line));
        lines.sort_by_key(|line| self.housemates.contains(line));
        for line in lines {
            wires.send(line, &verdict);
            self.hang_up(line, wires);
        }
    }
}

impl Party for Host {
    fn handle(&mut self, event: Event, now: Duration, wires: &mut impl Wires) {
        match event {
            Event::Accepted(line, _, route) => self.lobby.enter(line, route, now),
            Event::Heard(line, message) => match self.lobby.leave(line) {
                Some(route) => self.greet(line, route, message, now, wires),
                None if self.ranks.contains_key(&line) => self.hear(line, message, wires),
                None => {}
            },
            Event::Closed(line, _) => {
                self.hang_up(line, wires).into_iter().for_each(|rank| self.lose(rank))
            }
            Event::Misfit(route, miss) => {
                let who =
                    route.map_or("a process on its server".into(), |it| it.remote.to_string());
                self.meeting.turned_away = Some(format!("{who}: {miss}"));
            }
            Event::Found(_) | Event::Opened(..) => {}
        }
    }

    fn advance(&mut self, now: Duration, wires: &mut impl Wires) -> Option<Duration> {
        let eviction = self.lobby.make_room(now, wires);
        if let Some(left) = self.meeting.time_left(now) {
            let last_call = self.last_call(now).filter(|&time| now < time);
            self.pass_on_refusal(last_call.is_none(), wires);
            return Some(
                eviction.min(last_call.unwrap_or(Duration::MAX)).min(now.saturating_add(left)),
            );
        }
        if self.meeting.refusal().is_none() {
            self.proceed(now, wires);
        }
        let until = self.until.unwrap_or_default();
        // Listening stops first, so that a rank of this process finds the address free again.
        match &self.stage {
            _ if self.meeting.refusal().is_some() => {
                wires.stop_accepting();
                self.pass_on_refusal(true, wires);
                None
            }
            Stage::Spreading { roster, awaited } if awaited.is_empty() || now >= until => {
                wires.stop_accepting();
                let verdict = Message::Verdict(Ok(roster.clone()));
                self.housemates.iter().for_each(|&line| wires.send(line, &verdict));
                None
            }
            _ => Some(eviction.min(until)),
        }
    }

    fn has_room(&self) -> bool {
        self.lobby.has_room()
    }
}

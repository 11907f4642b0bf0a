//! The host's and the ranks' own logic, on a simulated network and clock.

mod tests;
mod wires;

use std::time::Duration;

use self::wires::{Net, Node};
use super::guest::Guest;
use super::host::Host;
use super::meeting::Meeting;
use super::message::{Application, Door, Message, PackedRoster};
use super::party::{Event, Party};
use super::place::{Place, Process};
use super::search::Search;
use super::{Member, Refusal, Terms};
use crate::secure::Credential;
use crate::sys::socket::Address;

pub(super) const KEY: Credential = Credential { name: [3; 16], secret: [5; 32] };
const TIMEOUT: Duration = Duration::from_secs(120);

/// When a simulation stops, whoever is still waiting.
const HORIZON: Duration = Duration::from_secs(600);

pub(super) fn application(rank: usize, ranks: usize, server: usize) -> Application {
    let grace = Duration::from_secs(20);
    Application {
        terms: Terms { rank, ranks, timeout: TIMEOUT, grace, ..Terms::default() },
        address: Address((rank as u128).to_le_bytes()),
        network: None,
        place: Place { machine: (server as u128).to_le_bytes(), ..Place::default() },
        host: format!("node-{server:05}.cluster.example").into(),
        process: Process { namespace: 0, id: rank as u32 },
        cores: vec![0],
    }
}

/// With 8 ranks a server.
fn member(rank: usize) -> Member {
    application(rank, rank + 1, rank / 8).member()
}

/// The ranks are nodes 0 and up. The host is the node after them, in rank 0's process.
pub(super) struct Job {
    net: Net,
    guests: Vec<Guest>,
    host: Host,
}

/// What becomes of a rank that is about to hear a message.
pub(super) enum LinkState {
    Lives,
    Dies,
    Freezes,
    /// It hears this one instead.
    Mishears(Message),
}

impl Job {
    /// All start at once.
    pub fn new(ranks: usize, per_server: usize) -> Self {
        let servers = (0..ranks).map(|rank| rank / per_server).chain([0]);
        let net = Net::new(servers.collect());
        let guest = |rank| {
            let door = match rank < per_server {
                true => Door::Near(Address((ranks as u128).to_le_bytes())),
                false => Door::Far(net.address(ranks)),
            };
            Guest::new(
                application(rank, ranks, rank / per_server),
                Search::new(vec![door], true, None),
            )
        };
        let meeting = Meeting::new([7; 32], TIMEOUT);
        let host = Host::new(meeting, Process::default(), Some(member(0)), [9; 16], None);
        Self { guests: (0..ranks).map(guest).collect(), host, net }
    }

    pub fn run(&mut self, mut state: impl FnMut(usize, &Message) -> LinkState) {
        while let Some((node, mut event)) = self.net.next().filter(|_| self.net.now < HORIZON) {
            let state = match &mut event {
                Some(Event::Heard(_, message)) => match state(node, message) {
                    LinkState::Mishears(other) => {
                        *message = other;
                        LinkState::Lives
                    }
                    state => state,
                },
                _ => LinkState::Lives,
            };
            match (state, self.guests.get_mut(node)) {
                (LinkState::Dies, _) => self.net.end(node),
                (LinkState::Freezes, _) => self.net.freeze(node),
                (_, Some(guest)) => step(guest, event, self.net.node(node)),
                (_, None) => step(&mut self.host, event, self.net.node(node)),
            }
        }
    }

    pub fn have_all_ranks_ended(&self) -> bool {
        self.net.nodes[..self.guests.len()].iter().all(|node| node.is_stopped)
    }

    pub fn verdicts(self) -> Vec<Result<PackedRoster, Refusal>> {
        self.guests.into_iter().map(Guest::into_verdict).collect()
    }
}

fn step(party: &mut impl Party, event: Option<Event>, mut node: Node<'_>) {
    let now = node.now();
    if let Some(event) = event {
        party.handle(event, now, &mut node);
    }
    let mut next = party.advance(now, &mut node);
    while next.is_some()
        && party.has_room()
        && let Some(event) = node.accept()
    {
        party.handle(event, now, &mut node);
        next = party.advance(now, &mut node);
    }
    node.sleep_until(next);
}

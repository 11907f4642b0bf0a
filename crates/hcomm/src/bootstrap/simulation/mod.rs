//! The root's and the ranks' own logic, on a simulated network and clock.

mod net;
mod tests;

use std::time::Duration;

use self::net::{Net, Node};
use super::io::{Event, Io, StateMachine};
use super::message::{Contact, Listeners, Message, PackedRoster, Registration};
use super::peer::Peer;
use super::place::{Place, Process};
use super::registry::Registry;
use super::root::Root;
use super::search::Search;
use super::{Member, Refusal, Terms};
use crate::link::net::paths::Spare;
use crate::secure::Credential;
use crate::sys::socket::Address;

pub(super) const KEY: Credential = Credential { name: [3; 16], secret: [5; 32] };
const TIMEOUT: Duration = Duration::from_secs(120);

/// When a simulation stops, whoever is still waiting.
const HORIZON: Duration = Duration::from_secs(600);

pub(super) fn registration(rank: usize, ranks: usize, server: usize) -> Registration {
    let grace = Duration::from_secs(20);
    Registration {
        terms: Terms { rank, ranks, timeout: TIMEOUT, grace, ..Terms::default() },
        address: Address((rank as u128).to_le_bytes()),
        network: None,
        place: Place { machine: (server as u128).to_le_bytes(), ..Place::default() },
        host: format!("node-{server:05}.cluster.example").into(),
        process: Process { namespace: 0, id: rank as u32 },
        cores: vec![0],
    }
}

/// With one spare address.
pub(super) fn listeners(main: &str) -> Listeners {
    let spare = Spare { ip: [198, 51, 100, 1].into(), port: None, is_backup: false };
    Listeners { main: main.parse().unwrap(), spares: vec![spare] }
}

/// With 8 ranks a server.
fn member(rank: usize) -> Member {
    registration(rank, rank + 1, rank / 8).member()
}

/// The ranks are nodes 0 and up. The root is the node after them, in rank 0's process.
pub(super) struct Job {
    net: Net,
    peers: Vec<Peer>,
    root: Root,
}

/// What becomes of a rank that is about to hear a message.
pub(super) enum Fault {
    None,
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
        let peer = |rank| {
            let contact = match rank < per_server {
                true => Contact::Unix(Address((ranks as u128).to_le_bytes())),
                false => Contact::Tcp(net.address(ranks)),
            };
            Peer::new(
                registration(rank, ranks, rank / per_server),
                Search::new(vec![contact], true, None),
            )
        };
        let registry = Registry::new([7; 32], TIMEOUT);
        let root = Root::new(registry, Process::default(), Some(member(0)), [9; 16], None);
        Self { peers: (0..ranks).map(peer).collect(), root, net }
    }

    pub fn run(&mut self, mut state: impl FnMut(usize, &Message) -> Fault) {
        while let Some((node, mut event)) = self.net.next().filter(|_| self.net.now < HORIZON) {
            let state = match &mut event {
                Some(Event::Received(_, message)) => match state(node, message) {
                    Fault::Mishears(other) => {
                        *message = other;
                        Fault::None
                    }
                    state => state,
                },
                _ => Fault::None,
            };
            match (state, self.peers.get_mut(node)) {
                (Fault::Dies, _) => self.net.end(node),
                (Fault::Freezes, _) => self.net.freeze(node),
                (_, Some(peer)) => step(peer, event, self.net.node(node)),
                (_, None) => step(&mut self.root, event, self.net.node(node)),
            }
        }
    }

    pub fn have_all_ranks_ended(&self) -> bool {
        self.net.nodes[..self.peers.len()].iter().all(|node| node.is_stopped)
    }

    pub fn verdicts(self) -> Vec<Result<PackedRoster, Refusal>> {
        self.peers.into_iter().map(Peer::into_verdict).collect()
    }
}

fn step(machine: &mut impl StateMachine, event: Option<Event>, mut node: Node<'_>) {
    let now = node.now();
    if let Some(event) = event {
        machine.handle(event, now, &mut node);
    }
    let mut next = machine.advance(now, &mut node);
    while next.is_some()
        && machine.has_room()
        && let Some(event) = node.accept()
    {
        machine.handle(event, now, &mut node);
        next = machine.advance(now, &mut node);
    }
    if next.is_none() {
        node.stop_accepting();
        machine.finish(&mut node);
    }
    node.sleep_until(next);
}

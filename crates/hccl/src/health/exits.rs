//! Which endpoints have gone. Only those linked to one see it go, and they tell the rest.

use rustc_hash::FxHashSet;

use super::{Message, Outbox};

/// At the end of a job all ranks go, and telling each of each would flood the network.
const MOST_SPREAD: usize = 64;

pub(crate) struct Exits {
    endpoint: usize,
    gone: FxHashSet<usize>,
    neighbours: Vec<usize>,
    spread: usize,
}

impl Exits {
    pub fn new(endpoint: usize, endpoints: usize) -> Self {
        let neighbours = hcomm::overlay::neighbours(endpoint, endpoints).collect();
        Self { endpoint, gone: FxHashSet::default(), neighbours, spread: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.gone.is_empty()
    }

    pub fn contains(&self, endpoint: usize) -> bool {
        self.gone.contains(&endpoint)
    }

    /// The endpoints with which this one shares news of exits.
    pub fn neighbours(&self) -> &[usize] {
        &self.neighbours
    }

    /// A message that only opens the link to `endpoint`, and so shows if it has gone. Nobody believes
    /// in their own exit.
    pub fn probe(endpoint: usize) -> (usize, Message) {
        (endpoint, Message::Exit(endpoint))
    }

    pub fn note(&mut self, endpoint: usize, out: &mut Outbox) {
        if endpoint != self.endpoint && self.gone.insert(endpoint) && self.spread < MOST_SPREAD {
            self.spread += 1;
            self.neighbours.retain(|&neighbour| neighbour != endpoint);
            out.extend(self.neighbours.iter().map(|&to| (to, Message::Exit(endpoint))));
        }
    }

    /// Adds an overlay of the `survivors`, among which this is number `rank`, so that they stay
    /// connected through the next death too.
    pub fn regroup(&mut self, rank: usize, survivors: &[usize], out: &mut Outbox) {
        self.spread = 0;
        for neighbour in hcomm::overlay::neighbours(rank, survivors.len()).map(|at| survivors[at]) {
            if !self.neighbours.contains(&neighbour) {
                self.neighbours.push(neighbour);
                out.push(Self::probe(neighbour));
            }
        }
    }
}

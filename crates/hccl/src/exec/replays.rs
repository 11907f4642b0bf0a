//! Numbering the calls of a graph, which run in any order.

use hcomm::wire::hash_words;
use hcomm::{Envelope, Key};
use serde::{Deserialize, Serialize};

use super::state::{GroupId, State};
use crate::call::Request;
use crate::call::lane::{GRAPH_LANES, RANGE_BITS};

/// A job and a context in it, which are the same on all of a communicator's ranks.
pub(crate) type Identity = (u64, u64);

/// A rank's membership of one of its graph's communicators.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Membership {
    pub communicator: Identity,
    pub label: Option<String>,
    pub rank: usize,
    pub ranks: usize,
}

/// Where two ranks count the graphs in which they only send to each other, by the `lowest` lane
/// on which they do.
pub(crate) fn agreement_lane(lowest: u64) -> u64 {
    graph_lane(hash_words([lowest]))
}

fn graph_lane(hash: u64) -> u64 {
    GRAPH_LANES | hash & ((1 << RANGE_BITS) - 1)
}

/// The envelope of the step with this `number`, in the replay for which `reserved` stands.
pub(crate) fn in_graph(reserved: Envelope, number: u64) -> Envelope {
    // Added, so that no two steps of one replay can collide.
    let offset = hash_words([reserved.key.lane, GRAPH_LANES]).wrapping_add(number);
    Envelope { key: Key { lane: graph_lane(offset), ..reserved.key }, ..reserved }
}

impl State {
    /// This rank's membership of a group, and whether that spans servers.
    pub fn membership(&mut self, id: GroupId) -> (Membership, bool) {
        let group = self.groups.get(id);
        let (rank, ranks) = (group.position.rank, group.position.ranks);
        let (communicator, label) = ((self.node.job, group.origin), group.label());
        (Membership { communicator, label, rank, ranks }, !group.is_local)
    }

    /// Picks the request's algorithm and lowers it, ahead of its first run.
    pub fn prepare(&mut self, id: GroupId, request: &Request<'_>) {
        self.group(id).program_for(request);
    }

    /// Takes the next number of the `marker`'s series, for a replay.
    pub fn reserve(&mut self, id: GroupId, marker: &Request<'_>) -> Envelope {
        self.group(id).renumber(marker)
    }
}

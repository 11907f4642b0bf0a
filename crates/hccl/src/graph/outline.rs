//! What a rank tells the others about its graph.

use hcomm::Fingerprint;
use hcomm::wire::hash_words;
use serde::{Deserialize, Serialize};

use super::in_flight::MemberRef;
use super::node::{Call, Node, Work};
use crate::call::{Pattern, Position, Signature};
use crate::exec::Membership;

/// Up to these sizes, copying a call's data twice more costs less than a call of its own.
const SMALL_ON_ONE_SERVER: usize = 4 << 10;
const SMALL_ACROSS_SERVERS: usize = 64 << 10;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Outline {
    pub members: Vec<Membership>,
    /// One for each node.
    pub entries: Vec<Entry>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Entry {
    pub after: Vec<usize>,
    /// `None` for what involves no peer.
    pub call: Option<Summary>,
    /// A script may wait for a notify, which no edge shows.
    pub is_script: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Summary {
    pub member: usize,
    pub route: Route,
    pub lane: u64,
    pub fingerprint: Fingerprint,
    /// Its size, if it is worth fusing.
    pub small: Option<u32>,
    /// Over all ranks these add up to 0, if each pair agrees on the bytes that pass between them.
    pub balance: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Route {
    Everyone,
    To(usize),
    From(usize),
}

impl Route {
    pub fn of(pattern: Pattern) -> Self {
        match pattern {
            Pattern::Send { to } => Self::To(to),
            Pattern::Recv { from } => Self::From(from),
            Pattern::Collective(_) | Pattern::RecvAny => Self::Everyone,
        }
    }

    pub fn peer(self) -> Option<usize> {
        match self {
            Self::To(peer) | Self::From(peer) => Some(peer),
            Self::Everyone => None,
        }
    }
}

impl Outline {
    pub fn of(nodes: &[Node], members: &[MemberRef]) -> Self {
        let entry = |node: &Node| Entry {
            after: node.after.clone(),
            call: match &node.work {
                Work::Call(member, call) => Some(Summary::of(call, *member, &members[*member])),
                _ => None,
            },
            is_script: node.work.script_member().is_some(),
        };
        let members = members.iter().map(|member| member.membership.clone()).collect();
        Self { members, entries: nodes.iter().map(entry).collect() }
    }

    pub fn calls(&self) -> impl Iterator<Item = &Summary> {
        self.entries.iter().filter_map(|entry| entry.call.as_ref())
    }

    /// Whether every index in it is in range. It comes from a peer.
    pub fn is_sound(&self) -> bool {
        let is_sound = |call: &Summary| {
            let has_peer =
                |member: &Membership| call.route.peer().is_none_or(|peer| peer < member.ranks);
            self.members.get(call.member).is_some_and(has_peer)
                && Signature::from_fingerprint(call.fingerprint).is_some()
        };
        let mut entries = self.entries.iter().enumerate();
        !self.members.is_empty()
            && self.members.iter().all(|member| member.rank < member.ranks)
            && entries.all(|(index, entry)| entry.after.iter().all(|&earlier| earlier < index))
            && self.calls().all(is_sound)
    }
}

impl Summary {
    fn of(call: &Call, index: usize, member: &MemberRef) -> Self {
        let limit = if member.spans_servers { SMALL_ACROSS_SERVERS } else { SMALL_ON_ONE_SERVER };
        let (bytes, by_pair) =
            (call.bytes(member.position()), call.head.signature.op.counts_by_pair());
        Self {
            member: index,
            route: Route::of(call.head.pattern),
            lane: call.head.lane,
            fingerprint: call.head.signature.fingerprint((call.head.shared_counts >> 32) as u32),
            small: (bytes <= limit).then_some(bytes as u32),
            balance: if by_pair { balance(call, member.position()) } else { 0 },
        }
    }
}

fn balance(call: &Call, Position { rank, ranks }: Position) -> u64 {
    // A sum of this hash's values would be nearly linear in the bytes, were it not taken twice.
    let hash =
        |pair_and_bytes: [usize; 3]| hash_words([hash_words(pair_and_bytes.map(|it| it as u64))]);
    (0..ranks).fold(0, |sum: u64, peer| {
        let (sent, received) = (call.input.block(peer).1, call.output.block(peer).1);
        sum.wrapping_add(hash([rank, peer, sent])).wrapping_sub(hash([peer, rank, received]))
    })
}

#[test]
fn outlines_are_as_recorded() {
    test_golden::postcard::<Outline>("outline");
}

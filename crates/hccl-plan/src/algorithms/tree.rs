//! Rooted collectives on a binomial tree.
//!
//! The tree comes from halving the range of ranks: whoever heads a range hands the half that it is
//! not in to that half's first rank. So a subtree's blocks are adjacent, whatever the root.

use std::ops::Range;

use super::{Seat, shares};
use crate::round::Transfers;
use crate::schedule::Buffer::{self, Input, Output};
use crate::schedule::Round;

/// One rank's place in the tree.
struct Node {
    parent: Option<usize>,
    /// The ranks below this one. Unused at the root, where they are not adjacent.
    descendants: Range<usize>,
    /// The children's subtrees, largest first. Each is headed by its first rank.
    branches: Vec<Range<usize>>,
}

impl Node {
    fn new(me: Seat, root: usize) -> Self {
        let mut node = Self { parent: None, descendants: 0..0, branches: Vec::new() };
        let (mut head, mut range) = (root, 0..me.ranks);
        while range.len() > 1 {
            let middle = range.start.midpoint(range.end);
            let (low, high) = (range.start..middle, middle..range.end);
            let (kept, given) = if head < middle { (low, high) } else { (high, low) };
            if given.start == me.rank {
                node.parent = Some(head);
                node.descendants = me.rank + 1..given.end;
            } else if head == me.rank {
                node.branches.push(given.clone());
            }
            (head, range) =
                if kept.contains(&me.rank) { (head, kept) } else { (given.start, given) };
        }
        node
    }

    fn children(&self) -> impl DoubleEndedIterator<Item = usize> {
        self.branches.iter().map(|branch| branch.start)
    }
}

pub(super) fn broadcast(me: Seat, root: usize) -> [Round; 2] {
    let (node, data) = (Node::new(me, root), Output.block(0));
    [
        Round::new().recv_each(node.parent.map(|parent| (parent, data))),
        Round::new().send_each(node.children().map(|child| (child, data))),
    ]
}

pub(super) fn reduce(me: Seat, root: usize) -> Vec<Round> {
    let node = Node::new(me, root);
    let pass_up = |data| Round::new().send_each(node.parent.map(|parent| (parent, data)));
    if node.branches.is_empty() {
        return vec![pass_up(Input.block(0))];
    }
    let subtotal = me.collects_in(root).block(0);
    let operands = shares(me, Input.block(0), [me.rank].into_iter().chain(node.children().rev()));
    vec![Round::new().fold(subtotal, operands, me.rank == root), pass_up(subtotal)]
}

/// Blocks start in the root's `from`, and rest in `relay` on their way down.
pub(super) fn scatter(me: Seat, root: usize, from: Buffer, relay: Buffer) -> Vec<Round> {
    let Node { parent, descendants, branches } = Node::new(me, root);
    let hand_down = |from: Buffer| {
        Round::new().send_each(branches.into_iter().map(|ranks| (ranks.start, from.blocks(ranks))))
    };
    let Some(parent) = parent else {
        return vec![hand_down(from).keep(from.block(root))];
    };
    let take = Round::new().recv(parent, Output.block(me.rank));
    vec![take.recv(parent, relay.blocks(descendants)), hand_down(relay)]
}

/// Each rank's own block starts in `from`.
pub(super) fn gather(me: Seat, root: usize, from: Buffer) -> Vec<Round> {
    let Node { parent, descendants, branches } = Node::new(me, root);
    let (own, relay) = (from.block(me.rank), me.collects_in(root));
    let arrivals = branches.into_iter().rev().map(|ranks| (ranks.start, relay.blocks(ranks)));
    let Some(parent) = parent else {
        return vec![Round::new().keep(own).recv_each(arrivals)];
    };
    let pass_up = Round::new().send(parent, own).send(parent, relay.blocks(descendants));
    vec![Round::new().recv_each(arrivals), pass_up]
}

/// A scatter, then an `all_gather` in which the root only gives: its buffer is its input.
pub(super) fn split_broadcast(
    me: Seat,
    root: usize,
    all_gather: impl IntoIterator<Item = Round>,
) -> impl Iterator<Item = Round> {
    let shared = all_gather.into_iter().map(move |mut round| {
        Transfers::edit(&mut round, |Transfers { sends, folds }| {
            sends.retain(|send| send.to != root);
            folds.retain(|_| me.rank != root);
        });
        round
    });
    scatter(me, root, Output, Output).into_iter().chain(shared)
}

/// Up to the first rank, and down again.
pub(super) fn all_reduce(me: Seat) -> impl Iterator<Item = Round> {
    reduce(me, 0).into_iter().chain(broadcast(me, 0))
}

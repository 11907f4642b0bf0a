//! Nonuniform hierarchical ring: the trees of [`nb`], of which small data uses only one.
//!
//! NHR is also known for renumbering blocks so that a step's are adjacent. That would change no
//! message here, where each piece of a block is one wherever it lies.

use super::{Cut, Seat, nb, tree, whole};
use crate::schedule::{Collective, Schedule};

pub(super) fn schedule(collective: Collective, cut: Cut, me: Seat) -> Schedule {
    match (collective, cut) {
        (Collective::AllReduce, Cut::Whole) => whole(tree::all_reduce(me)),
        _ => nb::schedule(collective, cut, me),
    }
}

//! Finds what a node must follow from the memory that it uses.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::base::Access;

/// Each entry is for the addresses from its key up to the next.
#[derive(Default)]
pub(super) struct Hazards(BTreeMap<usize, Users>);

/// The last node that wrote some memory, and those that have read it since.
#[derive(Clone, Default)]
struct Users {
    writer: Option<usize>,
    readers: Vec<usize>,
}

impl Hazards {
    /// Notes that `node` uses `addresses`, and adds the nodes in its way to `after`.
    pub fn note(
        &mut self,
        node: usize,
        (addresses, access): (Range<usize>, Access),
        after: &mut Vec<usize>,
    ) {
        if addresses.is_empty() {
            return;
        }
        self.split_at(addresses.start);
        self.split_at(addresses.end);
        for (_, users) in self.0.range_mut(addresses) {
            after.extend(users.writer);
            match access {
                Access::Read => users.readers.push(node),
                Access::Write => {
                    after.append(&mut users.readers);
                    users.writer = Some(node);
                }
            }
        }
        after.retain(|&earlier| earlier != node);
    }

    fn split_at(&mut self, address: usize) {
        let users = self.0.range(..=address).next_back().map(|(_, users)| users.clone());
        self.0.insert(address, users.unwrap_or_default());
    }
}

#[cfg(test)]
mod tests {
    use super::Access::{Read, Write};
    use super::*;

    #[test]
    fn only_overlaps_with_a_write_order_nodes() {
        let mut hazards = Hazards::default();
        let cases: [(_, &[usize]); 8] = [
            ((10..20, Write), &[]),
            ((20..30, Write), &[]),
            ((0..11, Read), &[0]),
            ((5..10, Read), &[]),
            ((15..15, Write), &[]),
            ((9..10, Write), &[2, 3]),
            ((19..21, Write), &[0, 1]),
            ((20..40, Read), &[1, 6]),
        ];
        for (node, (usage, expected)) in cases.into_iter().enumerate() {
            let mut after = Vec::new();
            hazards.note(node, usage, &mut after);
            after.sort_unstable();
            assert_eq!(after, expected, "node {node}");
        }
    }
}

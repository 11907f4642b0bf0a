//! Sorting numbered things of which some must come before others.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::base::Result;

pub(super) struct Dag {
    /// For each, those that must come right after it.
    pub followers: Vec<Vec<usize>>,
    /// For each, how many it follows.
    pub leaders: Vec<usize>,
}

impl Dag {
    /// An edge goes from the earlier to the later.
    pub fn new(len: usize, edges: impl Iterator<Item = (usize, usize)>) -> Self {
        let (mut followers, mut leaders) = (vec![Vec::new(); len], vec![0; len]);
        edges.for_each(|(earlier, later)| followers[earlier].push(later));
        for list in &mut followers {
            list.sort_unstable();
            list.dedup();
            list.iter().for_each(|&later| leaders[later] += 1);
        }
        Self { followers, leaders }
    }

    /// An order that keeps every edge, and otherwise puts a lower `priority` first. If there is
    /// none, the error is a cycle, in which each comes before the next.
    pub fn sort(&self, priority: impl Fn(usize) -> usize) -> Result<Vec<usize>, Vec<usize>> {
        let (mut waiting, mut order) = (self.leaders.clone(), Vec::new());
        let ranked = |index| Reverse((priority(index), index));
        let mut ready: BinaryHeap<_> =
            (0..waiting.len()).filter(|&index| waiting[index] == 0).map(ranked).collect();
        while let Some(Reverse((_, next))) = ready.pop() {
            order.push(next);
            for &follower in &self.followers[next] {
                waiting[follower] -= 1;
                ready.extend((waiting[follower] == 0).then(|| ranked(follower)));
            }
        }
        waiting
            .iter()
            .position(|&left| left > 0)
            .map_or(Ok(order), |stuck| Err(self.cycle_before(stuck, &waiting)))
    }

    /// Each that is still `waiting` follows another that is, so going back must close a loop.
    fn cycle_before(&self, mut stuck: usize, waiting: &[usize]) -> Vec<usize> {
        let mut leader = vec![0; waiting.len()];
        for earlier in (0..waiting.len()).filter(|&index| waiting[index] > 0) {
            self.followers[earlier].iter().for_each(|&later| leader[later] = earlier);
        }
        let (mut seen_at, mut path) = (vec![None; waiting.len()], Vec::new());
        loop {
            if let Some(start) = seen_at[stuck].replace(path.len()) {
                return path.drain(start..).rev().collect();
            }
            path.push(stuck);
            stuck = leader[stuck];
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Dag;

    #[test]
    fn edges_come_before_priorities() {
        let dag = Dag::new(4, [(0, 3), (0, 3), (1, 0)].into_iter());
        assert_eq!(dag.sort(|index| 9 - index), Ok(vec![2, 1, 0, 3]));
    }

    #[test]
    fn a_cycle_is_given_without_what_only_follows_it() {
        let dag = Dag::new(5, [(4, 1), (1, 2), (2, 3), (3, 1), (3, 0)].into_iter());
        assert_eq!(dag.sort(|_| 0), Err(vec![1, 2, 3]));
    }
}

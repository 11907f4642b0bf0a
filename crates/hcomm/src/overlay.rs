//! The control overlay: the few links that every rank opens at start-up, to spread bad news
//! and to gather the ranks' states.

use std::iter::successors;

/// A binary tree keeps paths short, and a ring keeps the ranks connected whichever one dies.
pub fn neighbours(rank: usize, ranks: usize) -> impl Iterator<Item = usize> {
    let ring = [(rank + 1) % ranks, (rank + ranks - 1) % ranks];
    let tree = [rank.saturating_sub(1) / 2, 2 * rank + 1, 2 * rank + 2];
    ring.into_iter().chain(tree).filter(move |&other| other != rank && other < ranks)
}

/// The overlay's tree of this many ranks, walked depth first. A rank's *place* is its number in
/// that walk, so a subtree is a range of places.
#[derive(Clone, Copy)]
pub struct Preorder(pub usize);

impl Preorder {
    /// How many ranks the subtree of `rank` has.
    pub fn size(self, rank: usize) -> usize {
        let levels =
            successors(Some((rank, 1)), |&(first, width)| Some((2 * first + 1, 2 * width)));
        let levels = levels.take_while(|&(first, _)| first < self.0);
        levels.map(|(first, width): (_, usize)| width.min(self.0 - first)).sum()
    }

    /// The rank at a `place` in the tree.
    pub fn rank_at(self, mut place: usize) -> usize {
        let mut rank = 0;
        while place > 0 {
            let left = 2 * rank + 1;
            (rank, place) = match (place - 1).checked_sub(self.size(left)) {
                Some(within_right) => (left + 1, within_right),
                None => (left, place - 1),
            };
        }
        rank
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn places_follow_a_depth_first_walk() {
        for ranks in 1..70 {
            let (tree, mut stack, mut place) = (Preorder(ranks), vec![0], 0);
            while let Some(rank) = stack.pop() {
                assert_eq!(tree.rank_at(place), rank);
                let children = [2 * rank + 2, 2 * rank + 1];
                assert_eq!(tree.size(rank), 1 + tree.size(children[0]) + tree.size(children[1]));
                stack.extend(children.into_iter().filter(|&child| child < ranks));
                place += 1;
            }
            assert_eq!((place, tree.size(0)), (ranks, ranks));
        }
    }

    #[test]
    fn news_reaches_every_survivor_of_any_one_death() {
        for ranks in 2..70 {
            for dead in 0..ranks {
                let mut reached = vec![false; ranks];
                reached[dead] = true;
                let mut frontier = vec![(dead + 1) % ranks];
                while let Some(rank) = frontier.pop() {
                    if !std::mem::replace(&mut reached[rank], true) {
                        frontier.extend(neighbours(rank, ranks));
                    }
                }
                assert!(reached.iter().all(|&heard| heard), "{ranks} ranks without {dead}");
            }
        }
    }
}

//! The control overlay: the few links that every rank opens at start-up, to spread bad news.

/// A binary tree keeps paths short, and a ring keeps the ranks connected whichever one dies.
pub fn neighbours(rank: usize, ranks: usize) -> impl Iterator<Item = usize> {
    let ring = [(rank + 1) % ranks, (rank + ranks - 1) % ranks];
    let tree = [rank.saturating_sub(1) / 2, 2 * rank + 1, 2 * rank + 2];
    ring.into_iter().chain(tree).filter(move |&other| other != rank && other < ranks)
}

#[cfg(test)]
mod tests {
    use super::*;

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

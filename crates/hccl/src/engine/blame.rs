//! Chains of waits, and the rank at their end.

use std::fmt::Write;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::group::Group;
use crate::error::{Error, ErrorKind};

/// Longer chains lose their middle, so that they fit a letter.
const LONGEST_CHAIN: usize = 64;

/// Why an endpoint is not getting on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Blame {
    /// Endpoints and their calls. Each waits for the next, and the last for `culprit`.
    chain: Vec<(usize, String)>,
    culprit: usize,
    cause: Cause,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Cause {
    /// It answers, and waits for nobody.
    Late {
        last_call: Option<String>,
    },
    /// It answers, but has no such communicator.
    Absent,
    Silent,
    /// It is earlier in the chain.
    Cycle,
}

impl Blame {
    pub fn on(culprit: usize, cause: Cause) -> Self {
        Self { chain: Vec::new(), culprit, cause }
    }

    /// The blame for `waiter`, whose `call` waits for the start of this chain.
    pub fn passed_on_by(mut self, waiter: usize, call: String) -> Self {
        let returns = self.chain.iter().position(|&(rank, _)| rank == waiter);
        if let Some(length) = returns.or((self.culprit == waiter).then_some(self.chain.len())) {
            self.chain.truncate(length);
            (self.culprit, self.cause) = (waiter, Cause::Cycle);
        }
        self.chain.insert(0, (waiter, call));
        if self.chain.len() > LONGEST_CHAIN {
            self.chain.remove(LONGEST_CHAIN / 2);
        }
        self
    }

    pub fn into_timeout(self, group: &Group, timeout: Duration) -> Error {
        let mut message = format!("nothing has moved for {timeout:?}: ");
        for (index, (rank, call)) in self.chain.iter().enumerate() {
            let which = if index == 0 { "" } else { ", which" };
            let _ = write!(message, "{}{which} waits in {call} for ", group.name(*rank));
        }
        message += &group.name(self.culprit);
        let mut culprits = vec![self.culprit];
        message += &match self.cause {
            Cause::Late { last_call } => format!(
                ", which is alive but late (its last call was {}); \
                 see what holds it up, or raise HCCL_EXEC_TIMEOUT",
                last_call.as_deref().unwrap_or("none")
            ),
            Cause::Absent => ", which is alive but has not made this communicator; \
                 check that all its members list the same ranks in the same order"
                .to_owned(),
            Cause::Silent => ", which is unresponsive; check whether it is stopped".to_owned(),
            Cause::Cycle => {
                let ranks = self.chain.iter().map(|&(rank, _)| rank);
                culprits.extend(ranks.skip_while(|&rank| rank != self.culprit));
                "; reorder the calls to break this cycle".to_owned()
            }
        };
        let culprits = culprits.into_iter().filter_map(|endpoint| group.rank_of(endpoint));
        Error::new(ErrorKind::Timeout, message).blaming(culprits)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn through(ranks: impl IntoIterator<Item = usize>, end: Blame) -> Blame {
        ranks.into_iter().fold(end, |blame, rank| blame.passed_on_by(rank, String::new()))
    }

    #[test]
    fn a_chain_that_returns_to_its_start_is_a_cycle_and_stops_growing() {
        let once = through([2, 1, 0], Blame::on(0, Cause::Silent));
        assert_eq!((once.culprit, &once.cause, once.chain.len()), (0, &Cause::Cycle, 3));
        assert_eq!(through([2, 1, 0], once.clone()), once);
    }

    #[test]
    fn a_long_chain_keeps_both_ends() {
        let blame = through((0..500).rev(), Blame::on(500, Cause::Silent));
        assert_eq!(blame.chain.len(), LONGEST_CHAIN);
        assert_eq!(
            (blame.chain[0].0, blame.chain[LONGEST_CHAIN - 1].0, blame.culprit),
            (0, 499, 500)
        );
    }
}

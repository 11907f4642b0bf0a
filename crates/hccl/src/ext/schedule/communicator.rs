//! Communicators that run their users' schedules.

use std::sync::Arc;

use hcomm::wire::hash_words;

use super::Operator;
use crate::api::Communicator;
use crate::base::{Config, Part, Result, Settings};
use crate::sched::Member;

impl Communicator {
    /// A communicator of the same ranks whose calls of `operator`'s collective run its schedule.
    ///
    /// The operator is [verified](Operator::verify) first. All ranks call this, and it does not
    /// wait: if their schedules differ, their first call is a mismatch. The new communicator keeps
    /// this one's operators for other collectives and roots. Otherwise it is a
    /// [`subset`](Self::subset) of all ranks, and its own subsets have no operators.
    pub fn with_operator(&self, operator: &Operator) -> Result<Self> {
        let Member { position, config: inherited, .. } = &*self.member;
        let prove = |settings: Settings| {
            let (claim, proven) =
                ((&*operator.name, operator.collective), operator.proven(position.ranks)?);
            Part::new(claim, proven, position.rank, settings.policy.strict)
        };
        let part = (inherited.settle().and_then(prove))
            .map_err(|error| error.met_by(position.rank, "adding an operator"))?;
        let mut operators = inherited.operators.clone();
        operators.retain(|earlier| earlier.collective != part.collective);
        operators.push(Arc::new(part));

        let digest = hash_words(operators.iter().map(|it| it.digest));
        let title = format!("{:?} (hash {digest:016x})", operator.name);
        let mut config = Config::new().agree_on("the operator", title);
        config.operators = operators;
        self.subset(&Vec::from_iter(0..position.ranks), &config)
    }
}

//! Collectives of your own, written as the built-in algorithms are.
//!
//! A call's data is cut into numbered blocks, and a [`Schedule`] is one rank's [`Round`]s of sends
//! and folds over them. It knows no type, length, address or link. An [`Operator`] gives every rank
//! its schedule, and runs only once it is proven to be the [`Collective`] that it claims to be.
//!
//! ```
//! use hccl::schedule::Buffer::{Input, Output};
//! use hccl::schedule::{Collective, Operator, Round, Schedule, Seat};
//!
//! /// Each block makes one lap, against the direction of the built-in ring.
//! fn backwards(me: Seat) -> Schedule {
//!     let own = Round::new().keep(Input.block(me.rank));
//!     let hops = (1..me.ranks).map(|hop| {
//!         let (leaving, arriving) = (Output.block(me.ahead(hop - 1)), Output.block(me.ahead(hop)));
//!         Round::new().send(me.behind(1), leaving).recv(me.ahead(1), arriving)
//!     });
//!     Schedule::new(me.ranks, [own].into_iter().chain(hops))
//! }
//!
//! let operator = Operator::new("backwards", Collective::AllGather, backwards);
//! (1..=16).try_for_each(|ranks| operator.verify(ranks))?;
//!
//! let world = hccl::Communicator::from_env()?.with_operator(&operator)?;
//! let mut all = vec![0; world.size()];
//! world.all_gather((&[world.rank() as u32], &mut all))?;
//! assert!(all.into_iter().eq(0..world.size() as u32));
//! # Ok::<(), hccl::Error>(())
//! ```
//!
//! [`Forecast::of_operator`](crate::plan::Forecast::of_operator) simulates and draws one.

mod communicator;

use std::fmt;

pub use hccl_plan::{Buffer, Collective, Operand, Round, Schedule, Seat, Span, shares};
use hccl_plan::{Counterexample, Ensemble, Fault, Progress, Proof, prove};

use crate::base::{Error, ErrorKind, Result};

const MAX_NAME_BYTES: usize = 64;
/// The most that a proof has room for.
const MAX_PROVEN_RANKS: usize = 1024;

type OfSeat<T> = Box<dyn Fn(Seat) -> T + Send + Sync>;

/// A way to do one collective, for any number of ranks.
///
/// Its functions need not be pure. Each use calls them once for each rank, and what is proven is
/// what then runs.
#[derive(derive_more::Debug)]
#[debug("Operator {{ name: {name:?}, collective: {collective:?}, .. }}")]
pub struct Operator {
    pub(crate) name: String,
    pub(crate) collective: Collective,
    sources_of: Option<OfSeat<Vec<usize>>>,
    schedule_of: OfSeat<Schedule>,
}

impl Operator {
    /// Claims that ranks that each run `schedule_of` their seat do `collective`, in its even and
    /// uneven forms. Errors, logs and drawings show the `name`, a line of at most 64 bytes.
    pub fn new(
        name: impl Into<String>,
        collective: Collective,
        schedule_of: impl Fn(Seat) -> Schedule + Send + Sync + 'static,
    ) -> Self {
        Self { name: name.into(), collective, sources_of: None, schedule_of: Box::new(schedule_of) }
    }

    /// Claims an [`all_to_all_v`](crate::Communicator::all_to_all_v) in which each rank receives
    /// only from the `sources_of` its seat. A call with data for any other pair is refused.
    pub fn among_neighbours(
        name: impl Into<String>,
        sources_of: impl Fn(Seat) -> Vec<usize> + Send + Sync + 'static,
        schedule_of: impl Fn(Seat) -> Schedule + Send + Sync + 'static,
    ) -> Self {
        let sources_of = Some(Box::new(sources_of) as OfSeat<_>);
        Self { sources_of, ..Self::new(name, Collective::AllToAll, schedule_of) }
    }

    /// Proves the claim for this many ranks, at most 1,024, or else gives a counterexample. No rank
    /// need exist.
    ///
    /// A proof shows that every input arrives exactly once, with the same bits on all ranks, in
    /// place or not; that only memory that the call has is touched; and that nothing deadlocks.
    pub fn verify(&self, ranks: usize) -> Result<()> {
        self.proven(ranks).map(drop)
    }

    fn proven(&self, ranks: usize) -> Result<(Ensemble, Proof)> {
        if ranks > MAX_PROVEN_RANKS {
            let message = format!(
                "an operator can be proven for {MAX_PROVEN_RANKS} ranks, not {ranks}; \
                 use it on subsets"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let ensemble = self.ensemble(ranks, &mut |_| {})?;
        let proof = prove(&ensemble).map_err(|fault| self.refusal(ranks, fault))?;
        Ok((ensemble, proof))
    }

    /// The only place where the user's functions run.
    pub(crate) fn ensemble(&self, ranks: usize, progress: Progress<'_>) -> Result<Ensemble> {
        let name = &self.name;
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || name.contains(char::is_control) {
            return Err(Error::invalid(format!(
                "an operator's name must be one line of 1 to {MAX_NAME_BYTES} bytes"
            )));
        }
        if let Some(root) = self.collective.root().filter(|&root| root >= ranks) {
            return Err(self.refusal(ranks, Fault::NoSuchRoot { root, ranks }.into()));
        }
        let seat = |rank| Seat { rank, ranks };
        let schedule_of = |rank| (self.schedule_of)(seat(rank));
        let ensemble = Ensemble::from_fn(self.collective, ranks, schedule_of, progress)
            .ok_or_else(|| too_long_to_hold(name, format_args!("{ranks} ranks")))?;
        Ok(match &self.sources_of {
            Some(sources_of) => {
                ensemble.among_neighbours((0..ranks).map(seat).map(sources_of).collect())
            }
            None => ensemble,
        })
    }

    pub(crate) fn refusal(&self, ranks: usize, counterexample: Counterexample) -> Error {
        let Self { name, collective, .. } = self;
        Error::invalid(format!(
            "the operator {name:?} fails as {collective} of {ranks} ranks: {counterexample}"
        ))
    }
}

pub(crate) fn too_long_to_hold(name: impl fmt::Display, ranks: impl fmt::Display) -> Error {
    let message = format!(
        "the schedules of {name} for {ranks} are too long to hold; \
         take fewer ranks, or an algorithm with fewer steps"
    );
    Error::new(ErrorKind::Unsupported, message)
}

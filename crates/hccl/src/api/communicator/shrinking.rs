//! Going on without some ranks.

use hcomm::bootstrap::RankInfo;

use super::Communicator;
use crate::api::grouping::{Kind, admit};
use crate::base::{Error, Result};
use crate::call::Position;
use crate::sched::Member;

impl Communicator {
    /// The ranks that are known to have exited, to be unresponsive or to have missed a
    /// [`shrink`](Self::shrink), in ascending order. A rank that is only late is not lost.
    pub fn lost_ranks(&self) -> Vec<usize> {
        self.member.with_state(|state, group| Ok(state.lost_ranks(group))).unwrap_or_default()
    }

    /// A working communicator of all ranks but the `excluded`, in their order and with the same
    /// config, even if this one has failed.
    ///
    /// It waits until they have all called it with the same list, for at most the
    /// [connect timeout](crate::Config::connect_timeout). Otherwise the error's
    /// [`ranks`](Error::ranks) are those to exclude as well, which count as lost from then on. A
    /// rank that has once been excluded stays so. An [`abort`](Self::abort) ends the wait, and loses
    /// no rank.
    ///
    /// Only one side of a cut network may go on. Ranks that are known to have exited do not count.
    /// Of the rest, more than half must stay, or exactly half with the lowest rank. Otherwise it
    /// fails as [`Aborted`](crate::ErrorKind::Aborted) after two seconds, and the caller counts as
    /// lost. After a [`grow`](Self::grow), a tie goes to the lowest of those that have been members
    /// the longest.
    ///
    /// ```
    /// use hccl::ErrorKind::{Mismatch, PeerLost, Timeout};
    /// use hccl::{Communicator, Result};
    ///
    /// fn recover(failed: &Communicator) -> Result<Communicator> {
    ///     loop {
    ///         match failed.shrink(&failed.lost_ranks()) {
    ///             Err(error) if matches!(error.kind(), PeerLost | Timeout | Mismatch) => {}
    ///             outcome => return outcome,
    ///         }
    ///     }
    /// }
    /// # let world = Communicator::from_env()?;
    /// # world.abort();
    /// # recover(&world)?.barrier()?;
    /// # Ok::<(), hccl::Error>(())
    /// ```
    pub fn shrink(&self, excluded: &[usize]) -> Result<Self> {
        let Member { position, config, .. } = &*self.member;
        let make = || {
            self.member.check_maker()?;
            let mut listed = vec![false; position.ranks];
            for &rank in excluded {
                position.check("an excluded rank", rank)?;
                listed[rank] = true;
            }
            let elastic = self.member.elastic();
            if listed[position.rank] {
                elastic.close_list();
                return Err(Error::invalid(
                    "the caller is excluded, so the others go on without it",
                ));
            }
            admit(Kind::Management, true)?;
            let kept = |ranks: &[bool]| ranks.iter().filter(|&&is_excluded| !is_excluded).count();
            let position = Position { rank: kept(&listed[..position.rank]), ranks: kept(&listed) };
            let group = self.member.shrink(&listed).inspect_err(|_| {
                if self.lost_ranks().contains(&self.rank()) {
                    elastic.close_list();
                }
            })?;
            let member = self.member.sibling(group, position, config.clone());
            let survivors = elastic.ranks.iter().zip(&listed).filter(|it| !it.1);
            let survivors = survivors.map(|(&it, _)| RankInfo { is_new: false, ..it });
            member.succeed(elastic.successor(survivors.collect()));
            Ok(Self::of(member))
        };
        make().map_err(|error: Error| error.met_by(position.rank, "shrinking"))
    }
}

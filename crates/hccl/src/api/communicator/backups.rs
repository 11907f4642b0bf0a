//! Moving ranks to their spare NICs.

use super::Communicator;
use crate::base::{Error, Result};

impl Communicator {
    /// Moves the TCP traffic of each listed rank off its main address (`true`), or back (`false`).
    /// This is HCCL's `HcclCommWorkingDevNicSet`.
    ///
    /// A rank moves to its table's `backup_device_ip`, or without one to its other addresses. The
    /// paths that it leaves still take over if those fail. A rank with one address stays, which is
    /// no error.
    ///
    /// It does not wait, and moves only what this rank sends from now on, so call it alike on all
    /// ranks. That holds for every communicator that shares these links.
    ///
    /// ```
    /// # let world = hccl::Communicator::from_env()?;
    /// world.use_backup(&[(0, true)])?;
    /// world.barrier()?;
    /// # Ok::<(), hccl::Error>(())
    /// ```
    pub fn use_backup(&self, moves: &[(usize, bool)]) -> Result<()> {
        let moved = self.member.with_state(|state, group| {
            let check = |&(rank, _): &_| self.member.position.check("a rank to move", rank);
            moves.iter().try_for_each(check).map(|()| state.use_backup(group, moves))
        });
        moved.map_err(|error: Error| error.met_by(self.rank(), "switching NICs"))
    }
}

//! Files that list a job's ranks.

use std::path::Path;

use hcomm::bootstrap::Table;

use crate::base::{Error, Result};

/// One of HCCL's rank tables: version 1.0, 1.2 or 2.0, or the `group_list` form.
///
/// Ranks that hold equal tables find one another with nothing else in common.
///
/// ```no_run
/// use hccl::{Communicator, Config, RankTable};
///
/// # let rank = 0;
/// let table = RankTable::read("ranks.json")?;
/// let world = Communicator::from_rank_table(&table, rank, &Config::new())?;
/// assert_eq!(world.size(), table.ranks());
/// # Ok::<(), hccl::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct RankTable(pub(crate) Table);

impl RankTable {
    /// Reads and checks a table. One of version 2.0 in which no ranks are found is
    /// [`Unsupported`](crate::ErrorKind::Unsupported).
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        Table::read(path.as_ref()).map(Self).map_err(|refusal| Error::from_hcomm(refusal.into()))
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.0.ranks()
    }

    /// The `device_id` of `rank`, if the table has that rank.
    pub fn device(&self, rank: usize) -> Option<u32> {
        self.0.device(rank)
    }
}

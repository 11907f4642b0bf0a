//! The operations that can be tested.

/// The aliases are the tester's program names, less `_test`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Operator {
    #[value(alias = "all_reduce")]
    AllReduce,
    #[value(alias = "all_gather")]
    AllGather,
    #[value(alias = "all_gatherv")]
    AllGatherV,
    #[value(alias = "reduce_scatter")]
    ReduceScatter,
    #[value(alias = "reduce_scatterv")]
    ReduceScatterV,
    Broadcast,
    Reduce,
    Scatter,
    Gather,
    #[value(alias = "alltoall")]
    AllToAll,
    #[value(alias = "alltoallv")]
    AllToAllV,
    #[value(alias = "alltoallvc")]
    AllToAllVc,
    SendRecv,
}

use Operator::*;

impl Operator {
    pub fn reduces(self) -> bool {
        matches!(self, AllReduce | Reduce | ReduceScatter | ReduceScatterV)
    }

    pub fn has_block_per_rank(self) -> bool {
        !matches!(self, AllReduce | Reduce | Broadcast | SendRecv)
    }

    /// Bus bandwidth over algorithm bandwidth, as NCCL's tests define it.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let share_of_others = (ranks - 1) as f64 / ranks as f64;
        match self {
            AllReduce => 2.0 * share_of_others,
            _ if self.has_block_per_rank() => share_of_others,
            _ => 1.0,
        }
    }
}

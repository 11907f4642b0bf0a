//! The operations in which every rank takes part.

use hccl_plan::Collective;
use smallvec::SmallVec;

use super::Communicator;
use crate::api::data::{Data, DataMut, Operands, Target};
use crate::api::grouping::{admit_collective, is_in_group};
use crate::api::stream::Stream;
use crate::base::{Error, Memory, Result};
use crate::call::{Arguments, Blocks, Form, Op, Pattern, Request};
use crate::{DataType, Reduction};

impl Communicator {
    /// Gives every rank the reduction of all ranks' inputs, element by element.
    #[inline]
    pub fn all_reduce<'a>(&self, data: impl DataMut<'a>, reduction: Reduction) -> Result<()> {
        self.even(Op::AllReduce, Collective::AllReduce, Some(reduction), data.operands())
    }

    /// Copies `root`'s buffer into everyone else's.
    ///
    /// ```
    /// # let world = hccl::Communicator::from_env()?;
    /// let mut seed = [if world.rank() == 0 { 42_u64 } else { 0 }];
    /// world.broadcast(&mut seed, 0)?;
    /// assert_eq!(seed, [42]);
    /// # Ok::<(), hccl::Error>(())
    /// ```
    #[inline]
    pub fn broadcast<'a>(&self, data: impl Data<'a>, root: usize) -> Result<()> {
        self.even(Op::Broadcast, Collective::Broadcast { root }, None, data.operands())
    }

    /// Gives `root` the reduction of all ranks' inputs. Nothing is written on the others.
    #[inline]
    pub fn reduce<'a>(&self, data: impl Data<'a>, reduction: Reduction, root: usize) -> Result<()> {
        self.even(Op::Reduce, Collective::Reduce { root }, Some(reduction), data.operands())
    }

    /// Gives every rank all ranks' inputs, in rank order.
    #[inline]
    pub fn all_gather<'a>(&self, data: impl DataMut<'a>) -> Result<()> {
        self.even(Op::AllGather, Collective::AllGather, None, data.operands())
    }

    /// As [`all_gather`](Self::all_gather), for inputs of different lengths. All ranks give the
    /// same counts, but each its own displacements.
    ///
    /// ```
    /// # let world = hccl::Communicator::from_env()?;
    /// let counts: Vec<usize> = (1..=world.size()).collect();
    /// let mine = vec![7_i32; counts[world.rank()]];
    /// let mut all = vec![0; counts.iter().sum()];
    /// world.all_gather_v((&mine, &mut all), hccl::Blocks::packed(&counts))?;
    /// assert!(all.iter().all(|&value| value == 7));
    /// # Ok::<(), hccl::Error>(())
    /// ```
    pub fn all_gather_v<'a>(&self, data: impl DataMut<'a>, output: Blocks<'a>) -> Result<()> {
        self.run(Op::AllGatherV, Collective::AllGather, None, data.operands(), |it| {
            it.uneven(output)
        })
    }

    /// Cuts every input into a block for each rank, and gives rank `r` the reduction of block `r`.
    #[inline]
    pub fn reduce_scatter<'a>(&self, data: impl DataMut<'a>, reduction: Reduction) -> Result<()> {
        self.even(Op::ReduceScatter, Collective::ReduceScatter, Some(reduction), data.operands())
    }

    /// As [`reduce_scatter`](Self::reduce_scatter), for blocks of different lengths. All ranks
    /// give the same counts, but each its own displacements.
    pub fn reduce_scatter_v<'a>(
        &self,
        data: impl DataMut<'a>,
        input: Blocks<'a>,
        reduction: Reduction,
    ) -> Result<()> {
        let (op, collective) = (Op::ReduceScatterV, Collective::ReduceScatter);
        self.run(op, collective, Some(reduction), data.operands(), |call| call.uneven(input))
    }

    /// Gives rank `r` block `r` of `root`'s input. The other ranks' inputs are ignored.
    #[inline]
    pub fn scatter<'a>(&self, data: impl DataMut<'a>, root: usize) -> Result<()> {
        self.even(Op::Scatter, Collective::Scatter { root }, None, data.operands())
    }

    /// Gives `root` all ranks' inputs, in rank order. Nothing is written on the others.
    #[inline]
    pub fn gather<'a>(&self, data: impl Data<'a>, root: usize) -> Result<()> {
        self.even(Op::Gather, Collective::Gather { root }, None, data.operands())
    }

    /// Sends block `j` of rank `i`'s input to block `i` of rank `j`'s output.
    #[inline]
    pub fn all_to_all<'a>(&self, data: impl DataMut<'a>) -> Result<()> {
        self.even(Op::AlltoAll, Collective::AllToAll, None, data.operands())
    }

    /// As [`all_to_all`](Self::all_to_all), for blocks of different lengths. Each pair of ranks
    /// must agree on the bytes that pass between them. In place, both layouts are the same.
    pub fn all_to_all_v<'a>(
        &self,
        data: impl DataMut<'a>,
        input: Blocks<'a>,
        output: Blocks<'a>,
    ) -> Result<()> {
        self.run(Op::AlltoAllV, Collective::AllToAll, None, data.operands(), |call| {
            let request = call.pairwise((input, output), None)?;
            let mut operators = self.member.config.operators.iter();
            operators.try_for_each(|part| part.check_neighbours(input.counts, output.counts))?;
            Ok(request)
        })
    }

    /// As [`all_to_all_v`](Self::all_to_all_v) with packed blocks, where rank `i` sends rank `j`
    /// `matrix[i * size + j]` elements. All ranks give the same matrix, which in place is symmetric.
    pub fn all_to_all_vc<'a>(&self, data: impl DataMut<'a>, matrix: &[usize]) -> Result<()> {
        let (rank, size, len) = (self.rank(), self.size(), matrix.len());
        if len != size * size {
            let message =
                format!("the count matrix has {len} entries; it must have {size} x {size}");
            return Err(Error::invalid(message).met_by(rank, Op::AlltoAllVC));
        }
        let column: SmallVec<[_; 64]> = matrix.iter().skip(rank).step_by(size).copied().collect();
        let blocks = (Blocks::packed(&matrix[rank * size..][..size]), Blocks::packed(&column));
        self.run(Op::AlltoAllVC, Collective::AllToAll, None, data.operands(), |call| {
            call.pairwise(blocks, Some(matrix))
        })
    }

    /// Waits until every rank has got here.
    pub fn barrier(&self) -> Result<()> {
        self.barrier_in(None)
    }

    /// Holds up `stream`, but not the caller, until every rank has got here.
    pub fn barrier_on(&self, stream: &Stream) -> Result<()> {
        self.barrier_in(Some(stream.target()))
    }

    /// A gather or a scatter in which the root has its blocks at these places. All ranks make this
    /// form of the call, with the same counts.
    pub(crate) fn rooted_v<'a>(
        &self,
        (op, collective): (Op, Collective),
        data: Operands<'a>,
        blocks: Blocks<'a>,
    ) -> Result<()> {
        self.run(op, collective, None, data, |call| {
            call.position.check("root", collective.root().unwrap_or(0))?;
            call.uneven(blocks)
        })
    }

    pub(crate) fn barrier_in(&self, target: Option<Target<'_>>) -> Result<()> {
        let nothing =
            Operands::new(DataType::U8, (Memory::NONE, Memory::NONE), Form::Separate, target);
        self.even(Op::Barrier, Collective::Barrier, None, nothing)
    }

    /// Inlined, so that the checks are compiled for the one collective and form of data.
    #[inline(always)]
    fn even(
        &self,
        op: Op,
        collective: Collective,
        reduction: Option<Reduction>,
        operands: Operands<'_>,
    ) -> Result<()> {
        self.run(
            op,
            collective,
            reduction,
            operands,
            #[inline(always)]
            |call| call.even(),
        )
    }

    #[inline(always)]
    fn run<'a>(
        &self,
        op: Op,
        collective: Collective,
        reduction: Option<Reduction>,
        Operands { buffers, target, .. }: Operands<'a>,
        check: impl FnOnce(&Arguments<'a>) -> Result<Request<'a>>,
    ) -> Result<()> {
        let (position, pattern) = (self.member.position, Pattern::Collective(collective));
        let request =
            check(&Arguments { position, lane: self.lane, op, pattern, reduction, buffers });
        let request = &request.map_err(|error| error.met_by(self.rank(), op))?;
        if is_in_group() {
            admit_collective(target).map_err(|error| error.met_by(self.rank(), op))?;
        }
        self.submit_one(target, request)
    }
}

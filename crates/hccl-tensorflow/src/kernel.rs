//! What each op reads from its node, and does when it runs.

use std::sync::Arc;

use hccl::{Communicator, Reduction, Stream};

use crate::call::Call;
use crate::error::{Error, Result};
use crate::framework::{Attributes, Kernel, Run, Start};
use crate::fusion::Fusion;
use crate::matching::Matching;
use crate::{groups, outbox};

/// What is particular to one kind of [`Node`].
pub trait Operator: Send + Sync + Sized {
    fn new(attributes: &Attributes) -> Result<Self>;

    /// The calls of one run, made for `group`'s rank and size.
    fn calls(&self, run: &Run, group: &Communicator) -> Result<Vec<Call>>;
}

/// An op that is done when its calls are. No thread waits for them but the one dispatcher's.
pub struct Node<O> {
    operator: O,
    group: String,
    matching: Matching,
    #[expect(dead_code, reason = "a hint, and each node travels alone")]
    fusion: Fusion,
}

impl<O: Operator> Kernel for Node<O> {
    fn new(attributes: &Attributes) -> Result<Self> {
        Ok(Self {
            operator: O::new(attributes)?,
            group: attributes.text(c"group")?,
            matching: Matching::of(attributes)?,
            fusion: Fusion::of(attributes)?,
        })
    }

    fn prepare(&self, run: &Run) -> Result<Start> {
        let (group, matching) = (groups::find_for_op(&self.group)?, self.matching.clone());
        let lane = group.communicator.lane(matching.lane(run));
        let work = Arc::new((self.operator.calls(run, &lane)?, lane));
        let kept = work.clone();
        let queue = move |stream: &Stream| {
            let (calls, lane) = &*work;
            // SAFETY: they were made for this communicator, and are kept until they are over.
            calls.iter().try_for_each(|call| unsafe { call.queue(lane, stream) })
        };
        Ok(Box::new(move |run| {
            group.dispatcher.start(queue, move |result| {
                // First, so that the next op may reuse the tensors' memory.
                drop(kept);
                run.finish(result.map_err(|error| matching.explain(error.into())));
            });
        }))
    }
}

pub struct AllReduce(Reduction);

impl Operator for AllReduce {
    fn new(attributes: &Attributes) -> Result<Self> {
        reduction(attributes).map(Self)
    }

    fn calls(&self, run: &Run, _: &Communicator) -> Result<Vec<Call>> {
        Ok(vec![Call::all_reduce(run, self.0)?])
    }
}

pub struct Reduce {
    reduction: Reduction,
    root: usize,
}

impl Operator for Reduce {
    fn new(attributes: &Attributes) -> Result<Self> {
        Ok(Self { reduction: reduction(attributes)?, root: attributes.integer(c"root_rank")? })
    }

    fn calls(&self, run: &Run, group: &Communicator) -> Result<Vec<Call>> {
        Ok(vec![Call::reduce(run, group.rank(), self.reduction, self.root)?])
    }
}

pub struct Broadcast {
    root: usize,
}

impl Operator for Broadcast {
    fn new(attributes: &Attributes) -> Result<Self> {
        Ok(Self { root: attributes.integer(c"root_rank")? })
    }

    fn calls(&self, run: &Run, group: &Communicator) -> Result<Vec<Call>> {
        (0..run.inputs())
            .map(|index| Call::broadcast(run, index, group.rank(), self.root))
            .collect()
    }
}

pub struct AllGather {
    ranks: usize,
}

impl Operator for AllGather {
    fn new(attributes: &Attributes) -> Result<Self> {
        Ok(Self { ranks: attributes.integer(c"rank_size")? })
    }

    fn calls(&self, run: &Run, group: &Communicator) -> Result<Vec<Call>> {
        confirm("rank_size", self.ranks, group.size())?;
        Ok(vec![Call::all_gather(run, self.ranks)?])
    }
}

pub struct ReduceScatter {
    reduction: Reduction,
    ranks: usize,
}

impl Operator for ReduceScatter {
    fn new(attributes: &Attributes) -> Result<Self> {
        Ok(Self { reduction: reduction(attributes)?, ranks: attributes.integer(c"rank_size")? })
    }

    fn calls(&self, run: &Run, group: &Communicator) -> Result<Vec<Call>> {
        confirm("rank_size", self.ranks, group.size())?;
        Ok(vec![Call::reduce_scatter(run, self.ranks, self.reduction)?])
    }
}

pub struct AllToAllV;

impl Operator for AllToAllV {
    fn new(_: &Attributes) -> Result<Self> {
        Ok(Self)
    }

    fn calls(&self, run: &Run, group: &Communicator) -> Result<Vec<Call>> {
        Ok(vec![Call::all_to_all_v(run, group.size())?])
    }
}

pub struct AllToAllVC {
    rank: usize,
}

impl Operator for AllToAllVC {
    fn new(attributes: &Attributes) -> Result<Self> {
        Ok(Self { rank: attributes.integer(c"rank")? })
    }

    fn calls(&self, run: &Run, group: &Communicator) -> Result<Vec<Call>> {
        confirm("rank", self.rank, group.rank())?;
        Ok(vec![Call::all_to_all_vc(run, self.rank, group.size())?])
    }
}

pub struct Receive {
    shape: Vec<usize>,
    source: usize,
}

impl Operator for Receive {
    fn new(attributes: &Attributes) -> Result<Self> {
        Ok(Self { shape: attributes.integers(c"shape")?, source: attributes.integer(c"src_rank")? })
    }

    fn calls(&self, run: &Run, _: &Communicator) -> Result<Vec<Call>> {
        Ok(vec![Call::receive(run, &self.shape, self.source)?])
    }
}

/// Not a [`Node`], since it is done before its call is.
pub struct Sender {
    group: String,
    tag: u64,
    destination: usize,
}

impl Kernel for Sender {
    fn new(attributes: &Attributes) -> Result<Self> {
        Ok(Self {
            group: attributes.text(c"group")?,
            tag: attributes.integer(c"sr_tag")?,
            destination: attributes.integer(c"dest_rank")?,
        })
    }

    fn prepare(&self, run: &Run) -> Result<Start> {
        outbox::send(groups::find_for_op(&self.group)?, self.tag, self.destination, &run.input(0)?)
    }
}

pub struct Initialize;

impl Kernel for Initialize {
    fn new(_: &Attributes) -> Result<Self> {
        Ok(Self)
    }

    fn prepare(&self, _: &Run) -> Result<Start> {
        Ok(Box::new(|run| run.finish(groups::initialize())))
    }
}

pub struct ShutDown;

impl Kernel for ShutDown {
    fn new(_: &Attributes) -> Result<Self> {
        Ok(Self)
    }

    fn prepare(&self, _: &Run) -> Result<Start> {
        Ok(Box::new(|run| run.finish(groups::shut_down())))
    }
}

fn reduction(attributes: &Attributes) -> Result<Reduction> {
    match &*attributes.text(c"reduction")? {
        "sum" => Ok(Reduction::Sum),
        "prod" => Ok(Reduction::Product),
        "max" => Ok(Reduction::Max),
        "min" => Ok(Reduction::Min),
        other => Err(Error::invalid(format!("reduction is {other:?}; use sum, prod, max or min"))),
    }
}

/// Checks what a graph was built with, before its group existed.
fn confirm(name: &str, given: usize, actual: usize) -> Result<()> {
    if given == actual {
        return Ok(());
    }
    Err(Error::invalid(format!("{name} is {given}; in this group it must be {actual}")))
}

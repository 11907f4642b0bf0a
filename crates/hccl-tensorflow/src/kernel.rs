//! What each op reads from its node, and does when it runs.

use std::sync::Arc;

use hccl::{Communicator, Reduction, Stream};

use crate::call::Call;
use crate::error::{Error, Result};
use crate::framework::{Attributes, Kernel, Port, Run, Start};
use crate::fusion::MOST_FUSED_BYTES;
use crate::matching::Matching;
use crate::{groups, outbox};

/// What is particular to one kind of [`Node`].
pub trait Operator: Send + Sync {
    fn new(attributes: &Attributes) -> Result<Self>
    where
        Self: Sized;

    /// How many inputs belong to each output.
    fn inputs(&self) -> usize {
        1
    }

    /// The call for one output, made for `group`'s rank and size.
    fn call(&self, port: &Port<'_>, group: &Communicator) -> Result<Call>;
}

/// An op that is done when its calls are. No thread waits for them but the one dispatcher's.
pub struct Node<O> {
    operator: O,
    group: String,
    matching: Matching,
    /// Whether its small calls travel as one.
    fuses: bool,
}

impl<O: Operator> Kernel for Node<O> {
    fn new(attributes: &Attributes) -> Result<Self> {
        Ok(Self {
            operator: O::new(attributes)?,
            group: attributes.text(c"group")?,
            matching: Matching::of(attributes)?,
            fuses: attributes.has(c"fusion") && attributes.integer::<i64>(c"fusion")? != 0,
        })
    }

    fn prepare(&self, run: &Run) -> Result<Start> {
        let (group, matching) = (groups::find_for_op(&self.group)?, self.matching.clone());
        let lane = group.communicator.lane(matching.lane(run));
        let calls = (0..run.outputs()).map(|output| {
            let port = Port { run, first_input: output * self.operator.inputs(), output };
            self.operator.call(&port, &lane)
        });
        let calls = calls.collect::<Result<Vec<_>>>()?;
        let fuses = self.fuses && calls.len() > 1;
        let work = Arc::new((calls, lane));
        let kept = work.clone();
        let queue = move |stream: &Stream| {
            let (calls, lane) = &*work;
            let is_fused = |call: &&Call| fuses && call.shared_bytes() <= MOST_FUSED_BYTES;
            // SAFETY: they were made for this communicator, and are kept until they are over.
            let queue = |call: &Call| unsafe { call.queue(lane, stream) };
            if fuses {
                stream.fuse(|| calls.iter().filter(is_fused).try_for_each(queue))?;
            }
            calls.iter().filter(|call| !is_fused(call)).try_for_each(queue)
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

    fn call(&self, port: &Port<'_>, _: &Communicator) -> Result<Call> {
        Call::all_reduce(port, self.0)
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

    fn call(&self, port: &Port<'_>, group: &Communicator) -> Result<Call> {
        Call::reduce(port, group.rank(), self.reduction, self.root)
    }
}

pub struct Broadcast {
    root: usize,
}

impl Operator for Broadcast {
    fn new(attributes: &Attributes) -> Result<Self> {
        Ok(Self { root: attributes.integer(c"root_rank")? })
    }

    fn call(&self, port: &Port<'_>, group: &Communicator) -> Result<Call> {
        Call::broadcast(port, group.rank(), self.root)
    }
}

pub struct AllGather {
    ranks: usize,
}

impl Operator for AllGather {
    fn new(attributes: &Attributes) -> Result<Self> {
        Ok(Self { ranks: attributes.integer(c"rank_size")? })
    }

    fn call(&self, port: &Port<'_>, group: &Communicator) -> Result<Call> {
        confirm("rank_size", self.ranks, group.size())?;
        Call::all_gather(port, self.ranks)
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

    fn call(&self, port: &Port<'_>, group: &Communicator) -> Result<Call> {
        confirm("rank_size", self.ranks, group.size())?;
        Call::reduce_scatter(port, self.ranks, self.reduction)
    }
}

pub struct AllToAllV;

impl Operator for AllToAllV {
    fn new(_: &Attributes) -> Result<Self> {
        Ok(Self)
    }

    fn call(&self, port: &Port<'_>, group: &Communicator) -> Result<Call> {
        Call::all_to_all_v(port, group.size())
    }
}

pub struct AllToAllVC {
    rank: usize,
}

impl Operator for AllToAllVC {
    fn new(attributes: &Attributes) -> Result<Self> {
        Ok(Self { rank: attributes.integer(c"rank")? })
    }

    fn inputs(&self) -> usize {
        2
    }

    fn call(&self, port: &Port<'_>, group: &Communicator) -> Result<Call> {
        confirm("rank", self.rank, group.rank())?;
        Call::all_to_all_vc(port, self.rank, group.size())
    }
}

/// What several nodes of one kind have been merged into.
pub struct Fused(Box<dyn Operator>);

impl Operator for Fused {
    fn new(attributes: &Attributes) -> Result<Self> {
        Ok(Self(match &*attributes.text(c"kind")? {
            "HcomAllReduce" => Box::new(AllReduce::new(attributes)?),
            "HcomReduce" => Box::new(Reduce::new(attributes)?),
            "HcomBroadcast" => Box::new(Broadcast::new(attributes)?),
            "HcomAllGather" => Box::new(AllGather::new(attributes)?),
            "HcomReduceScatter" => Box::new(ReduceScatter::new(attributes)?),
            "HcomAllToAllVC" => Box::new(AllToAllVC::new(attributes)?),
            other => return Err(Error::invalid(format!("nodes of {other:?} cannot be fused"))),
        }))
    }

    fn inputs(&self) -> usize {
        self.0.inputs()
    }

    fn call(&self, port: &Port<'_>, group: &Communicator) -> Result<Call> {
        // The op's definition cannot tie its outputs' types to its inputs'.
        if port.input(0)?.data_type() != port.run.output_type(port.output)? {
            return Err(Error::invalid("an output's type is not its input's"));
        }
        self.0.call(port, group)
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

    fn call(&self, port: &Port<'_>, _: &Communicator) -> Result<Call> {
        Call::receive(port, &self.shape, self.source)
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

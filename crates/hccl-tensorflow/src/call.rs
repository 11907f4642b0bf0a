//! Calls on tensors. Each is made together with its output, so their sizes always fit.

use hccl::{Blocks, Communicator, Operands, Reduction, Stream};

use crate::error::{Error, Result};
use crate::framework::{Run, Tensor};

/// One call, which holds its tensors. It must live until the call is over.
pub struct Call {
    kind: Kind,
    /// `None` for a call with one buffer.
    input: Option<Tensor>,
    output: Tensor,
}

enum Kind {
    AllReduce(Reduction),
    Reduce(Reduction, usize),
    Broadcast(usize),
    AllGather,
    ReduceScatter(Reduction),
    AllToAllV(Layout, Layout),
    AllToAllVC(Vec<usize>),
    Receive(usize),
}

/// Where each rank's block lies.
struct Layout {
    counts: Vec<usize>,
    displacements: Vec<usize>,
}

impl Call {
    pub fn all_reduce(run: &Run, reduction: Reduction) -> Result<Self> {
        let output = run.output_like_input(0)?;
        Ok(Self { kind: Kind::AllReduce(reduction), input: Some(run.input(0)?), output })
    }

    /// The other ranks get zeroes, which makes a broadcast the gradient.
    pub fn reduce(run: &Run, rank: usize, reduction: Reduction, root: usize) -> Result<Self> {
        let input = run.input(0)?;
        let mut output = run.output(&input.shape())?;
        if rank != root {
            output.clear();
        }
        Ok(Self { kind: Kind::Reduce(reduction, root), input: Some(input), output })
    }

    pub fn broadcast(run: &Run, index: usize, rank: usize, root: usize) -> Result<Self> {
        let output = if rank == root { run.pass_on(index) } else { run.output_like_input(index) };
        Ok(Self { kind: Kind::Broadcast(root), input: None, output: output? })
    }

    pub fn all_gather(run: &Run, ranks: usize) -> Result<Self> {
        let input = run.input(0)?;
        let mut shape = input.shape();
        let rows = first_axis(&mut shape)?;
        *rows = rows.saturating_mul(ranks);
        Ok(Self { kind: Kind::AllGather, input: Some(input), output: run.output(&shape)? })
    }

    pub fn reduce_scatter(run: &Run, ranks: usize, reduction: Reduction) -> Result<Self> {
        let input = run.input(0)?;
        let mut shape = input.shape();
        let rows = first_axis(&mut shape)?;
        if !rows.is_multiple_of(ranks) {
            return Err(Error::invalid(format!(
                "the tensor's first axis has length {rows}; pad it to a multiple of {ranks}"
            )));
        }
        *rows /= ranks;
        let output = run.output(&shape)?;
        Ok(Self { kind: Kind::ReduceScatter(reduction), input: Some(input), output })
    }

    /// The output's gaps are zeroes.
    pub fn all_to_all_v(run: &Run, ranks: usize) -> Result<Self> {
        let (sent, received) =
            (Layout::at(run, 1, "send", ranks)?, Layout::at(run, 3, "recv", ranks)?);
        let input = send_data(run, sent.end())?;
        let mut output = run.output(&[received.end()])?;
        if total(&received.counts) < output.len() {
            output.clear();
        }
        Ok(Self { kind: Kind::AllToAllV(sent, received), input: Some(input), output })
    }

    pub fn all_to_all_vc(run: &Run, rank: usize, ranks: usize) -> Result<Self> {
        let matrix = counts(run, 1, "send_count_matrix", &[ranks, ranks])?;
        let input = send_data(run, total(&matrix[rank * ranks..][..ranks]))?;
        let output = run.output(&[total(matrix.iter().skip(rank).step_by(ranks))])?;
        Ok(Self { kind: Kind::AllToAllVC(matrix), input: Some(input), output })
    }

    pub fn receive(run: &Run, shape: &[usize], source: usize) -> Result<Self> {
        Ok(Self { kind: Kind::Receive(source), input: None, output: run.output(shape)? })
    }

    /// # Safety
    /// This lives until the call is over, and was made for `communicator`'s rank and size.
    pub unsafe fn queue(&self, communicator: &Communicator, stream: &Stream) -> hccl::Result<()> {
        let (input, output) = (self.input.as_ref().unwrap_or(&self.output), &self.output);
        let count = if let Kind::AllGather = self.kind { input.len() } else { output.len() };
        // SAFETY: the constructor gave both tensors the lengths that this kind of call uses. Until
        // the op is done, its input does not change and its output is its own.
        let data = unsafe {
            Operands::raw(input.start(), output.start(), count, output.data_type(), Some(stream))
        };
        match &self.kind {
            &Kind::AllReduce(reduction) => communicator.all_reduce(data, reduction),
            &Kind::Reduce(reduction, root) => communicator.reduce(data, reduction, root),
            &Kind::Broadcast(root) => communicator.broadcast(data, root),
            Kind::AllGather => communicator.all_gather(data),
            &Kind::ReduceScatter(reduction) => communicator.reduce_scatter(data, reduction),
            Kind::AllToAllV(sent, received) => {
                communicator.all_to_all_v(data, sent.blocks(), received.blocks())
            }
            Kind::AllToAllVC(matrix) => communicator.all_to_all_vc(data, matrix),
            &Kind::Receive(source) => communicator.recv(data, source),
        }
    }
}

impl Layout {
    /// From the input with this index, and the next.
    fn at(run: &Run, index: usize, side: &str, ranks: usize) -> Result<Self> {
        Ok(Self {
            counts: counts(run, index, &format!("{side}_counts"), &[ranks])?,
            displacements: counts(run, index + 1, &format!("{side}_displacements"), &[ranks])?,
        })
    }

    fn end(&self) -> usize {
        // Each is below 2^63.
        let ends = self.counts.iter().zip(&self.displacements).map(|(count, start)| start + count);
        ends.max().unwrap_or(0)
    }

    fn blocks(&self) -> Blocks<'_> {
        Blocks::displaced(&self.counts, &self.displacements)
    }
}

fn counts(run: &Run, index: usize, name: &str, shape: &[usize]) -> Result<Vec<usize>> {
    let tensor = run.input(index)?;
    match tensor.shape() {
        given if given == shape => tensor.counts(name),
        given => Err(Error::invalid(format!(
            "{name} has the shape {given:?}; in this group it must have {shape:?}"
        ))),
    }
}

fn total<'a>(counts: impl IntoIterator<Item = &'a usize>) -> usize {
    counts.into_iter().fold(0, |sum, &count| sum.saturating_add(count))
}

fn send_data(run: &Run, needed: usize) -> Result<Tensor> {
    let data = run.input(0)?;
    match data.len() {
        len if len < needed => Err(Error::invalid(format!(
            "send_data has {len} elements, but its blocks reach to {needed}; count in elements"
        ))),
        _ => Ok(data),
    }
}

fn first_axis(shape: &mut [usize]) -> Result<&mut usize> {
    shape.first_mut().ok_or_else(|| Error::invalid("the tensor is a scalar; give it an axis"))
}

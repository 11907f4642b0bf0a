//! Calls on tensors. Each is made together with its output, so their sizes always fit.

use hccl::{Blocks, Communicator, Operands, Reduction, Stream};

use crate::error::{Error, Result};
use crate::framework::{Port, Tensor};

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
    pub fn all_reduce(port: &Port<'_>, reduction: Reduction) -> Result<Self> {
        let output = port.output_like_input()?;
        Ok(Self { kind: Kind::AllReduce(reduction), input: Some(port.input(0)?), output })
    }

    /// The other ranks get zeroes, which makes a broadcast the gradient.
    pub fn reduce(port: &Port<'_>, rank: usize, reduction: Reduction, root: usize) -> Result<Self> {
        let input = port.input(0)?;
        let mut output = port.output(&input.shape())?;
        if rank != root {
            output.clear();
        }
        Ok(Self { kind: Kind::Reduce(reduction, root), input: Some(input), output })
    }

    pub fn broadcast(port: &Port<'_>, rank: usize, root: usize) -> Result<Self> {
        let output = if rank == root { port.pass_on() } else { port.output_like_input() };
        Ok(Self { kind: Kind::Broadcast(root), input: None, output: output? })
    }

    pub fn all_gather(port: &Port<'_>, ranks: usize) -> Result<Self> {
        let input = port.input(0)?;
        let mut shape = input.shape();
        let rows = first_axis(&mut shape)?;
        *rows = rows.saturating_mul(ranks);
        Ok(Self { kind: Kind::AllGather, input: Some(input), output: port.output(&shape)? })
    }

    pub fn reduce_scatter(port: &Port<'_>, ranks: usize, reduction: Reduction) -> Result<Self> {
        let input = port.input(0)?;
        let mut shape = input.shape();
        let rows = first_axis(&mut shape)?;
        if !rows.is_multiple_of(ranks) {
            return Err(Error::invalid(format!(
                "the tensor's first axis has length {rows}; pad it to a multiple of {ranks}"
            )));
        }
        *rows /= ranks;
        let output = port.output(&shape)?;
        Ok(Self { kind: Kind::ReduceScatter(reduction), input: Some(input), output })
    }

    /// The output's gaps are zeroes.
    pub fn all_to_all_v(port: &Port<'_>, ranks: usize) -> Result<Self> {
        let (sent, received) =
            (Layout::at(port, 1, "send", ranks)?, Layout::at(port, 3, "recv", ranks)?);
        let input = send_data(port, sent.end())?;
        let mut output = port.output(&[received.end()])?;
        if total(&received.counts) < output.len() {
            output.clear();
        }
        Ok(Self { kind: Kind::AllToAllV(sent, received), input: Some(input), output })
    }

    pub fn all_to_all_vc(port: &Port<'_>, rank: usize, ranks: usize) -> Result<Self> {
        let matrix = counts(port, 1, "send_count_matrix", &[ranks, ranks])?;
        let input = send_data(port, total(&matrix[rank * ranks..][..ranks]))?;
        let output = port.output(&[total(matrix.iter().skip(rank).step_by(ranks))])?;
        Ok(Self { kind: Kind::AllToAllVC(matrix), input: Some(input), output })
    }

    pub fn receive(port: &Port<'_>, shape: &[usize], source: usize) -> Result<Self> {
        Ok(Self { kind: Kind::Receive(source), input: None, output: port.output(shape)? })
    }

    /// A measure of its size on which all ranks agree, for the calls that can be fused.
    pub fn shared_bytes(&self) -> usize {
        let elements = match &self.kind {
            Kind::AllToAllVC(matrix) => total(matrix) / matrix.len().isqrt(),
            _ => self.input.as_ref().map_or(0, Tensor::len).max(self.output.len()),
        };
        elements.saturating_mul(self.output.data_type().size())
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
    fn at(port: &Port<'_>, index: usize, side: &str, ranks: usize) -> Result<Self> {
        Ok(Self {
            counts: counts(port, index, &format!("{side}_counts"), &[ranks])?,
            displacements: counts(port, index + 1, &format!("{side}_displacements"), &[ranks])?,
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

fn counts(port: &Port<'_>, index: usize, name: &str, shape: &[usize]) -> Result<Vec<usize>> {
    let tensor = port.input(index)?;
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

fn send_data(port: &Port<'_>, needed: usize) -> Result<Tensor> {
    let data = port.input(0)?;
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

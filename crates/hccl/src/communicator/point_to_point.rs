//! Sends and receives.

use smallvec::SmallVec;

use super::Communicator;
use crate::call::{Arguments, Op, Pattern, Request, check_apart};
use crate::data::{Data, DataMut, Operands};
use crate::error::{Error, Result};

/// One send or receive of [`Communicator::batch_send_recv`].
#[must_use]
pub struct Transfer<'a> {
    pattern: Pattern,
    lane: Option<u64>,
    operands: Operands<'a>,
}

impl<'a> Transfer<'a> {
    /// As [`Communicator::send`].
    pub fn send(data: impl Data<'a>, destination: usize) -> Self {
        Self { pattern: Pattern::Send { to: destination }, lane: None, operands: data.operands() }
    }

    /// As [`Communicator::recv`].
    pub fn recv(data: impl DataMut<'a>, source: usize) -> Self {
        Self { pattern: Pattern::Recv { from: source }, lane: None, operands: data.operands() }
    }

    /// Uses this [lane](Communicator::lane) instead of the communicator's.
    pub fn lane(self, lane: u64) -> Self {
        Self { lane: Some(lane), ..self }
    }
}

impl Communicator {
    /// Sends a buffer to the matching receive, which has the same type and length. Between two
    /// ranks, the sends and the receives of one lane match in order.
    ///
    /// A send may wait for its receive, so ranks that send to each other, or to themselves, use
    /// [`batch_send_recv`](Self::batch_send_recv).
    pub fn send<'a>(&self, data: impl Data<'a>, destination: usize) -> Result<()> {
        self.batch_send_recv([Transfer::send(data, destination)])
    }

    /// Fills a buffer from the matching [`send`](Self::send).
    pub fn recv<'a>(&self, data: impl DataMut<'a>, source: usize) -> Result<()> {
        self.batch_send_recv([Transfer::recv(data, source)])
    }

    /// Runs sends and receives together, so that none waits for another. Either all are on one
    /// stream, or none is.
    ///
    /// ```
    /// use hccl::Transfer;
    ///
    /// # let world = hccl::Communicator::from_env()?;
    /// let next = (world.rank() + 1) % world.size();
    /// let previous = (world.rank() + world.size() - 1) % world.size();
    /// let (mine, mut theirs) = ([world.rank() as u32; 4], [0_u32; 4]);
    /// world.batch_send_recv([Transfer::send(&mine, next), Transfer::recv(&mut theirs, previous)])?;
    /// assert_eq!(theirs, [previous as u32; 4]);
    /// # Ok::<(), hccl::Error>(())
    /// ```
    pub fn batch_send_recv<'a>(
        &self,
        transfers: impl IntoIterator<Item = Transfer<'a>>,
    ) -> Result<()> {
        let position = self.member.position;
        let mut requests = SmallVec::<[Request<'a>; 16]>::new();
        let mut stream = None;
        for Transfer { pattern, lane, operands } in transfers {
            let name = if let Pattern::Send { .. } = pattern { "Send" } else { "Recv" };
            let first = *stream.get_or_insert(operands.stream);
            if first.map(std::ptr::from_ref) != operands.stream.map(std::ptr::from_ref) {
                let message = "the transfers are on different streams; put all on one, or none";
                return Err(Error::invalid(message).met_by(position.rank, name));
            }
            let lane = lane.unwrap_or(self.lane);
            let call =
                Arguments { position, lane, op: Op::SendRecv, pattern, reduction: None, operands };
            requests.push(call.even().map_err(|error| error.met_by(position.rank, name))?);
        }
        check_apart(&requests).map_err(|error| error.met_by(position.rank, "BatchSendRecv"))?;
        stream.map_or(Ok(()), |stream| self.submit(stream, &requests))
    }
}

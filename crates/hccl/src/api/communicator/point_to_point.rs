//! Sends and receives.

use smallvec::SmallVec;

use super::Communicator;
use crate::api::data::{Data, DataMut, Operands, Target};
use crate::api::grouping::{defer, is_in_group};
use crate::base::{Error, Result};
use crate::call::{Arguments, Buffers, Op, Pattern, Request, Sender, check_apart};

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
    /// [`batch_send_recv`](Self::batch_send_recv) or a [`group`](crate::group).
    pub fn send<'a>(&self, data: impl Data<'a>, destination: usize) -> Result<()> {
        self.single(Transfer::send(data, destination))
    }

    /// Fills a buffer from the matching [`send`](Self::send).
    pub fn recv<'a>(&self, data: impl DataMut<'a>, source: usize) -> Result<()> {
        self.single(Transfer::recv(data, source))
    }

    /// Fills a buffer from the next [`send`](Self::send) of any rank on this lane. It takes its
    /// place among that rank's receives when the message comes, so one that names the rank and is
    /// queued before then goes first.
    ///
    /// ```
    /// # let world = hccl::Communicator::from_env()?;
    /// world.send(&[7_u8], 0)?;
    /// for _ in (0..world.size()).filter(|_| world.rank() == 0) {
    ///     println!("rank {:?} is ready", world.recv_any(&mut [0_u8])?.rank());
    /// }
    /// # Ok::<(), hccl::Error>(())
    /// ```
    pub fn recv_any<'a>(&self, data: impl DataMut<'a>) -> Result<Sender> {
        let refused = |error| self.refused(Pattern::RecvAny, error);
        if is_in_group() {
            let message = "a receive in a group must name its source; make it outside the group";
            return Err(refused(Error::invalid(message)));
        }
        let (Operands { buffers, target, .. }, sender) = (data.operands(), Sender::unknown());
        let call = self.transfer(Pattern::RecvAny, self.lane, buffers);
        let request = Request { sender: Some(&sender), ..call.even().map_err(refused)? };
        self.submit(target, &[request]).map(|()| sender)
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
        let refused = |error: Error| error.met_by(self.rank(), "BatchSendRecv");
        if is_in_group() {
            let message =
                "a batch cannot be part of a group; make its sends and receives one by one";
            return Err(refused(Error::invalid(message)));
        }
        let mut requests = SmallVec::<[Request<'a>; 16]>::new();
        let mut stream = None;
        for Transfer { pattern, lane, operands } in transfers {
            let first = *stream.get_or_insert(operands.target);
            if first.map(Target::address) != operands.target.map(Target::address) {
                let message = "the transfers are on different streams; put all on one, or none";
                return Err(refused(Error::invalid(message)));
            }
            let call = self.transfer(pattern, lane.unwrap_or(self.lane), operands.buffers);
            requests.push(call.even().map_err(|error| self.refused(pattern, error))?);
        }
        check_apart(requests.iter()).map_err(refused)?;
        stream.map_or(Ok(()), |stream| self.submit(stream, &requests))
    }

    fn single(&self, Transfer { pattern, operands, .. }: Transfer<'_>) -> Result<()> {
        let call = self.transfer(pattern, self.lane, operands.buffers);
        if is_in_group()
            && defer(self, &call, operands.target).map_err(|error| self.refused(pattern, error))?
        {
            return Ok(());
        }
        let request = call.even().map_err(|error| self.refused(pattern, error))?;
        self.submit_one(operands.target, &request)
    }

    #[inline]
    pub(crate) fn transfer<'a>(
        &self,
        pattern: Pattern,
        lane: u64,
        buffers: Buffers<'a>,
    ) -> Arguments<'a> {
        let position = self.member.position;
        Arguments { position, lane, op: Op::SendRecv, pattern, reduction: None, buffers }
    }

    fn refused(&self, pattern: Pattern, error: Error) -> Error {
        error.met_by(self.rank(), if let Pattern::Send { .. } = pattern { "Send" } else { "Recv" })
    }
}

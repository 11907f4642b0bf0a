//! Queueing a communicator's calls, or recording them, and waiting for them.

use std::time::Duration;

use hccl::internal::Pending;
use hccl::{Operands, Sender, Stream};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::Communicator;
use crate::array::Arrays;
use crate::error::exception;
use crate::request::Request;
use crate::tracks::Route;
use crate::waiting;

/// A call this long is worth waking a thread for, if its caller has other things to do.
pub const BACKGROUND_BYTES: usize = 128 << 10;

/// What a graph cannot hold, and what to do instead.
pub(super) const STAGED: &str = "an array that is not contiguous in C order; pass a copy";

impl Communicator {
    /// Makes a collective `call` that cannot be queued, after those that are.
    pub(super) fn blocking<T: Send + 'static>(
        &self,
        py: Python<'_>,
        call: fn(&hccl::Communicator) -> hccl::Result<T>,
    ) -> PyResult<T> {
        let world = self.world()?;
        let finished = self.member.finish_collectives(py);
        let outcome = finished.and_then(|()| waiting::elsewhere(py, move || call(&world)));
        outcome.inspect_err(|_| self.abort())?.map_err(exception)
    }

    #[inline(always)]
    pub(super) fn collective(
        &self,
        py: Python<'_>,
        arrays: Arrays,
        wait: bool,
        call: impl FnOnce(&hccl::Communicator, Operands<'_>) -> hccl::Result<()>,
    ) -> PyResult<Request> {
        let world = self.world()?;
        let call = |data: Operands<'_>, _: &Stream| call(&world, data).map(|()| None);
        self.call(py, Route::Collectives, arrays, wait, call)
    }

    /// The `call` must write only what `arrays` were borrowed to have written.
    #[inline(always)]
    pub(super) fn call(
        &self,
        py: Python<'_>,
        route: Route,
        arrays: Arrays,
        wait: bool,
        call: impl FnOnce(Operands<'_>, &Stream) -> hccl::Result<Option<Sender>>,
    ) -> PyResult<Request> {
        if arrays.is_staged() {
            self.refuse_in_capture(STAGED)?;
            return self.compound(py, route, (arrays, Vec::new()), wait, |arrays, stream| {
                // SAFETY: `compound` keeps the arrays until the call is over.
                call(unsafe { arrays.on(stream) }, stream)
            });
        }
        if let Some(recorder) = self.member.recorder() {
            let sender = recorder.record(arrays, call)?;
            return Ok(Request { member: self.member.clone(), route, call: None, sender });
        }
        let is_large = arrays.bytes() >= BACKGROUND_BYTES;
        let (call, sender) = self.member.queue(route, self.timeout, arrays, call)?;
        self.request(py, (route, call, sender), wait, is_large)
    }

    /// Queues any number of `tasks` as one call, with the copies that its arrays need. It keeps
    /// those, and the scratch memory, until all that was queued is over.
    #[inline(never)]
    pub(super) fn compound(
        &self,
        py: Python<'_>,
        route: Route,
        memory: (Arrays, Vec<u64>),
        wait: bool,
        tasks: impl FnOnce(&Arrays, &Stream) -> hccl::Result<Option<Sender>>,
    ) -> PyResult<Request> {
        let is_large = memory.0.bytes() >= BACKGROUND_BYTES;
        // A refusal is no error of `hold`'s, which would let go of what earlier tasks still use.
        let (call, sender) =
            self.member.hold(route, self.timeout, memory, |(arrays, _), stream| {
                // SAFETY: `hold` keeps the arrays until the stream has got past all this.
                let sender = unsafe { arrays.pack(stream) }.and_then(|()| tasks(arrays, stream));
                // SAFETY: as above.
                Ok(sender.and_then(|sender| unsafe { arrays.unpack(stream) }.map(|()| sender)))
            })?;
        let queued = (route, call, sender.map_err(exception)?);
        let request = self.request(py, queued, false, is_large && !wait)?;
        if wait { self.settle(py, &request).map(|()| request) } else { Ok(request) }
    }

    /// The request for a call that has just been queued.
    pub fn request(
        &self,
        py: Python<'_>,
        (route, call, sender): (Route, Pending, Option<Sender>),
        wait: bool,
        is_large: bool,
    ) -> PyResult<Request> {
        if wait {
            self.finish(py, route, &call)?;
        } else if is_large {
            self.member.tracks().start(route);
        }
        Ok(Request { member: self.member.clone(), route, call: Some(call), sender })
    }

    /// Waits for a call whose caller gets no request to go on with, and takes its arrays back.
    #[inline(always)]
    fn finish(&self, py: Python<'_>, route: Route, call: &Pending) -> PyResult<()> {
        let outcome = self.member.wait(py, (route, call), Duration::MAX);
        outcome.inspect_err(|_| self.abort())?.transpose().map(drop).map_err(exception)
    }

    /// As [`finish`](Self::finish), for a call that may end in a copy, which an abort does not stop.
    pub(super) fn settle(&self, py: Python<'_>, request: &Request) -> PyResult<()> {
        let Some(call) = &request.call else { return Ok(()) };
        self.finish(py, request.route, call)
            .inspect_err(|_| drop(self.finish(py, request.route, call)))
    }

    /// `what` goes on to say what to do instead.
    pub(super) fn refuse_in_capture(&self, what: &str) -> PyResult<()> {
        match self.member.recorder() {
            Some(_) => Err(PyValueError::new_err(format!("a graph cannot hold {what}"))),
            None => Ok(()),
        }
    }
}

//! Sends and receives.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::calls::STAGED;
use super::output::Output;
use super::{Answer, Communicator, Object};
use crate::array::{Arrays, Sides, Template};
use crate::error::exception;
use crate::request::Request;
use crate::tracks::Route;

/// A transfer with this peer does nothing, as at the edge of a grid.
pub const NO_RANK: usize = isize::MAX as usize;

#[inline(always)]
pub(super) fn outgoing(data: Object, destination: usize) -> PyResult<Arrays> {
    if destination == NO_RANK { Ok(Arrays::NONE) } else { Sides::Reads(data).borrow() }
}

#[inline(always)]
pub(super) fn incoming(data: Object, source: Option<usize>) -> PyResult<Arrays> {
    if source == Some(NO_RANK) { Ok(Arrays::NONE) } else { Sides::Fills(data).borrow() }
}

pub(super) fn send(
    this: &Communicator,
    py: Python<'_>,
    arrays: Arrays,
    (to, tag): (usize, u64),
    wait: bool,
) -> PyResult<Request> {
    let lane = this.world()?.lane(tag);
    this.call(py, Route::Send { to, tag }, arrays, wait, |data, _| match to {
        NO_RANK => Ok(None),
        _ => lane.send(data, to).map(|()| None),
    })
}

pub(super) fn recv(
    this: &Communicator,
    py: Python<'_>,
    arrays: Arrays,
    (from, tag): (Option<usize>, u64),
    wait: bool,
) -> PyResult<Request> {
    let lane = this.world()?.lane(tag);
    this.call(py, Route::Recv { from, tag }, arrays, wait, |data, _| match from {
        Some(NO_RANK) => Ok(None),
        Some(from) => lane.recv(data, from).map(|()| None),
        None => lane.recv_any(data).map(Some),
    })
}

/// Each peer comes with its tag.
pub(super) fn sendrecv<'py>(
    this: &Communicator,
    (data, out): (Object<'_, 'py>, Option<Object<'_, 'py>>),
    destination: (usize, u64),
    source: (Option<usize>, u64),
) -> Answer<'py> {
    let py = data.py();
    let out = match source.0 {
        Some(NO_RANK) => Output::or_none(out, py),
        _ => Output::or_new(out, || Template::of(data))?,
    };
    let room = incoming(out.array(), source.0)?;
    check_receive(this, &room, source)?;
    let sent = outgoing(data, destination.0)?;
    let was_staged = sent.is_staged();
    let sent = sent.apart_from(py, &room)?;
    if sent.is_staged() && !was_staged {
        this.refuse_in_capture("a sendrecv whose arrays overlap; give it separate ones")?;
    }
    let sent = send(this, py, sent, destination, false)?;
    let received = recv(this, py, room, source, false)?;
    this.settle(py, &received).and(this.settle(py, &sent))?;
    out.answer(received, true)
}

/// Refuses now what would be refused once the send has gone.
fn check_receive(
    this: &Communicator,
    room: &Arrays,
    (source, tag): (Option<usize>, u64),
) -> PyResult<()> {
    hccl::internal::check_lane(tag).map_err(exception)?;
    if room.is_staged() {
        this.refuse_in_capture(STAGED)?;
    }
    match source {
        None => this.refuse_in_capture("a receive from any rank; name the source"),
        Some(source) if source < this.size() || source == NO_RANK => Ok(()),
        Some(source) => Err(PyValueError::new_err(format!(
            "source is {source}; it must be a rank from 0 to {}",
            this.size() - 1
        ))),
    }
}

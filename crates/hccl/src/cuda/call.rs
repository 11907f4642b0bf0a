//! Checking a call on a GPU, and driving its strands until all its work is on the stream.

use std::sync::Arc;
use std::time::Instant;

use hccl_plan::Buffer;
use hcomm::cuda::Stream;
use smallvec::SmallVec;

use super::course::Course;
use super::strand::{NAP, Strand};
use super::{Team, from_driver, refuse_group, unsupported};
use crate::call::{Pattern, Position, Request};
use crate::engine::{Progress, wait};
use crate::error::{Error, Result};
use crate::{Communicator, grouping};

pub(super) fn enqueue(
    communicator: &Communicator,
    stream: &Stream,
    requests: &[Request<'_>],
) -> Result<()> {
    let Some(first) = requests.first() else { return Ok(()) };
    let refused = |error: Error| error.met_by(communicator.rank(), first.signature.op);
    let team = communicator.team().map_err(refused)?;
    check_stream(team, stream).map_err(refused)?;
    check_own_transfers(communicator.rank(), requests).map_err(refused)?;
    let courses = requests.iter().map(|request| plot(team, request));
    let courses = courses.collect::<Result<Vec<_>>>().map_err(refused)?;

    let failed = |error| {
        let error = from_driver(error);
        team.fail(&error);
        refused(error)
    };
    let latest = team.latest.lock();
    stream.wait(&latest).map_err(failed)?;
    let mut strands = Vec::with_capacity(courses.len());
    let begin = |course| Strand::begin(team, stream, course).map(|strand| strands.push(strand));
    let queued = courses.into_iter().try_for_each(begin).and_then(|()| drive(&mut strands));
    strands.into_iter().for_each(Strand::abandon);
    queued.and(stream.record(&latest).map_err(failed))
}

fn check_stream(team: &Team, stream: &Stream) -> Result<()> {
    if grouping::is_open() {
        return Err(refuse_group());
    }
    if stream.device() != team.device {
        let (theirs, ours) = (stream.device().index(), team.device.index());
        return Err(Error::invalid(format!(
            "the stream is on GPU {theirs}, but this rank has attached GPU {ours}; use a stream there"
        )));
    }
    match stream.is_capturing().map_err(from_driver)? {
        true => Err(unsupported("CUDA graphs", "end the capture first")),
        false => Ok(()),
    }
}

/// A rank's calls take turns, so no later one could complete a transfer to the rank itself.
fn check_own_transfers(rank: usize, requests: &[Request<'_>]) -> Result<()> {
    let count = |pattern| requests.iter().filter(|request| request.pattern == pattern).count();
    if count(Pattern::Send { to: rank }) != count(Pattern::Recv { from: rank }) {
        let advice = "put the send and its receive in one `batch_send_recv`";
        return Err(unsupported("half of a transfer to the rank itself", advice));
    }
    Ok(())
}

/// A kernel that meets a bad address ends every stream of the process, so the likely ones are
/// refused here.
fn plot<'a>(team: &Team, request: &'a Request<'a>) -> Result<Course<'a>> {
    if request.lane != 0 {
        return Err(unsupported("lanes", "use a communicator for each"));
    }
    let position = Position { rank: team.post().rank, ranks: team.ranks() };
    let course = Course::new(request, position, team.capacity)?;
    let alignment = request.reducer.map_or(1, |_| request.signature.data_type.size() as u64);
    for (name, buffer) in [("input", Buffer::Input), ("output", Buffer::Output)] {
        let blocks = course.blocks().filter(|block| block.buffer == buffer);
        let mut pieces = blocks.filter_map(|block| course.piece(block, 0));
        let Some(piece) = pieces.find(|piece| piece.bytes > 0) else { continue };
        if !team.device.owns(piece.address).map_err(from_driver)? {
            let index = team.device.index();
            return Err(Error::invalid(format!(
                "the {name} buffer is not memory of GPU {index}; copy it there first"
            )));
        }
        if !piece.address.is_multiple_of(alignment) {
            return Err(Error::invalid(format!(
                "the {name} buffer's address is not a multiple of {alignment}; align its elements"
            )));
        }
    }
    Ok(course)
}

/// Leaves in `strands` those that an error has cut short.
fn drive(strands: &mut Vec<Strand<'_>>) -> Result<()> {
    let alarm = Arc::default();
    wait(|effort| {
        // Transfers in one direction between two ranks go in order, and all others independently.
        let mut busy = SmallVec::<[Pattern; 16]>::new();
        let (mut result, mut has_moved, mut stuck) = (Ok(()), false, Progress::Moved);
        strands.retain_mut(|strand| {
            if result.is_err() || busy.contains(&strand.label.1) {
                return true;
            }
            busy.push(strand.label.1);
            match strand.poll(effort, &alarm) {
                Progress::Done(Ok(())) => {
                    has_moved = true;
                    return false;
                }
                Progress::Done(failure) => result = failure,
                Progress::Moved => has_moved = true,
                unfinished => stuck = unfinished,
            }
            true
        });
        match strands.len() {
            left if left == 0 || result.is_err() => Progress::Done(result),
            _ if has_moved => Progress::Moved,
            1 => stuck,
            _ => stuck.until(Some(Instant::now() + NAP)),
        }
    })
}

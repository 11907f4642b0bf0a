//! The memory of a transfer, and its checks. Nothing here has a visible effect.

use std::sync::Arc;

use hcomm::kernel::Reducer;
use hcomm::rma::Transfer;

use super::channel::Channel;
use super::window::Window;
use crate::api::Communicator;
use crate::base::{Buffer, Element, Error, Result, Storage};
use crate::call::{Action, Primitive, Step, check_bounds, extent, irreducible};
use crate::{DataType, Reduction};

/// One end of a transfer. A reference to a [`Buffer`] or a [`Window`] converts to it.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    start: *mut u8,
    count: usize,
    data_type: DataType,
    storage: Option<&'a Arc<Storage>>,
    /// What keeps it mapped, if it is a window.
    keeper: Option<&'a Communicator>,
}

impl Span<'_> {
    /// `count` elements of memory that Rust does not own, or at an address in a window.
    ///
    /// # Safety
    /// Unless it lies in a window of the thread's communicator, the memory is valid until the
    /// transfer has finished, and nothing but that communicator's threads races with it.
    pub unsafe fn raw(start: *const u8, count: usize, data_type: DataType) -> Self {
        Self { start: start.cast_mut(), count, data_type, storage: None, keeper: None }
    }
}

impl<'a, T: Element> From<&'a Buffer<T>> for Span<'a> {
    fn from(buffer: &'a Buffer<T>) -> Self {
        let (memory, data_type) = (buffer.memory(), T::DATA_TYPE);
        let (start, count, storage) = (memory.start, memory.len, memory.storage);
        Self { start, count, data_type, storage, keeper: None }
    }
}

impl<'a, T: Element> From<&'a Window<T>> for Span<'a> {
    fn from(window: &'a Window<T>) -> Self {
        let (start, keeper) = (window.as_ptr().cast(), Some(&window.communicator));
        Self { start, count: window.len(), data_type: T::DATA_TYPE, storage: None, keeper }
    }
}

/// Which end of a transfer must lie in a peer's window.
#[derive(Clone, Copy)]
pub(super) enum Route<'a> {
    Local,
    Write(&'a Channel),
    Read(&'a Channel),
}

/// A transfer as its caller gives it.
pub(super) struct Arguments<'a> {
    pub route: Route<'a>,
    pub from: Span<'a>,
    pub into: Span<'a>,
    pub reduction: Option<Reduction>,
}

impl Arguments<'_> {
    pub fn primitive(&self) -> Primitive {
        match (self.route, self.reduction) {
            (Route::Local, None) => Primitive::LocalCopy,
            (Route::Local, Some(_)) => Primitive::LocalReduce,
            (Route::Write(_), None) => Primitive::Write,
            (Route::Write(_), Some(_)) => Primitive::WriteReduce,
            (Route::Read(_), None) => Primitive::Read,
            (Route::Read(_), Some(_)) => Primitive::ReadReduce,
        }
    }

    pub fn check(&self, communicator: &Communicator) -> Result<Step> {
        let Self { from, into, reduction, .. } = *self;
        let len = self.check_shapes()?;
        for keeper in [from.keeper, into.keeper].into_iter().flatten() {
            check_belonging("window", keeper, communicator)?;
        }
        if let Route::Write(channel) | Route::Read(channel) = self.route {
            self.check_remote_end(channel, len)?;
            check_belonging("channel", &channel.window.communicator, communicator)?;
        }
        let [source, target] = communicator.member.with_state(|state, group| {
            let (channels, members) = state.channels(group)?;
            let locate = |name, span: Span<'_>| {
                channels.locate(span.start, len).map_err(|owner| {
                    let rank = members.iter().position(|&member| member == owner);
                    outside(name, span, len, rank.unwrap_or(owner))
                })
            };
            Ok([locate("source", from)?, locate("target", into)?])
        })?;
        if source.is_far && target.is_far {
            return Err(Error::invalid("both ends are on other servers; copy through this rank"));
        }
        for (name, span) in [("source", from), ("target", into)] {
            check_bounds(name, span.start, len)?;
            hcomm::note_use(span.start, len);
        }
        let reduction = reduction.map(|reduction| (from.data_type, reduction));
        let transfer = Transfer { from: source, into: target, len, reduction };
        let step = Step::new(self.primitive().signature(len), Action::Transfer(transfer));
        Ok(Step { source: from.storage.cloned(), target: into.storage.cloned(), ..step })
    }

    /// Returns the length in bytes.
    fn check_shapes(&self) -> Result<usize> {
        let Self { from, into, reduction, .. } = *self;
        if (from.count, from.data_type) != (into.count, into.data_type) {
            return Err(Error::invalid(format!(
                "the source has {} elements of {}, but the target {} of {}",
                from.count, from.data_type, into.count, into.data_type
            )));
        }
        if reduction == Some(Reduction::Average) {
            return Err(Error::invalid("one step cannot average over ranks; sum, and then divide"));
        }
        if let Some(reduction) = reduction {
            Reducer::new(from.data_type, reduction)
                .ok_or_else(|| irreducible(from.data_type, reduction))?;
        }
        extent("source", from.start, Some(from.count), from.data_type.size())?;
        let len = extent("target", into.start, Some(into.count), into.data_type.size())?;
        if (1..len).contains(&from.start.addr().abs_diff(into.start.addr())) {
            return Err(Error::invalid(
                "the source and the target overlap; copy through a third buffer",
            ));
        }
        Ok(len)
    }

    fn check_remote_end(&self, channel: &Channel, len: usize) -> Result<()> {
        let (name, span) = match self.route {
            Route::Read(_) => ("source", self.from),
            _ => ("target", self.into),
        };
        let offset = span.start.addr().checked_sub(channel.window.as_ptr().addr());
        match offset.is_some_and(|offset| offset + len <= channel.window.len()) {
            true => Ok(()),
            false => Err(outside(name, span, len, channel.peer())),
        }
    }
}

pub(super) fn check_belonging(thing: &str, its: &Communicator, ours: &Communicator) -> Result<()> {
    match its.is_same_rank(ours) {
        true => Ok(()),
        false => Err(Error::invalid(format!(
            "the {thing} belongs to another communicator or rank than the thread"
        ))),
    }
}

fn outside(name: &str, span: Span<'_>, len: usize, rank: usize) -> Error {
    Error::invalid(format!(
        "the {name}, {len} bytes at {:p}, is not within rank {rank}'s HCCL buffer; \
         check the address, move the data in pieces, or raise HCCL_BUFFSIZE",
        span.start
    ))
}

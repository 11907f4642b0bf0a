//! Group calls: several calls that one thread makes as a unit.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::sync::Arc;

use scopeguard::ScopeGuard;

use super::communicator::Communicator;
use super::data::Target;
use crate::DataType;
use crate::base::{Claims, Error, Memory, Result, Storage, as_cohort};
use crate::call::{Arguments, Buffers, Form, Pattern, Request, check_apart};
use crate::graph::StreamState;
use crate::sched::Batch;
#[cfg(feature = "cuda")]
use crate::sched::gpu::{GpuCalls, GpuStream};

/// A group holds calls of one kind.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Management,
    Collective,
    PointToPoint,
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Self::Management => "calls that make or close communicators",
            Self::Collective => "collectives",
            Self::PointToPoint => "sends and receives",
        }
    }
}

#[derive(Default)]
struct Group {
    kind: Option<Kind>,
    transfers: Vec<Deferred>,
    /// The streams that have been given collectives.
    streams: Vec<Arc<StreamState>>,
    #[cfg(feature = "cuda")]
    on_gpus: GpuCalls,
}

/// A checked send or receive, with all that it needs kept alive.
struct Deferred {
    communicator: Communicator,
    stream: Arc<StreamState>,
    pattern: Pattern,
    lane: u64,
    start: *mut u8,
    count: usize,
    data_type: DataType,
    storage: Option<Arc<Storage>>,
}

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    /// Never destroyed, since a C program may make a group in a static destructor.
    static GROUP: RefCell<ManuallyDrop<Group>> = RefCell::default();
}

/// Makes the `calls` of this thread a unit. Groups nest, and may span communicators. At the end of
/// the outermost, its calls start, without being waited for.
///
/// A group holds one kind of call, none of which may block:
/// - [`Joining`](crate::Joining) and [`close`](Communicator::close), for many ranks;
/// - collectives on streams, which keep their order;
/// - sends and receives on streams, which start together at the group's end, so that none waits
///   for another.
///
/// A call that does not fit is an error and is left out. The group goes on.
///
/// If a receive overlaps another transfer, a buffer has a guard or a stream has been dropped, that
/// is an error, and none of the sends and receives starts.
///
/// With calls on a GPU's streams, the end waits until their peers have made theirs.
///
/// ```
/// # let world = hccl::Communicator::from_env()?;
/// let stream = hccl::Stream::new();
/// let (mine, all) = (hccl::Buffer::from_slice(&[7_u8])?, hccl::Buffer::<u8>::zeroed(world.size())?);
/// hccl::group(|| {
///     for peer in 0..world.size() {
///         world.send(stream.with(&mine), peer)?;
///     }
///     for peer in 0..world.size() {
///         world.recv(stream.with(&all.slice(peer..peer + 1)?), peer)?;
///     }
///     Ok(())
/// })?;
/// stream.synchronize()?;
/// assert!(all.read()?.iter().all(|&value| value == 7));
/// # Ok::<(), hccl::Error>(())
/// ```
pub fn group<T>(calls: impl FnOnce() -> Result<T>) -> Result<T> {
    group_start();
    let on_panic = scopeguard::guard((), |()| drop(leave()));
    let result = calls();
    ScopeGuard::into_inner(on_panic);
    let ended = group_end();
    result.and_then(|value| ended.map(|()| value))
}

/// Opens a [`group`] on this thread.
pub fn group_start() {
    DEPTH.set(DEPTH.get() + 1);
}

/// Closes the innermost [`group`].
pub fn group_end() -> Result<()> {
    let Some(group) = leave()? else { return Ok(()) };
    #[cfg(feature = "cuda")]
    if !group.on_gpus.is_empty() {
        group.on_gpus.check()?;
        // These wait for their peers, so they come last.
        return start_on_host(&group)?.and(group.on_gpus.run());
    }
    start_on_host(&group)?
}

/// The outer error is the caller's mistake, which starts nothing.
#[inline(always)]
fn start_on_host(Group { transfers, streams, .. }: &Group) -> Result<Result<()>> {
    let mut by_stream: Vec<Vec<Vec<&Deferred>>> = Vec::new();
    for transfer in transfers {
        let stream =
            class(&mut by_stream, |batches| Arc::ptr_eq(&batches[0][0].stream, &transfer.stream));
        class(stream, |batch| batch[0].communicator.is_same_rank(&transfer.communicator))
            .push(transfer);
    }
    let checked = by_stream.iter().map(|batches| batches.iter().map(|it| batch(it)).collect());
    let checked = checked.collect::<Result<Vec<Vec<_>>>>()?;
    if let Some(first) = transfers.first() {
        let refused = |error: Error| error.met_by(first.communicator.rank(), "ending a group");
        check_together(transfers, &checked).map_err(refused)?;
    }

    let used = || by_stream.iter().map(|batches| &batches[0][0].stream);
    // Every stream gets its transfers whatever happens to the others, since peers count on them.
    let start = || {
        let started =
            used().zip(&checked).map(|(stream, batches)| stream.enqueue_together(batches));
        started.reduce(Result::and).unwrap_or(Ok(()))
    };
    // SAFETY: `check_together` found that no receive overlaps another transfer.
    let result = unsafe { as_cohort(start) };
    // The caller can wait for only one stream at a time, and they may need one another.
    if streams.len() + by_stream.len() > 1 {
        streams.iter().chain(used()).for_each(|stream| stream.queue.leave_to_background());
    }
    Ok(result)
}

fn batch<'a>(transfers: &[&'a Deferred]) -> Result<Batch<'a>> {
    let requests = transfers.iter().map(|transfer| transfer.request()).collect::<Result<_>>()?;
    Ok(Batch { member: &transfers[0].communicator.member, requests })
}

/// Finds the caller's mistakes before anything is sent, so that the group can be made again.
fn check_together(transfers: &[Deferred], batches: &[Vec<Batch<'_>>]) -> Result<()> {
    if transfers.iter().any(|transfer| transfer.stream.is_abandoned()) {
        return Err(Error::invalid("one of its streams is gone; keep them until the group's end"));
    }
    let requests = || batches.iter().flatten().flat_map(|batch| &batch.requests);
    check_apart(requests())?;
    Claims::lock(requests().flat_map(|request| request.storage).flatten()).map(drop)
}

/// The first of `classes` that `fits`, or a new empty one.
fn class<T: Default>(classes: &mut Vec<T>, fits: impl Fn(&T) -> bool) -> &mut T {
    let index = classes.iter().position(fits).unwrap_or(classes.len());
    classes.resize_with(classes.len().max(index + 1), T::default);
    &mut classes[index]
}

/// The group, if that was its outermost level.
fn leave() -> Result<Option<Group>> {
    let unopened = || Error::invalid("this thread has no group to end; start one first");
    DEPTH.set(DEPTH.get().checked_sub(1).ok_or_else(unopened)?);
    Ok((DEPTH.get() == 0).then(|| ManuallyDrop::into_inner(GROUP.take())))
}

#[inline]
pub(crate) fn is_in_group() -> bool {
    DEPTH.get() > 0
}

/// Checks that a call fits this thread's group, if it has one.
pub(crate) fn admit(kind: Kind, blocks: bool) -> Result<()> {
    if !is_in_group() {
        return Ok(());
    }
    if blocks {
        return Err(blocking());
    }
    match GROUP.with_borrow_mut(|group| *group.kind.get_or_insert(kind)) {
        held if held == kind => Ok(()),
        held => Err(Error::invalid(format!(
            "this group holds {}, so it cannot hold {}; end it first",
            held.name(),
            kind.name()
        ))),
    }
}

/// Admits a call that may be queued, and gives its stream unless that is a GPU's.
fn admit_on(kind: Kind, target: Option<Target<'_>>) -> Result<Option<Arc<StreamState>>> {
    match target {
        Some(Target::Host(stream)) => admit(kind, false).map(|()| Some(stream.clone())),
        #[cfg(feature = "cuda")]
        Some(Target::Gpu(_)) => admit(kind, false).map(|()| None),
        None => Err(blocking()),
    }
}

/// Keeps calls that have been admitted for the end of the open group, or else runs them now.
#[cfg(feature = "cuda")]
#[cold]
pub(super) fn submit_on_gpu(
    Communicator { member, .. }: &Communicator,
    stream: &GpuStream,
    requests: &[Request<'_>],
) -> Result<()> {
    if !is_in_group() {
        return stream.enqueue(member, requests);
    }
    GROUP.with_borrow_mut(|group| {
        requests.iter().try_for_each(|it| group.on_gpus.add(member, stream, it))
    })
}

fn blocking() -> Error {
    Error::invalid("a call that blocks cannot be part of a group; end the group first")
}

#[cold]
pub(super) fn admit_collective(target: Option<Target<'_>>) -> Result<()> {
    let Some(stream) = admit_on(Kind::Collective, target)? else { return Ok(()) };
    GROUP.with_borrow_mut(|group| {
        let is_new = !group.streams.iter().any(|known| Arc::ptr_eq(known, &stream));
        group.streams.extend(is_new.then_some(stream));
    });
    Ok(())
}

/// Keeps a send or a receive for the end of the open group. It is false for one on a GPU, which is
/// only admitted here.
pub(super) fn defer(
    communicator: &Communicator,
    call: &Arguments<'_>,
    target: Option<Target<'_>>,
) -> Result<bool> {
    communicator.member.check_maker()?;
    let request = call.even()?;
    let Some(stream) = admit_on(Kind::PointToPoint, target)? else { return Ok(false) };
    let transfer = Deferred {
        stream,
        communicator: communicator.clone(),
        pattern: call.pattern,
        lane: call.lane,
        start: request.output.base,
        count: request.signature.count as usize,
        data_type: call.buffers.data_type,
        storage: request.storage.into_iter().flatten().next().map(|(storage, _)| storage.clone()),
    };
    GROUP.with_borrow_mut(|group| group.transfers.push(transfer));
    Ok(true)
}

impl Deferred {
    fn request(&self) -> Result<Request<'_>> {
        let memory = Memory { start: self.start, len: self.count, storage: self.storage.as_ref() };
        let (data_type, form) = (self.data_type, Form::InPlace);
        let buffers = Buffers { data_type, input: memory, output: memory, form };
        self.communicator.transfer(self.pattern, self.lane, buffers).even()
    }
}

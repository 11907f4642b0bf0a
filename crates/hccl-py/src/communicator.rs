//! `hccl.Communicator`.

use std::sync::Arc;
use std::time::Duration;

use hccl::internal::Pending;
use hccl::{Blocks, Operands, RootInfo, Sender, Stream};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::array::{Access, Arrays};
use crate::config::Config;
use crate::error::exception;
use crate::graph::Graph;
use crate::logging;
use crate::member::Member;
use crate::request::Request;
use crate::tracks::Route;
use crate::waiting::{self, Seconds};

/// A call this long is worth waking a thread for, if its caller has other things to do.
const BACKGROUND_BYTES: usize = 128 << 10;

type Object<'a, 'py> = &'a Bound<'py, PyAny>;

/// Starts waiting for the ranks of one new communicator, and returns the bytes that admit them.
///
/// This process must live until all have joined. `config` may say where it listens.
#[pyfunction]
#[pyo3(signature = (config=None))]
pub fn root_info(py: Python<'_>, config: Option<&Config>) -> PyResult<Vec<u8>> {
    logging::follow_configuration(py)?;
    let config = Config::or_default(config);
    Ok(py.detach(|| RootInfo::with_config(&config)).map_err(exception)?.to_bytes().into())
}

/// One rank's handle to a fixed set of ranks.
///
/// Making one joins as number `rank` of `size`, and waits for the others, which pass the same
/// `root_info`. All ranks then make the same collective calls in the same order.
///
/// A call takes contiguous arrays with the buffer protocol or DLPack, and ignores their shapes.
/// With `wait=False` it returns at once, and the arrays are its own until its request is over.
#[pyclass(frozen, module = "hccl")]
pub struct Communicator {
    pub member: Arc<Member>,
    pub timeout: Option<Duration>,
}

#[pymethods]
impl Communicator {
    #[new]
    #[pyo3(signature = (root_info, rank, size, config=None))]
    fn new(
        py: Python<'_>,
        root_info: &[u8],
        rank: usize,
        size: usize,
        config: Option<&Config>,
    ) -> PyResult<Self> {
        let root = RootInfo::from_bytes(root_info).map_err(exception)?;
        logging::follow_configuration(py)?;
        let config = Config::or_default(config);
        let join = move || hccl::Communicator::with_config(&root, rank, size, &config);
        waiting::elsewhere(py, join)?.map(Self::of).map_err(exception)
    }

    /// Joins the job that a launcher started or a rank table describes, and waits for its other
    /// ranks. Any other process is a job of one rank.
    #[staticmethod]
    #[pyo3(signature = (config=None))]
    fn from_env(py: Python<'_>, config: Option<&Config>) -> PyResult<Self> {
        logging::follow_configuration(py)?;
        let config = Config::or_default(config);
        let join = move || hccl::Communicator::from_env_with_config(&config);
        waiting::elsewhere(py, join)?.map(Self::of).map_err(exception)
    }

    /// As `from_env`, for a job whose ranks may be started again, or later. If the job is running
    /// already, it waits until the members `grow`.
    ///
    /// With an `invitation` from the members it needs no launcher. It then takes the place of the
    /// lost `rank`, or else comes last.
    #[staticmethod]
    #[pyo3(signature = (config=None, *, invitation=None, rank=None))]
    fn join(
        py: Python<'_>,
        config: Option<&Config>,
        invitation: Option<&[u8]>,
        rank: Option<usize>,
    ) -> PyResult<Self> {
        if invitation.is_none() && rank.is_some() {
            return Err(PyValueError::new_err(
                "a rank needs an invitation; a launcher gives its own",
            ));
        }
        let invitation = invitation.map(RootInfo::from_bytes).transpose().map_err(exception)?;
        logging::follow_configuration(py)?;
        let config = Config::or_default(config);
        let join = move || match invitation {
            Some(invitation) => hccl::Communicator::join_invited(&invitation, rank, &config),
            None => hccl::Communicator::join(&config),
        };
        waiting::elsewhere(py, join)?.map(Self::of).map_err(exception)
    }

    /// A communicator of some of these ranks, numbered in the order given. Only they call this.
    #[pyo3(signature = (ranks, config=None))]
    fn subset(&self, ranks: Vec<usize>, config: Option<&Config>) -> PyResult<Self> {
        self.world()?.subset(&ranks, &Config::or_default(config)).map(Self::of).map_err(exception)
    }

    /// This same communicator, with another limit on how long a call waits without progress.
    fn with_timeout(&self, timeout: Seconds) -> Self {
        Self { member: self.member.clone(), timeout: Some(timeout.0) }
    }

    /// Has `hccl status` call each rank by this number, in all communicators on the same links.
    fn _set_global_ranks(&self, numbers: Vec<usize>) -> PyResult<()> {
        hccl::internal::set_global_ranks(&self.world()?, &numbers).map_err(exception)
    }

    /// Lets this rank's receives take a shorter send, as Gloo's do.
    fn _accept_shorter_sends(&self) -> PyResult<()> {
        hccl::internal::accept_shorter_sends(&self.world()?).map_err(exception)
    }

    /// This rank's number.
    #[getter]
    fn rank(&self) -> usize {
        self.member.rank
    }

    /// The number of ranks.
    #[getter]
    fn size(&self) -> usize {
        self.member.size
    }

    /// Gives every rank the reduction of all ranks' `data`: in `out`, or else in place.
    #[pyo3(signature = (data, out=None, *, op="sum", wait=true))]
    fn all_reduce(
        &self,
        data: Object,
        out: Option<Object>,
        op: &str,
        wait: bool,
    ) -> PyResult<Request> {
        let arrays = in_place_or_into(data, out)?;
        let reduction = arrays.element.reduction(op)?;
        self.collective(data.py(), arrays, wait, |world, data| world.all_reduce(data, reduction))
    }

    /// As `all_reduce`, but nothing is written on any rank but `root`.
    #[pyo3(signature = (data, out=None, *, root, op="sum", wait=true))]
    fn reduce(
        &self,
        data: Object,
        out: Option<Object>,
        root: usize,
        op: &str,
        wait: bool,
    ) -> PyResult<Request> {
        let is_root = self.rank() == root;
        let arrays = if is_root { in_place_or_into(data, out) } else { Arrays::only_input(data) }?;
        let reduction = arrays.element.reduction(op)?;
        self.collective(data.py(), arrays, wait, |world, data| world.reduce(data, reduction, root))
    }

    /// Copies `root`'s `data` into everyone else's.
    #[pyo3(signature = (data, *, root, wait=true))]
    fn broadcast(&self, data: Object, root: usize, wait: bool) -> PyResult<Request> {
        let access = if self.rank() == root { Access::Read } else { Access::Write };
        let arrays = Arrays::one(data, access)?;
        self.collective(data.py(), arrays, wait, |world, data| world.broadcast(data, root))
    }

    /// Fills `out` with all ranks' `data`, in rank order. `counts` gives their lengths, if they
    /// differ.
    #[pyo3(signature = (data, out, *, counts=None, wait=true))]
    fn all_gather(
        &self,
        data: Object,
        out: Object,
        counts: Option<Vec<usize>>,
        wait: bool,
    ) -> PyResult<Request> {
        let arrays = Arrays::two(data, out)?;
        let counts = counts.map(|counts| arrays.element.scale(counts));
        self.collective(data.py(), arrays, wait, |world, data| match &counts {
            Some(counts) => world.all_gather_v(data, Blocks::packed(counts)),
            None => world.all_gather(data),
        })
    }

    /// Cuts `data` into a block for each rank, and gives rank `r` the reduction of block `r`.
    /// `counts` gives the blocks' lengths, if they differ.
    #[pyo3(signature = (data, out, *, op="sum", counts=None, wait=true))]
    fn reduce_scatter(
        &self,
        data: Object,
        out: Object,
        op: &str,
        counts: Option<Vec<usize>>,
        wait: bool,
    ) -> PyResult<Request> {
        let arrays = Arrays::two(data, out)?;
        let reduction = arrays.element.reduction(op)?;
        let counts = counts.map(|counts| arrays.element.scale(counts));
        self.collective(data.py(), arrays, wait, |world, data| match &counts {
            Some(counts) => world.reduce_scatter_v(data, Blocks::packed(counts), reduction),
            None => world.reduce_scatter(data, reduction),
        })
    }

    /// Fills `root`'s `out` with all ranks' `data`, in rank order. The others may pass `None`.
    #[pyo3(signature = (data, out, *, root, wait=true))]
    fn gather(&self, data: Object, out: Object, root: usize, wait: bool) -> PyResult<Request> {
        let is_root = self.rank() == root;
        let arrays = if is_root { Arrays::two(data, out) } else { Arrays::only_input(data) }?;
        self.collective(data.py(), arrays, wait, |world, data| world.gather(data, root))
    }

    /// Gives rank `r` block `r` of `root`'s `data`. The others may pass `None` for it.
    #[pyo3(signature = (data, out, *, root, wait=true))]
    fn scatter(&self, data: Object, out: Object, root: usize, wait: bool) -> PyResult<Request> {
        let arrays =
            if self.rank() == root { Arrays::two(data, out) } else { Arrays::only_output(out) }?;
        self.collective(data.py(), arrays, wait, |world, data| world.scatter(data, root))
    }

    /// Sends block `j` of rank `i`'s `data` to block `i` of rank `j`'s `out`. If the blocks'
    /// lengths differ, every rank gives both lists of counts.
    #[pyo3(signature = (data, out, *, send_counts=None, recv_counts=None, wait=true))]
    fn all_to_all(
        &self,
        data: Object,
        out: Object,
        send_counts: Option<Vec<usize>>,
        recv_counts: Option<Vec<usize>>,
        wait: bool,
    ) -> PyResult<Request> {
        if send_counts.is_some() != recv_counts.is_some() {
            return Err(PyValueError::new_err("give both send_counts and recv_counts, or neither"));
        }
        let arrays = Arrays::two(data, out)?;
        let scale = |counts| arrays.element.scale(counts);
        let counts = send_counts.map(scale).zip(recv_counts.map(scale));
        self.collective(data.py(), arrays, wait, |world, data| match &counts {
            Some((sent, received)) => {
                world.all_to_all_v(data, Blocks::packed(sent), Blocks::packed(received))
            }
            None => world.all_to_all(data),
        })
    }

    /// Waits until every rank has got here.
    #[pyo3(signature = (*, wait=true))]
    fn barrier(&self, py: Python<'_>, wait: bool) -> PyResult<Request> {
        let world = self.world()?;
        self.call(py, Route::Collectives, Arrays::NONE, wait, |_, stream| {
            world.barrier_on(stream).map(|()| None)
        })
    }

    /// Sends `data` to the next receive of `destination` with the same `tag`. It may wait for that.
    #[pyo3(signature = (data, destination, *, tag=0, wait=true))]
    fn send(&self, data: Object, destination: usize, tag: u64, wait: bool) -> PyResult<Request> {
        let (route, lane) = (Route::Send { to: destination, tag }, self.world()?.lane(tag));
        self.call(data.py(), route, Arrays::one(data, Access::Read)?, wait, |data, _| {
            lane.send(data, destination).map(|()| None)
        })
    }

    /// Fills `data` from a send of the same type, length and `tag`. Without a `source` any rank may
    /// send it, and the request says which did.
    #[pyo3(signature = (data, source=None, *, tag=0, wait=true))]
    fn recv(&self, data: Object, source: Option<usize>, tag: u64, wait: bool) -> PyResult<Request> {
        let (route, lane) = (Route::Recv { from: source, tag }, self.world()?.lane(tag));
        self.call(data.py(), route, Arrays::one(data, Access::Write)?, wait, |data, _| match source
        {
            Some(source) => lane.recv(data, source).map(|()| None),
            None => lane.recv_any(data).map(Some),
        })
    }

    /// A graph that records the calls on this communicator and on the `others` that are made in its
    /// `with` block, instead of running them.
    #[pyo3(signature = (*others))]
    fn capture(this: Py<Self>, others: Vec<Py<Self>>) -> Graph {
        Graph::new([this].into_iter().chain(others).collect())
    }

    /// Fails this communicator on every rank, so that its calls end at once with an error.
    fn abort(&self) {
        if let Ok(world) = self.world() {
            world.abort();
        }
    }

    /// The ranks that are known to have exited, to be unresponsive or to have missed a `shrink`.
    fn lost_ranks(&self) -> Vec<usize> {
        self.member.lost_ranks()
    }

    /// A working communicator of all ranks but the `excluded`, even if this one has failed.
    ///
    /// It waits until they have all called it with the same list. Otherwise the error's `ranks` are
    /// those to exclude as well.
    fn shrink(&self, py: Python<'_>, excluded: Vec<usize>) -> PyResult<Self> {
        let closed = "the communicator is closed; abort it instead, to shrink it";
        let world = self.world().map_err(|_| PyValueError::new_err(closed))?;
        let shrunk = waiting::elsewhere(py, move || world.shrink(&excluded));
        Ok(self.successor(shrunk.inspect_err(|_| self.abort())?.map_err(exception)?))
    }

    /// How many processes wait to be admitted by `grow`. It does not block, and members hear of one
    /// at slightly different times.
    fn waiting(&self) -> usize {
        self.world().map_or(0, |world| world.waiting())
    }

    /// Admits all who wait, and returns the communicator of the members and those `newcomers`.
    ///
    /// All members call it together. They get `None` if nobody waits or a newcomer fails, and this
    /// communicator stays usable.
    fn grow(&self, py: Python<'_>) -> PyResult<Option<Self>> {
        Ok(self.blocking(py, hccl::Communicator::grow)?.map(|world| self.successor(world)))
    }

    /// The ranks that were admitted by the `grow` that made this communicator.
    #[getter]
    fn newcomers(&self) -> PyResult<Vec<usize>> {
        Ok(self.world()?.newcomers())
    }

    /// The bytes with which any number of processes can `join`. All members call it together.
    fn invite(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        Ok(self.blocking(py, hccl::Communicator::invite)?.to_bytes().into())
    }

    /// Waits for this rank's collectives, and ends its use of the communicator. Unfinished sends
    /// and receives fail. To the others, this rank has exited.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let closed = self.member.close(py);
        logging::flush(py);
        closed
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    /// Closes it, after an `abort` if there is an exception.
    #[pyo3(signature = (kind, *_details))]
    fn __exit__(&self, kind: Object, _details: &Bound<'_, PyTuple>) -> PyResult<()> {
        if !kind.is_none() {
            self.abort();
        }
        self.close(kind.py())
    }

    fn __repr__(&self) -> String {
        format!("<hccl.Communicator: rank {} of {}>", self.rank(), self.size())
    }
}

impl Communicator {
    fn of(world: hccl::Communicator) -> Self {
        Self { member: Arc::new(Member::new(world)), timeout: None }
    }

    fn successor(&self, world: hccl::Communicator) -> Self {
        Self { timeout: self.timeout, ..Self::of(world) }
    }

    /// Makes a collective `call` that cannot be queued, after those that are.
    fn blocking<T: Send + 'static>(
        &self,
        py: Python<'_>,
        call: fn(&hccl::Communicator) -> hccl::Result<T>,
    ) -> PyResult<T> {
        let world = self.world()?;
        let finished = self.member.finish_collectives(py);
        let outcome = finished.and_then(|()| waiting::elsewhere(py, move || call(&world)));
        outcome.inspect_err(|_| self.abort())?.map_err(exception)
    }

    fn world(&self) -> PyResult<hccl::Communicator> {
        self.member.world()
    }

    fn collective(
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

    fn call(
        &self,
        py: Python<'_>,
        route: Route,
        arrays: Arrays,
        wait: bool,
        call: impl FnOnce(Operands<'_>, &Stream) -> hccl::Result<Option<Sender>>,
    ) -> PyResult<Request> {
        if let Some(recorder) = self.member.recorder() {
            let sender = recorder.record(arrays, call)?;
            return Ok(Request { member: self.member.clone(), route, call: None, sender });
        }
        let is_large = arrays.bytes() >= BACKGROUND_BYTES;
        let (call, sender) = self.member.queue(route, self.timeout, arrays, call)?;
        self.request(py, (route, call, sender), wait, is_large)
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
            // The caller gets no request to go on with, and takes its arrays back.
            let outcome = self.member.wait(py, (route, &call), Duration::MAX);
            outcome.inspect_err(|_| self.abort())?.transpose().map_err(exception)?;
        } else if is_large {
            self.member.tracks().start(route);
        }
        Ok(Request { member: self.member.clone(), route, call: Some(call), sender })
    }
}

fn in_place_or_into(data: Object, out: Option<Object>) -> PyResult<Arrays> {
    out.map_or_else(|| Arrays::one(data, Access::Write), |out| Arrays::two(data, out))
}

//! `hccl.Communicator`. This file has its methods as Python sees them, which must be in one block.

mod calls;
mod collectives;
mod output;
mod scan;
mod split;
mod transfers;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hccl::RootInfo;
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

pub use calls::BACKGROUND_BYTES;
pub use output::ArrayRequest;
pub use transfers::NO_RANK;

use crate::array::Arrays;
use crate::config::Config;
use crate::error::exception;
use crate::graph::Graph;
use crate::logging;
use crate::member::Member;
use crate::request::Request;
use crate::tracks::Route;
use crate::waiting::{self, Seconds};

type Object<'a, 'py> = &'a Bound<'py, PyAny>;

/// A call's request, or the array that it has made.
type Answer<'py> = PyResult<Bound<'py, PyAny>>;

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
/// A call takes arrays with the buffer protocol or DLPack. It writes to `out` and returns a request,
/// or else returns a new array. With `wait=False` it returns a request at once, and the arrays are
/// its own until that is over.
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

    /// A communicator of the ranks that give the same `color`, numbered by `key` and then as here.
    ///
    /// All ranks call this. One whose color is `None` gets `None`.
    #[pyo3(signature = (color, key=0, config=None))]
    fn split(
        &self,
        py: Python<'_>,
        color: Option<i64>,
        key: i64,
        config: Option<&Config>,
    ) -> PyResult<Option<Self>> {
        split::members(self, py, color, key)?.map(|ranks| self.subset(ranks, config)).transpose()
    }

    /// This same communicator, with another limit on how long a call waits without progress.
    fn with_timeout(&self, timeout: Seconds) -> Self {
        Self { member: self.member.clone(), timeout: Some(timeout.0) }
    }

    /// Has `hccl status` call each rank by this number, in all communicators on the same links.
    fn _set_global_ranks(&self, numbers: Vec<usize>) -> PyResult<()> {
        hccl::internal::set_global_ranks(&self.world()?, &numbers).map_err(exception)
    }

    /// Whether the user has broken off a wait, after which `close` waits for no peer.
    fn _was_interrupted(&self) -> bool {
        self.member.was_interrupted.load(Relaxed)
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

    /// Each rank's server, numbered from 0. The ranks of one server share memory.
    #[getter]
    fn servers(&self) -> PyResult<Vec<usize>> {
        Ok(self.world()?.servers())
    }

    /// The calls on Python objects. They unpickle what peers send, and so trust them to run code.
    #[getter]
    fn pickled<'py>(this: &Bound<'py, Self>) -> Answer<'py> {
        let py = this.py();
        py.import(intern!(py, "hccl._pickled"))?.call_method1(intern!(py, "Pickled"), (this,))
    }

    /// Gives every rank the reduction of all ranks' `data`: in `out`, or else `in_place`, or else
    /// in a new array.
    #[pyo3(signature = (data, out=None, *, op="sum", in_place=true, wait=true))]
    fn all_reduce<'py>(
        &self,
        data: Object<'_, 'py>,
        out: Option<Object<'_, 'py>>,
        op: &str,
        in_place: bool,
        wait: bool,
    ) -> Answer<'py> {
        collectives::reduce(self, (data, out.or(in_place.then_some(data))), (op, None), wait)
    }

    /// As `all_reduce`, but only `root` gets the result.
    #[pyo3(signature = (data, out=None, *, root, op="sum", in_place=true, wait=true))]
    fn reduce<'py>(
        &self,
        data: Object<'_, 'py>,
        out: Option<Object<'_, 'py>>,
        root: usize,
        op: &str,
        in_place: bool,
        wait: bool,
    ) -> Answer<'py> {
        collectives::reduce(self, (data, out.or(in_place.then_some(data))), (op, Some(root)), wait)
    }

    /// Gives rank `r` the reduction of the `data` of ranks 0 to `r`, in that order.
    ///
    /// An `exclusive` scan stops before `r`, and gives rank 0 the identity of `op`.
    #[pyo3(signature = (data, out=None, *, op="sum", exclusive=false, wait=true))]
    fn scan<'py>(
        &self,
        data: Object<'_, 'py>,
        out: Option<Object<'_, 'py>>,
        op: &str,
        exclusive: bool,
        wait: bool,
    ) -> Answer<'py> {
        scan::scan(self, (data, out), (op, exclusive), wait)
    }

    /// Copies `root`'s `data` into everyone else's.
    #[pyo3(signature = (data, *, root, wait=true))]
    fn broadcast(&self, data: Object, root: usize, wait: bool) -> PyResult<Request> {
        collectives::broadcast(self, data, root, wait)
    }

    /// Gives every rank all ranks' `data`, in rank order. `counts` gives their lengths, if they
    /// differ.
    #[pyo3(signature = (data, out=None, *, counts=None, wait=true))]
    fn all_gather<'py>(
        &self,
        data: Object<'_, 'py>,
        out: Option<Object<'_, 'py>>,
        counts: Option<Vec<usize>>,
        wait: bool,
    ) -> Answer<'py> {
        collectives::all_gather(self, (data, out), counts, wait)
    }

    /// Cuts `data` into a block for each rank, and gives rank `r` the reduction of block `r`.
    /// `counts` gives the blocks' lengths, if they differ.
    #[pyo3(signature = (data, out=None, *, op="sum", counts=None, wait=true))]
    fn reduce_scatter<'py>(
        &self,
        data: Object<'_, 'py>,
        out: Option<Object<'_, 'py>>,
        op: &str,
        counts: Option<Vec<usize>>,
        wait: bool,
    ) -> Answer<'py> {
        collectives::reduce_scatter(self, (data, out), (op, counts), wait)
    }

    /// Gives `root` all ranks' `data`, in rank order. The others may pass `None` for `out`, and
    /// then get a request too.
    #[pyo3(signature = (data, out=None, *, root, wait=true))]
    fn gather<'py>(
        &self,
        data: Object<'_, 'py>,
        #[pyo3(from_py_with = even_none)] out: Option<Bound<'py, PyAny>>,
        root: usize,
        wait: bool,
    ) -> Answer<'py> {
        collectives::gather(self, (data, out.as_ref()), root, wait)
    }

    /// Gives rank `r` block `r` of `root`'s `data`. The others may pass `None` for it. Either all
    /// ranks give `out`, or none does.
    #[pyo3(signature = (data, out=None, *, root, wait=true))]
    fn scatter<'py>(
        &self,
        data: Object<'_, 'py>,
        out: Option<Object<'_, 'py>>,
        root: usize,
        wait: bool,
    ) -> Answer<'py> {
        collectives::scatter(self, (data, out), root, wait)
    }

    /// Makes block `j` of rank `i`'s `data` block `i` of rank `j`'s result. If the blocks' lengths
    /// differ, every rank gives both lists of counts.
    #[pyo3(signature = (data, out=None, *, send_counts=None, recv_counts=None, wait=true))]
    fn all_to_all<'py>(
        &self,
        data: Object<'_, 'py>,
        out: Option<Object<'_, 'py>>,
        send_counts: Option<Vec<usize>>,
        recv_counts: Option<Vec<usize>>,
        wait: bool,
    ) -> Answer<'py> {
        collectives::all_to_all(self, (data, out), (send_counts, recv_counts), wait)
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
        let arrays = transfers::outgoing(data, destination)?;
        transfers::send(self, data.py(), arrays, (destination, tag), wait)
    }

    /// Fills `data` from a send of the same type, length and `tag`. Without a `source` any rank may
    /// send it, and the request says which did.
    #[pyo3(signature = (data, source=None, *, tag=0, wait=true))]
    fn recv(&self, data: Object, source: Option<usize>, tag: u64, wait: bool) -> PyResult<Request> {
        transfers::recv(self, data.py(), transfers::incoming(data, source)?, (source, tag), wait)
    }

    /// Makes a `send` of `data` and a `recv` together, so that neither waits for the other.
    ///
    /// `out` may overlap `data`. Without it the result is a new array like `data`. The receive has
    /// the send's `tag`, unless there is a `recv_tag`.
    #[pyo3(signature = (data, out=None, *, destination, source, tag=0, recv_tag=None))]
    fn sendrecv<'py>(
        &self,
        data: Object<'_, 'py>,
        out: Option<Object<'_, 'py>>,
        destination: usize,
        source: Option<usize>,
        tag: u64,
        recv_tag: Option<u64>,
    ) -> Answer<'py> {
        let source = (source, recv_tag.unwrap_or(tag));
        transfers::sendrecv(self, (data, out), (destination, tag), source)
    }

    /// A graph that records the calls on this communicator and on the `others` that are made in its
    /// `with` block, instead of running them.
    #[pyo3(signature = (*others))]
    fn capture(this: Py<Self>, others: Vec<Py<Self>>) -> Graph {
        Graph::new([this].into_iter().chain(others).collect())
    }

    /// Raises `ValueError` during a capture, since a graph cannot hold `what`.
    fn _refuse_in_capture(&self, what: &str) -> PyResult<()> {
        self.refuse_in_capture(what)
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

    fn world(&self) -> PyResult<hccl::Communicator> {
        self.member.world()
    }
}

/// Tells an argument that is `None` from one that is left out.
fn even_none<'py>(argument: Object<'_, 'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
    Ok(Some(argument.clone()))
}

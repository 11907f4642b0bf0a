//! From a caller's arguments to a checked request. Nothing here has a visible effect.

mod even;
pub(crate) mod lane;
mod name;
mod sender;
mod signature;
mod step;
mod summary;
mod uneven;

use hccl_plan::Collective;
use smallvec::SmallVec;

pub(crate) use name::CallName;
pub use sender::Sender;
pub(crate) use signature::{Op, Signature};
pub use step::NOTIFIES;
pub(crate) use step::{Action, Notifies, Primitive, Step};
pub(crate) use summary::{Shape, Summary};
pub use uneven::Blocks;

use crate::base::{Access, Error, ErrorKind, Memory, Result, Use};
use crate::{DataType, Reduction};

/// A shorter sum gains little from compression, and is often a count or a norm that should be exact.
const COMPRESS_FROM: usize = 16 << 10;

/// The caller's rank, and its communicator's size.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Position {
    pub rank: usize,
    pub ranks: usize,
}

impl Position {
    #[inline]
    pub fn check(self, name: &str, rank: usize) -> Result<()> {
        if rank < self.ranks {
            return Ok(());
        }
        let last = self.ranks - 1;
        Err(Error::invalid(format!("{name} is {rank}; it must be a rank from 0 to {last}")))
    }
}

/// Who talks to whom.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Pattern {
    Collective(Collective),
    Send { to: usize },
    Recv { from: usize },
    RecvAny,
}

/// How much of the data a rank has in one of its buffers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Share {
    All,
    OwnBlock,
    Nothing,
}

impl Pattern {
    /// One word for a transfer's direction and peer. It is 0 for any collective.
    #[inline(always)]
    pub fn code(self) -> u64 {
        match self {
            Self::Collective(_) => 0,
            Self::Send { to } => (to as u64) << 2 | 1,
            Self::Recv { from } => (from as u64) << 2 | 2,
            Self::RecvAny => 3,
        }
    }

    /// The transfer with a known peer that has this [`code`](Self::code).
    pub fn from_code(code: u64) -> Option<Self> {
        match (code & 3, (code >> 2) as usize) {
            (1, to) => Some(Self::Send { to }),
            (2, from) => Some(Self::Recv { from }),
            _ => None,
        }
    }

    /// The shares of the input and of the output.
    #[inline(always)]
    pub fn shares(self, rank: usize) -> (Share, Share) {
        use Collective::*;
        use Share::*;
        let on = |root| if rank == root { All } else { Nothing };
        match self {
            Self::Collective(AllReduce | AllToAll | Barrier) => (All, All),
            Self::Collective(Broadcast { root }) if rank == root => (All, Nothing),
            Self::Collective(Broadcast { .. }) | Self::Recv { .. } | Self::RecvAny => {
                (Nothing, All)
            }
            Self::Collective(Reduce { root }) => (All, on(root)),
            Self::Collective(AllGather) => (OwnBlock, All),
            Self::Collective(ReduceScatter) => (All, OwnBlock),
            Self::Collective(Scatter { root }) => (on(root), OwnBlock),
            Self::Collective(Gather { root }) => (OwnBlock, on(root)),
            Self::Send { .. } => (All, Nothing),
            Self::Collective(other) => unreachable!("no method calls {other}"),
        }
    }
}

/// How a buffer is cut into blocks.
#[derive(Clone, Copy)]
pub(crate) enum Cut<T> {
    /// This many bytes, cut as the algorithm likes.
    Free { bytes: usize },
    /// One block of this many bytes for each rank.
    Equal { block: usize },
    /// As the caller says, in elements of this size.
    Uneven { blocks: T, size: usize },
}

impl<T> Cut<T> {
    pub fn map<'a, U>(&'a self, convert: impl FnOnce(&'a T) -> U) -> Cut<U> {
        match *self {
            Self::Free { bytes } => Cut::Free { bytes },
            Self::Equal { block } => Cut::Equal { block },
            Self::Uneven { ref blocks, size } => Cut::Uneven { blocks: convert(blocks), size },
        }
    }
}

/// A buffer as schedules see it. For one that holds only its rank's block, `base` is where the
/// whole would start; so a call is in place when its two bases are equal.
#[derive(Clone, Copy)]
pub(crate) struct Layout<'a> {
    pub base: *mut u8,
    pub cut: Cut<Blocks<'a>>,
}

/// A call whose arguments are sound: every block that its schedule names is valid memory, and
/// no written block overlaps another, except as in place.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub signature: Signature,
    pub pattern: Pattern,
    pub lane: u64,
    /// A hash of the count vectors that all ranks must agree on.
    pub shared_counts: u64,
    /// The size that all ranks know. An all-to-all has none.
    pub shared_bytes: usize,
    pub input: Layout<'a>,
    pub output: Layout<'a>,
    pub in_place: bool,
    /// Whether it is several calls fused, of which one would not be compressed by itself.
    pub has_exact_part: bool,
    pub storage: [Option<Use<'a>>; 2],
    /// Where a receive from any rank says which it was.
    pub sender: Option<&'a Sender>,
}

impl Request<'_> {
    /// One that has no data, and so only has its ranks agree on it.
    pub fn empty(signature: Signature, pattern: Pattern, lane: u64) -> Request<'static> {
        let nothing = Layout { base: std::ptr::null_mut(), cut: Cut::Free { bytes: 0 } };
        Request {
            signature,
            pattern,
            lane,
            shared_counts: 0,
            shared_bytes: 0,
            input: nothing,
            output: nothing,
            in_place: false,
            has_exact_part: false,
            storage: [None; 2],
            sender: None,
        }
    }

    /// The size that the algorithm is chosen by. The ranks of an all-to-all each go by their own.
    #[inline(always)]
    pub fn bytes_to_choose_by(&self, ranks: usize) -> usize {
        match (self.pattern, self.input.cut) {
            (Pattern::Collective(Collective::AllToAll), Cut::Equal { block }) => block * ranks,
            (Pattern::Collective(Collective::AllToAll), Cut::Uneven { blocks, size }) => {
                blocks.elements().saturating_mul(size)
            }
            _ => self.shared_bytes,
        }
    }

    /// Whether a communicator that compresses does so to this call.
    #[inline]
    pub fn is_compressible(&self) -> bool {
        let Signature { data_type, reduction, .. } = self.signature;
        data_type == DataType::F32
            && matches!(reduction, Some(Reduction::Sum | Reduction::Average))
            && self.shared_bytes >= COMPRESS_FROM
            && !self.has_exact_part
    }

    #[inline]
    pub fn has_storage(&self) -> bool {
        self.storage[0].is_some() || self.storage[1].is_some()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    /// Input and output are one buffer.
    InPlace,
    Separate,
    Raw {
        count: usize,
    },
}

/// The memory of a call, as its caller gives it.
#[derive(Clone, Copy)]
pub(crate) struct Buffers<'a> {
    pub data_type: DataType,
    pub input: Memory<'a>,
    pub output: Memory<'a>,
    pub form: Form,
}

/// The arguments that every call has.
pub(crate) struct Arguments<'a> {
    pub position: Position,
    pub lane: u64,
    pub op: Op,
    pub pattern: Pattern,
    pub reduction: Option<Reduction>,
    pub buffers: Buffers<'a>,
}

impl<'a> Arguments<'a> {
    /// Checks all but the memory, and fills in the rest of a request.
    #[inline(always)]
    fn request(
        &self,
        count: usize,
        shared_bytes: usize,
        (input, output): (Layout<'a>, Layout<'a>),
        in_place: bool,
    ) -> Result<Request<'a>> {
        let Self { op, pattern, reduction, lane, .. } = *self;
        lane::check(lane)?;
        let data_type = self.buffers.data_type;
        if let Some(reduction) = reduction.filter(|it| !it.applies_to(data_type)) {
            return Err(irreducible(data_type, reduction));
        }
        let root = match pattern {
            Pattern::Collective(collective) => collective.root().unwrap_or(0),
            _ => 0,
        };
        let (read, written) = pattern.shares(self.position.rank);
        let claim = |memory: &Memory<'a>, share, access| {
            memory.storage.filter(|_| share != Share::Nothing).map(|storage| (storage, access))
        };
        Ok(Request {
            signature: Signature { op, data_type, reduction, root, count: count as u64 },
            pattern,
            lane,
            shared_counts: 0,
            shared_bytes,
            input,
            output,
            in_place,
            has_exact_part: false,
            storage: [
                claim(&self.buffers.input, read, Access::Read),
                claim(&self.buffers.output, written, Access::Write),
            ],
            sender: None,
        })
    }
}

#[cold]
pub(crate) fn irreducible(data_type: DataType, reduction: Reduction) -> Error {
    let message = match Reduction::Sum.applies_to(data_type) {
        true => format!("bitwise {reduction} needs integers, not {data_type}; convert them first"),
        false if data_type == DataType::HiF8 => format!(
            "data type {data_type} can be moved but not reduced, since this library has no confirmed \
             description of its encoding; convert it first"
        ),
        false => format!("data type {data_type} can be moved but not reduced; convert it first"),
    };
    Error::new(ErrorKind::Unsupported, message)
}

/// The bytes of `count` elements at `start`, if any buffer could hold them.
#[inline(always)]
pub(crate) fn extent(
    name: &str,
    start: *const u8,
    count: Option<usize>,
    size: usize,
) -> Result<usize> {
    let bytes = count.and_then(|count| count.checked_mul(size));
    match bytes.filter(|&bytes| bytes <= isize::MAX as usize) {
        // Nothing that starts in the lower half of the addresses can wrap.
        Some(bytes) if start.addr().cast_signed() > 0 => Ok(bytes),
        Some(1..) if start.is_null() => Err(null(name)),
        Some(bytes) if start.addr().checked_add(bytes).is_some() => Ok(bytes),
        _ => Err(too_large(name)),
    }
}

/// Checks raw memory against the end of its allocation, if this library made that.
#[inline(always)]
pub(crate) fn check_bounds(name: &str, start: *const u8, bytes: usize) -> Result<()> {
    hcomm::check_bounds(start, bytes).map_err(|room| overrun(name, start, bytes, room))
}

#[cold]
fn overrun(name: &str, start: *const u8, bytes: usize, room: usize) -> Error {
    Error::invalid(match room {
        0 => format!(
            "the {name} buffer, at {start:p}, was freed or unmapped, or lies past the end of its \
             allocation; check the address"
        ),
        _ => format!(
            "the {name} buffer needs {bytes} bytes at {start:p}, but its allocation ends after \
             {room}; check the count, and whether it is in elements or bytes"
        ),
    })
}

#[cold]
fn null(name: &str) -> Error {
    Error::new(ErrorKind::NullBuffer, format!("the {name} buffer is null"))
}

#[cold]
fn too_large(name: &str) -> Error {
    Error::invalid(format!(
        "the count is too large: the {name} buffer would not fit in memory; \
         counts are in elements, not bytes"
    ))
}

#[cold]
fn overlap() -> Error {
    Error::invalid(
        "the input and output buffers overlap, but not as an in-place call lays them out; \
         use separate buffers, or make this rank's blocks coincide",
    )
}

/// Checks that no receive of a batch writes what another of its transfers uses.
pub(crate) fn check_apart<'a>(transfers: impl Iterator<Item = &'a Request<'a>>) -> Result<()> {
    let mut buffers = SmallVec::<[_; 16]>::new();
    for (index, transfer) in transfers.enumerate().filter(|(_, t)| t.shared_bytes > 0) {
        let start = transfer.output.base.addr();
        let writes = matches!(transfer.pattern, Pattern::Recv { .. });
        buffers.push((start, start + transfer.shared_bytes, writes, index));
    }
    buffers.sort_unstable();
    // The furthest end so far, and whose it is: of all buffers, and of those written.
    let (mut used, mut written) = ((0, 0), (0, 0));
    for (start, end, writes, index) in buffers {
        let (reach, other) = if writes { used } else { written };
        if start < reach {
            return Err(Error::invalid(format!(
                "the buffers of transfers {other} and {index} overlap; give each receive its own"
            )));
        }
        used = used.max((end, index));
        if writes {
            written = (end, index);
        }
    }
    Ok(())
}

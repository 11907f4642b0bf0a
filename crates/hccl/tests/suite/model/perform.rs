//! Makes a case's call on one rank, in any of the ways that a caller can.

use std::ops::Range;
use std::ptr;

use bytemuck::{cast_slice, cast_slice_mut};
use hccl::{Buffer, Communicator, DataMut, DataType, Element, Operands, Stream};

use super::layout::Side;
use super::{Case, Op};
use crate::harness::{Random, assert_same};

/// The elements on each side of a buffer that must stay as they are.
const MARGIN: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Slices,
    Queued,
    /// In place, it gives the stream two handles that overlap.
    QueuedPair,
    Raw,
    RawQueued,
}

/// What each rank may choose for itself.
#[derive(Clone, Copy, Debug)]
pub struct Style {
    form: Form,
    in_place: bool,
    /// For the input and the output: whether it is in a [`Buffer`], and how far off alignment.
    shareable: [bool; 2],
    skew: [usize; 2],
    /// Whether a side that is not needed is empty or null.
    omits: bool,
}

impl Style {
    pub fn random(random: &mut Random, case: &Case) -> Self {
        use Form::*;
        let form = random.pick(&[Slices, Slices, Queued, QueuedPair, Raw, RawQueued]);
        let in_place = match case.op {
            Op::Broadcast | Op::SendRecv => true,
            Op::AlltoAllV | Op::AlltoAllVC if !case.symmetric => false,
            _ => random.one_in(2),
        };
        Self {
            form,
            in_place,
            shareable: [(); 2].map(|()| matches!(form, Queued | QueuedPair) || random.one_in(2)),
            skew: [(); 2].map(|()| random.pick(&[0, 0, 1, 3, 17])),
            omits: !in_place && random.one_in(2),
        }
    }
}

/// Makes the call, and compares every byte in and around its buffers with the reference.
pub fn check(world: &Communicator, case: &Case, style: Style) {
    let call = Call::new(world, case, style);
    let mut expected = call.images();
    let found = call.perform(&expected);
    let (arena, range) = call.place(1);
    case.paint(&call.sides[1], &mut expected[arena], range.start);
    for (arena, name) in ["first", "second"].into_iter().enumerate() {
        let what = format!("{}: the {name} allocation", call.name());
        assert_same(&found[arena], &expected[arena], &what);
    }
}

/// Makes the call, and returns the blocks of its output.
pub fn outcome(world: &Communicator, case: &Case, style: Style) -> Vec<u8> {
    let call = Call::new(world, case, style);
    let (found, (arena, range)) = (call.perform(&call.images()), call.place(1));
    let (output, size) = (&call.sides[1], case.data_type.size());
    let block = |block: usize| {
        let first = (range.start + output.displacements[block]) * size;
        &found[arena][first..][..output.counts[block] * size]
    };
    (0..output.contents.len()).map(block).collect::<Vec<_>>().concat()
}

struct Call<'a> {
    world: &'a Communicator,
    case: &'a Case,
    style: Style,
    sides: [Side; 2],
    matrix: Vec<usize>,
}

impl<'a> Call<'a> {
    fn new(world: &'a Communicator, case: &'a Case, style: Style) -> Self {
        let mut sides: [Side; 2] = case.sides(world.rank(), style.in_place).into();
        for side in sides.iter_mut().filter(|side| style.omits && side.contents.is_empty()) {
            side.len = 0;
        }
        let pairs = 0..if case.op == Op::AlltoAllVC { case.ranks.pow(2) } else { 0 };
        let matrix = pairs.map(|pair| case.count_between(pair / case.ranks, pair % case.ranks));
        Self { world, case, style, sides, matrix: matrix.collect() }
    }

    fn name(&self) -> String {
        format!("rank {}, {:?}, {:?}", self.world.rank(), self.case, self.style)
    }

    /// Which of the two allocations holds a side, and where.
    fn place(&self, side: usize) -> (usize, Range<usize>) {
        let Side { offset, len, .. } = self.sides[side];
        let (arena, offset) = if self.style.in_place { (0, offset) } else { (side, 0) };
        let start = MARGIN + self.style.skew[arena] + offset;
        (arena, start..start + len)
    }

    /// The two allocations before the call.
    fn images(&self) -> [Vec<u8>; 2] {
        let mut images = [0, 1].map(|arena| {
            let places = [self.place(0), self.place(1)].into_iter().filter(|at| at.0 == arena);
            let len = places.map(|(_, range)| range.end + MARGIN).max().unwrap_or(0);
            // Different on each rank, so that copying a margin from a peer shows.
            vec![0x80 | (2 * self.world.rank() + arena) as u8; len * self.case.data_type.size()]
        });
        self.case.paint(&self.sides[0], &mut images[0], self.place(0).1.start);
        images
    }

    /// The two allocations after the call.
    fn perform(&self, images: &[Vec<u8>; 2]) -> [Vec<u8>; 2] {
        use hccl::{F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, F8E8M0, HiF8, bf16, f16};
        macro_rules! for_one_of {
            ($($element:ty),*) => {
                match self.case.data_type {
                    $(<$element>::DATA_TYPE => self.perform_as::<$element>(images),)*
                    other => panic!("no element type stands for {other}"),
                }
            };
        }
        for_one_of!(
            i8, u8, i16, u16, i32, u32, i64, u64, f16, bf16, f32, f64, i128, HiF8, F8E4M3, F8E5M2,
            F8E8M0, F8E4M3Fnuz, F8E5M2Fnuz
        )
    }

    fn perform_as<T: Element>(&self, images: &[Vec<u8>; 2]) -> [Vec<u8>; 2] {
        let mut arenas = [0, 1].map(|n| Arena::<T>::new(&images[n], self.style.shareable[n]));
        let [(_, input), (arena, output)] = [self.place(0), self.place(1)];
        let both = input.start.min(output.start)..input.end.max(output.end);
        let (stream, [first, second]) = (Stream::new(), &mut arenas);
        let result = match (self.style.form, self.style.in_place) {
            (Form::Slices, true) => first.lend(|data| self.issue(&mut data[both])),
            (Form::Slices, false) => {
                first.lend(|from| second.lend(|to| self.issue((&from[input], &mut to[output]))))
            }
            (Form::Queued, true) => self.issue(stream.with(&first.slice(both))),
            (Form::Queued | Form::QueuedPair, _) => {
                self.issue(stream.with_pair(&arenas[0].slice(input), &arenas[arena].slice(output)))
            }
            (Form::Raw | Form::RawQueued, _) => {
                let pointers = [arenas[0].pointer(input), arenas[arena].pointer(output)];
                self.issue_raw(pointers, T::DATA_TYPE, &stream)
            }
        };
        if let Err(error) = result.and_then(|()| stream.synchronize()) {
            panic!("{}: {error}", self.name());
        }
        arenas.map(|mut arena| arena.lend(|elements| cast_slice(elements).to_vec()))
    }

    fn issue_raw(
        &self,
        pointers: [*mut u8; 2],
        data_type: DataType,
        stream: &Stream,
    ) -> hccl::Result<()> {
        let is_null = |side: usize| self.style.omits && self.sides[side].len == 0;
        let [input, output] =
            [0, 1].map(|n| if is_null(n) { ptr::null_mut() } else { pointers[n] });
        let count = self.case.count_between(self.world.rank(), self.world.rank());
        let stream = (self.style.form == Form::RawQueued).then_some(stream);
        // SAFETY: the arenas hold both sides, and are left alone until the stream is synchronized.
        self.issue(unsafe { Operands::raw(input, output, count, data_type, stream) })
    }

    fn issue<'b>(&'b self, data: impl DataMut<'b>) -> hccl::Result<()> {
        let Self { world, sides: [input, output], .. } = self;
        let Case { op, reduction, root, ranks, .. } = *self.case;
        match op {
            Op::AllReduce => world.all_reduce(data, reduction),
            Op::Reduce => world.reduce(data, reduction, root),
            Op::ReduceScatter => world.reduce_scatter(data, reduction),
            Op::ReduceScatterV => world.reduce_scatter_v(data, input.blocks(), reduction),
            Op::Broadcast => world.broadcast(data, root),
            Op::AllGather => world.all_gather(data),
            Op::AllGatherV => world.all_gather_v(data, output.blocks()),
            Op::Scatter => world.scatter(data, root),
            Op::Gather => world.gather(data, root),
            Op::AlltoAll => world.all_to_all(data),
            Op::AlltoAllV => world.all_to_all_v(data, input.blocks(), output.blocks()),
            Op::AlltoAllVC => world.all_to_all_vc(data, &self.matrix),
            Op::SendRecv if ranks > 1 && world.rank() == root => {
                world.send(data, (root + 1) % ranks)
            }
            Op::SendRecv if !output.contents.is_empty() => world.recv(data, root),
            Op::SendRecv => Ok(()),
        }
    }
}

/// One allocation, of either kind.
enum Arena<T: Element> {
    Plain(Vec<T>),
    Shareable(Buffer<T>),
}

impl<T: Element> Arena<T> {
    fn new(image: &[u8], shareable: bool) -> Self {
        let len = image.len() / size_of::<T>();
        let mut arena = match shareable {
            true => Self::Shareable(Buffer::zeroed(len).unwrap()),
            false => Self::Plain(vec![T::zeroed(); len]),
        };
        arena.lend(|elements| cast_slice_mut(elements).copy_from_slice(image));
        arena
    }

    fn lend<R>(&mut self, user: impl FnOnce(&mut [T]) -> R) -> R {
        match self {
            Self::Plain(elements) => user(elements),
            Self::Shareable(buffer) => user(&mut buffer.write().unwrap()),
        }
    }

    fn slice(&self, range: Range<usize>) -> Buffer<T> {
        let Self::Shareable(buffer) = self else { panic!("streams take only buffers") };
        buffer.slice(range).unwrap()
    }

    fn pointer(&mut self, range: Range<usize>) -> *mut u8 {
        let start = match self {
            Self::Plain(elements) => elements.as_mut_ptr(),
            Self::Shareable(buffer) => buffer.as_ptr(),
        };
        start.wrapping_add(range.start).cast()
    }
}

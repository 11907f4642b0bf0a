//! Random graphs give what their calls give one by one.
//!
//! All ranks draw the same calls, but each its own buffers, so their dependencies differ.

use hccl::{Blocks, Buffer, Communicator, Config, DataType, Operands, Reduction, Result, Stream};

use crate::harness::{Job, Random, assert_same};
use crate::model::Op;

const CALLS: usize = 60;

/// Memory that is cut into slots, each of which has room for any call.
struct Arena {
    bytes: Buffer<u8>,
    slots: usize,
    slot_bytes: usize,
}

struct Program<'a> {
    /// The world, and the ranks of this one's parity.
    worlds: &'a [Communicator; 2],
    types: &'a [DataType],
    seed: usize,
}

impl Program<'_> {
    fn issue(&self, arena: &Arena, stream: &Stream) -> Result<()> {
        let mut shared = Random::new(&[self.seed]);
        let mut own = Random::new(&[self.seed, self.worlds[0].rank()]);
        // Few kinds in each graph, or little would be fused.
        let ops = [(); 3].map(|()| shared.pick(&Vec::from_iter(Op::all())));
        let types = [(); 2].map(|()| shared.pick(self.types));
        let widest = types.iter().map(|it| it.size()).fold(8, usize::max);
        for _ in 0..CALLS {
            let slots = own.permutation(arena.slots);
            let slot = |index: usize| arena.bytes.as_ptr().wrapping_add(index * arena.slot_bytes);
            let [from, into] = [0, 1].map(|it| slot(slots[it]).wrapping_add(8 * own.below(4)));
            if own.one_in(4) {
                // SAFETY: the slots are apart, and nothing else uses them until a synchronize.
                unsafe { stream.copy_raw(into, from, own.below(arena.slot_bytes - 32)) }?;
            }
            let world = self.worlds[usize::from(shared.one_in(4))].lane(shared.below(2) as u64);
            if shared.one_in(40) {
                world.barrier_on(stream)?;
            }
            let most = (arena.slot_bytes - 32) / widest / self.worlds[0].size();
            let most = if shared.one_in(5) { most } else { most.min(20) };
            let count = shared.below(most);
            let call = Call { op: shared.pick(&ops), data_type: shared.pick(&types), count };
            let mut details = Random::new(&[shared.below(1 << 32)]);
            call.issue(&world, stream, (from, into, own.one_in(3)), &mut details)?;
        }
        Ok(())
    }
}

#[derive(Clone, Copy)]
struct Call {
    op: Op,
    data_type: DataType,
    count: usize,
}

impl Call {
    fn issue(
        self,
        world: &Communicator,
        stream: &Stream,
        (from, into, in_place): (*mut u8, *mut u8, bool),
        random: &mut Random,
    ) -> Result<()> {
        let (Self { op, data_type, count }, rank, size) = (self, world.rank(), world.size());
        // SAFETY: each pointer has room for `count` elements for every rank, until a synchronize.
        let raw = |from: *mut u8, into, count| unsafe {
            Operands::raw(from, into, count, data_type, Some(stream))
        };
        let (root, reduction) = (random.below(size.min(2)), random.pick(REDUCTIONS));
        let matrix = Vec::from_iter((0..size * size).map(|_| random.below(count + 1)));
        let (counts, row) = (&matrix[..size], &matrix[rank * size..][..size]);
        let column = Vec::from_iter(matrix.iter().skip(rank).step_by(size).copied());
        let backwards = Vec::from_iter((0..size).rev().map(|block| block * count));
        let spread = |counts| Blocks::displaced(counts, &backwards);
        let whole = raw(if in_place { into } else { from }, into, count);
        let own_block = into.wrapping_add(rank * count * data_type.size());
        let part = if in_place { own_block } else { from };
        match op {
            Op::AllReduce => world.all_reduce(whole, reduction),
            Op::Reduce => world.reduce(whole, reduction, root),
            Op::AlltoAll => world.all_to_all(whole),
            Op::Broadcast => world.broadcast(raw(into, into, count), root),
            Op::AllGather => world.all_gather(raw(part, into, count)),
            Op::Gather => world.gather(raw(part, into, count), root),
            Op::Scatter => world.scatter(raw(into, part, count), root),
            Op::ReduceScatter => world.reduce_scatter(raw(into, part, count), reduction),
            Op::AllGatherV => world.all_gather_v(raw(from, into, counts[rank]), spread(counts)),
            Op::ReduceScatterV => {
                world.reduce_scatter_v(raw(from, into, counts[rank]), spread(counts), reduction)
            }
            Op::AlltoAllV => world.all_to_all_v(raw(from, into, 0), spread(row), spread(&column)),
            Op::AlltoAllVC => world.all_to_all_vc(raw(from, into, 0), &matrix),
            Op::SendRecv => match (root, (root + 1 + random.below(size.max(2) - 1)) % size) {
                (source, target) if source == target => Ok(()),
                (source, target) if rank == source => world.send(raw(from, from, count), target),
                (source, target) if rank == target => world.recv(raw(into, into, count), source),
                _ => Ok(()),
            },
        }
    }
}

const REDUCTIONS: &[Reduction] = &[Reduction::Sum, Reduction::Sum, Reduction::Max];

fn compare(job: Job, strict: bool, types: &'static [DataType]) {
    job.run(move |rank| {
        let (world, stream) = (rank.join_with(&Config::new().strict(strict)), Stream::new());
        let half = Vec::from_iter((rank.index % 2..rank.size).step_by(2));
        let worlds = &[world.clone(), world.subset(&half, &Config::new()).unwrap()];
        let (mut captured, mut steps) = (0, 0);
        for seed in 0..50 {
            let program = Program { worlds, types, seed: 100 * rank.size + seed };
            let (slots, slot_bytes) = [(4, 2 << 10), (400, 2 << 10), (20, 96 << 10)][seed % 5 / 2];
            let [direct, replayed] = [(); 2].map(|()| Arena {
                bytes: Buffer::zeroed(slots * slot_bytes).unwrap(),
                slots,
                slot_bytes,
            });
            let graph = stream.capture(|| program.issue(&replayed, &stream)).unwrap();
            for round in 0..2 {
                let mut random = Random::new(&[seed, round, rank.index]);
                // Floats of every width are then near 1, so that their sums depend on the order.
                let word = |_| random.bits() & 0x83ff_83ff_83ff_83ff | 0x3c00_3c00_3c00_3c00;
                let words = Vec::from_iter((0..direct.bytes.len() / 8).map(word));
                for arena in [&direct, &replayed] {
                    arena.bytes.write().unwrap().copy_from_slice(bytemuck::cast_slice(&words));
                }
                stream.replay(&graph).and_then(|()| program.issue(&direct, &stream)).unwrap();
                stream.synchronize().unwrap();
                let (found, expected) = (replayed.bytes.read(), direct.bytes.read());
                assert_same(&found.unwrap(), &expected.unwrap(), &format!("graph {seed}"));
            }
            (captured, steps) = (captured + graph.captured(), steps + graph.steps().unwrap());
        }
        assert!(steps < captured * 9 / 10, "{captured} calls and copies became {steps} steps");
    });
}

#[test]
fn floats_match_bit_for_bit_in_strict_mode() {
    const FLOATS: &[DataType] =
        &[DataType::F8E4M3, DataType::F16, DataType::Bf16, DataType::F32, DataType::F64];
    compare(Job::processes(3), true, FLOATS);
    compare(Job::threads(5), true, FLOATS);
}

#[test]
fn integers_match_in_the_default_mode() {
    const INTEGERS: &[DataType] = &[DataType::U8, DataType::I32, DataType::U64, DataType::I128];
    compare(Job::threads(1), false, INTEGERS);
    compare(Job::threads(2), false, INTEGERS);
    compare(Job::processes(4), false, INTEGERS);
}

use std::cell::Cell;
use std::ptr;

use super::memory::{Fenced, Guarded};
use super::reference::{Float, Format};
use super::values::{Random, special_values};
use super::{STORES, runnable_isas};
use crate::kernel::isa::Isa;
use crate::kernel::{DataType, Reducer, Reduction, Store, Widening, float_mode};

const FLOAT8: [DataType; 2] = [DataType::F8E4M3, DataType::F8E5M2];

/// Flush-to-zero with denormals-are-zero, rounding toward zero, and trapping on every exception.
#[cfg(target_arch = "x86_64")]
const ODD_FLOAT_MODES: [u32; 3] = [0x9fc0, 0x7f80, 0];

/// Flush-to-zero, rounding toward zero, and the alternative half precision.
#[cfg(target_arch = "aarch64")]
const ODD_FLOAT_MODES: [u32; 3] = [1 << 24, 3 << 22, 1 << 26];

/// The arguments of one fold, but for its values.
#[derive(Clone, Copy, Debug)]
struct Case {
    data_type: DataType,
    reduction: Reduction,
    ranks: Option<u32>,
    store: Store,
    /// The input that is also the output.
    in_place: Option<usize>,
    /// From the start of a cache line.
    out_offset: usize,
    float_mode: u32,
}

/// A plain case for each type and reduction.
fn cases() -> impl Iterator<Item = (Case, Format)> {
    let reducible =
        DataType::ALL.iter().filter_map(|&data_type| Some((data_type, Format::of(data_type)?)));
    reducible.flat_map(|(data_type, format)| {
        let is_mean = move |r| r == Reduction::Average && matches!(format, Format::Integer { .. });
        let folds = move |&&r: &&Reduction| r.applies_to(data_type) && !is_mean(r);
        Reduction::ALL.iter().filter(folds).map(move |&reduction| {
            let case = Case {
                data_type,
                reduction,
                ranks: Some(3),
                store: Store::Cached,
                in_place: None,
                out_offset: 0,
                float_mode: float_mode::DEFAULT,
            };
            (case, format)
        })
    })
}

impl Case {
    fn shuffled(self, random: &mut Random, inputs: usize) -> Self {
        let ranks = [1, 2, 3, 7, 300, 70_000, (1 << 24) + 1, u32::MAX];
        let alignment = random.pick(&[1, self.data_type.size(), self.data_type.size(), 64]);
        Self {
            ranks: (random.below(4) > 0).then(|| random.pick(&ranks)),
            store: random.pick(&STORES),
            in_place: (random.below(2) > 0).then(|| random.below(inputs)),
            out_offset: random.below(64 / alignment) * alignment,
            ..self
        }
    }

    fn pack(self, elements: impl Iterator<Item = u64>) -> Vec<u8> {
        let mut bytes = Vec::new();
        elements.for_each(|bits| bytes.extend(&bits.to_le_bytes()[..self.data_type.size()]));
        bytes
    }

    /// Checks that each instruction set gives the reference's bits and writes nothing else.
    fn check(self, isas: &[(&str, Isa)], inputs: &[Vec<u64>]) {
        let (format, size) = (Format::of(self.data_type).unwrap(), self.data_type.size());
        let column =
            |i: usize| inputs.iter().map(move |input| input[i] & u64::MAX >> (64 - 8 * size));
        let count = inputs[0].len();
        let expected =
            self.pack((0..count).map(|i| format.fold(self.reduction, column(i), self.ranks)));

        let mut contents: Vec<_> =
            inputs.iter().map(|input| self.pack(input.iter().copied())).collect();
        contents.push(vec![0x5a; expected.len()]);
        let out = self.in_place.unwrap_or(inputs.len());
        let offset = |i: usize| if i == out { self.out_offset } else { 13 * i + count };

        let alone = isas.iter().map(|(name, isa)| {
            (*name, Reducer::with_isas([isa; 2], self.data_type, self.reduction))
        });
        let mixed = ("the chosen mixture", Reducer::new(self.data_type, self.reduction));
        for (name, reducer) in alone.chain([mixed]) {
            let mut buffers: Vec<_> = contents
                .iter()
                .enumerate()
                .map(|(i, bytes)| Guarded::new(bytes, offset(i)))
                .collect();
            let pointers: Vec<_> =
                buffers.iter_mut().map(|buffer| buffer.pointer().cast_const()).collect();
            let reducer = reducer.unwrap();
            // SAFETY: every buffer has the expected length, and `out` is a whole one of them.
            in_float_mode(self.float_mode, &|| unsafe {
                let inputs = &pointers[..inputs.len()];
                reducer.fold(
                    pointers[out].cast_mut(),
                    inputs,
                    expected.len(),
                    self.ranks,
                    self.store,
                );
            });

            let context = || format!("{name}, {} inputs of {count}, {self:?}", inputs.len());
            let actual =
                buffers[out].contents().unwrap_or_else(|| panic!("overrun: {}", context()));
            if actual != expected {
                let mut pairs = actual.chunks(size).zip(expected.chunks(size)).enumerate();
                let (i, (actual, expected)) = pairs.find(|(_, (a, b))| a != b).unwrap();
                let column: Vec<_> = column(i).collect();
                panic!(
                    "element {i} of {column:x?} is {actual:x?}, not {expected:x?}: {}",
                    context()
                );
            }
            for i in (0..buffers.len()).filter(|&i| i != out) {
                assert!(
                    buffers[i].contents() == Some(&contents[i]),
                    "input {i} changed: {}",
                    context()
                );
            }
        }
    }
}

/// Runs `work` as a caller in `mode` would, and checks that it leaves that mode in force.
fn in_float_mode(mode: u32, work: &dyn Fn()) {
    extern "C" fn run(work: &&dyn Fn()) {
        work();
    }
    let modes = Cell::new([!mode; 2]);
    let watched: &dyn Fn() = &|| {
        let before = float_mode::current();
        work();
        modes.set([before, float_mode::current()]);
    };
    // SAFETY: `run` is safe to call, and the only float arithmetic under it is the kernels'.
    unsafe { float_mode::call_in(mode, run, &watched) };
    assert_eq!(modes.get(), [mode; 2]);
}

/// Two inputs that pair each special value with each.
fn special_pairs(format: Format) -> [Vec<u64>; 2] {
    let values = special_values(format);
    let pairs = values.iter().flat_map(|&a| values.iter().map(move |&b| (a, b)));
    <(Vec<_>, Vec<_>)>::into(pairs.unzip())
}

#[test]
fn every_short_length() {
    let (isas, mut random) = (runnable_isas(), Random::new());
    for (case, format) in cases() {
        for count in 0..=330 / case.data_type.size() {
            let inputs = 1 + random.below(4);
            case.shuffled(&mut random, inputs).check(&isas, &random.inputs(format, inputs, count));
        }
    }
}

#[test]
fn long_buffers_at_any_alignment() {
    let (isas, mut random) = (runnable_isas(), Random::new());
    for (case, format) in cases() {
        for _ in 0..24 {
            let (inputs, bytes) = (1 + random.below(9), 1900 + random.below(3000));
            let values = random.inputs(format, inputs, bytes / case.data_type.size());
            case.shuffled(&mut random, inputs).check(&isas, &values);
        }
    }
}

#[test]
fn the_output_may_be_any_input() {
    let (isas, mut random) = (runnable_isas(), Random::new());
    for (case, format) in cases() {
        let values = random.inputs(format, 4, 2400 / case.data_type.size() + 1);
        for input in 0..values.len() {
            for store in STORES {
                Case { in_place: Some(input), store, out_offset: 8, ..case }.check(&isas, &values);
            }
        }
    }
}

#[test]
fn thousands_of_inputs() {
    let (isas, mut random) = (runnable_isas(), Random::new());
    for (case, format) in cases() {
        let values = random.inputs(format, 2001, 344 / case.data_type.size());
        Case { ranks: Some(2001), in_place: Some(1000), ..case }.check(&isas, &values);
    }
}

#[test]
fn special_values_in_every_float_mode() {
    let isas = runnable_isas();
    for (case, format) in cases() {
        for float_mode in ODD_FLOAT_MODES.into_iter().chain([float_mode::DEFAULT]) {
            for ranks in [None, Some(2), Some(3), Some(u32::MAX)] {
                Case { float_mode, ranks, ..case }.check(&isas, &special_pairs(format));
            }
        }
    }
}

#[test]
fn every_16_bit_float() {
    let (isas, mut random) = (runnable_isas(), Random::new());
    let all: Vec<u64> = (0..1 << 16).collect();
    for (case, format) in
        cases().filter(|(case, _)| matches!(case.data_type, DataType::F16 | DataType::Bf16))
    {
        let mut values = vec![all.clone()];
        case.check(&isas, &values);
        values.extend(random.inputs(format, 1, all.len()));
        case.check(&isas, &values);
    }
}

#[test]
fn every_pair_of_8_bit_floats() {
    let isas = runnable_isas();
    let pairs = [0, 8].map(|shift| Vec::from_iter((0..1 << 16).map(|pair: u64| pair >> shift)));
    for (case, _) in cases().filter(|(case, _)| FLOAT8.contains(&case.data_type)) {
        case.check(&isas, &pairs);
    }
}

/// The sums and averages that long folds of two inputs have a loop for.
fn pair_cases() -> impl Iterator<Item = (Case, Float)> {
    cases().filter_map(|(case, format)| match (case.reduction, format) {
        (Reduction::Sum | Reduction::Average, Format::Float(float)) => {
            (case.data_type != DataType::F64).then_some((case, float))
        }
        _ => None,
    })
}

/// That loop stops at the first NaN, so those come last.
#[test]
fn long_folds_of_two_inputs_round_alike() {
    let (isas, mut random) = (runnable_isas(), Random::new());
    for (case, float) in pair_cases() {
        let (format, mask) = (Format::Float(float), 2 * float.sign() - 1);
        let [a, b] = special_pairs(format);
        let mut pairs = Vec::from_iter(a.into_iter().zip(b));
        for bits in 0..1 << 16 {
            // Numbers whose exponents are close make the most ties.
            let near = |random: &mut Random, a| a ^ random.bits() & (float.sign() | 0xfff);
            pairs.push(match case.data_type.size() {
                1 => (bits & mask, bits >> 8),
                2 => (bits, near(&mut random, bits)),
                _ => (bits << 16, near(&mut random, bits << 16)),
            });
        }
        pairs.sort_by_cached_key(|&(a, b)| (float.decode(a) + float.decode(b)).is_nan());
        let inputs = <[Vec<_>; 2]>::from(pairs.into_iter().unzip());
        let divisors = if case.reduction == Reduction::Sum { &[2][..] } else { &[2, 128, 256] };
        for &ranks in divisors {
            let case = Case { ranks: Some(ranks), ..case.shuffled(&mut random, 2) };
            case.check(&isas, &inputs);
        }
    }
}

#[test]
fn long_folds_of_two_inputs_notice_a_nan_in_any_lane() {
    let (isas, mut random) = (runnable_isas(), Random::new());
    for (case, float) in pair_cases() {
        let (size, one) = (case.data_type.size(), (float.bias() as u64) << float.mantissa);
        let awkward = [
            [2 * float.sign() - 1, one],
            [one, float.sign() - 1],
            [float.infinity(), float.infinity() | float.sign()],
        ];
        // A block of the widest vectors.
        for lane in 0..256 / size {
            let mut inputs = [0, 1].map(|_| vec![one; 2048 / size]);
            let at = 512 / size + lane;
            [inputs[0][at], inputs[1][at]] = awkward[lane / 2 % awkward.len()];
            Case { ranks: Some(2), ..case.shuffled(&mut random, 2) }.check(&isas, &inputs);
        }
    }
}

/// Ranks on different processors must agree on the order of the widened elements too.
#[test]
fn floats_of_8_bits_widen_exactly_and_every_f32_narrows_to_the_nearest() {
    // Each possible tie, and its neighbours.
    let wide = (0..1 << 16).flat_map(|high: u32| [0, 1, 0xffff].map(|low| high << 16 | low));
    let (wide, narrow) = (Vec::from_iter(wide.map(f32::from_bits)), Vec::from_iter(0..=255_u8));
    for data_type in FLOAT8 {
        let Some(Format::Float(float)) = Format::of(data_type) else { panic!() };
        let rounded = Vec::from_iter(wide.iter().map(|&it| float.encode(it.into()) as u8));
        for (name, isa) in runnable_isas() {
            let widening = Widening::with_isa(&isa, data_type, Reduction::Sum).unwrap();
            let (mut floats, mut bytes) = ([-1_f32; 256], vec![0xa5_u8; wide.len()]);
            let (widened, narrowed) = (floats.as_mut_ptr().cast(), bytes.as_mut_ptr());
            // SAFETY: each buffer has one element more than is converted, which makes a tail.
            in_float_mode(ODD_FLOAT_MODES[2], &|| unsafe {
                widening.widen(widened, narrow.as_ptr(), narrow.len() - 1);
                widening.narrow(narrowed, wide.as_ptr().cast(), wide.len() - 1, 3);
            });
            assert_eq!((floats[255], bytes.pop()), (-1.0, Some(0xa5)), "{name}");
            for (bits, &found) in (0..255).zip(&floats) {
                let value = float.decode(bits) as f32;
                let is_same =
                    found.to_bits() == value.to_bits() || found.is_nan() && value.is_nan();
                assert!(is_same, "{name}: {data_type} {bits:#x} is {value}, not {found}");
            }
            let wrong = bytes.iter().zip(&rounded).position(|(found, value)| found != value);
            assert_eq!(wrong.map(|at| (wide[at], bytes[at], rounded[at])), None, "{name}");
        }
    }
}

#[test]
fn integers_of_128_bits_carry_and_compare_across_their_halves() {
    use Reduction::*;
    let (a, b) = (i128::from(u64::MAX), -3 << 100 | 5);
    let answers = [(Sum, a + b), (Product, a.wrapping_mul(b)), (Min, b), (Max, a), (Xor, a ^ b)];
    for (reduction, answer) in answers {
        let (mut ours, theirs) = ([a; 301], [b; 301]);
        let (out, reducer) =
            (ours.as_mut_ptr().cast::<u8>(), Reducer::new(DataType::I128, reduction));
        let inputs = [out.cast_const(), theirs.as_ptr().cast()];
        // SAFETY: both arrays are longer.
        unsafe { reducer.unwrap().fold(out, &inputs, 300 * 16, Some(2), Store::Streaming) };
        assert_eq!((&ours[..300], ours[300]), (&[answer; 300][..], a), "{reduction}");
    }
}

/// Pins the reference itself to answers known by hand.
#[test]
fn known_answers() {
    use DataType::*;
    use Reduction::*;
    let answers: [(_, _, &[u64], u64); 15] = [
        // 16 + 1 + 1 and 8 + 1 + 1: rounding after each step would lose both ones.
        (F8E4M3, Sum, &[0x58, 0x38, 0x38], 0x59),
        (F8E5M2, Sum, &[0x48, 0x3c, 0x3c], 0x49),
        // Twice the lowest number saturates in one, and is infinite in the other.
        (F8E4M3, Sum, &[0xfe, 0xfe], 0xfe),
        (F8E5M2, Sum, &[0xfb, 0xfb], 0xfc),
        (F8E4M3, Max, &[0xff, 0x38], 0x7f),
        (F8E5M2, Sum, &[0x7c, 0xfc], 0x7e),
        // 256 + 1 + 1 and 2048 + 1 + 1, likewise.
        (Bf16, Sum, &[0x4380, 0x3f80, 0x3f80], 0x4381),
        (F16, Sum, &[0x6800, 0x3c00, 0x3c00], 0x6801),
        // The sum is past the largest f16, but the average is not.
        (F16, Average, &[0x7bff; 3], 0x7bff),
        (Bf16, Sum, &[1, 1], 2),
        (F32, Sum, &[0x7f80_0000, 0xff80_0000], 0x7fc0_0000),
        (F32, Min, &[0, 0x8000_0000], 0x8000_0000),
        (F32, Max, &[0x8000_0000, 0], 0),
        // 100 + 100 wraps to -56.
        (I8, Sum, &[100, 100, 0], 0xc8),
        (U8, Sum, &[200, 100, 0], 44),
    ];
    let isas = runnable_isas();
    for (data_type, reduction, elements, answer) in answers {
        let (case, format) = cases()
            .find(|(case, _)| (case.data_type, case.reduction) == (data_type, reduction))
            .unwrap();
        assert_eq!(
            format.fold(reduction, elements.iter().copied(), case.ranks),
            answer,
            "{case:?}"
        );
        case.check(&isas, &elements.iter().map(|&element| vec![element]).collect::<Vec<_>>());
    }
}

#[test]
fn nothing_outside_the_buffers_is_read() {
    let mut memory = Fenced::new();
    for (_, isa) in runnable_isas() {
        for (Case { data_type, reduction, ranks, .. }, _) in cases() {
            let reducer = Reducer::with_isas([&isa; 2], data_type, reduction).unwrap();
            for bytes in (0..330).chain(4000..4300).filter(|bytes| bytes % data_type.size() == 0) {
                let edges = memory.edges(bytes);
                for (out, store) in edges.into_iter().zip(STORES) {
                    // SAFETY: the two edges are accessible for `bytes` and far apart.
                    unsafe {
                        reducer.fold(out, &edges.map(<*mut u8>::cast_const), bytes, ranks, store)
                    };
                }
            }
        }
    }
}

#[test]
fn empty_folds_accept_null() {
    for (Case { data_type, reduction, ranks, .. }, _) in cases() {
        let reducer = Reducer::new(data_type, reduction).unwrap();
        for store in STORES {
            // SAFETY: there are no bytes to access.
            unsafe { reducer.fold(ptr::null_mut(), &[ptr::null(); 2], 0, ranks, store) };
        }
    }
}

#[test]
fn types_that_only_move_have_no_reducer() {
    use DataType::*;
    for data_type in [HiF8, F8E8M0, F8E4M3Fnuz, F8E5M2Fnuz] {
        assert!(
            Reduction::ALL.iter().all(|&reduction| Reducer::new(data_type, reduction).is_none())
        );
    }
}

#[test]
fn only_integers_have_bitwise_reducers() {
    for &data_type in DataType::ALL {
        let is_integer = data_type == DataType::I128
            || matches!(Format::of(data_type), Some(Format::Integer { .. }));
        for reduction in [Reduction::And, Reduction::Or, Reduction::Xor] {
            assert_eq!(Reducer::new(data_type, reduction).is_some(), is_integer, "{data_type}");
        }
    }
}

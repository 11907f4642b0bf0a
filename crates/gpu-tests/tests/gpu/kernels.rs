//! The GPU's kernels against the processor's, bit for bit.

use hccl::{DataType, Reduction};
use hcomm::cuda::{Fold, MAX_INPUTS, Memory, Stream};
use hcomm::kernel::{Reducer, Store, Widening};

use crate::harness::{Job, first_gpu};
use crate::values::Random;

/// Folds `inputs`, each of which is `shift` bytes past a vector's boundary, into the last of them.
fn compare(kind: (DataType, Reduction), inputs: &[Vec<u8>], shift: usize, divisor: u32) {
    let (bytes, stream) = (inputs[0].len(), Stream::new(first_gpu()).unwrap());
    let stride = (shift + bytes).next_multiple_of(16) + 16;
    let starts = Vec::from_iter((0..inputs.len()).map(|index| index * stride + shift));
    let mut expected = vec![0xaa; inputs.len() * stride];
    for (input, &start) in inputs.iter().zip(&starts) {
        expected[start..start + bytes].copy_from_slice(input);
    }
    let (memory, mut got) = (Memory::new(first_gpu(), expected.len()).unwrap(), expected.clone());
    stream.upload(&expected, &memory, 0).unwrap();

    let (base, last) = (expected.as_mut_ptr(), inputs.len() - 1);
    let on_host = Vec::from_iter(starts.iter().map(|&start| base.wrapping_add(start).cast_const()));
    let on_gpu = Vec::from_iter(starts.iter().map(|&start| memory.address() + start as u64));
    let into = on_host[last].cast_mut();
    // SAFETY: each has `bytes` bytes at every start, and the download waits for the kernel.
    unsafe {
        match Reducer::new(kind.0, kind.1) {
            Some(reducer) => reducer.fold(into, &on_host, bytes, Some(divisor), Store::Cached),
            None => {
                let mean = Widening::of(kind.0, kind.1).unwrap();
                let mut wide = vec![vec![0; bytes * mean.growth]; inputs.len()];
                let wide = Vec::from_iter(wide.iter_mut().map(Vec::as_mut_ptr));
                on_host.iter().zip(&wide).for_each(|(&from, &to)| mean.widen(to, from, bytes));
                let terms = Vec::from_iter(wide.iter().map(|term| term.cast_const()));
                mean.reducer.fold(wide[0], &terms, bytes * mean.growth, None, Store::Cached);
                mean.narrow(into, wide[0], bytes, inputs.len() as u16);
            }
        }
        let (outputs, reduction) = (&on_gpu[last..], Some((kind.0, kind.1, divisor)));
        stream.fold(Fold { outputs, inputs: &on_gpu, bytes, reduction, guard: None }).unwrap();
    }
    stream.download(&memory, 0, &mut got).unwrap();
    let wrong = got.iter().zip(&expected).position(|(got, expected)| got != expected);
    assert_eq!(wrong, None, "{kind:?} of {} inputs, shifted by {shift}", inputs.len());
}

fn kinds(types: &[DataType]) -> impl Iterator<Item = (DataType, Reduction)> {
    let all = types.iter().flat_map(|&it| Reduction::ALL.iter().map(move |&with| (it, with)));
    all.filter(|&(data_type, reduction)| {
        reduction.applies_to(data_type) && Stream::can_fold(data_type)
    })
}

#[test]
fn every_type_folds_as_on_the_processor() {
    Job::alone().run(|_| {
        let mut random = Random::new(0);
        for kind @ (data_type, _) in kinds(DataType::ALL) {
            let size = data_type.size();
            let shapes =
                [(2, 4099, 0, 2), (3, 1001, size, 3), (5, 1003, 0, 1), (MAX_INPUTS, 67, 0, 1000)];
            for (inputs, count, shift, divisor) in shapes {
                let inputs = Vec::from_iter((0..inputs).map(|_| random.elements(data_type, count)));
                compare(kind, &inputs, shift, divisor);
            }
        }
    });
}

#[test]
fn every_16_bit_float_widens_and_rounds_as_on_the_processor() {
    Job::alone().run(|_| {
        let (all, mut random) = ((0..=u16::MAX).flat_map(u16::to_le_bytes), Random::new(1));
        let all = Vec::from_iter(all);
        for kind in kinds(&[DataType::F16, DataType::Bf16]) {
            for other in
                [vec![0; all.len()], random.elements(kind.0, 1 << 16), random.bytes(all.len())]
            {
                compare(kind, &[all.clone(), other], 0, 2);
            }
        }
    });
}

#[test]
fn a_fold_may_be_longer_than_its_grid() {
    Job::alone().run(|_| {
        let inputs = [0, 1].map(|seed| Random::new(seed).bytes((9 << 20) + 8));
        compare((DataType::U64, Reduction::Sum), &inputs, 0, 1);
    });
}

#[test]
fn a_copy_takes_any_length_and_alignment() {
    Job::alone().run(|_| {
        const HALF: usize = 8192;
        let (stream, before) = (Stream::new(first_gpu()).unwrap(), Random::new(2).bytes(2 * HALF));
        let memory = Memory::new(first_gpu(), before.len()).unwrap();
        for (from, into) in [(0, 0), (4, 0), (0, 8), (1, 0), (16, 3), (5, 5)] {
            for bytes in [0, 1, 4, 15, 16, 23, 5003] {
                let (mut expected, mut got) = (before.clone(), before.clone());
                expected.copy_within(from..from + bytes, HALF + into);
                stream.upload(&before, &memory, 0).unwrap();
                let [from, into] = [from, HALF + into].map(|at| memory.address() + at as u64);
                // SAFETY: each lies in a half of the memory, and the download waits for the kernel.
                unsafe { stream.copy(into, from, bytes) }.unwrap();
                stream.download(&memory, 0, &mut got).unwrap();
                assert!(got == expected, "{bytes} bytes from {from:#x} to {into:#x}");
            }
        }
    });
}

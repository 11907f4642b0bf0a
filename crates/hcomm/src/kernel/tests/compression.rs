//! Packing and unpacking.

use bytemuck::cast_slice;
use half::bf16;

use super::memory::Guarded;
use super::runnable_isas;
use crate::kernel::Compression::{self, Bf16, Int8};
use crate::kernel::compression::{Job, Work, packed_len};

/// The `len` bytes that every instruction set makes of `first`.
fn run(
    compression: Compression,
    (first, len): (&[u8], usize),
    bytes: usize,
    work: Work,
) -> Vec<u8> {
    let mut results = runnable_isas().into_iter().map(|(name, isa)| {
        let (mut from, mut into) = (Guarded::new(first, 1), Guarded::new(&vec![0; len], 3));
        let job = Job { compression, into: into.pointer(), from: from.pointer(), bytes, work };
        // SAFETY: every caller gives the lengths that its work needs.
        unsafe { job.run_on(&isa) };
        (name, into.contents().expect(name).to_vec())
    });
    let (_, result) = results.next().unwrap();
    results.for_each(|(name, other)| assert!(other == result, "{name}"));
    result
}

fn pack(compression: Compression, values: &[f32]) -> Vec<u8> {
    let bytes = size_of_val(values);
    run(compression, (cast_slice(values), packed_len(compression, bytes)), bytes, Work::Pack)
}

fn round(compression: Compression, values: &[f32]) -> Vec<f32> {
    let (packed, bytes) = (pack(compression, values), size_of_val(values));
    let unpacked =
        run(compression, (&packed, bytes), bytes, Work::Unpack { plain: None, divisor: 1 });
    unpacked.chunks(4).map(|it| f32::from_ne_bytes(it.try_into().unwrap())).collect()
}

/// Of both signs, with all bits of the mantissa in use.
fn values(count: usize, size: f32) -> Vec<f32> {
    (0..count).map(|index| (index as f32 * 1.7 + 0.3).sin() * size).collect()
}

#[test]
fn bf16_is_the_nearest_with_ties_to_even() {
    let low_bits = [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff];
    let all = (0..=0xffff).flat_map(|high| low_bits.map(|low| f32::from_bits(high << 16 | low)));
    let all = Vec::from_iter(all);
    for (value, found) in all.iter().zip(round(Bf16, &all)) {
        let nearest = if value.is_nan() { f32::NAN } else { bf16::from_f32(*value).to_f32() };
        assert_eq!(found.to_bits(), nearest.to_bits(), "{value:e}");
    }
}

#[test]
fn int8_is_within_half_a_step_at_every_size_and_length() {
    for (count, exponent) in (0..70).cycle().zip(-149..128) {
        let values = values(count, 2_f64.powi(exponent) as f32);
        for (group, found) in values.chunks(32).zip(round(Int8, &values).chunks(32)) {
            let largest = group.iter().fold(0.0, |most, it| it.abs().max(most));
            let step = (largest / 126.0).max(f32::MIN_POSITIVE);
            let is_near = |(a, b): (&f32, &f32)| (a - b).abs() <= step / 2.0;
            assert!(group.iter().zip(found).all(is_near), "{group:?} became {found:?}");
        }
    }
}

#[test]
fn nan_and_infinity_keep_their_places_and_spare_their_neighbours() {
    for (compression, at) in [Bf16, Int8].into_iter().flat_map(|it| [(it, 0), (it, 31), (it, 40)]) {
        let mut values = values(43, 1.0);
        values[at..][..3].copy_from_slice(&[f32::INFINITY, -f32::NAN, f32::NEG_INFINITY]);
        for (value, found) in values.iter().zip(round(compression, &values)) {
            let is_same = *value == found || value.is_nan() && found.is_nan();
            assert!(is_same || (value - found).abs() < 0.004, "{value} became {found}");
        }
    }
}

#[test]
fn terms_are_added_in_f32_and_then_divided() {
    for compression in [Bf16, Int8] {
        let [own, other] = [0.001, 300.0].map(|size| values(77, size));
        let work = Work::Unpack { plain: Some(own.as_ptr().cast()), divisor: 3 };
        let (packed, other) = (pack(compression, &other), round(compression, &other));
        let means = Vec::from_iter((0..77).map(|at| (own[at] + other[at]) / 3.0));
        assert_eq!(run(compression, (&packed, 77 * 4), 77 * 4, work), cast_slice::<_, u8>(&means));
    }
}

#[test]
fn the_formats_are_as_recorded() {
    let mut values = Vec::from_iter((0..36).map(|index| (index - 9) as f32 / 7.0));
    values[33..].copy_from_slice(&[f32::INFINITY, f32::NEG_INFINITY, f32::NAN]);
    let samples = [("bf16", pack(Bf16, &values)), ("int8", pack(Int8, &values))];
    test_golden::bytes("compressed", samples);
}

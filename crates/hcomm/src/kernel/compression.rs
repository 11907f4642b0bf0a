//! Packing `f32`s into fewer bytes for the network, and adding packed ones up.
//!
//! The loops are plain Rust over groups of a fixed length, which the compiler vectorises for each
//! instruction set. They use only exactly rounded operations, so all give the same bits.

use super::isa::Isa;
use super::scalar::{BF16_NAN, F32_NAN};
use super::{Compression, float_mode};

/// How many values share a scale.
const GROUP: usize = 32;
type Values = [f32; GROUP];

const SIGN: u32 = 1 << 31;
const INFINITY: u32 = f32::INFINITY.to_bits();

/// How many bytes `bytes` of `f32`s are packed into.
#[inline]
pub fn packed_len(compression: Compression, bytes: usize) -> usize {
    let values = bytes / size_of::<f32>();
    match compression {
        Compression::Bf16 => Bf16::len(values),
        Compression::Int8 => Int8::len(values),
    }
}

/// Rounds the `bytes` of `f32`s at `from`, and packs them.
///
/// # Safety
/// `from` is readable for `bytes`, and `into` writable for their [`packed_len`]. They do not
/// overlap, and need no alignment.
pub unsafe fn pack(compression: Compression, into: *mut u8, from: *const u8, bytes: usize) {
    // SAFETY: the caller vouches for the buffers.
    unsafe { Job { compression, into, from, bytes, work: Work::Pack }.run_on(Isa::light()) }
}

/// Writes `bytes` of `f32`s with the unpacked ones, each added to the same one of `plain` if there
/// is that, and then divided by `divisor`. Any bytes can be unpacked.
///
/// # Safety
/// `into` is writable and `plain` readable for `bytes`, and `from` is readable for their
/// [`packed_len`]. `plain` may equal `into`, and nothing else overlaps that. None needs alignment.
pub unsafe fn unpack(
    compression: Compression,
    into: *mut u8,
    (plain, from): (Option<*const u8>, *const u8),
    bytes: usize,
    divisor: u32,
) {
    let work = Work::Unpack { plain, divisor };
    // SAFETY: the caller vouches for the buffers.
    unsafe { Job { compression, into, from, bytes, work }.run_on(Isa::light()) }
}

/// The arguments of [`pack`] or [`unpack`].
pub(super) struct Job {
    pub compression: Compression,
    pub into: *mut u8,
    pub from: *const u8,
    pub bytes: usize,
    pub work: Work,
}

#[derive(Clone, Copy)]
pub(super) enum Work {
    Pack,
    Unpack { plain: Option<*const u8>, divisor: u32 },
}

/// Each method requires that the job's buffers are as [`pack`] or [`unpack`] requires.
impl Job {
    pub unsafe fn run_on(&self, isa: &Isa) {
        // SAFETY: the caller vouches for the buffers, and `Isa` for the kernel's instruction set.
        unsafe { float_mode::call(isa.compress, self) }
    }

    #[inline(always)]
    pub unsafe fn run(&self) {
        // SAFETY: the caller vouches for the buffers, whose lengths are those of this format.
        unsafe {
            match self.compression {
                Compression::Bf16 => self.run_as::<Bf16>(),
                Compression::Int8 => self.run_as::<Int8>(),
            }
        }
    }

    #[inline(always)]
    unsafe fn run_as<F: Format>(&self) {
        let values = self.bytes / size_of::<f32>();
        let (whole, rest) = (values / GROUP, values % GROUP);
        // SAFETY: the caller vouches for `values`, and the groups hold just those.
        unsafe {
            for group in 0..whole {
                self.run_group::<F>(group, GROUP);
            }
            if rest > 0 {
                self.run_group::<F>(whole, rest);
            }
        }
    }

    /// The buffers also have the `group` with this number, and `count` values in it.
    #[inline(always)]
    unsafe fn run_group<F: Format>(&self, group: usize, count: usize) {
        let (plain_at, plain_len) = (group * size_of::<Values>(), count * size_of::<f32>());
        let (packed_at, packed_len) = (group * F::len(GROUP), F::len(count));
        // SAFETY: the caller vouches for these bytes of each buffer. All of a group is read before
        // any is written, so `plain` may be the output.
        unsafe {
            match self.work {
                Work::Pack => {
                    let packed = F::pack(&load(self.from.add(plain_at), plain_len));
                    store(&packed, self.into.add(packed_at), packed_len);
                }
                Work::Unpack { plain, divisor } => {
                    let mut sum = F::unpack(&load(self.from.add(packed_at), packed_len));
                    if let Some(plain) = plain {
                        add(&mut sum, &load(plain.add(plain_at), plain_len));
                    }
                    if divisor > 1 {
                        for value in &mut sum {
                            *value /= divisor as f32;
                        }
                    }
                    for value in &mut sum {
                        *value = if value.is_nan() { F32_NAN } else { *value };
                    }
                    store(&sum, self.into.add(plain_at), plain_len);
                }
            }
        }
    }
}

/// Reads the first `len` bytes of a value, whose others are zero. `from` is readable for them.
#[inline(always)]
unsafe fn load<T: bytemuck::Pod>(from: *const u8, len: usize) -> T {
    let mut value = T::zeroed();
    let start = bytemuck::bytes_of_mut(&mut value)[..len].as_mut_ptr();
    // SAFETY: the caller vouches for `from`, and the slicing for the local.
    unsafe { start.copy_from_nonoverlapping(from, len) };
    value
}

/// Writes the first `len` bytes of a value. `into` is writable for them.
#[inline(always)]
unsafe fn store<T: bytemuck::Pod>(value: &T, into: *mut u8, len: usize) {
    // SAFETY: the caller vouches for `into`, and the slicing for the value.
    unsafe { into.copy_from_nonoverlapping(bytemuck::bytes_of(value)[..len].as_ptr(), len) };
}

#[inline(always)]
fn add(sum: &mut Values, term: &Values) {
    for (sum, term) in sum.iter_mut().zip(term) {
        *sum += term;
    }
}

/// A packed group. A short one is the start of a whole one whose other values are zero.
trait Format: bytemuck::Pod {
    /// The bytes that this many values are packed into.
    fn len(values: usize) -> usize;
    fn pack(values: &Values) -> Self;
    fn unpack(&self) -> Values;
}

/// Each value's nearest `bf16`, with ties to even.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
struct Bf16([u16; GROUP]);

impl Format for Bf16 {
    #[inline(always)]
    fn len(values: usize) -> usize {
        values * size_of::<u16>()
    }

    #[inline(always)]
    fn pack(values: &Values) -> Self {
        let mut packed = [0; GROUP];
        for (packed, value) in packed.iter_mut().zip(values) {
            let bits = value.to_bits();
            let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16;
            *packed = if value.is_nan() { BF16_NAN } else { rounded as u16 };
        }
        Self(packed)
    }

    #[inline(always)]
    fn unpack(&self) -> Values {
        let mut values = [0.0; GROUP];
        for (value, &bits) in values.iter_mut().zip(&self.0) {
            *value = widen(bits);
        }
        values
    }
}

/// Each value's nearest multiple of a scale, with ties to even.
///
/// A group that has a NaN or an infinity says so by its scale's sign. Its codes 127, -127 and -128
/// then stand for those, so its finite values keep nearly all their precision.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Int8 {
    /// A `bf16`.
    scale: u16,
    codes: [i8; GROUP],
}

impl Int8 {
    /// For values up to the one with the bits `largest`, and codes up to `steps`. It is rounded up,
    /// so that no code overflows, and is never subnormal, which would slow groups of zeros down.
    #[inline(always)]
    fn scale(largest: u32, steps: f32) -> u16 {
        let exact = (f32::from_bits(largest) / steps).max(f32::MIN_POSITIVE);
        ((exact.to_bits() + 0xffff) >> 16) as u16
    }

    #[inline(always)]
    fn code(value: f32, scale: u16) -> i8 {
        // A float of this size has no fraction, so its low bits are the rounded quotient.
        const SHIFT: f32 = (3 << 22) as f32;
        (value / widen(scale) + SHIFT).to_bits() as i8
    }

    #[cold]
    fn pack_non_finite(values: Values) -> Self {
        let sizes = values.iter().map(|value| value.to_bits() & !SIGN);
        let scale = Self::scale(sizes.filter(|&size| size < INFINITY).max().unwrap_or(0), 126.0);
        let codes = values.map(|value| match value {
            f32::INFINITY => 127,
            f32::NEG_INFINITY => -127,
            _ if value.is_nan() => -128,
            _ => Self::code(value, scale),
        });
        Self { scale: scale | 0x8000, codes }
    }
}

impl Format for Int8 {
    #[inline(always)]
    fn len(values: usize) -> usize {
        values + values.div_ceil(GROUP) * size_of::<u16>()
    }

    #[inline(always)]
    fn pack(values: &Values) -> Self {
        let mut largest = 0;
        for value in values {
            largest = largest.max(value.to_bits() & !SIGN);
        }
        if largest >= INFINITY {
            return Self::pack_non_finite(*values);
        }
        let (scale, mut codes) = (Self::scale(largest, 127.0), [0; GROUP]);
        for (code, &value) in codes.iter_mut().zip(values) {
            *code = Self::code(value, scale);
        }
        Self { scale, codes }
    }

    #[inline(always)]
    fn unpack(&self) -> Values {
        let (scale, mut values) = (widen(self.scale), [0.0; GROUP]);
        for (value, &code) in values.iter_mut().zip(&self.codes) {
            *value = f32::from(code);
        }
        if scale.is_sign_negative() {
            for value in &mut values {
                let special = if *value == -128.0 { F32_NAN } else { *value * f32::INFINITY };
                *value = if value.abs() > 126.0 { special } else { *value };
            }
        }
        for value in &mut values {
            *value *= scale.abs();
        }
        values
    }
}

#[inline(always)]
fn widen(bf16: u16) -> f32 {
    f32::from_bits(u32::from(bf16) << 16)
}

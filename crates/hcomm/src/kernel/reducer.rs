//! Choosing a reduction kernel, and calling it.

use std::array::from_fn;

use super::element::{self, Element};
use super::fold::{FoldJob, FoldKernel};
use super::isa::Isa;
use super::scalar::Reduce;
use super::vector::Vector;
use super::walk::unaligned_head;
use super::{DataType, Reduction, Store, float_mode, float8, int128};
use crate::sys::fork::PerProcess;

/// One reduction on one type, using the best instructions that this processor has.
#[derive(Clone, Copy, Debug)]
pub struct Reducer {
    /// For long folds.
    wide: FoldKernel,
    /// For folds that mostly wait for memory. See [`Isa::light`].
    light: FoldKernel,
    data_type: DataType,
}

impl Reducer {
    /// Returns `None` unless the reduction [applies to](Reduction::applies_to) the type, and for an
    /// average of integers, which takes a [`Widening`](super::Widening).
    #[inline]
    pub fn new(data_type: DataType, reduction: Reduction) -> Option<Self> {
        type Table = [[Option<Reducer>; Reduction::ALL.len()]; DataType::ALL.len()];
        static ALL: PerProcess<Table> = PerProcess::new(|| {
            let choose = |t, r| Reducer::with_isas([Isa::best(), Isa::light()], t, r);
            from_fn(|t| from_fn(|r| choose(DataType::ALL[t], Reduction::ALL[r])))
        });
        ALL[data_type as usize][reduction as usize]
    }

    pub(super) fn with_isas(
        isas: [&Isa; 2],
        data_type: DataType,
        reduction: Reduction,
    ) -> Option<Self> {
        let [wide, light] = isas.map(|isa| isa.fold_kernel(data_type, reduction));
        let wide = isas[0].pair_kernel(data_type, reduction).or(wide);
        Some(Self { wide: wide?, light: light?, data_type })
    }

    /// Sets each element of `out` to the left fold of the same element of `inputs`, in one pass.
    /// Floats of 8 and 16 bits are accumulated in `f32` and rounded once.
    ///
    /// `ranks` is `Some(n)` when this fold completes the reduction. An average then divides by
    /// `n`, and is otherwise a plain sum. Other reductions ignore it.
    ///
    /// # Safety
    /// `bytes` is a multiple of the element size. Unless it is zero, each input is readable and
    /// `out` is writable for that many bytes, at any alignment. `out` may equal any of the inputs
    /// but does not partly overlap one.
    ///
    /// # Panics
    /// If `inputs` is empty.
    #[inline(always)]
    pub unsafe fn fold(
        &self,
        out: *mut u8,
        inputs: &[*const u8],
        bytes: usize,
        ranks: Option<u32>,
        store: Store,
    ) {
        assert!(!inputs.is_empty(), "a fold needs at least one input");
        debug_assert!(bytes.is_multiple_of(self.data_type.size()));
        let divisor = ranks.unwrap_or(1);
        let job = FoldJob { out, inputs, start: 0, end: bytes, divisor, store: Store::Cached };
        // SAFETY: the caller vouches for `bytes` at every pointer, and the job goes no further. The
        // assertion gives it a first input.
        unsafe {
            match unaligned_head(out, bytes) {
                Some(head) => self.run_aligned(&job, head, store),
                None => self.run(self.light, &job),
            }
        }
    }

    /// Runs a cached `job` up to `head`, where its output begins a cache line, and the rest with
    /// `store`. Out of line, so that short folds do not pay for it.
    #[inline(never)]
    unsafe fn run_aligned(&self, job: &FoldJob, head: usize, store: Store) {
        // In place, the output is fetched anyway, and streaming over it is slower.
        let in_place = job.inputs.contains(&job.out.cast_const());
        let store = if in_place && store == Store::Streaming { Store::Cached } else { store };
        let is_light = store == Store::Prefetched && self.data_type.size() >= size_of::<f32>();
        let kernel = if is_light { self.light } else { self.wide };
        // SAFETY: the caller vouches for the job, which is only split between elements.
        unsafe {
            if !head.is_multiple_of(self.data_type.size()) {
                return self.run(kernel, job);
            }
            if head > 0 {
                self.run(self.light, &FoldJob { end: head, ..*job });
            }
            self.run(kernel, &FoldJob { start: head, store, ..*job });
        }
    }

    #[inline(always)]
    unsafe fn run(&self, kernel: FoldKernel, job: &FoldJob) {
        use DataType::*;
        // SAFETY: the caller vouches for the job, and `Isa` for the kernel's instruction set.
        unsafe {
            match self.data_type {
                F8E4M3 | F8E5M2 | F16 | Bf16 | F32 | F64 => float_mode::call(kernel, job),
                // Some processors take longer to read the mode than to do a short fold.
                _ => kernel(job),
            }
        }
    }
}

/// The kernel for a type and reduction on the instruction set of `V`.
pub(super) fn select<V: Vector>(data_type: DataType, reduction: Reduction) -> Option<FoldKernel> {
    use DataType::*;
    if !reduction.applies_to(data_type) {
        return None;
    }
    if reduction == Reduction::Average {
        type Average = Reduce<{ Reduction::Average as u8 }>;
        return match data_type {
            F8E4M3 => Some(V::fold::<float8::E4M3, Average>),
            F8E5M2 => Some(V::fold::<float8::E5M2, Average>),
            F16 => Some(V::fold::<element::F16, Average>),
            Bf16 => Some(V::fold::<element::Bf16, Average>),
            F32 => Some(V::fold::<f32, Average>),
            F64 => Some(V::fold::<f64, Average>),
            _ => None,
        };
    }
    Some(match data_type {
        I8 => select_operator::<V, i8, u8>(reduction),
        U8 => select_operator::<V, u8, u8>(reduction),
        I16 => select_operator::<V, i16, u16>(reduction),
        U16 => select_operator::<V, u16, u16>(reduction),
        I32 => select_operator::<V, i32, u32>(reduction),
        U32 => select_operator::<V, u32, u32>(reduction),
        I64 => select_operator::<V, i64, u64>(reduction),
        U64 => select_operator::<V, u64, u64>(reduction),
        I128 => match reduction {
            Reduction::Sum => int128::fold::<Reduce<{ Reduction::Sum as u8 }>>,
            Reduction::Product => int128::fold::<Reduce<{ Reduction::Product as u8 }>>,
            Reduction::Min => int128::fold::<Reduce<{ Reduction::Min as u8 }>>,
            Reduction::Max => int128::fold::<Reduce<{ Reduction::Max as u8 }>>,
            bitwise => select_operator::<V, u8, u8>(bitwise),
        },
        F8E4M3 => match reduction {
            Reduction::Sum => V::fold::<float8::E4M3, Reduce<{ Reduction::Sum as u8 }>>,
            Reduction::Min => V::fold::<float8::E4M3, Reduce<{ Reduction::Min as u8 }>>,
            Reduction::Max => V::fold::<float8::E4M3, Reduce<{ Reduction::Max as u8 }>>,
            _ => V::fold::<float8::RescaledE4M3, Reduce<{ Reduction::Product as u8 }>>,
        },
        F8E5M2 => select_operator::<V, float8::E5M2, float8::E5M2>(reduction),
        F16 => select_operator::<V, element::F16, element::F16>(reduction),
        Bf16 => select_operator::<V, element::Bf16, element::Bf16>(reduction),
        F32 => select_operator::<V, f32, f32>(reduction),
        F64 => select_operator::<V, f64, f64>(reduction),
        HiF8 | F8E8M0 | F8E4M3Fnuz | F8E5M2Fnuz => return None,
    })
}

/// Wrapping sums and products ignore signedness, so signed integers share those of `Unsigned`.
/// Bits ignore width too.
fn select_operator<V: Vector, E: Element, Unsigned: Element>(reduction: Reduction) -> FoldKernel {
    use Reduction::*;
    match reduction {
        Sum => V::fold::<Unsigned, Reduce<{ Sum as u8 }>>,
        Product => V::fold::<Unsigned, Reduce<{ Product as u8 }>>,
        Min => V::fold::<E, Reduce<{ Min as u8 }>>,
        Max => V::fold::<E, Reduce<{ Max as u8 }>>,
        Average => unreachable!("`select` has chosen"),
        And => V::fold::<u8, Reduce<{ And as u8 }>>,
        Or => V::fold::<u8, Reduce<{ Or as u8 }>>,
        Xor => V::fold::<u8, Reduce<{ Xor as u8 }>>,
    }
}

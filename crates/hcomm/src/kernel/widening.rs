//! Reductions whose partial results do not fit their type.
//!
//! A mean of integers always fits, but the sum on the way to it need not. A sum or a product of
//! 8-bit floats would be rounded at every step. So each rank widens its input, the ranks reduce
//! that, and the totals are narrowed back into the type.

use std::array::from_fn;
use std::ops::Div;

use bytemuck::Pod;

use super::fold::{FoldJob, FoldKernel};
use super::int128::Halves;
use super::isa::Isa;
use super::{DataType, Reducer, Reduction, Store, float_mode};
use crate::sys::fork::PerProcess;

/// The three steps of such a reduction.
#[derive(Clone, Copy, Debug)]
pub struct Widening {
    /// What reduces the widened elements.
    pub reducer: Reducer,
    /// How many times as long they are.
    pub growth: usize,
    averages: bool,
    /// Each converts its job's one input, up to an `end` that counts the narrow side's bytes.
    widen: FoldKernel,
    narrow: FoldKernel,
}

impl Widening {
    /// Returns `None` if the type holds its own partial results.
    #[inline]
    pub fn of(data_type: DataType, reduction: Reduction) -> Option<&'static Self> {
        type Table = [[Option<Widening>; Reduction::ALL.len()]; DataType::ALL.len()];
        static ALL: PerProcess<Table> = PerProcess::new(|| {
            let choose = |t, r| Widening::with_isa(Isa::best(), t, r);
            from_fn(|t| from_fn(|r| choose(DataType::ALL[t], Reduction::ALL[r])))
        });
        ALL[data_type as usize][reduction as usize].as_ref()
    }

    pub(super) fn with_isa(isa: &Isa, data_type: DataType, reduction: Reduction) -> Option<Self> {
        use DataType::*;
        use Reduction::{Average, Product, Sum};
        // A wide integer has at least 16 more bits, so it holds the sum of `u16::MAX` ranks.
        let (wide, growth, [widen, narrow]) = match (data_type, reduction) {
            (I8, Average) => (I32, 4, mean::<i8, i32>()),
            (U8, Average) => (U32, 4, mean::<u8, u32>()),
            (I16, Average) => (I32, 2, mean::<i16, i32>()),
            (U16, Average) => (U32, 2, mean::<u16, u32>()),
            (I32, Average) => (I64, 2, mean::<i32, i64>()),
            (U32, Average) => (U64, 2, mean::<u32, u64>()),
            (I64, Average) => (I128, 2, mean::<i64, i128>()),
            (U64, Average) => (I128, 2, mean::<u64, i128>()),
            (I128, Average) => (I128, 2, [split_i128 as FoldKernel, divide_i128]),
            (F8E4M3, Sum | Product | Average) => (F32, 4, isa.e4m3_conversions),
            (F8E5M2, Sum | Product | Average) => (F32, 4, isa.e5m2_conversions),
            _ => return None,
        };
        let averages = reduction == Average;
        let partial = if averages { Sum } else { reduction };
        let reducer = Reducer::with_isas([isa, Isa::light()], wide, partial)?;
        Some(Self { reducer, growth, averages, widen, narrow })
    }

    /// Widens `bytes` of input.
    ///
    /// # Safety
    /// `from` is readable for `bytes`, which are whole elements, and `into` writable for
    /// [`growth`](Self::growth) times that. They do not overlap, and need no alignment.
    pub unsafe fn widen(&self, into: *mut u8, from: *const u8, bytes: usize) {
        // SAFETY: the caller vouches for that many elements of each type.
        unsafe { run(self.widen, into, from, bytes, 1) }
    }

    /// Makes `bytes` of output from the totals of this many `ranks`. A mean of integers is
    /// truncated toward zero.
    ///
    /// # Safety
    /// As for [`widen`](Self::widen), with `from` the longer one.
    pub unsafe fn narrow(&self, into: *mut u8, from: *const u8, bytes: usize, ranks: u16) {
        // SAFETY: the caller vouches for that many elements of each type.
        unsafe { run(self.narrow, into, from, bytes, if self.averages { ranks } else { 1 }) }
    }
}

unsafe fn run(kernel: FoldKernel, out: *mut u8, from: *const u8, end: usize, divisor: u16) {
    let (inputs, divisor) = (&[from], divisor.into());
    let job = FoldJob { out, inputs, start: 0, end, divisor, store: Store::Cached };
    // SAFETY: the caller vouches for the buffers, and `Isa` for the kernel's instruction set.
    unsafe { float_mode::call(kernel, &job) }
}

fn mean<Narrow, Wide>() -> [FoldKernel; 2]
where
    Narrow: Pod + TryFrom<Wide>,
    Wide: Pod + From<Narrow> + From<u16> + Div<Output = Wide>,
{
    [extend::<Narrow, Wide>, divide::<Narrow, Wide>]
}

unsafe extern "C" fn extend<Narrow: Pod, Wide: Pod + From<Narrow>>(job: &FoldJob) {
    // SAFETY: `Widening::widen`'s caller vouches for the job.
    unsafe { convert::<Narrow, Wide>(job, Wide::from) }
}

unsafe extern "C" fn divide<Narrow, Wide>(job: &FoldJob)
where
    Narrow: Pod + TryFrom<Wide>,
    Wide: Pod + From<u16> + Div<Output = Wide>,
{
    let ranks = Wide::from(job.divisor as u16);
    // Only a peer's damaged bytes can give a quotient that does not fit.
    let mean = |sum: Wide| Narrow::try_from(sum / ranks).unwrap_or(Narrow::zeroed());
    // SAFETY: `Widening::narrow`'s caller vouches for the job.
    unsafe { convert(job, mean) }
}

unsafe extern "C" fn split_i128(job: &FoldJob) {
    // SAFETY: `Widening::widen`'s caller vouches for the job.
    unsafe { convert(job, Halves::of) }
}

unsafe extern "C" fn divide_i128(job: &FoldJob) {
    // SAFETY: `Widening::narrow`'s caller vouches for the job.
    unsafe { convert(job, |sum: Halves| sum.divided_by(job.divisor.into())) }
}

#[inline(always)]
unsafe fn convert<A: Pod, B: Pod>(job: &FoldJob, each: impl Fn(A) -> B) {
    let (into, from) = (job.out.cast::<B>(), job.inputs[0].cast::<A>());
    for index in 0..job.end / size_of::<A>().min(size_of::<B>()) {
        // SAFETY: the caller vouches for these elements at each, and any bits are a `Pod`'s value.
        unsafe { into.add(index).write_unaligned(each(from.add(index).read_unaligned())) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The mean of one element for each rank, at odd addresses.
    fn mean<T: Pod>(data_type: DataType, elements: &[T]) -> T {
        let (mean, size) = (Widening::of(data_type, Reduction::Average).unwrap(), size_of::<T>());
        let wide = size * mean.growth;
        let (mut widened, mut result) = (vec![0_u8; 1 + wide * elements.len()], T::zeroed());
        let start = widened.as_mut_ptr().wrapping_add(1);
        let shares = Vec::from_iter(
            (0..elements.len()).map(|it| start.wrapping_add(it * wide).cast_const()),
        );
        // SAFETY: `widened` has room for every element, and the result for one.
        unsafe {
            mean.widen(start, elements.as_ptr().cast(), size_of_val(elements));
            mean.reducer.fold(start, &shares, wide, None, Store::Cached);
            mean.narrow((&raw mut result).cast(), start, size, elements.len() as u16);
        }
        result
    }

    #[test]
    fn the_extremes_of_the_most_ranks_do_not_wrap() {
        macro_rules! check {
            ($($rust:ty => $data_type:ident),*) => {$(
                for extreme in [<$rust>::MIN, <$rust>::MAX] {
                    assert_eq!(mean(DataType::$data_type, &vec![extreme; 65_535]), extreme);
                }
            )*};
        }
        check!(i8 => I8, u8 => U8, i16 => I16, u16 => U16, i32 => I32, u32 => U32);
        check!(i64 => I64, u64 => U64, i128 => I128);
    }

    #[test]
    fn a_quotient_is_truncated_toward_zero() {
        assert_eq!(mean(DataType::I8, &[120_i8, 100]), 110);
        assert_eq!(mean(DataType::I8, &[-128_i8, -127]), -127);
        assert_eq!(mean(DataType::I64, &[i64::MIN, i64::MAX]), 0);
        assert_eq!(mean(DataType::U64, &[u64::MAX, u64::MAX - 1]), u64::MAX - 1);
        assert_eq!(mean(DataType::I128, &[i128::MIN, i128::MAX]), 0);
        assert_eq!(mean(DataType::I128, &[i128::MIN, i128::MIN + 1]), i128::MIN + 1);
        assert_eq!(mean(DataType::I128, &[i128::MAX, i128::MAX - 1]), i128::MAX - 1);
    }
}

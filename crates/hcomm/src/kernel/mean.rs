//! Averaging integers.
//!
//! A mean always fits its type, but the sum on the way to it need not. So each rank widens its
//! input, the ranks sum that, and the totals are divided back into the type.

use std::ops::Div;

use bytemuck::Pod;

use super::fold::FoldJob;
use super::isa::Isa;
use super::{DataType, Reducer, Reduction};

/// The three steps of one integer type's average.
#[derive(Clone, Copy, Debug)]
pub struct Mean {
    narrow: DataType,
    wide: DataType,
    widen: unsafe fn(*mut u8, *const u8, usize),
    divide: unsafe fn(*mut u8, *const u8, usize, u16),
}

impl Mean {
    /// Returns `None` unless the type is an integer that can be reduced.
    pub fn of(data_type: DataType) -> Option<Self> {
        use DataType::*;
        Some(match data_type {
            I8 => Self::between::<i8, i32>(I8, I32),
            U8 => Self::between::<u8, u32>(U8, U32),
            I16 => Self::between::<i16, i32>(I16, I32),
            U16 => Self::between::<u16, u32>(U16, U32),
            I32 => Self::between::<i32, i64>(I32, I64),
            U32 => Self::between::<u32, u64>(U32, U64),
            I64 => Self::between::<i64, i128>(I64, I128),
            U64 => Self::between::<u64, i128>(U64, I128),
            _ => return None,
        })
    }

    /// `Wide` has at least 16 more bits, so it holds the sum of `u16::MAX` ranks.
    fn between<Narrow, Wide>(narrow: DataType, wide: DataType) -> Self
    where
        Narrow: Pod + TryFrom<Wide>,
        Wide: Pod + From<Narrow> + From<u16> + Div<Output = Wide>,
    {
        Self { narrow, wide, widen: widen::<Narrow, Wide>, divide: divide::<Narrow, Wide> }
    }

    /// How many times as long the widened elements are.
    pub fn growth(&self) -> usize {
        self.wide.size() / self.narrow.size()
    }

    /// What sums the widened elements.
    pub(super) fn reducer(&self, isas: [&Isa; 2]) -> Reducer {
        Reducer::with_isas(isas, self.wide, Reduction::Sum)
            .unwrap_or(Reducer::scalar(sum_i128, self.wide))
    }

    /// Widens `bytes` of input.
    ///
    /// # Safety
    /// `from` is readable for `bytes`, and `into` writable for [`growth`](Self::growth) times that.
    /// They do not overlap, and need no alignment.
    pub unsafe fn widen(&self, into: *mut u8, from: *const u8, bytes: usize) {
        // SAFETY: the caller vouches for that many elements of each type.
        unsafe { (self.widen)(into, from, bytes / self.narrow.size()) }
    }

    /// Divides the sums of this many `ranks` into `bytes` of output, truncating toward zero.
    ///
    /// # Safety
    /// As for [`widen`](Self::widen), with `from` the longer one.
    pub unsafe fn divide(&self, into: *mut u8, from: *const u8, bytes: usize, ranks: u16) {
        // SAFETY: the caller vouches for that many elements of each type.
        unsafe { (self.divide)(into, from, bytes / self.narrow.size(), ranks) }
    }
}

unsafe fn widen<Narrow: Pod, Wide: Pod + From<Narrow>>(into: *mut u8, from: *const u8, n: usize) {
    // SAFETY: `Mean::widen`'s caller vouches for `n` elements at each.
    unsafe { convert(into.cast(), from.cast::<Narrow>(), n, Wide::from) }
}

unsafe fn divide<Narrow, Wide>(into: *mut u8, from: *const u8, n: usize, ranks: u16)
where
    Narrow: Pod + TryFrom<Wide>,
    Wide: Pod + From<u16> + Div<Output = Wide>,
{
    // Only a peer's damaged bytes can give a quotient that does not fit.
    let mean = |sum: Wide| Narrow::try_from(sum / ranks.into()).unwrap_or(Narrow::zeroed());
    // SAFETY: `Mean::divide`'s caller vouches for `n` elements at each.
    unsafe { convert(into.cast(), from.cast(), n, mean) }
}

#[inline(always)]
unsafe fn convert<A: Pod, B: Pod>(into: *mut B, from: *const A, n: usize, each: impl Fn(A) -> B) {
    for index in 0..n {
        // SAFETY: the caller vouches for `n` elements at each, and any bits are a `Pod`'s value.
        unsafe { into.add(index).write_unaligned(each(from.add(index).read_unaligned())) };
    }
}

/// No instruction set adds vectors of 128-bit integers.
unsafe extern "C" fn sum_i128(job: &FoldJob) {
    for at in (job.start..job.end).step_by(size_of::<i128>()) {
        // SAFETY: `Reducer::fold`'s caller vouches for every buffer up to `end`. An element of the
        // output is written only after that of each input, which it may be, has been read.
        unsafe {
            let terms = job.inputs.iter().map(|it| it.add(at).cast::<i128>().read_unaligned());
            job.out.add(at).cast::<i128>().write_unaligned(terms.fold(0, i128::wrapping_add));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::Store;

    /// The mean of one element for each rank, at odd addresses.
    fn mean<T: Pod>(data_type: DataType, elements: &[T]) -> T {
        let (mean, size) = (Mean::of(data_type).unwrap(), size_of::<T>());
        let wide = size * mean.growth();
        let (mut widened, mut result) = (vec![0_u8; 1 + wide * elements.len()], T::zeroed());
        let sum = Reducer::for_collective(data_type, Reduction::Average).unwrap();
        let start = widened.as_mut_ptr().wrapping_add(1);
        let shares = Vec::from_iter(
            (0..elements.len()).map(|it| start.wrapping_add(it * wide).cast_const()),
        );
        // SAFETY: `widened` has room for every element, and the result for one.
        unsafe {
            mean.widen(start, elements.as_ptr().cast(), size_of_val(elements));
            sum.fold(start, &shares, wide, None, Store::Cached);
            mean.divide((&raw mut result).cast(), start, size, elements.len() as u16);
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
        check!(i64 => I64, u64 => U64);
    }

    #[test]
    fn a_quotient_is_truncated_toward_zero() {
        assert_eq!(mean(DataType::I8, &[120_i8, 100]), 110);
        assert_eq!(mean(DataType::I8, &[-128_i8, -127]), -127);
        assert_eq!(mean(DataType::I64, &[i64::MIN, i64::MAX]), 0);
        assert_eq!(mean(DataType::U64, &[u64::MAX, u64::MAX - 1]), u64::MAX - 1);
    }
}

//! The instruction sets, and the choice between them at run time.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod partial;
mod portable;

use super::copy::CopyJob;
use super::fold::FoldKernel;
use super::vector::Vector;
use super::{DataType, Reduction, compression, reducer};
use crate::sys::fork::PerProcess;

/// The kernels of an instruction set that this processor has.
#[derive(Clone, Copy)]
pub(super) struct Isa {
    select: fn(DataType, Reduction) -> Option<FoldKernel>,
    copy: unsafe fn(CopyJob),
    pub compress: unsafe extern "C" fn(&compression::Job),
    /// To `f32` and back.
    pub e4m3_conversions: [FoldKernel; 2],
    pub e5m2_conversions: [FoldKernel; 2],
}

impl Isa {
    #[inline]
    pub fn best() -> &'static Self {
        static BEST: PerProcess<Isa> = PerProcess::new(|| {
            Isa::detect().find_map(|(_, isa)| isa).expect("the portable kernels run anywhere")
        });
        &BEST
    }

    /// The best without 512-bit vectors, which are slow to start and lower some Xeons' clocks.
    #[inline]
    pub fn light() -> &'static Self {
        static LIGHT: PerProcess<Isa> = PerProcess::new(|| {
            #[cfg(target_arch = "x86_64")]
            if let Some(isa) = Isa::of::<avx2::Avx2>() {
                return isa;
            }
            *Isa::best()
        });
        &LIGHT
    }

    /// Every instruction set of this architecture by name, best first, with `None` for those that
    /// the processor lacks.
    pub fn detect() -> impl Iterator<Item = (&'static str, Option<Self>)> {
        [
            #[cfg(target_arch = "x86_64")]
            ("AVX-512", Self::of::<avx512::Avx512>()),
            #[cfg(target_arch = "x86_64")]
            ("AVX2", Self::of::<avx2::Avx2>()),
            #[cfg(target_arch = "aarch64")]
            ("NEON", Self::of::<neon::Neon>()),
            ("portable", Self::of::<portable::Portable>()),
        ]
        .into_iter()
    }

    fn of<V: Vector>() -> Option<Self> {
        V::is_available().then_some(Self {
            select: reducer::select::<V>,
            copy: V::copy,
            compress: V::compress,
            e4m3_conversions: [V::convert::<true, true>, V::convert::<true, false>],
            e5m2_conversions: [V::convert::<false, true>, V::convert::<false, false>],
        })
    }

    #[inline]
    pub fn fold_kernel(&self, data_type: DataType, reduction: Reduction) -> Option<FoldKernel> {
        (self.select)(data_type, reduction)
    }

    /// # Safety
    /// As for [`CopyJob`].
    #[inline]
    pub unsafe fn copy(&self, job: CopyJob) {
        // SAFETY: `of` checked the processor, and the caller vouches for the buffers.
        unsafe { (self.copy)(job) }
    }
}

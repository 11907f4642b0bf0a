//! The instruction sets, and the choice between them at run time.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(target_arch = "x86_64")]
mod pair;
mod partial;
mod portable;

#[cfg(target_arch = "x86_64")]
use self::{
    avx2::Avx2,
    avx512::Avx512,
    pair::{Adder, Fp16, Halves},
};
use super::copy::CopyJob;
use super::fold::FoldKernel;
use super::vector::Vector;
use super::{DataType, Reduction, compression, reducer};
use crate::sys::fork::PerProcess;

type Select = fn(DataType, Reduction) -> Option<FoldKernel>;

/// The kernels of an instruction set that this processor has.
#[derive(Clone, Copy)]
pub(super) struct Isa {
    select: Select,
    select_pair: Select,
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
            if let Some(isa) = Isa::avx2() {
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
            ("AVX-512 with FP16", Self::avx512_fp16()),
            #[cfg(target_arch = "x86_64")]
            ("AVX-512", Self::with_adder::<Halves<Avx512, false>>()),
            #[cfg(target_arch = "x86_64")]
            ("AVX2", Self::avx2()),
            #[cfg(target_arch = "aarch64")]
            ("NEON", Self::of::<neon::Neon>()),
            ("portable", Self::of::<portable::Portable>()),
        ]
        .into_iter()
    }

    fn of<V: Vector>() -> Option<Self> {
        V::is_available().then_some(Self {
            select: reducer::select::<V>,
            select_pair: |_, _| None,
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

    /// One that is faster for long folds of two inputs, and takes any other too.
    #[inline]
    pub fn pair_kernel(&self, data_type: DataType, reduction: Reduction) -> Option<FoldKernel> {
        (self.select_pair)(data_type, reduction)
    }

    /// # Safety
    /// As for [`CopyJob`].
    #[inline]
    pub unsafe fn copy(&self, job: CopyJob) {
        // SAFETY: `of` checked the processor, and the caller vouches for the buffers.
        unsafe { (self.copy)(job) }
    }
}

#[cfg(target_arch = "x86_64")]
impl Isa {
    fn avx2() -> Option<Self> {
        Self::with_adder::<Halves<Avx2, false>>()
    }

    fn avx512_fp16() -> Option<Self> {
        Self::with_adder::<Fp16>().filter(|_| is_x86_feature_detected!("avx512fp16"))
    }

    fn with_adder<F16: Adder>() -> Option<Self> {
        Some(Self { select_pair: pair::select::<F16>, ..Self::of::<F16::Vector>()? })
    }
}

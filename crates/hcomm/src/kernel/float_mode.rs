//! Running a kernel in the default floating-point mode, whatever mode its caller is in.
//!
//! Frameworks turn on flush-to-zero for speed, and it must not change a reduction's bits. The
//! compiler assumes that the mode never changes and moves arithmetic freely, so one assembly block
//! switches the mode, calls the kernel and switches back.

use std::arch::asm;

/// A function that assembly can call.
type Kernel<Job> = unsafe extern "C" fn(&Job);

/// Calls `kernel` with subnormals kept, rounding to nearest even, and no traps.
///
/// # Safety
/// As for calling `kernel` on `job`.
#[inline(always)]
pub(super) unsafe fn call<Job>(kernel: Kernel<Job>, job: &Job) {
    // SAFETY: the caller vouches that `kernel` may run on `job`, which is all that either arm does.
    unsafe { if current() == DEFAULT { kernel(job) } else { call_in(DEFAULT, kernel, job) } }
}

/// MXCSR with every exception masked and nothing else set.
#[cfg(target_arch = "x86_64")]
pub(super) const DEFAULT: u32 = 0x1f80;

/// The control bits of MXCSR.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(super) fn current() -> u32 {
    const STATUS_FLAGS: u32 = 0x3f;
    let mut mxcsr = 0u32;
    // SAFETY: every x86-64 has this instruction, whose four bytes are those of the local.
    unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut mxcsr, options(nostack, preserves_flags)) };
    mxcsr & !STATUS_FLAGS
}

/// Calls `kernel` in `mode`, and restores the caller's.
#[cfg(target_arch = "x86_64")]
#[cold]
pub(super) unsafe fn call_in<Job>(mode: u32, kernel: Kernel<Job>, job: &Job) {
    let mut saved = 0u32;
    // SAFETY: the caller vouches for the call, which follows the C convention and cannot unwind.
    // That convention preserves r12, so the block leaves MXCSR as it found it.
    unsafe {
        asm!(
            "stmxcsr [r12]",
            "ldmxcsr [{mode}]",
            "call {kernel}",
            "ldmxcsr [r12]",
            mode = in(reg) &raw const mode,
            kernel = in(reg) kernel,
            in("rdi") job,
            in("r12") &raw mut saved,
            clobber_abi("C"),
        );
    }
}

/// FPCR with nothing set.
#[cfg(target_arch = "aarch64")]
pub(super) const DEFAULT: u32 = 0;

/// FPCR, whose upper half is reserved.
#[cfg(target_arch = "aarch64")]
#[inline(always)]
pub(super) fn current() -> u32 {
    let fpcr: u64;
    // SAFETY: reading FPCR has no effect.
    unsafe { asm!("mrs {}, fpcr", out(reg) fpcr, options(nomem, nostack, preserves_flags)) };
    fpcr as u32
}

/// Calls `kernel` in `mode`, and restores the caller's.
#[cfg(target_arch = "aarch64")]
#[cold]
pub(super) unsafe fn call_in<Job>(mode: u32, kernel: Kernel<Job>, job: &Job) {
    // SAFETY: the caller vouches for the call, which follows the C convention and cannot unwind.
    // That convention preserves x20, so the block leaves FPCR as it found it.
    unsafe {
        asm!(
            "mrs x20, fpcr",
            "msr fpcr, {mode}",
            "blr {kernel}",
            "msr fpcr, x20",
            mode = in(reg) u64::from(mode),
            kernel = in(reg) kernel,
            in("x0") job,
            out("x20") _,
            clobber_abi("C"),
        );
    }
}

//! Copying from another process's private memory, through the kernel.
//!
//! Linux allows that only where it would allow tracing the process. Nothing here asks for more.

use rustix::thread::{SecureComputingMode, secure_computing_mode};

use super::span::SpanMut;

/// Fills each span from its address in the `process`, and tells whether that has worked.
///
/// It does not try under a seccomp filter, which may kill a process for the call.
pub(crate) fn pull<const N: usize>(process: libc::pid_t, parts: [(SpanMut<'_>, u64); N]) -> bool {
    if !matches!(secure_computing_mode(), Ok(SecureComputingMode::Disabled)) {
        return false;
    }
    let iovec = |start: *mut u8, iov_len| libc::iovec { iov_base: start.cast(), iov_len };
    let ours = parts.map(|(into, _)| iovec(into.start(), into.len()));
    let theirs = parts.map(|(into, address)| iovec(address as *mut u8, into.len()));
    // SAFETY: the spans are writable. The kernel checks the other process's addresses.
    let copied = unsafe {
        libc::process_vm_readv(process, ours.as_ptr(), N as _, theirs.as_ptr(), N as _, 0)
    };
    usize::try_from(copied) == Ok(ours.iter().map(|it| it.iov_len).sum())
}

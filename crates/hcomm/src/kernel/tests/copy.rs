use std::ptr;

use super::memory::{Fenced, Guarded};
use super::values::Random;
use super::{STORES, runnable_isas};
use crate::kernel::copy;
use crate::kernel::copy::{CopyJob, move_string};

/// Checks that `run` carries out jobs of many lengths and alignments.
fn check(name: &str, run: impl Fn(CopyJob)) {
    let mut random = Random::new();
    let data: Vec<u8> = (0..Fenced::BYTES).map(|_| random.bits() as u8).collect();
    let mut source = Fenced::new();
    source.bytes().copy_from_slice(&data);
    let long: Vec<_> = (0..400).map(|_| random.below(Fenced::BYTES)).collect();
    for bytes in (0..130).chain(2000..2400).chain(long).chain([Fenced::BYTES]) {
        for store in STORES {
            let edge = random.below(2);
            let expected = &data[edge * (data.len() - bytes)..][..bytes];
            let mut dst = Guarded::new(&vec![0; bytes], random.below(64));
            let src = source.edges(bytes)[edge];
            run(CopyJob { dst: dst.pointer(), src, bytes, store, twin: None });
            assert!(dst.contents() == Some(expected), "{name}: {bytes} bytes, {store:?}");
        }
    }
}

#[test]
fn every_instruction_set_copies_exactly() {
    for (name, isa) in runnable_isas() {
        // SAFETY: `check` passes separate buffers of the job's length.
        check(name, |job| unsafe { isa.copy(job) });
    }
}

#[test]
fn every_instruction_set_copies_to_two_targets_exactly() {
    for (name, isa) in runnable_isas() {
        for (store, skew) in STORES.into_iter().flat_map(|store| [(store, 0), (store, 17)]) {
            check(name, |job| {
                let mut other = Guarded::new(&vec![0; job.bytes], (job.dst.addr() + skew) % 64);
                // SAFETY: `check` passes separate buffers of the job's length, and `other` is a third.
                let expected = unsafe {
                    isa.copy(CopyJob { twin: Some((other.pointer(), store)), ..job });
                    std::slice::from_raw_parts(job.src, job.bytes)
                };
                assert!(other.contents() == Some(expected), "{name}: {} bytes", job.bytes);
            });
        }
    }
}

#[test]
fn the_public_function_copies_exactly() {
    // SAFETY: `check` passes separate buffers of the job's length.
    check("copy", |job| unsafe { copy(job.dst, job.src, job.bytes, job.store) });
}

#[test]
fn the_string_instruction_copies_exactly() {
    // SAFETY: `check` passes separate buffers of the job's length.
    check("move_string", |job| unsafe { move_string(job.dst, job.src, job.bytes) });
}

#[test]
fn empty_copies_accept_null() {
    for store in STORES {
        // SAFETY: there are no bytes to access.
        unsafe { copy(ptr::null_mut(), ptr::null(), 0, store) };
    }
}

//! Assertions, and data to assert on.

use std::fmt::Debug;
use std::thread;
use std::time::{Duration, Instant};

use hccl::{Error, ErrorKind};

use super::job::DEADLINE;

/// Checks a failure's kind, and that its message has all of `words`.
#[track_caller]
pub fn assert_error<T: Debug>(result: hccl::Result<T>, kind: ErrorKind, words: &[&str]) -> Error {
    let error = result.expect_err(&format!("expected {kind:?} with {words:?}"));
    let message = error.to_string();
    assert_eq!(error.kind(), kind, "{message}");
    for word in words {
        assert!(message.contains(word), "{word:?} is not in: {message}");
    }
    error
}

/// As `assert_eq`, but shows only the first difference.
#[track_caller]
pub fn assert_same<T: Debug + PartialEq>(found: &[T], expected: &[T], what: &str) {
    assert_eq!(found.len(), expected.len(), "the length of {what}");
    if found != expected {
        let index = found.iter().zip(expected).position(|(a, b)| a != b).unwrap();
        panic!("{what} has {:?} at {index}, not {:?}", found[index], expected[index]);
    }
}

/// Sleeps until `condition` holds.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < DEADLINE, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(2));
    }
}

/// Values that differ with `key` and with their index.
pub fn pattern(key: usize, len: usize) -> Vec<u32> {
    let first = (key as u32 + 1).wrapping_mul(0x9e37_79b9);
    (0..len as u32).map(|index| first.wrapping_add(index)).collect()
}

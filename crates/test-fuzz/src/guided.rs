//! Handing a test to libFuzzer.

use std::cell::Cell;
use std::ffi::{CString, c_char, c_int, c_void};
use std::{env, fs, process, ptr, slice};

type Parse<'a> = &'a mut dyn FnMut(&[u8]) -> bool;
type Callback = unsafe extern "C" fn(*const u8, usize) -> c_int;
type Driver = unsafe extern "C" fn(*mut c_int, *mut *const *const c_char, Callback) -> c_int;

thread_local!(static PARSE: Cell<*mut c_void> = const { Cell::new(ptr::null_mut()) });

/// Does not return if this program has libFuzzer. That keeps its cases in the folder `corpus`,
/// and takes its flags from `FUZZ_FLAGS`.
pub fn take_over_if_linked(samples: &[&[u8]], mut parse: Parse<'_>) {
    // SAFETY: the name ends with a NUL.
    let driver = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"LLVMFuzzerRunDriver".as_ptr()) };
    if driver.is_null() {
        return;
    }
    fs::create_dir_all("corpus").unwrap();
    for (index, sample) in samples.iter().enumerate() {
        fs::write(format!("corpus/sample-{index}"), sample).unwrap();
    }
    let words = format!("fuzz corpus {}", env::var("FUZZ_FLAGS").unwrap_or_default());
    let words: Vec<_> = words.split_whitespace().map(|word| CString::new(word).unwrap()).collect();
    let arguments: Vec<_> = words.iter().map(|word| word.as_ptr()).chain([ptr::null()]).collect();
    PARSE.set((&raw mut parse).cast());
    // SAFETY: libFuzzer documents this signature. The arguments outlive the call.
    process::exit(unsafe {
        let driver = std::mem::transmute::<*mut c_void, Driver>(driver);
        driver(&mut (words.len() as c_int), &mut arguments.as_ptr(), try_case)
    })
}

/// A panic aborts here, and libFuzzer then saves the case.
unsafe extern "C" fn try_case(start: *const u8, len: usize) -> c_int {
    // SAFETY: libFuzzer calls this on the thread that set `PARSE`, with `len` bytes of its own.
    unsafe { (*PARSE.get().cast::<Parse<'_>>())(slice::from_raw_parts(start, len)) };
    0
}

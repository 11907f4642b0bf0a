//! Errors, which cross the ABI as a code, and then as the text that `MPI_Error_string` gives.

use std::cell::RefCell;
use std::ffi::c_int;
use std::io::{self, Write};

use crate::constants::{ERR_OTHER, ERR_UNSUPPORTED_OPERATION, SUCCESS};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Library(#[from] hccl::Error),
    #[error("this process has joined no job; call hccl.jax.initialize(), or use `hccl run --jax`")]
    NoJob,
    #[error(
        "{0} is not supported: hccl serves only the calls that JAX makes, and is no general MPI"
    )]
    Unsupported(&'static str),
    #[error("the count is {0}; JAX passes 32 bits to MPI, so keep each array under 2 GiB")]
    Count(c_int),
    #[error(
        "rank {rank}: ranks {members:?} are starting collectives on different groups; run the same \
         computations in every process, on meshes that list the devices in one order"
    )]
    Groups { rank: usize, members: Vec<usize> },
    #[error("{0} is not valid")]
    Invalid(&'static str),
    #[error("there is no memory for a product of complex numbers; use smaller arrays")]
    OutOfMemory,
}

thread_local! {
    static LATEST: RefCell<String> = const { RefCell::new(String::new()) };
}

impl Error {
    /// For an error whose code the caller may not look at.
    pub fn print(&self) {
        let _ = io::stderr().write_all(format!("hccl: {self}\n").as_bytes());
    }

    /// Makes it this thread's latest.
    #[cold]
    pub fn into_code(self) -> c_int {
        let _ = LATEST.try_with(|latest| latest.replace(self.to_string()));
        if let Self::Unsupported(_) = self { ERR_UNSUPPORTED_OPERATION } else { ERR_OTHER }
    }
}

#[inline]
pub fn code_of(call: impl FnOnce() -> Result<()>) -> c_int {
    call().map_or_else(Error::into_code, |()| SUCCESS)
}

/// JAX asks at once, on the thread whose call has failed.
pub fn text_of(code: c_int) -> String {
    if code == SUCCESS {
        return "no error".into();
    }
    let latest = LATEST.try_with(|latest| latest.borrow().clone()).ok();
    latest.filter(|text| !text.is_empty()).unwrap_or_else(|| format!("error {code}"))
}

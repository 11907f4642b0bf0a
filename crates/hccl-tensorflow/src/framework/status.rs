//! Errors on their way to and from TensorFlow.

use std::ffi::{CStr, CString, c_int};

use super::c_api::{self, api};
use crate::error::{Code, Error, Result};

pub struct Status(pub *mut c_api::Status);

impl Status {
    fn ok() -> Self {
        // SAFETY: it needs nothing.
        Self(unsafe { (api().TF_NewStatus)() })
    }

    pub fn of(error: &Error) -> Self {
        let message = CString::new(error.to_string().replace('\0', "\\0")).unwrap_or_default();
        let status = Self::ok();
        // SAFETY: the status is alive, and the message is copied.
        unsafe { (api().TF_SetStatus)(status.0, error.code as _, message.as_ptr()) };
        status
    }
}

impl Drop for Status {
    fn drop(&mut self) {
        // SAFETY: this owns it.
        unsafe { (api().TF_DeleteStatus)(self.0) };
    }
}

/// Gives `call` a live status, and returns its value unless it reports a failure there.
pub fn checked<T>(call: impl FnOnce(*mut c_api::Status) -> T) -> Result<T> {
    let status = Status::ok();
    let value = call(status.0);
    // SAFETY: the status is alive.
    let code = match unsafe { (api().TF_GetCode)(status.0) } {
        0 => return Ok(value),
        code if code == Code::ResourceExhausted as c_int => Code::ResourceExhausted,
        _ => Code::InvalidArgument,
    };
    // SAFETY: the message is a C string for as long as the status is unchanged.
    let message = unsafe { CStr::from_ptr((api().TF_Message)(status.0)) };
    Err(Error::new(code, message.to_string_lossy()))
}

//! What a node of a graph was made with.

use std::ffi::CStr;

use super::c_api::{Construction, StringView, api};
use super::status::checked;
use crate::error::{Error, Result};

/// It is lent out only during the call that makes a kernel, so the pointer is alive.
pub struct Attributes(pub(super) *mut Construction);

impl Attributes {
    /// The node's name, after those of the calls that were inlined around it.
    pub fn node_name(&self) -> String {
        // SAFETY: the name is as long as its view says, and outlives the construction.
        let name = unsafe {
            let StringView { data, len } = (api().TF_OpKernelConstruction_GetName)(self.0);
            std::slice::from_raw_parts(data.cast(), len)
        };
        String::from_utf8_lossy(name).into_owned()
    }

    pub fn has(&self, name: &CStr) -> bool {
        let has = api().TF_OpKernelConstruction_HasAttr;
        // SAFETY: all three are alive.
        checked(|status| unsafe { has(self.0, name.as_ptr(), status) }).unwrap_or(false)
    }

    pub fn integer<T: TryFrom<i64>>(&self, name: &CStr) -> Result<T> {
        let (get, mut value) = (api().TF_OpKernelConstruction_GetAttrInt64, 0);
        // SAFETY: all four are alive.
        checked(|status| unsafe { get(self.0, name.as_ptr(), &mut value, status) })?;
        in_range(name, value)
    }

    pub fn integers<T: TryFrom<i64>>(&self, name: &CStr) -> Result<Vec<T>> {
        let (get, (len, _)) = (api().TF_OpKernelConstruction_GetAttrInt64List, self.sizes(name)?);
        let mut values = vec![0; len.max(0) as usize];
        // SAFETY: it writes at most `len` values.
        checked(|status| unsafe { get(self.0, name.as_ptr(), values.as_mut_ptr(), len, status) })?;
        values.into_iter().map(|value| in_range(name, value)).collect()
    }

    pub fn text(&self, name: &CStr) -> Result<String> {
        let get = api().TF_OpKernelConstruction_GetAttrString;
        let mut bytes = vec![0_u8; self.sizes(name)?.1.max(0) as usize];
        let (start, len) = (bytes.as_mut_ptr().cast(), bytes.len());
        // SAFETY: it writes at most `len` bytes.
        checked(|status| unsafe { get(self.0, name.as_ptr(), start, len, status) })?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// The length of a list, and the bytes of a string.
    fn sizes(&self, name: &CStr) -> Result<(i32, i32)> {
        let (get, mut len, mut bytes) = (api().TF_OpKernelConstruction_GetAttrSize, 0, 0);
        // SAFETY: all five are alive.
        checked(|status| unsafe { get(self.0, name.as_ptr(), &mut len, &mut bytes, status) })?;
        Ok((len, bytes))
    }
}

fn in_range<T: TryFrom<i64>>(name: &CStr, value: i64) -> Result<T> {
    let refuse = |_| Error::invalid(format!("{value} is out of range for {name:?}"));
    value.try_into().map_err(refuse)
}

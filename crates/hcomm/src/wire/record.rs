//! Values on a stream: a length in four bytes, little-endian, and then the postcard format.

use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) fn put_record(bytes: &mut Vec<u8>, value: &impl Serialize) {
    let body = postcard::to_stdvec(value).unwrap_or_default();
    bytes.extend((body.len() as u32).to_le_bytes());
    bytes.extend(body);
}

/// Removes the first record, if it is whole. One that is longer than `limit` is an error at once.
pub(crate) fn take_record<T: DeserializeOwned>(
    bytes: &mut Vec<u8>,
    limit: usize,
) -> postcard::Result<Option<T>> {
    let Some((length, rest)) = bytes.split_first_chunk() else { return Ok(None) };
    let length = u32::from_le_bytes(*length) as usize;
    if length > limit {
        return Err(postcard::Error::DeserializeBadEncoding);
    }
    let Some(body) = rest.get(..length) else { return Ok(None) };
    let value = postcard::from_bytes(body)?;
    bytes.drain(..size_of::<u32>() + length);
    Ok(Some(value))
}

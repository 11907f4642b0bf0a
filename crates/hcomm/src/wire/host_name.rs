//! The name of a server.

use serde::{Deserialize, Serialize};

/// What messages call a server. Whoever sent it, it is short and safe to print.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, derive_more::Display)]
#[serde(from = "String")]
pub struct HostName(String);

impl HostName {
    /// The kernel's own limit.
    const MAX_BYTES: usize = 64;

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<String> for HostName {
    fn from(name: String) -> Self {
        let printable = name.chars().map(|it| if it.is_ascii_graphic() { it } else { '?' });
        Self(printable.take(Self::MAX_BYTES).collect())
    }
}

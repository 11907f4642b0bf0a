//! The layer under `hccl`. This crate is internal: its interface changes without notice.

//! Runs requests on an endpoint. Nothing here waits, or takes the lock around an [`Engine`].
//!
//! A request's schedule is lowered to a [`program`], which the [`executor`] runs on a backend:
//! [`host`], [`fast_path`], [`steps`] or `cuda`. A [`job`] is the calls that start and end
//! together, and its [`watch`] decides what to do when they make no progress.

mod chunks;
mod clock;
mod control;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
mod elastic;
mod engine;
mod execution;
mod executor;
mod fast_path;
#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod golden;
mod group;
mod host;
mod job;
mod loss;
mod paths;
mod program;
mod replays;
mod report;
mod resources;
mod series;
mod short;
mod shorter;
mod state;
pub mod status;
mod steps;
mod suspension;
mod waits;
mod watch;
mod windows;

pub(crate) use engine::Engine;
pub(crate) use fast_path::Repeat;
pub(crate) use job::Job;
pub(crate) use replays::{Identity, Membership, agreement_lane, in_graph};
pub(crate) use state::{GroupId, State};
pub(crate) use suspension::Stop;
pub(crate) use waits::work_in_background;
pub(crate) use watch::Attention;
pub(crate) use windows::{Patience, WindowId};

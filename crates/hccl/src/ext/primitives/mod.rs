//! HCOMM's interface for custom operators: threads, channels, notifies and one-sided transfers.
//!
//! Each rank has a [`Window`], which the peers at the ends of its [`Channel`]s read and write. A
//! [`Thread`] queues such transfers, and notifies put them in order.
//!
//! ```
//! use std::time::Duration;
//!
//! use hccl::primitives::{Channel, Thread};
//! use hccl::{Buffer, Communicator, Config, Stream};
//!
//! /// Each of two ranks gets the other's number.
//! fn swap(world: &Communicator) -> hccl::Result<u32> {
//!     let channel = &Channel::open(world, &[1 - world.rank()])?[0];
//!     let (mine, theirs) = (Buffer::from_slice(&[world.rank() as u32])?, Buffer::zeroed(1)?);
//!     let stream = Stream::new();
//!     let thread = Thread::on_stream(world, &stream);
//!     thread.write(channel, &mine, &channel.window::<u32>().slice(0..1)?)?;
//!     thread.notify_peer(channel, 0)?;
//!     thread.wait_for_peer(channel, 0, Duration::from_secs(60))?;
//!     thread.copy(&world.window::<u32>()?.slice(0..1)?, &theirs)?;
//!     stream.synchronize()?;
//!     Ok(theirs.read()?[0])
//! }
//!
//! let ranks = Communicator::for_threads(2, &Config::new())?;
//! let other = std::thread::spawn({
//!     let world = ranks[1].clone();
//!     move || swap(&world)
//! });
//! assert_eq!((swap(&ranks[0])?, other.join().unwrap()?), (1, 0));
//! # Ok::<(), hccl::Error>(())
//! ```

pub(crate) mod batch;
mod channel;
mod context;
mod rank_graph;
mod span;
mod thread;
mod window;

pub use batch::batch;
pub use channel::Channel;
pub use rank_graph::{Layer, Link, RankGraph, Transport};
pub use span::Span;
pub use thread::Thread;
pub use window::Window;

pub use crate::call::NOTIFIES;

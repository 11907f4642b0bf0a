//! Connections between two ranks.

use super::window::Window;
use crate::api::{Communicator, Kind, admit};
use crate::base::{Element, Error, Result};
use crate::call::Position;

/// One end of a connection to a peer: the way to its [`Window`], and [`NOTIFIES`](super::NOTIFIES)
/// notifies of its own. It uses shared memory within a server, and the network between servers.
#[derive(Clone, Debug)]
pub struct Channel {
    peer: usize,
    pub(super) endpoint: usize,
    pub(super) first_signal: u32,
    pub(super) window: Window<u8>,
}

impl Channel {
    /// Opens a new channel to each of `peers`, and waits for them to open their ends, for at most
    /// the connect timeout. The channels between two ranks pair up in the order of their opening.
    pub fn open(communicator: &Communicator, peers: &[usize]) -> Result<Vec<Self>> {
        let position = Position { rank: communicator.rank(), ranks: communicator.size() };
        let prepare = || {
            peers.iter().try_for_each(|&peer| position.check("a channel's peer", peer))?;
            if peers.contains(&position.rank) {
                return Err(Error::invalid("a rank has no channel to itself; copy locally"));
            }
            admit(Kind::Management, true)?;
            communicator.window::<u8>()?;
            communicator.member.with_state(|state, group| Ok(state.plan_channels(group, peers)))
        };
        let (steps, ends) =
            prepare().map_err(|error| error.met_by(position.rank, "ChannelAcquire"))?;
        if !steps.is_empty() {
            communicator.member.run_steps(&steps)?;
        }
        let channel = |(&peer, (endpoint, first_signal))| {
            Ok(Self { peer, endpoint, first_signal, window: communicator.window_of(peer)? })
        };
        peers.iter().zip(ends).map(channel).collect()
    }

    /// The rank at the other end.
    pub fn peer(&self) -> usize {
        self.peer
    }

    /// The peer's window, as elements of any type.
    pub fn window<T: Element>(&self) -> Window<T> {
        self.window.cast()
    }
}

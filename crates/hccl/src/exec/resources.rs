//! Custom operators' windows, channels and contexts.

use hccl_plan::Topology;
use hcomm::rma::{Carrier, Channels};
use hcomm::{Envelope, Key};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::group::topology_of;
use super::state::{GroupId, State};
use crate::base::{Buffer, Error, Result};
use crate::call::lane::CHANNEL_LANES;
use crate::call::{Action, NOTIFIES, Primitive, Step};

/// The signal by which two ranks open a channel. Each channel's own come after it.
const HANDSHAKE: u32 = 0;

impl State {
    pub fn topology(&mut self, id: GroupId) -> Topology {
        topology_of(&self.groups.get(id).members, &self.endpoint)
    }

    pub fn contexts(&mut self, id: GroupId) -> &mut FxHashMap<String, Buffer<u8>> {
        &mut self.group(id).resources.contexts
    }

    /// The channels, which are made on first use, and each rank's endpoint.
    pub fn channels(&mut self, id: GroupId) -> Result<(&Channels, &[usize])> {
        let group = self.group(id);
        let channels = match &mut group.resources.channels {
            Some(channels) => channels,
            none => {
                let key = Key { context: group.id, lane: CHANNEL_LANES, ..Key::default() };
                let digest = group.settings_digest as u32;
                let fingerprint = Primitive::ChannelAcquire.signature(0).fingerprint(digest);
                let (own, len) = (group.members[group.position.rank], group.settings.buffer_bytes);
                let channels = Channels::new(own, len, Envelope { key, fingerprint });
                none.insert(Box::new(channels.map_err(Error::from_hcomm)?))
            }
        };
        Ok((channels, &group.members))
    }

    /// The steps that open a channel to each of `ranks`, and each one's endpoint and first signal.
    pub fn plan_channels(
        &mut self,
        id: GroupId,
        ranks: &[usize],
    ) -> (Vec<Step>, Vec<(usize, u32)>) {
        let group = self.group(id);
        let peers = ranks.iter().map(|&rank| group.members[rank]);
        let greet = |peer| [Action::Offer(peer), Action::Record(peer, HANDSHAKE)];
        let attach = |peer| [Action::Wait(peer, HANDSHAKE), Action::Attach(peer)];
        let actions = peers.clone().flat_map(greet).chain(peers.clone().flat_map(attach));
        let step = |action| Step::new(Primitive::ChannelAcquire.signature(0), action);
        let ends = peers.map(|peer| {
            let last = group.resources.signals.entry(peer).or_insert(HANDSHAKE);
            let first = last.wrapping_add(1);
            *last = last.wrapping_add(NOTIFIES as u32);
            (peer, first)
        });
        (actions.map(step).collect(), ends.collect())
    }

    /// Carries out the reads and writes that ranks on other servers have asked for.
    pub(super) fn serve_windows(&mut self) {
        let with_channels = self.groups.iter().filter(|(_, it)| it.resources.channels.is_some());
        for id in with_channels.map(|(id, _)| id).collect::<SmallVec<[_; 8]>>() {
            let group = self.groups.get(id);
            if let (Ok(context), Some(channels)) = (&group.health, &mut group.resources.channels)
                && let Err(error) =
                    channels.serve(&mut Carrier { endpoint: &mut self.endpoint, context })
            {
                self.fail_locally(id, &Error::from_hcomm(error));
            }
        }
    }
}

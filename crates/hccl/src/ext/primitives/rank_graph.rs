//! A communicator's topology, in layers.

use crate::api::Communicator;
use crate::base::Result;

/// Where a communicator's ranks are.
///
/// Layer 0 divides them into servers. With several servers, layer 1 divides them into super pods.
/// With several of those, layer 2 holds them all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RankGraph {
    layers: Vec<Layer>,
}

/// A division of all ranks into instances, which are numbered in the order of their first ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layer {
    instances: Vec<Vec<usize>>,
    instance_of: Vec<usize>,
}

/// How two ranks are connected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Link {
    /// The lowest layer in which they share an instance.
    pub layer: usize,
    /// What carries their data.
    pub transport: Transport,
}

/// What carries data between two ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// A peer's window is mapped.
    SharedMemory,
    /// A peer's window is reached through its owner, by TCP or RDMA.
    Network,
}

impl Communicator {
    /// Where the ranks are.
    pub fn rank_graph(&self) -> Result<RankGraph> {
        let topology = self.member.with_state(|state, group| Ok(state.topology(group)))?;
        let servers = (0..self.size()).map(|rank| topology.server_of(rank));
        let mut layers = vec![Layer::new(servers.clone())];
        if topology.servers() > 1 {
            layers.push(Layer::new(servers.clone().map(|server| topology.pod_of(server))));
        }
        if topology.pods() > 1 {
            layers.push(Layer::new(servers.map(|_| 0)));
        }
        Ok(RankGraph { layers })
    }
}

impl RankGraph {
    /// From the lowest. The last has one instance.
    pub fn layers(&self) -> &[Layer] {
        &self.layers
    }

    /// The link between two different ranks, or `None` if they are not that.
    pub fn link(&self, from: usize, to: usize) -> Option<Link> {
        self.layers[0].instance_of(from).filter(|_| from != to)?;
        let layer = self.layers.iter().position(|it| it.instance_of(from) == it.instance_of(to))?;
        let transport = if layer == 0 { Transport::SharedMemory } else { Transport::Network };
        Some(Link { layer, transport })
    }
}

impl Layer {
    /// From each rank's label, which is below the number of ranks.
    fn new(labels: impl ExactSizeIterator<Item = usize>) -> Self {
        let (mut numbers, mut instances) = (vec![None; labels.len()], Vec::<Vec<_>>::new());
        let place = |(rank, label): (usize, usize)| {
            let number = *numbers[label].get_or_insert(instances.len());
            instances.resize_with(instances.len().max(number + 1), Vec::new);
            instances[number].push(rank);
            number
        };
        let instance_of = labels.enumerate().map(place).collect();
        Self { instances, instance_of }
    }

    /// The ranks of each instance, in ascending order.
    pub fn instances(&self) -> &[Vec<usize>] {
        &self.instances
    }

    /// The number of the instance that holds `rank`, if there is such a rank.
    pub fn instance_of(&self, rank: usize) -> Option<usize> {
        self.instance_of.get(rank).copied()
    }
}

//! The cost model: a plan's time by formula, level by level, for the largest group of each.

use super::MESH_MAX_RANKS;
use super::load::Load;
use crate::algorithms::{self, Cut};
use crate::chunking::Chunking;
use crate::levels::domains::plan_inside;
use crate::levels::grid::Grid;
use crate::levels::leaders;
use crate::levels::tiers::{Level, Tiers};
use crate::links::{LinkModel, Links};
use crate::plan::{Algorithm, Plan, Route};
use crate::schedule::Collective::{self, *};
use crate::topology::Topology;

/// The seconds that a call takes, by formula. `bytes` is the length of all its blocks together.
pub fn estimate(
    plan: Plan,
    collective: Collective,
    topology: &Topology,
    bytes: usize,
    links: &Links,
) -> f64 {
    let inside = plan.between_domains(topology);
    let (plan, topology) = inside.unwrap_or((plan, topology));
    let (is_inside, links) = (inside.is_some(), &inside.map_or(*links, |_| links.inside_server()));
    let tiers =
        if plan.is_pipeline() { Tiers::row_per_server(topology) } else { Tiers::new(topology) };
    let ranks = topology.ranks();
    let blocks = match plan.route {
        Route::Flat | Route::RoundRobin => {
            algorithms::blocks(plan.algorithm, collective, plan.cut, ranks)
        }
        Route::Leaders => leaders::blocks(plan, collective, tiers),
        Route::Lanes => Grid::new(plan, collective, tiers).blocks(),
    };
    let chunking = Chunking::new(collective, ranks, blocks, bytes);
    let call = Call { plan, collective, tiers, links, chunking, blocks: blocks as f64, is_inside };
    if ranks == 1 { bytes as f64 / links.memory.bandwidth } else { call.seconds() }
}

struct Call<'a> {
    plan: Plan,
    collective: Collective,
    tiers: Tiers<'a>,
    links: &'a Links,
    chunking: Chunking,
    blocks: f64,
    /// Whether its servers are the domains of a real one.
    is_inside: bool,
}

/// A team's data in blocks: what one rank handles, and what all that share its link do.
#[derive(Clone, Copy)]
struct Traffic {
    per_rank: f64,
    per_link: f64,
}

impl Traffic {
    /// The traffic that takes as long as this does among `servers` that each send these `messages`
    /// in a round. They reach each link in random order, and so leave it idle for a number of
    /// messages' times that grows as a random walk does. With two servers, there is only one order.
    fn with_contention(self, load: Load, servers: usize, messages: f64) -> Self {
        let disorder =
            if load.is_incast { (servers - 2) as f64 / (servers - 1) as f64 } else { 0.0 };
        Self { per_link: self.per_link * (1.0 + (2.0 * disorder / messages).sqrt()), ..self }
    }
}

impl Call<'_> {
    fn seconds(&self) -> f64 {
        match self.plan.route {
            Route::Flat | Route::RoundRobin => self.flat(),
            Route::Leaders => self.leaders(),
            Route::Lanes => self.lanes(),
        }
    }

    /// A `step` of the largest server, if it has domains. Unless they are a level, it is `load`.
    fn across_domains(&self, step: Collective, load: Load, blocks: f64) -> Option<f64> {
        let inside = self.tiers.topology.inside_largest()?;
        if self.plan.uses_domains {
            let (plan, links) = (plan_inside(self.plan, step, inside), &self.links.inside_server());
            let (tiers, is_inside) = (Tiers::new(inside), true);
            return Some(
                Call { plan, collective: step, tiers, links, blocks, is_inside, ..*self }.seconds(),
            );
        }
        let algorithm = match self.plan.route {
            Route::Flat => self.plan.algorithm,
            _ if self.plan.is_pipeline() => Algorithm::Mesh,
            _ => Level::Server.algorithm(self.plan, inside.ranks()),
        };
        let (link, crossings) = (self.links.domain, load.crossings(algorithm, step, inside));
        Some(if self.is_sender(load) {
            self.time(load, link.faster(1.0 / crossings), self.unshared(blocks))
        } else {
            self.time(load, link, Traffic { per_rank: blocks, per_link: blocks * crossings })
        })
    }

    fn flat(&self) -> f64 {
        let Plan { algorithm, cut, .. } = self.plan;
        let topology = self.tiers.topology;
        let (ranks, neighbours) = (topology.ranks(), *topology.server_sizes().end());
        let load = Load::of(algorithm, self.collective, cut, ranks);
        if topology.servers() == 1 {
            let plain = || self.time(load, self.links.memory, self.unshared(self.blocks));
            return self.across_domains(self.collective, load, self.blocks).unwrap_or_else(plain);
        }
        let leaving = |near: usize| {
            let near = near.min(ranks - 1);
            let per_link = self.blocks * (near * (ranks - near)) as f64 / (ranks - 1) as f64;
            Traffic { per_rank: self.blocks, per_link }
        };
        let (servers, mut traffic) = (topology.servers(), leaving(neighbours));
        if self.plan.route == Route::RoundRobin && servers % 2 == 1 {
            // One server has no partner in each round.
            traffic.per_link *= servers as f64 / (servers - 1) as f64;
        }
        let traffic =
            traffic.with_contention(load, servers, (neighbours * (ranks - neighbours)) as f64);
        let network = self.time(load, self.links.network, traffic);
        match topology.pods() {
            1 => network,
            pods => network.max(self.time(load, self.links.pod, leaving(ranks.div_ceil(pods)))),
        }
    }

    fn leaders(&self) -> f64 {
        let root = 0;
        let steps: &[Collective] = match self.collective {
            AllReduce | Barrier => &[Reduce { root }, Broadcast { root }],
            _ => &[self.collective],
        };
        let (top, mut below) = (self.top(self.unshared(self.blocks), 1.0), 0.0);
        let (mut blocks, mut seats_above) = (self.blocks, self.tiers.rows());
        for (level, seats, link) in self.lower_levels().into_iter().rev() {
            if self.collective.has_block_per_rank() {
                (blocks, seats_above) = (blocks / seats_above as f64, seats);
            }
            for &step in steps.iter().filter(|_| seats > 1) {
                let load = Load::of(level.algorithm(self.plan, seats), step, Cut::Whole, seats);
                // With a way back, chunks cannot overlap.
                let lag = load.lag.filter(|_| steps.len() == 1);
                let volume = load.volume + load.lag.unwrap_or(0.0) - lag.unwrap_or(0.0);
                let load = Load { lag, volume, ..load };
                let is_shared_read =
                    self.is_inside && self.is_sender(load) && seats <= MESH_MAX_RANKS;
                let link = if is_shared_read { link.faster(volume) } else { link };
                let inside =
                    (level == Level::Server).then(|| self.across_domains(step, load, blocks));
                below += inside
                    .flatten()
                    .unwrap_or_else(|| self.time(load, link, self.unshared(blocks)));
            }
        }
        let Load { volume, lag, folding, .. } = self.top_load();
        if matches!(self.collective, Reduce { .. }) && lag.is_some() && folding == 0.0 {
            // The hub's link takes the others' sums while the levels below make the next ones.
            return (top + below / self.chunking.chunks as f64).max(below + top / volume);
        }
        top + below
    }

    fn lanes(&self) -> f64 {
        let ways = if self.collective == AllReduce { 2.0 } else { 1.0 };
        let fewest_ranks = *self.tiers.topology.server_sizes().start() as f64;
        let fewest_servers = *self.tiers.row_sizes().start() as f64;
        let mut below = 0.0;
        for (level, seats, link) in self.lower_levels().into_iter().filter(|level| level.1 > 1) {
            let load = Load::of(level.algorithm(self.plan, seats), AllGather, Cut::Split, seats);
            let per_rank =
                if level == Level::Row { self.blocks / fewest_ranks } else { self.blocks };
            let mut traffic = Traffic { per_rank, per_link: self.blocks };
            if level == Level::Row {
                traffic = traffic.with_contention(load, seats, fewest_ranks * (seats - 1) as f64);
            }
            let inside =
                (level == Level::Server).then(|| self.across_domains(AllGather, load, per_rank));
            below += ways * inside.flatten().unwrap_or_else(|| self.time(load, link, traffic));
        }
        let per_rank = self.blocks / (fewest_ranks * fewest_servers);
        let traffic = Traffic { per_rank, per_link: self.blocks };
        if !self.plan.is_pipeline() {
            return below + self.top(traffic, fewest_servers);
        }
        // The mesh runs alone for two servers' blocks before the ring, and for one after it.
        let alone = match self.collective {
            AllGather => 1.0,
            ReduceScatter => 2.0,
            _ => 1.5,
        };
        let exposed = below * alone / self.tiers.rows() as f64;
        // One rank reads for both, which shows if the network is the faster.
        let Chunking { chunks, piece, .. } = self.chunking;
        let ring_bytes = per_rank * self.top_load().volume * chunks as f64 * piece;
        let reading = ring_bytes / self.links.memory.bandwidth;
        exposed + self.top(traffic, 1.0).max(below - exposed + reading)
    }

    /// The top level, where `servers` of each row share its traffic.
    fn top(&self, traffic: Traffic, servers: f64) -> f64 {
        let load = self.top_load();
        let per_server = Traffic { per_link: traffic.per_link / servers, ..traffic };
        let rows = self.tiers.rows();
        let messages = per_server.per_link / per_server.per_rank * (rows - 1) as f64;
        let network =
            self.time(load, self.links.network, per_server.with_contention(load, rows, messages));
        match self.tiers.topology.pods() {
            1 => network,
            _ => network.max(self.time(load, self.links.pod, traffic)),
        }
    }

    fn top_load(&self) -> Load {
        Load::of(self.plan.top, self.collective, self.plan.cut, self.tiers.rows())
    }

    fn lower_levels(&self) -> [(Level, usize, LinkModel); 2] {
        [
            (Level::Server, *self.tiers.topology.server_sizes().end(), self.links.memory),
            (Level::Row, *self.tiers.row_sizes().end(), self.links.network),
        ]
    }

    fn unshared(&self, blocks: f64) -> Traffic {
        Traffic { per_rank: blocks, per_link: blocks }
    }

    /// A broadcast's busiest seat only sends, and its receivers read side by side.
    fn is_sender(&self, load: Load) -> bool {
        load.lag.is_some() && matches!(self.collective, Broadcast { .. })
    }

    /// The link and the rank work side by side, so the slower one sets the pace. While a rank
    /// folds what it has to pass on, only other ranks can keep the link busy.
    fn time(&self, load: Load, link: LinkModel, traffic: Traffic) -> f64 {
        let (chunks, piece) = (self.chunking.chunks as f64, self.chunking.piece);
        let directions = if load.lag.is_some() { 1.0 } else { 2.0 };
        let on_link = traffic.per_link * piece / link.bandwidth;
        let reading = piece / self.links.memory.bandwidth;
        let busy = match self.is_sender(load) {
            true => (piece / link.bandwidth).max(reading / load.volume.max(1.0)).min(reading),
            false => reading,
        };
        let on_rank = traffic.per_rank * (directions * link.overhead + busy);
        let in_turn = traffic.per_rank * (piece / link.bandwidth + load.folding * reading);
        let per_volume = on_link.max(on_rank).max(in_turn);
        let waiting = load.steps * (link.latency + link.overhead);
        match load.lag {
            Some(lag) => waiting + (chunks * load.volume + lag) * per_volume,
            None => chunks * (waiting + load.volume * per_volume),
        }
    }
}

//! The topology, as lists that live as long as their communicator.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{Mutex, OnceLock};

use hccl::primitives::{Layer, RankGraph, Transport};

use super::descriptions::{CommLink, Endpoint};
use crate::comm::communicator::{COMMUNICATORS, Member};
use crate::failure::{Result, hccl_call, invalid, require};
use crate::handles::Handle;
use crate::lock;
use crate::pointers::Out;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Topic {
    Layers,
    Ranks,
    Sizes,
    Instance,
}

#[derive(Default)]
pub(super) struct Lists {
    graph: OnceLock<RankGraph>,
    /// By topic and layer.
    numbers: Mutex<BTreeMap<(Topic, u32), Vec<u32>>>,
    links: Mutex<BTreeMap<[usize; 2], Vec<CommLink>>>,
}

fn graph(member: &Member) -> Result<&RankGraph> {
    let known = &member.resources.lists.graph;
    match known.get() {
        Some(graph) => Ok(graph),
        None => Ok(member.rank_graph().map(|graph| known.get_or_init(|| graph))?),
    }
}

fn layer(member: &Member, number: u32) -> Result<&Layer> {
    let layers = graph(member)?.layers();
    let last = layers.len() - 1;
    let missing = || invalid(format!("netLayer is {number}, but the layers are 0 to {last}"));
    layers.get(number as usize).ok_or_else(missing)
}

/// The number of the instance that holds `rank`, which exists, and its ranks.
fn instance(layer: &Layer, rank: usize) -> (usize, &[usize]) {
    let number = layer.instance_of(rank).unwrap_or_default();
    (number, &layer.instances()[number])
}

fn list(
    function: &str,
    (comm, number): (Handle, u32),
    topic: Topic,
    into: (Out<*mut u32>, Out<u32>),
) -> c_int {
    hccl_call(function, || write_list(&*COMMUNICATORS.get(comm)?, number, topic, into))
}

fn write_list(
    member: &Member,
    number: u32,
    topic: Topic,
    (list, length): (Out<*mut u32>, Out<u32>),
) -> Result {
    let (list, length) = (list.target("the list")?, length.target("the list's length")?);
    let (layer, layers) = (layer(member, number)?, graph(member)?.layers().len());
    let (own, ranks) = instance(layer, member.rank());
    let make = || match topic {
        Topic::Layers => (0..layers as u32).collect(),
        Topic::Ranks => ranks.iter().map(|&rank| rank as u32).collect(),
        Topic::Sizes => layer.instances().iter().map(|ranks| ranks.len() as u32).collect(),
        Topic::Instance => vec![own as u32],
    };
    let mut known = lock(&member.resources.lists.numbers);
    let numbers = known.entry((topic, number)).or_insert_with(make);
    list.set(numbers.as_mut_ptr());
    length.set(numbers.len() as u32);
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclRankGraphGetLayers(
    comm: Handle,
    layers: Out<*mut u32>,
    count: Out<u32>,
) -> c_int {
    list("HcclRankGraphGetLayers", (comm, 0), Topic::Layers, (layers, count))
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclRankGraphGetRanksByLayer(
    comm: Handle,
    layer: u32,
    ranks: Out<*mut u32>,
    count: Out<u32>,
) -> c_int {
    list("HcclRankGraphGetRanksByLayer", (comm, layer), Topic::Ranks, (ranks, count))
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclRankGraphGetRanksByTopoInst(
    comm: Handle,
    number: u32,
    id: u32,
    ranks: Out<*mut u32>,
    count: Out<u32>,
) -> c_int {
    hccl_call("HcclRankGraphGetRanksByTopoInst", || {
        let member = COMMUNICATORS.get(comm)?;
        let (own, _) = instance(layer(&member, number)?, member.rank());
        require!(
            id == 0 || id as usize == own,
            "topoInstId is {id}, but this rank is in instance {own} of layer {number}; pass that"
        );
        write_list(&member, number, Topic::Ranks, (ranks, count))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclRankGraphGetInstSizeListByLayer(
    comm: Handle,
    layer: u32,
    sizes: Out<*mut u32>,
    count: Out<u32>,
) -> c_int {
    list("HcclRankGraphGetInstSizeListByLayer", (comm, layer), Topic::Sizes, (sizes, count))
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclRankGraphGetTopoInstsByLayer(
    comm: Handle,
    layer: u32,
    instances: Out<*mut u32>,
    count: Out<u32>,
) -> c_int {
    list("HcclRankGraphGetTopoInstsByLayer", (comm, layer), Topic::Instance, (instances, count))
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclRankGraphGetRankSizeByLayer(
    comm: Handle,
    number: u32,
    count: Out<u32>,
) -> c_int {
    hccl_call("HcclRankGraphGetRankSizeByLayer", || {
        let member = COMMUNICATORS.get(comm)?;
        count.set("rankNum", instance(layer(&member, number)?, member.rank()).1.len() as u32)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclRankGraphGetTopoTypeByLayer(
    comm: Handle,
    number: u32,
    shape: Out<c_int>,
) -> c_int {
    const CLOS: c_int = 0;
    const MESH: c_int = 1;
    hccl_call("HcclRankGraphGetTopoTypeByLayer", || {
        layer(&*COMMUNICATORS.get(comm)?, number)?;
        shape.set("topoType", if number == 0 { MESH } else { CLOS })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclRankGraphGetLinks(
    comm: Handle,
    number: u32,
    source: u32,
    destination: u32,
    links: Out<*mut CommLink>,
    count: Out<u32>,
) -> c_int {
    hccl_call("HcclRankGraphGetLinks", || {
        let (member, ends) = (COMMUNICATORS.get(comm)?, [source as usize, destination as usize]);
        let (links, count) = (links.target("links")?, count.target("linkNum")?);
        let (graph, size) = (layer(&member, number).and(graph(&member))?, member.size());
        for (name, rank) in ["srcRank", "dstRank"].into_iter().zip(ends) {
            require!(rank < size, "{name} is {rank}, but the communicator has {size} ranks");
        }
        let link = graph.link(ends[0], ends[1]).filter(|link| link.layer == number as usize);
        let mut known = lock(&member.resources.lists.links);
        let describe =
            |transport| vec![CommLink::between(ends.map(|it| end(graph, it, transport)))];
        let found = link.map(|link| known.entry(ends).or_insert_with(|| describe(link.transport)));
        count.set(found.is_some().into());
        links.set(found.map_or(std::ptr::null_mut(), |found| found.as_mut_ptr()));
        Ok(())
    })
}

fn end(graph: &RankGraph, rank: usize, transport: Transport) -> Endpoint {
    const HCCS: c_int = 0;
    const ROCE: c_int = 1;
    let (server, neighbours) = instance(&graph.layers()[0], rank);
    let pod = graph.layers().get(1).map_or(0, |pods| instance(pods, rank).0);
    let protocol = if transport == Transport::SharedMemory { HCCS } else { ROCE };
    Endpoint::of(protocol, rank, [neighbours.partition_point(|&it| it < rank), server, pod])
}

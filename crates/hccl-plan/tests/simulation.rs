//! The simulator against arithmetic, and selection against the simulator.

use hccl_plan::Collective::{self, *};
use hccl_plan::{
    Algorithm, Ensemble, LinkModel, Links, Policy, Prediction, Selector, Topology, select, simulate,
};

const MIB: usize = 1 << 20;

fn gigabit() -> Links {
    Links { network: LinkModel { bandwidth: 125e6, ..Links::ASSUMED.network }, ..Links::ASSUMED }
}

fn predict(
    collective: Collective,
    topology: &Topology,
    bytes: usize,
    forced: Option<Algorithm>,
    links: &Links,
) -> Prediction {
    let plan = select(collective, topology, bytes, &Policy::new(false, forced));
    let ensemble = Ensemble::of_plan(plan, collective, topology, &mut |_| {}).unwrap();
    simulate(&ensemble, topology, bytes, links, &mut |_| {})
}

#[track_caller]
fn assert_close(actual: f64, expected: f64) {
    assert!((actual / expected - 1.0).abs() < 1e-6, "{actual} is not {expected}");
}

#[test]
fn a_ring_takes_its_textbook_time_however_many_passes_are_extrapolated() {
    let free = LinkModel { bandwidth: f64::INFINITY, latency: 0.0, overhead: 0.0, burst: 0.0 };
    let links = Links {
        memory: free,
        domain: free,
        network: LinkModel { bandwidth: 1e8, latency: 1e-3, ..free },
        pod: free,
    };
    for chunks in [1, 3, 1000] {
        let ring = predict(
            AllGather,
            &Topology::uniform(4, 1),
            chunks * MIB,
            Some(Algorithm::Ring),
            &links,
        );
        assert_close(ring.seconds, chunks as f64 * 3.0 * (1e-3 + (MIB / 4) as f64 / 1e8));
    }
}

#[test]
fn a_token_bucket_lets_the_first_bytes_through_at_once() {
    let free = LinkModel { bandwidth: f64::INFINITY, latency: 0.0, overhead: 0.0, burst: 0.0 };
    let network = LinkModel { bandwidth: 1e8, burst: 100_000.0, ..free };
    let links = Links { memory: free, domain: free, network, pod: free };
    let seconds = |collective, bytes| {
        predict(collective, &Topology::uniform(3, 1), bytes, Some(Algorithm::Star), &links).seconds
    };
    assert_eq!(seconds(Broadcast { root: 0 }, 50_000), 0.0);
    // The root's own bucket is the one that runs dry, whichever way the data flows.
    for collective in [Broadcast { root: 0 }, Reduce { root: 0 }] {
        assert_close(seconds(collective, MIB), (2 * MIB - 100_000) as f64 / 1e8);
    }
}

#[test]
fn a_servers_ranks_share_its_link() {
    let seconds =
        |size| predict(AllToAll, &Topology::uniform(2, size), 8 * MIB, None, &gigabit()).seconds;
    assert!((3.8..4.1).contains(&(seconds(4) / seconds(1))), "{} and {}", seconds(4), seconds(1));
}

#[test]
fn servers_send_no_more_than_they_must_however_ranks_are_dealt() {
    let (dealt, bytes) = (Topology::new((0..12).map(|rank| (rank % 4, 0))), 48 * MIB);
    for topology in [Topology::uniform(4, 3), dealt] {
        for (collective, times) in [
            (AllReduce, 1.5),
            (AllGather, 0.75),
            (ReduceScatter, 0.75),
            (Broadcast { root: 5 }, 1.0),
            (Scatter { root: 5 }, 0.75),
        ] {
            let sent = predict(collective, &topology, bytes, None, &gigabit()).network_bytes;
            assert_close(sent, times * bytes as f64);
        }
    }
}

#[test]
fn a_large_all_reduce_keeps_gigabit_links_busy() {
    let chosen = predict(AllReduce, &Topology::uniform(4, 2), 64 * MIB, None, &gigabit());
    let least = 1.5 * (64 * MIB) as f64 / 125e6;
    assert!((0.95..=1.0).contains(&(least / chosen.seconds)), "{chosen:?}");
}

#[test]
fn a_mesh_is_slower_than_one_sender_at_a_time_and_is_not_chosen_for_large_data() {
    for topology in [Topology::uniform(8, 1), Topology::uniform(4, 2)] {
        for collective in [AllReduce, AllGather, ReduceScatter, AllToAll] {
            let chosen =
                |bytes| select(collective, &topology, bytes, &Policy::default()).algorithm();
            assert_ne!(chosen(8 * MIB), Algorithm::Mesh, "{collective}, {topology}");
            let [mesh, orderly] = [Some(Algorithm::Mesh), None]
                .map(|forced| predict(collective, &topology, 8 * MIB, forced, &gigabit()));
            assert!(mesh.seconds > 1.02 * orderly.seconds, "{collective}, {topology}: {mesh:?}");
            assert!(orderly.seconds < 1.1 * orderly.network_bytes / 125e6, "{orderly:?}");
        }
    }
}

#[test]
fn the_choice_is_never_far_from_the_best() {
    assert_choices_are_within(1.35, false);
}

/// The formulas are rougher where a link is faster than a rank can reduce.
#[test]
fn the_choice_for_rdma_is_never_far_from_the_best() {
    assert_choices_are_within(1.4, true);
}

fn assert_choices_are_within(factor: f64, has_rdma: bool) {
    let pods = Topology::new((0..48).map(|rank| (rank / 4, rank / 16)));
    let unequal = Topology::new([0, 1, 1, 2, 2, 2, 2, 0, 1].map(|server| (server, 0)));
    let uniform =
        [(2, 1), (4, 2), (7, 4), (16, 1)].map(|(servers, size)| Topology::uniform(servers, size));
    let mut poor = Vec::new();
    for topology in uniform.into_iter().chain([pods, unequal]) {
        let topology = topology.with_rdma(has_rdma);
        for collective in [
            AllReduce,
            AllGather,
            ReduceScatter,
            AllToAll,
            Broadcast { root: 0 },
            Reduce { root: 0 },
            Gather { root: 0 },
        ] {
            for bytes in [256, 64 << 10, MIB, 16 * MIB] {
                let seconds = |forced| {
                    predict(collective, &topology, bytes, forced, topology.links()).seconds
                };
                let best = Algorithm::ALL
                    .iter()
                    .map(|&forced| seconds(Some(forced)))
                    .fold(f64::MAX, f64::min);
                let ratio = seconds(None) / best;
                poor.extend(
                    (ratio > factor)
                        .then(|| format!("{collective:?}, {topology}, {bytes} bytes: {ratio:.2}")),
                );
            }
        }
    }
    assert!(poor.is_empty(), "{poor:#?}");
}

#[test]
fn rdma_changes_the_choice_between_servers_only() {
    let differs = |topology: Topology| {
        let plan = |it: &Topology, bytes| select(AllReduce, it, bytes, &Policy::default());
        let with_rdma = topology.clone().with_rdma(true);
        (0..28).any(|log| plan(&topology, 1 << log) != plan(&with_rdma, 1 << log))
    };
    assert!(differs(Topology::uniform(8, 4)) && !differs(Topology::one_server(8)));
}

#[test]
fn a_selector_answers_as_select_does_in_any_order() {
    let (topology, policy) = (Topology::uniform(6, 4), Policy::default());
    let mut selector = Selector::new(topology.clone(), policy);
    for bytes in [3 * MIB, 0, 1, 2 * MIB, 5000, usize::MAX, 4096, 4 * MIB - 1] {
        for collective in [AllReduce, Reduce { root: 7 }, Reduce { root: 0 }, AllGather, Barrier] {
            assert_eq!(
                selector.select(collective, bytes),
                select(collective, &topology, bytes, &policy)
            );
        }
    }
}

fn in_domains(servers: usize, ranks_per_server: usize, size: usize) -> Topology {
    Topology::uniform(servers, ranks_per_server).with_domains(|rank| (rank / size) as u32)
}

/// The times of the plans that are chosen with and without knowing of the domains.
fn with_and_without(
    collective: Collective,
    topology: &Topology,
    bytes: usize,
    links: &Links,
) -> [f64; 2] {
    [topology, &topology.clone().with_domains(|_| 0)].map(|known| {
        let plan = select(collective, known, bytes, &Policy::default());
        let ensemble = Ensemble::of_plan(plan, collective, topology, &mut |_| {}).unwrap();
        simulate(&ensemble, topology, bytes, links, &mut |_| {}).seconds
    })
}

#[test]
fn a_domains_ranks_share_its_link_and_the_level_crosses_it_once() {
    let free = LinkModel { bandwidth: f64::INFINITY, latency: 0.0, overhead: 0.0, burst: 0.0 };
    let domain = LinkModel { bandwidth: 1e9, ..free };
    let links = Links { memory: free, domain, network: free, pod: free };
    let [with, without] = with_and_without(AllGather, &in_domains(1, 32, 16), 32 * MIB, &links);
    assert_close(with, (16 * MIB) as f64 / 1e9);
    assert_close(without, 16.0 * with);
}

#[test]
fn domains_speed_up_large_calls_and_slow_none_by_much() {
    for topology in [in_domains(1, 8, 4), in_domains(1, 32, 16), in_domains(2, 32, 16)] {
        for collective in
            [AllReduce, AllGather, ReduceScatter, Broadcast { root: 0 }, Reduce { root: 0 }]
        {
            for bytes in [256, 64 << 10, 4 * MIB] {
                let [with, without] =
                    with_and_without(collective, &topology, bytes, topology.links());
                let must_gain = (collective, topology.ranks(), bytes) == (AllReduce, 32, 4 * MIB);
                let limit = if must_gain { 0.7 } else { 1.35 };
                assert!(
                    with < limit * without,
                    "{collective}, {topology}, {bytes}: {with}, {without}"
                );
            }
        }
    }
}

#[test]
fn domains_change_no_strict_sum_and_one_for_each_server_changes_nothing() {
    assert_eq!(in_domains(3, 4, 4), Topology::uniform(3, 4));
    for servers in [1, 2] {
        let strict = Policy::new(true, None);
        let plan = select(AllReduce, &in_domains(servers, 32, 16), 4 * MIB, &strict);
        assert_eq!(plan, select(AllReduce, &Topology::uniform(servers, 32), 4 * MIB, &strict));
    }
}

//! Sums that travel between servers in fewer bytes.

use std::f32::consts::TAU;

use hccl::Compression::{Bf16, Int8};
use hccl::ErrorKind::{InvalidArgument, Mismatch};
use hccl::Reduction::{Average, Max, Sum};
use hccl::{Blocks, Buffer, Communicator, Compression, Config, Stream, bf16};

use crate::harness::{Job, Random, Rank, assert_error, assert_same, set_variable};

/// The fewest `f32`s that are compressed.
const SHORTEST: usize = 4096;

fn compressing(form: Compression) -> Config {
    Config::new().compress(Some(form))
}

/// A rank's normally distributed input.
fn normal(rank: usize, count: usize) -> Vec<f32> {
    let mut random = Random::new(&[rank]);
    let mut uniform = || (1 + random.below(1 << 24)) as f32 / (1 << 24) as f32;
    let period = (0..10_007).map(|_| (-2.0 * uniform().ln()).sqrt() * (TAU * uniform()).cos());
    Vec::from_iter(period).into_iter().cycle().take(count).collect()
}

fn sum_of(inputs: impl Iterator<Item = Vec<f32>>) -> Vec<f32> {
    inputs.reduce(|sum, input| sum.iter().zip(input).map(|(a, b)| a + b).collect()).unwrap()
}

/// Checks the relative error, which also shows that the call was compressed.
#[track_caller]
fn assert_close(found: &[f32], exact: &[f32], form: Compression) {
    assert_eq!(found.len(), exact.len());
    let errors: f32 = found.iter().zip(exact).map(|(a, b)| (a - b).powi(2)).sum();
    let error = (errors / exact.iter().map(|it| it * it).sum::<f32>()).sqrt();
    let most = if form == Bf16 { 0.0024 } else { 0.0076 };
    assert!(exact.is_empty() || (most / 10.0..most).contains(&error), "{form} is off by {error}");
}

#[track_caller]
fn assert_same_everywhere(world: &Communicator, values: &[f32]) {
    let bits = Vec::from_iter(values.iter().map(|it| it.to_bits()));
    let mut first = bits.clone();
    world.broadcast(&mut first, 0).unwrap();
    assert_same(&bits, &first, "this rank's result");
}

fn check_operations(world: &Communicator, form: Compression, block: usize) {
    let (me, size) = (world.rank(), world.size());
    let (input, stream) = (normal(me, size * block), Stream::new());
    let exact = sum_of((0..size).map(|rank| normal(rank, size * block)));

    let mut sum = vec![0.0; input.len()];
    world.all_reduce((&input, &mut sum), Sum).unwrap();
    assert_close(&sum, &exact, form);
    assert_same_everywhere(world, &sum);
    let buffer = Buffer::from_slice(&input).unwrap();
    world.all_reduce(stream.with(&buffer), Sum).unwrap();
    assert_same(&buffer.read().unwrap(), &sum, "the sum in place");

    let mut mean = input.clone();
    world.reduce(&mut mean, Average, 1).unwrap();
    match me {
        1 => assert_close(&mean, &Vec::from_iter(exact.iter().map(|it| it / size as f32)), form),
        _ => assert_same(&mean, &input, "the input"),
    }

    let mut own = vec![0.0; block];
    world.reduce_scatter((&input, &mut own), Sum).unwrap();
    assert_close(&own, &exact[me * block..][..block], form);
    let counts = Vec::from_iter((0..size).map(|rank| [2 * block - 1, 0, block][rank.min(2)]));
    let (start, mut own) = (counts[..me].iter().sum::<usize>(), vec![0.0; counts[me]]);
    world.reduce_scatter_v((&input[1..], &mut own), Blocks::packed(&counts), Sum).unwrap();
    assert_close(&own, &exact[1..][start..][..own.len()], form);
}

fn check_non_finite(world: &Communicator) {
    let (me, last) = (world.rank(), world.size() - 1);
    let mut data = vec![1.0; SHORTEST];
    for group in data.chunks_mut(64) {
        group[0] = if me == 0 { f32::NAN } else { 1.0 };
        group[1] = if me == last { f32::INFINITY } else { 1.0 };
        group[2] = if me == 1 { f32::NEG_INFINITY } else { 1.0 };
        group[3] = if me == 0 { f32::INFINITY } else { f32::NEG_INFINITY };
    }
    world.all_reduce(&mut data, Average).unwrap();
    assert_same_everywhere(world, &data);
    for group in data.chunks(64) {
        assert_eq!(format!("{:?}", &group[..4]), "[NaN, inf, -inf, NaN]");
        assert!(group[4..].iter().all(|it| (it - 1.0).abs() < 0.01), "{group:?}");
    }
}

/// Each server's sum is rounded, except for the owner's, and then their total.
fn check_two_roundings(world: &Communicator) {
    let round = |value| bf16::from_f32(value).to_f32();
    let servers = world.servers();
    // Every sum of these is exact in an `f32`.
    let input = |rank| Vec::from_iter(normal(rank, SHORTEST).iter().map(|it| (it * 4e3).round()));
    let on =
        |server| (0..world.size()).filter(|&rank| servers[rank] == server).map(input).collect();
    let partials = (0..=*servers.iter().max().unwrap()).map(|it| sum_of(Vec::into_iter(on(it))));
    let (partials, mut data) = (Vec::from_iter(partials), input(world.rank()));
    world.all_reduce(&mut data, Sum).unwrap();
    for (at, found) in data.into_iter().enumerate() {
        let rounded: f32 = partials.iter().map(|it| round(it[at])).sum();
        let is_owner = |it: &Vec<f32>| round(rounded - round(it[at]) + it[at]) == found;
        assert!(partials.iter().any(is_owner), "element {at} is {found}");
    }
}

fn check_layout(layout: &'static [usize]) {
    Job::on_servers(layout).run(|rank| {
        let plain = rank.join();
        let all = Vec::from_iter(0..rank.size);
        for form in [Bf16, Int8] {
            // With a subset, work is done outside the engine's lock.
            let world = match form {
                Bf16 => rank.join_with(&compressing(form)),
                _ => plain.subset(&all, &compressing(form)).unwrap(),
            };
            // One wave, and then several waves in two chunks.
            for block in [2051, 270_001] {
                check_operations(&world, form, block);
            }
            check_non_finite(&world);
            if form == Bf16 {
                check_two_roundings(&world);
            }
            rank.meet();
        }
    });
}

#[test]
fn sums_are_close_and_the_same_everywhere_on_equal_servers() {
    check_layout(&[0, 1, 0, 1]);
}

#[test]
fn sums_are_close_and_the_same_everywhere_on_unequal_servers() {
    check_layout(&[0, 1, 2, 1, 3]);
}

#[test]
fn all_else_is_exact() {
    Job::on_servers(&[0, 0, 1]).run(|rank| {
        set_variable("HCCL_COMPRESS", "INT8");
        let (world, stream, me) = (rank.join(), Stream::new(), rank.index);
        let ramp = |count, times| Vec::from_iter((0..count).map(|it| (it * times) as f32));
        let reduced = |world: &Communicator, count, reduction| {
            let mut data = ramp(count, 1);
            world.all_reduce(&mut data, reduction).unwrap();
            data
        };
        assert_ne!(reduced(&world, SHORTEST, Sum), ramp(SHORTEST, 3));
        assert_same(&reduced(&world, SHORTEST - 1, Sum), &ramp(SHORTEST - 1, 3), "a short sum");
        assert_same(&reduced(&world, SHORTEST, Max), &ramp(SHORTEST, 1), "a maximum");
        let mut doubles = Vec::from_iter((0..9000).map(f64::from));
        world.all_reduce(&mut doubles, Average).unwrap();
        assert!(doubles.into_iter().eq((0..9000).map(f64::from)));

        let exact = world.subset(&[0, 1, 2], &Config::new().compress(None)).unwrap();
        assert_same(&reduced(&exact, SHORTEST, Sum), &ramp(SHORTEST, 3), "a sum that opted out");
        if me < 2 {
            let pair = world.subset(&[0, 1], &Config::new()).unwrap();
            assert_same(&reduced(&pair, SHORTEST, Sum), &ramp(SHORTEST, 2), "one server's sum");
        }

        for (count, is_exact) in [(SHORTEST - 1, true), (SHORTEST, false)] {
            let parts = [count, SHORTEST].map(|it| Buffer::from_slice(&ramp(it, 1)).unwrap());
            let sum = |part| world.all_reduce(stream.with(part), Sum);
            stream.fuse(|| parts.iter().try_for_each(sum)).unwrap();
            assert_eq!(*parts[0].read().unwrap() == ramp(count, 3), is_exact);
        }
        rank.meet();
    });
}

fn join(rank: &Rank, config: &Config) -> hccl::Result<Communicator> {
    Communicator::with_config(&rank.root_info(), rank.index, rank.size, config)
}

#[test]
fn ranks_must_agree_and_none_may_be_strict() {
    Job::threads(2).run(|rank| {
        let pick = |configs: [Config; 2]| configs[rank.index].clone();
        let joined = join(rank, &pick([Bf16, Int8].map(compressing)));
        assert_error(joined, Mismatch, &["HCCL_COMPRESS", "bf16", "int8"]);
        let joined = join(rank, &pick([Config::new(), compressing(Int8)]));
        assert_error(joined, Mismatch, &["HCCL_COMPRESS", "int8"]);
        let joined = join(rank, &compressing(Bf16).strict(true));
        assert_error(joined, InvalidArgument, &["HCCL_COMPRESS is bf16", "strict"]);

        let world = join(rank, &pick([Config::new(), Config::new().compress(None)])).unwrap();
        let subset = world.subset(&[0, 1], &pick([Bf16, Int8].map(compressing))).unwrap();
        assert_error(
            subset.all_reduce(&mut [1.0_f32], Sum),
            Mismatch,
            &["HCCL_COMPRESS", "bf16", "int8"],
        );
        rank.meet();
    });
}

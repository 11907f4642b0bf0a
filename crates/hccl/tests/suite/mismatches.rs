//! Ranks that disagree about a call get an error that shows both sides, and never data.

use hccl::Reduction::{Max, Sum};
use hccl::{Algorithm, Blocks, Buffer, Communicator, Config, ErrorKind, Result, Stream};

use crate::collectives::with_every_algorithm;
use crate::harness::{Job, assert_error};

/// A call, made one way by the odd rank and another way by the rest.
type Call = fn(&Communicator, bool) -> Result<()>;

/// Checks that a message gives the odd rank the second of `values`, and another rank the first.
#[track_caller]
fn assert_names(result: Result<()>, odd: usize, name: &str, values: [&str; 2]) {
    let error = assert_error(result, ErrorKind::Mismatch, &[name]);
    let ranks = error.ranks().to_vec();
    assert!(ranks.len() == 2 && ranks.contains(&odd), "{ranks:?}: {error}");
    let sides =
        ranks.iter().map(|&rank| format!(" {} on rank {rank}", values[usize::from(rank == odd)]));
    sides.for_each(|side| assert!(error.to_string().contains(&side), "{side:?}: {error}"));
}

/// Runs `call` with every algorithm, and one rank odd.
fn with_odd_rank(
    sizes: &[usize],
    body: impl Fn(&Communicator, usize) + Copy + Send + Sync + 'static,
) {
    for &size in sizes {
        let job = if size == 3 { Job::processes(size) } else { Job::threads(size) };
        job.run(move |rank| {
            let parent = rank.join();
            for odd in [0, size - 1] {
                let copy = parent.subset(&Vec::from_iter(0..size), &Config::new()).unwrap();
                with_every_algorithm(&copy).iter().for_each(|world| body(world, odd));
            }
            parent.barrier().unwrap();
        });
    }
}

/// For calls in which every rank needs every other.
fn fails_everywhere(name: &'static str, values: [&'static str; 2], call: Call) {
    with_odd_rank(&[2, 3, 6], move |world, odd| {
        assert_names(call(world, world.rank() == odd), odd, name, values);
        assert_names(world.check(), odd, name, values);
    });
}

fn sum_of(world: &Communicator, count: usize) -> Result<()> {
    world.all_reduce(&mut vec![1_u32; count], Sum)
}

#[test]
fn different_operations_are_named() {
    fails_everywhere("operation", ["AllReduce", "AllGather"], |world, odd| {
        let mut data = vec![1_u32; 6];
        if odd { world.all_gather(&mut data) } else { world.all_reduce(&mut data, Sum) }
    });
    fails_everywhere("operation", ["AllReduce", "Barrier"], |world, odd| {
        if odd { world.barrier() } else { sum_of(world, 0) }
    });
}

#[test]
fn different_counts_are_named() {
    fails_everywhere("count", ["100", "101"], |world, odd| sum_of(world, 100 + usize::from(odd)));
    // The first slices of these have equal lengths.
    fails_everywhere("count", ["600000", "600001"], |world, odd| {
        let (stream, buffer) = (Stream::new(), Buffer::<u8>::zeroed(600_000 + usize::from(odd))?);
        world.all_reduce(stream.with(&buffer), Sum).and_then(|()| stream.synchronize())
    });
}

#[test]
fn an_empty_call_does_not_match_a_full_one() {
    fails_everywhere("count", ["5", "0"], |world, odd| sum_of(world, if odd { 0 } else { 5 }));
}

#[test]
fn different_types_of_one_size_are_named() {
    fails_everywhere("data type", ["u32", "f32"], |world, odd| {
        if odd { world.all_reduce(&mut [1_f32; 4], Sum) } else { sum_of(world, 4) }
    });
    fails_everywhere("data type", ["u32", "f32"], |world, odd| {
        let ones = vec![1; world.size()];
        let (blocks, mut data) = (Blocks::packed(&ones), vec![0_u32; world.size()]);
        match odd {
            true => {
                world.all_to_all_v(bytemuck::cast_slice_mut::<_, f32>(&mut data), blocks, blocks)
            }
            false => world.all_to_all_v(&mut data, blocks, blocks),
        }
    });
}

#[test]
fn different_reductions_are_named() {
    fails_everywhere("reduction", ["sum", "max"], |world, odd| {
        world.all_reduce(&mut [1_u32; 4], if odd { Max } else { Sum })
    });
}

#[test]
fn counts_that_select_different_algorithms_are_named() {
    with_odd_rank(&[4, 17], |world, odd| {
        let result = sum_of(world, if world.rank() == odd { 300_000 } else { 1 });
        assert_names(result, odd, "count", ["1", "300000"]);
    });
}

#[test]
fn ranks_that_each_wait_for_the_other_as_root_are_named() {
    Job::processes(2).run(|rank| {
        let result = rank.join().broadcast(&mut [0_u8], 1 - rank.index);
        assert_names(result, 1, "root", ["1", "0"]);
    });
}

#[test]
fn a_rank_with_another_root_gets_no_data() {
    Job::processes(4).run(|rank| {
        for world in with_every_algorithm(&rank.join()) {
            let mut data = [rank.index as u8];
            let result = world.broadcast(&mut data, usize::from(rank.index == 3));
            // The others may have had all they needed.
            if rank.index == 3 || result.is_err() {
                assert_names(result, 3, "root", ["0", "1"]);
            } else {
                assert_eq!(data, [0]);
            }
            rank.meet();
        }
    });
}

#[test]
fn a_mismatch_in_which_nobody_receives_fails_the_next_call() {
    Job::processes(2).run(|rank| {
        let world = rank.join();
        // Over TCP a first send waits for its link, and so may itself meet the mismatch.
        world.barrier().unwrap();
        let result = world.broadcast(&[0_u8], rank.index).and_then(|()| sum_of(&world, 1));
        assert_names(result, 1, "in Broadcast #1, the root", ["0", "1"]);
    });
}

#[test]
fn one_wrong_count_of_an_all_to_all_v_is_named_with_its_pair() {
    for (sent, awaited) in [(2, 3), (2, 0), (0, 2), (70_000, 70_001)] {
        Job::threads(4).run(move |rank| {
            let (mut gives, mut takes) = ([2; 4], [2; 4]);
            match rank.index {
                1 => gives[3] = sent,
                3 => takes[1] = awaited,
                _ => {}
            }
            for world in with_every_algorithm(&rank.join()) {
                let data = (&vec![1_u32; 80_000], &mut vec![0; 80_000]);
                let mut result =
                    world.all_to_all_v(data, Blocks::packed(&gives), Blocks::packed(&takes));
                if rank.index != 3 {
                    result = result.and_then(|()| world.barrier());
                }
                let bytes = [sent, awaited].map(|count| (4 * count).to_string());
                assert_names(result, 3, "byte count", [&bytes[0], &bytes[1]]);
            }
        });
    }
}

#[test]
fn count_vectors_with_the_same_total_do_not_match() {
    let gather: Call = |world, odd| {
        let counts = if odd { [1, 2, 1] } else { [1, 1, 2] };
        world.all_gather_v(&mut [0_u8; 4], Blocks::packed(&counts))
    };
    // The matrices differ only in what rank 1 sends itself.
    let exchange: Call = |world, odd| {
        let matrix = [1, 1, 1, 1, 1 + usize::from(odd), 1, 1, 1, 1];
        world.all_to_all_vc((&[0_u8; 4], &mut [0; 4]), &matrix)
    };
    for call in [gather, exchange] {
        with_odd_rank(&[3], move |world, odd| {
            let error =
                assert_error(call(world, world.rank() == odd), ErrorKind::Mismatch, &["counts"]);
            assert!(error.ranks().contains(&odd), "{error}");
        });
    }
}

#[test]
fn subsets_with_different_configs_do_not_match() {
    Job::threads(4).run(|rank| {
        let world = rank.join();
        for (odd, words) in [
            (Config::new().strict(true), ["hcclDeterministic", "strict on rank 2"]),
            (Config::new().algorithm(Algorithm::Ring), ["the algorithm", "ring on rank 2"]),
            (Config::new().agree_on("the model", "big"), ["the model", "big on rank 2"]),
        ] {
            let config = if rank.index == 2 { odd } else { Config::new() };
            let subset = world.subset(&[0, 1, 2, 3], &config).unwrap();
            let error = assert_error(sum_of(&subset, 10), ErrorKind::Mismatch, &words);
            assert!(error.ranks().contains(&2), "{error}");
        }
    });
}

#[test]
fn a_receive_that_differs_from_its_send_is_named_and_left_unwritten() {
    for (sent, awaited) in [(4, 5), (4, 0), (0, 4), (1 << 20, 1 << 16)] {
        Job::threads(2).run(move |rank| {
            let (world, mut got) = (rank.join(), vec![0_u32; awaited]);
            let result = match rank.index {
                0 => world.send(&vec![1_u32; sent], 1).and_then(|()| world.barrier()),
                _ => world.recv(&mut got, 0),
            };
            assert_names(result, 1, "count", [&sent.to_string(), &awaited.to_string()]);
            assert!(!got.contains(&1));
        });
    }
    Job::threads(2).run(|rank| {
        let world = rank.join();
        let result = match rank.index {
            0 => world.send(&[1_i64], 1).and_then(|()| world.barrier()),
            _ => world.recv(&mut [0_f64], 0),
        };
        assert_names(result, 1, "data type", ["i64", "f64"]);
    });
}

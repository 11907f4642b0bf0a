//! A wrong argument is named, and costs the communicator nothing.

use std::ptr::null_mut;

use hccl::ErrorKind::{InvalidArgument, NullBuffer, Unsupported};
use hccl::Reduction::Sum;
use hccl::{Blocks, Communicator, Config, DataType, F8E4M3Fnuz, Operands, Stream, Transfer};

use crate::harness::{Job, assert_error};
use crate::streams::filled;

/// Only rank 0 of 2 makes the bad calls, so one that was counted would put the ranks out of step.
fn refused(calls: fn(&Communicator)) {
    Job::threads(2).run(move |rank| {
        let world = rank.join();
        if rank.index == 0 {
            calls(&world);
        }
        let (peer, mut sum, mut echo) = (1 - rank.index, [1_u32], [0_u32]);
        let subset = world.subset(&[0, 1], &Config::new()).unwrap();
        world.all_reduce(&mut sum, Sum).and_then(|()| subset.all_reduce(&mut sum, Sum)).unwrap();
        world
            .batch_send_recv([Transfer::send(&sum, peer), Transfer::recv(&mut echo, peer)])
            .unwrap();
        assert_eq!(echo, [4]);
    });
}

/// Elements of `u32` for a call that must be refused.
fn raw(input: *mut u32, output: *mut u32, count: usize) -> Operands<'static> {
    // SAFETY: a refused call touches no memory, which is what these tests check.
    unsafe { Operands::raw(input.cast(), output.cast(), count, DataType::U32, None) }
}

#[test]
fn a_null_buffer_is_named() {
    refused(|world| {
        let mut data = [0; 8];
        let (real, null, blocks) = (data.as_mut_ptr(), null_mut(), Blocks::packed(&[1, 1]));
        for (result, name) in [
            (world.all_reduce(raw(null, real, 1), Sum), "input"),
            (world.all_reduce(raw(real, null, 1), Sum), "output"),
            (world.reduce(raw(real, null, 1), Sum, 0), "output"),
            (world.scatter(raw(null, real, 1), 0), "input"),
            (world.gather(raw(real, null, 1), 0), "output"),
            (world.broadcast(raw(null, null, 1), 1), "output"),
            (world.send(raw(null, null, 1), 1), "input"),
            (world.recv(raw(null, null, 1), 1), "output"),
            (world.all_gather_v(raw(null, real, 1), blocks), "input"),
            (world.all_to_all_v(raw(real, null, 0), blocks, blocks), "output"),
        ] {
            assert_error(result, NullBuffer, &[name, "null"]);
        }
    });
}

#[test]
fn a_rank_out_of_range_is_named() {
    refused(|world| {
        for bad in [2, 1 << 20, usize::MAX] {
            let data = &mut [0_u32; 2];
            for (result, name) in [
                (world.broadcast(&mut *data, bad), "root"),
                (world.reduce(&mut *data, Sum, bad), "root"),
                (world.scatter(&mut *data, bad), "root"),
                (world.gather(&mut *data, bad), "root"),
                (world.send(&*data, bad), "destination"),
                (world.recv(&mut *data, bad), "source"),
                (world.subset(&[0, bad], &Config::new()).map(drop), "member"),
            ] {
                assert_error(result, InvalidArgument, &[&format!("{name} is {bad}")]);
            }
        }
    });
}

#[test]
fn a_subset_must_list_its_caller_and_nobody_twice() {
    refused(|world| {
        for (members, word) in [(&[][..], "caller"), (&[1], "caller"), (&[0, 1, 1], "1 twice")] {
            assert_error(world.subset(members, &Config::new()), InvalidArgument, &[word]);
        }
    });
}

#[test]
fn an_overflowing_count_is_named() {
    refused(|world| {
        let mut data = [0; 8];
        let (at, ones) = (data.as_mut_ptr(), Blocks::packed(&[1, 1]));
        // Times 4 bytes or 2 ranks, these wrap to a few bytes or pass `isize::MAX`.
        for huge in [usize::MAX, (1 << 63) + 1, (1 << 62) + 1, (1 << 61) + 1] {
            let (counts, far) = ([1, huge], [0, huge]);
            for result in [
                world.all_reduce(raw(at, at, huge), Sum),
                world.all_gather(raw(at, at, huge)),
                world.scatter(raw(null_mut(), at, huge), 1),
                world.all_to_all(raw(at, at, huge)),
                world.send(raw(at, at, huge), 1),
                world.all_gather_v(raw(at, at, 1), Blocks::packed(&counts)),
                world.reduce_scatter_v(raw(at, at, 1), Blocks::displaced(&[1, 1], &far), Sum),
                world.all_to_all_v(raw(at, at, 0), ones, Blocks::displaced(&[1, 1], &far)),
                world.all_to_all_vc(raw(at, at, 0), &[1, huge, huge, 1]),
            ] {
                assert_error(result, InvalidArgument, &["count is too large"]);
            }
        }
    });
}

#[test]
fn a_buffer_of_the_wrong_length_is_named() {
    refused(|world| {
        let (stream, two) = (Stream::new(), Blocks::packed(&[2, 2]));
        let (short, long) = (filled(0, 3), filled(0, 4));
        for (result, words) in [
            (world.all_reduce((&[0_u8; 4], &mut [0; 3]), Sum), "output has 3"),
            (world.all_reduce(stream.with_pair(&short, &long), Sum), "output has 4"),
            (world.reduce((&[0_u8; 4], &mut [0; 5]), Sum, 0), "output has 5"),
            (world.all_gather((&[0_u8; 2], &mut [0; 3])), "output has 3"),
            (world.all_gather(&mut [0_u8; 3]), "has 3"),
            (world.reduce_scatter((&[0_u8; 5], &mut [0; 2]), Sum), "input has 5"),
            (world.scatter((&[0_u8; 3], &mut [0; 2]), 0), "input has 3"),
            (world.gather((&[0_u8; 2], &mut [0; 3]), 0), "output has 3"),
            (world.all_to_all(&mut [0_u8; 3]), "has 3"),
            (world.all_gather_v((&[0_u8; 2], &mut [0; 3]), two), "output has 3"),
            (world.all_gather_v((&[0_u8; 1], &mut [0; 4]), two), "input has 1"),
            (world.reduce_scatter_v((&[0_u8; 4], &mut [0; 3]), two, Sum), "output has 3"),
            (world.all_to_all_v((&[0_u8; 3], &mut [0; 4]), two, two), "input has 3"),
            (world.all_to_all_vc((&[0_u8; 4], &mut [0; 3]), &[2; 4]), "output has 3"),
        ] {
            assert_error(result, InvalidArgument, &[words]);
        }
    });
}

#[test]
fn a_shared_slice_is_never_written() {
    refused(|world| {
        let data = [0_u8; 2];
        assert_error(world.broadcast(&data, 1), InvalidArgument, &["mutably"]);
        assert_error(world.reduce(&data, Sum, 0), NullBuffer, &["output"]);
        assert_error(world.gather(&data, 0), NullBuffer, &["output"]);
    });
}

#[test]
fn wrong_counts_and_displacements_are_named() {
    refused(|world| {
        let (data, ones) = (&mut [0_u8; 8], Blocks::packed(&[1, 1]));
        for (result, words) in [
            (world.all_gather_v(&mut *data, Blocks::packed(&[1])), "1 counts"),
            (world.all_gather_v(&mut *data, Blocks::displaced(&[1, 1], &[0])), "1 displacements"),
            (world.all_gather_v(&mut *data, Blocks::displaced(&[2, 2], &[1, 0])), "overlap"),
            (
                world.all_to_all_v(&mut *data, ones, Blocks::packed(&[1, 1, 1])),
                "output has 3 counts",
            ),
            (world.all_to_all_v((&[0; 8], &mut *data), ones, Blocks::packed(&[2, 1])), "itself"),
            (world.all_to_all_vc(&mut *data, &[1; 3]), "matrix has 3"),
        ] {
            assert_error(result, InvalidArgument, &[words]);
        }
    });
}

#[test]
fn overlap_that_is_not_the_in_place_layout_is_refused() {
    refused(|world| {
        let (stream, buffer) = (Stream::new(), filled(0, 16));
        let at = |index| buffer.as_ptr().wrapping_add(index);
        let (low, high) = (buffer.slice(0..4).unwrap(), buffer.slice(3..7).unwrap());
        let (straight, crossed) = (Blocks::packed(&[2, 2]), Blocks::displaced(&[2, 2], &[2, 0]));
        for result in [
            world.all_reduce(raw(at(0), at(3), 4), Sum),
            world.all_reduce(raw(at(3), at(0), 4), Sum),
            world.all_reduce(stream.with_pair(&low, &high), Sum),
            // Rank 1's block, not this rank's.
            world.all_gather(raw(at(4), at(0), 4)),
            world.reduce_scatter(raw(at(0), at(4), 4), Sum),
            world.scatter(raw(at(0), at(1), 4), 0),
            world.all_to_all(raw(at(0), at(4), 4)),
            world.all_gather_v(raw(at(0), at(0), 2), crossed),
            world.all_to_all_v(stream.with(&low), straight, crossed),
            world.all_to_all_vc(stream.with(&low), &[1, 2, 3, 1]),
        ] {
            assert_error(result, InvalidArgument, &["input and output", "overlap"]);
        }
    });
}

#[test]
fn a_batch_with_one_bad_transfer_sends_nothing() {
    refused(|world| {
        let (stream, buffer, good) = (Stream::new(), filled(0, 8), filled(9, 1));
        let (low, high) = (buffer.slice(0..4).unwrap(), buffer.slice(3..7).unwrap());
        let send = |buffer, to| Transfer::send(stream.with(buffer), to);
        let recv = |buffer| Transfer::recv(stream.with(buffer), 1);
        for (rest, word) in [
            ([send(&low, 1), recv(&high)], "transfers 1 and 2 overlap"),
            ([recv(&low), recv(&high)], "transfers 1 and 2 overlap"),
            ([recv(&low), send(&high, 1)], "transfers 1 and 2 overlap"),
            ([send(&low, 1), send(&high, 2)], "destination"),
            ([send(&low, 1), Transfer::send(&[0_u8], 1)], "streams"),
        ] {
            let transfers = std::iter::once(send(&good, 1)).chain(rest);
            assert_error(world.batch_send_recv(transfers), InvalidArgument, &[word]);
        }
    });
}

#[test]
fn a_type_that_cannot_be_reduced_is_named() {
    refused(|world| {
        let blocks = Blocks::packed(&[1, 1]);
        for (result, name) in [
            (world.all_reduce(&mut [hccl::HiF8(0)], Sum), "description of its encoding"),
            (world.all_reduce(&mut [hccl::F8E5M2Fnuz(0); 0], Sum), "f8e5m2fnuz"),
            (world.reduce(&mut [F8E4M3Fnuz(0)], Sum, 1), "f8e4m3fnuz"),
            (world.reduce_scatter(&mut [hccl::HiF8(0); 2], Sum), "hif8"),
            (world.reduce_scatter_v(&mut [hccl::F8E8M0(0); 2], blocks, Sum), "f8e8m0"),
        ] {
            assert_error(result, Unsupported, &["data type", name]);
        }
    });
}

#[test]
fn floats_have_no_bitwise_reductions() {
    Job::threads(2).run(|rank| {
        let world = rank.join();
        let result = world.all_reduce(&mut [1.0_f32], hccl::Reduction::Xor);
        assert_error(result, Unsupported, &["bitwise xor needs integers, not f32"]);
        world.barrier().unwrap();
    });
}

//! What transfers do to memory.

use hccl::Reduction::{Max, Min, Product, Sum};
use hccl::primitives::{Thread, batch};
use hccl::{Buffer, bf16};

use super::{NEVER, on_every_link};
use crate::harness::{assert_same, pattern};

/// Empty, within a message, and beyond all that TCP sends unasked.
const LENGTHS: [usize; 5] = [0, 1, 1001, 65_537, 1_500_001];

#[test]
fn a_write_changes_its_range_alone_and_any_peer_reads_that() {
    on_every_link(|rank, mesh| {
        let [next, previous] = &mesh.channels[..] else { panic!() };
        for len in LENGTHS {
            let (mine, seen) = (pattern(rank.index + len, len), Buffer::<u32>::zeroed(len + 6)?);
            let target = next.window::<u32>().slice(3..3 + len)?;
            mesh.main.write(next, &Buffer::from_slice(&mine)?, &target)?;
            mesh.meet()?;
            mesh.main.read(previous, &previous.window::<u32>().slice(0..len + 6)?, &seen)?;
            mesh.meet()?;
            let expected = [vec![0; 3], pattern(next.peer() + len, len), vec![0; 3]].concat();
            assert_same(&seen.read()?, &expected, "the previous rank's window");
        }
        Ok(())
    });
}

#[test]
fn ranks_that_reduce_into_one_place_at_once_lose_nothing() {
    const LEN: usize = 100_003;
    const ROUNDS: u32 = 40;
    on_every_link(|rank, mesh| {
        let share = Buffer::from_slice(&pattern(rank.index, LEN))?;
        for _ in 0..ROUNDS {
            match mesh.channels.iter().find(|channel| channel.peer() == 0) {
                Some(root) => {
                    mesh.main.write_reduce(root, &share, &root.window::<u32>().slice(0..LEN)?, Sum)
                }
                None => mesh.main.reduce(&share, &mesh.world.window::<u32>()?.slice(0..LEN)?, Sum),
            }?;
        }
        mesh.meet()?;
        mesh.main.copy(&mesh.world.window::<u32>()?.slice(0..LEN)?, &share)?;
        let shares = [0, 1, 2].map(|index| pattern(index, LEN));
        let sum = |at| shares.iter().fold(0_u32, |sum, it: &Vec<u32>| sum.wrapping_add(it[at]));
        let total = |at: usize| if rank.index == 0 { sum(at).wrapping_mul(ROUNDS) } else { 0 };
        assert_same(&share.read()?, &(0..LEN).map(total).collect::<Vec<_>>(), "the window");
        Ok(())
    });
}

#[test]
fn every_reducing_form_obeys_its_type_and_reduction() {
    const LEN: usize = 140_001;
    on_every_link(|_, mesh| {
        let filled = |value| Buffer::from_slice(&vec![bf16::from_f32(value); LEN]);
        let (next, own) = (&mesh.channels[0], mesh.world.window::<bf16>()?.slice(1..1 + LEN)?);
        let theirs = next.window::<bf16>().slice(1..1 + LEN)?;
        for (reduction, expected) in [(Sum, 1.0), (Product, -6.0), (Max, 3.0), (Min, -2.0)] {
            let [local, read, written] = [filled(3.0)?, filled(3.0)?, filled(3.0)?];
            mesh.main.copy(&filled(-2.0)?, &own)?;
            mesh.main.reduce(&own, &local, reduction)?;
            mesh.meet()?;
            mesh.main.read_reduce(next, &theirs, &read, reduction)?;
            mesh.main.write_reduce(next, &written, &theirs, reduction)?;
            mesh.meet()?;
            mesh.main.copy(&own, &written)?;
            for found in [local, read, written] {
                assert_same(&found.read()?, &filled(expected)?.read()?, &reduction.to_string());
            }
        }
        Ok(())
    });
}

#[test]
fn a_peer_needs_to_make_no_call_and_local_copies_reach_its_window() {
    on_every_link(|rank, mesh| {
        if rank.index > 0 {
            rank.wait_until(0, "done");
            return Ok(());
        }
        let (data, back) = (Buffer::from_slice(&pattern(7, 2 << 20))?, Buffer::zeroed(2 << 20)?);
        for channel in &mesh.channels {
            let window = channel.window::<u32>();
            let end = window.slice(window.len() - data.len()..window.len())?;
            mesh.main.copy(&data, &end)?;
            mesh.main.copy(&end, &back)?;
            assert_same(&back.read()?, &data.read()?, "what came back");
            back.write()?.fill(0);
        }
        rank.reach("done");
        Ok(())
    });
}

/// The helpers' steps are queued first, and write the same buffer as the main thread's.
#[test]
fn an_operator_of_several_threads_keeps_its_place_in_the_stream() {
    const LEN: usize = 30_000;
    on_every_link(|rank, mesh| {
        let helpers = [(); 2].map(|()| Thread::new(&mesh.world));
        let (mine, all) = (Buffer::<u32>::zeroed(LEN)?, Buffer::<u32>::zeroed(3 * LEN)?);
        let block = |index: usize| all.slice(index * LEN..(index + 1) * LEN);
        let gather = || {
            for (helper, channel) in helpers.iter().zip(&mesh.channels) {
                helper.wait(0, NEVER)?;
                helper.notify_peer(channel, 0)?;
                helper.wait_for_peer(channel, 0, NEVER)?;
                helper.read(
                    channel,
                    &channel.window::<u32>().slice(0..LEN)?,
                    &block(channel.peer())?,
                )?;
                helper.notify_peer(channel, 1)?;
                helper.wait_for_peer(channel, 1, NEVER)?;
                helper.notify(&mesh.main, 0)?;
            }
            mesh.main.copy(&mine, &mesh.world.window::<u32>()?.slice(0..LEN)?)?;
            mesh.main.copy(&mine, &block(rank.index)?)?;
            helpers.iter().try_for_each(|helper| mesh.main.notify(helper, 0))?;
            helpers.iter().try_for_each(|_| mesh.main.wait(0, NEVER))
        };
        let mut results = Vec::new();
        for round in 0..20 {
            mesh.stream.copy(&Buffer::from_slice(&pattern(round + rank.index, LEN))?, &mine)?;
            if round % 2 == 0 { gather() } else { batch(gather) }?;
            results.push(Buffer::zeroed(3 * LEN)?);
            mesh.world.all_reduce(mesh.stream.with_pair(&all, &results[round]), Min)?;
        }
        mesh.stream.synchronize()?;
        for (round, result) in results.iter().enumerate() {
            let expected = [0, 1, 2].map(|index| pattern(round + index, LEN)).concat();
            assert_same(&result.read()?, &expected, "what was gathered");
        }
        Ok(())
    });
}

#[test]
fn a_batch_is_held_back_until_its_outermost_end_or_dropped_whole() {
    on_every_link(|_, mesh| {
        let [one, first, second] = [1_u8, 0, 0].map(|it| Buffer::from_slice(&[it]).unwrap());
        batch(|| {
            batch(|| mesh.main.copy(&one, &first))?;
            mesh.stream.synchronize()?;
            assert_eq!(first.read()?[0], 0);
            Ok(())
        })?;
        let failing = || mesh.main.copy(&one, &second).and(mesh.main.wait(64, NEVER));
        assert!(batch(failing).is_err());
        let (guard, helper) = (first.read()?, Thread::new(&mesh.world));
        assert!(batch(|| mesh.main.copy(&one, &second).and(helper.copy(&one, &first))).is_err());
        assert_eq!([guard[0], second.read()?[0]], [1, 0]);
        Ok(())
    });
}

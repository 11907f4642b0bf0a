//! Sends, receives and batches of them.

use hccl::{Buffer, Communicator, Config, Stream, Transfer};

use crate::harness::{Job, Random, assert_same, pattern};
use crate::model::interesting_count;

#[derive(Debug)]
struct Message {
    key: usize,
    from: usize,
    to: usize,
    lane: u64,
    len: usize,
}

/// This rank's part of `messages` as one batch: on slices, on guards or on a stream.
fn exchange(world: &Communicator, messages: &[Message], form: usize) {
    let sent: Vec<_> = messages.iter().filter(|message| message.from == world.rank()).collect();
    let awaited: Vec<_> = messages.iter().filter(|message| message.to == world.rank()).collect();
    let inputs: Vec<_> = sent.iter().map(|message| pattern(message.key, message.len)).collect();
    let mut outputs: Vec<_> = awaited.iter().map(|message| vec![0_u32; message.len]).collect();
    let share =
        |all: &[Vec<u32>]| Vec::from_iter(all.iter().map(|v| Buffer::from_slice(v).unwrap()));
    let (from, into, stream) = (share(&inputs), share(&outputs), Stream::new());
    let guards: Vec<_> = from.iter().map(|buffer| buffer.read().unwrap()).collect();

    let sends = sent.iter().enumerate().map(|(index, message)| {
        let transfer = match form {
            0 => Transfer::send(&inputs[index], message.to),
            1 => Transfer::send(&guards[index], message.to),
            _ => Transfer::send(stream.with(&from[index]), message.to),
        };
        transfer.lane(message.lane)
    });
    let receives = awaited.iter().zip(&mut outputs).zip(&into).map(|((message, plain), buffer)| {
        let transfer = match form {
            0 | 1 => Transfer::recv(plain, message.from),
            _ => Transfer::recv(stream.with(buffer), message.from),
        };
        transfer.lane(message.lane)
    });
    world.batch_send_recv(receives.chain(sends)).unwrap();
    stream.synchronize().unwrap();

    for ((message, plain), buffer) in awaited.iter().zip(&outputs).zip(&into) {
        let found = if form < 2 { &plain[..] } else { &buffer.read().unwrap() };
        assert_same(found, &pattern(message.key, message.len), &format!("{message:?}"));
    }
}

#[test]
fn batches_with_any_peers_lanes_and_sizes_deliver_every_message() {
    for job in [Job::threads(1), Job::processes(2), Job::threads(3), Job::processes(7)] {
        job.run(|rank| {
            let (world, mut random) = (rank.join(), Random::new(&[7, rank.size]));
            for round in 0..25 {
                let messages: Vec<_> = (0..random.below(50))
                    .map(|index| Message {
                        key: 100 * round + index,
                        from: random.below(rank.size),
                        to: random.below(rank.size),
                        lane: random.pick(&[0, 0, 1, u64::MAX]),
                        len: interesting_count(&mut random, 4, 512 << 10),
                    })
                    .collect();
                exchange(&world, &messages, Random::new(&[round, rank.index]).below(3));
            }
        });
    }
}

#[test]
fn a_sender_that_runs_far_ahead_keeps_its_order_and_may_reuse_its_buffer() {
    Job::processes(2).run(|rank| {
        let (world, mut random) = (rank.join(), Random::new(&[8]));
        let buffer = Buffer::<u32>::zeroed(10_000).unwrap();
        for key in 0..5000 {
            let len = interesting_count(&mut random, 4, 32 << 10);
            let data = &mut buffer.write().unwrap()[..len];
            if rank.index == 0 {
                data.copy_from_slice(&pattern(key, len));
                world.send(data, 1).unwrap();
            } else {
                world.recv(&mut *data, 0).unwrap();
                assert_same(data, &pattern(key, len), &format!("message {key}"));
            }
        }
    });
}

#[test]
fn sends_are_numbered_apart_from_collectives() {
    Job::threads(3).run(|rank| {
        let world = rank.join();
        if rank.index == 0 {
            world.send(&[7_u8], 1).unwrap();
        }
        world.barrier().unwrap();
        if rank.index == 1 {
            let mut got = [0_u8];
            world.recv(&mut got, 0).unwrap();
            assert_eq!(got, [7]);
        }
        world.barrier().unwrap();
    });
}

/// Ranks 3 and 5 of 6 have no link until the send, and the receiver is stopped throughout. Over
/// TCP it cannot be, since it must prove itself before its first message.
#[test]
fn a_message_outlives_a_sender_whose_link_was_never_accepted() {
    const LENGTHS: [usize; 4] = [0, 1, 1000, 20_000];
    Job::processes(6).losing(5).run(|rank| {
        let world = rank.join();
        rank.meet();
        match rank.index {
            5 => {
                if world.servers()[3] == world.servers()[5] {
                    rank.stop(3);
                }
                LENGTHS.into_iter().for_each(|len| world.send(&pattern(len, len), 3).unwrap());
                // SAFETY: it only ends the process.
                unsafe { libc::_exit(0) }
            }
            0 => {
                rank.outlive(5);
                rank.resume(3);
            }
            3 => {
                rank.outlive(5);
                LENGTHS.into_iter().for_each(|len| receive(&world, 5, len));
            }
            _ => {}
        }
    });
}

#[test]
fn a_sender_may_exit_as_soon_as_its_send_completes() {
    for (len, shareable) in
        [1, 600, 70_000, 1 << 20].into_iter().flat_map(|n| [(n, false), (n, true)])
    {
        Job::processes(2).losing(0).run(move |rank| {
            let world = rank.join();
            if rank.index == 1 {
                return receive(&world, 0, len);
            }
            let plain = pattern(len, len);
            let buffer = Buffer::from_slice(&plain).unwrap();
            let guard = buffer.read().unwrap();
            world.send(if shareable { &guard[..] } else { &plain[..] }, 1).unwrap();
            // SAFETY: it only ends the process.
            unsafe { libc::_exit(0) }
        });
    }
}

#[test]
fn a_message_waits_for_a_subset_that_its_sender_has_already_dropped() {
    Job::processes(2).run(|rank| {
        let world = rank.join();
        let subset = || world.subset(&[0, 1], &Config::new()).unwrap();
        if rank.index == 0 {
            subset().send(&pattern(5000, 5000), 1).unwrap();
        }
        world.barrier().unwrap();
        if rank.index == 1 {
            receive(&subset(), 0, 5000);
        }
    });
}

fn receive(world: &Communicator, source: usize, len: usize) {
    let mut got = vec![0; len];
    world.recv(&mut got, source).unwrap();
    assert_same(&got, &pattern(len, len), "the message");
}

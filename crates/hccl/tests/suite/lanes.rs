//! Calls on different lanes match in any order, and never hold one another up.

use std::thread;

use hccl::{Buffer, Communicator, ErrorKind, Reduction, Stream, Transfer};

use crate::collectives::check_in_any_style;
use crate::harness::{Job, Random, assert_error, assert_same, pattern};
use crate::model::{Case, Op};
use crate::streams::filled;

/// One side offers all tags at once, and the other takes them one by one in another order.
fn match_out_of_order(tags: usize, lengths: &'static [usize]) {
    Job::processes(2).run(move |rank| {
        let world = rank.join();
        let payload = |tag: usize| pattern(tag, lengths[tag % lengths.len()]);
        let order = Random::new(&[tags]).permutation(tags);
        if rank.index == 1 {
            for &tag in &order {
                let (lane, mut got) = (world.lane(tag as u64), vec![0; payload(tag).len()]);
                lane.recv(&mut got, 0).unwrap();
                assert_same(&got, &payload(tag), &format!("tag {tag}"));
            }
            return order
                .iter()
                .for_each(|&tag| world.lane(tag as u64).send(&payload(tag), 0).unwrap());
        }

        let plain: Vec<_> = (0..tags).map(payload).collect();
        let buffers: Vec<_> = plain.iter().map(|data| Buffer::from_slice(data).unwrap()).collect();
        let guards: Vec<_> = buffers.iter().map(|buffer| buffer.read().unwrap()).collect();
        let data = |tag: usize| if tag % 2 == 1 { &guards[tag][..] } else { &plain[tag][..] };
        let sends = (0..tags).map(|tag| Transfer::send(data(tag), 1).lane(tag as u64));
        world.batch_send_recv(sends).unwrap();

        let mut echoes: Vec<_> = plain.iter().map(|data| vec![0; data.len()]).collect();
        let receives =
            echoes.iter_mut().zip(0..).map(|(echo, tag)| Transfer::recv(echo, 1).lane(tag));
        world.batch_send_recv(receives).unwrap();
        assert!(echoes == plain);
    });
}

#[test]
fn thousands_of_small_tagged_messages_match_out_of_order() {
    match_out_of_order(3000, &[0, 1, 149, 150, 600]);
}

#[test]
fn large_tagged_messages_match_out_of_order() {
    match_out_of_order(45, &[1, 9000, 65_536, 65_537, 400_000]);
}

#[test]
fn unreceived_messages_beyond_the_credits_do_not_hold_up_other_lanes() {
    const MESSAGES: usize = 1000;
    Job::processes(2).run(|rank| {
        let (world, stream) = (rank.join(), Stream::new());
        let payload = |key: usize| pattern(key, [3, 3, 3, 5000][key % 4]);
        if rank.index == 0 {
            let buffers =
                Vec::from_iter((0..MESSAGES).map(|key| Buffer::from_slice(&payload(key))));
            let sends = buffers.iter().map(|b| Transfer::send(stream.with(b.as_ref().unwrap()), 1));
            world.lane(1).batch_send_recv(sends).unwrap();
        }
        let mut random = Random::new(&[9]);
        for op in Op::all().chain(Op::all()) {
            check_in_any_style(&world, &Case::random(&mut random, op, 2, 1 << 20));
        }
        for key in (0..MESSAGES).filter(|_| rank.index == 1) {
            let mut got = vec![0; payload(key).len()];
            world.lane(1).recv(&mut got, 0).unwrap();
            assert_same(&got, &payload(key), &format!("message {key}"));
        }
        stream.synchronize().unwrap();
    });
}

#[test]
fn collectives_on_lanes_may_be_reached_in_any_order() {
    Job::processes(4).run(|rank| {
        let (world, mut random) = (rank.join(), Random::new(&[rank.index]));
        let start = |lane: usize| {
            let len = [1, 1000, 100_000][lane % 3];
            let buffer = Buffer::from_slice(&vec![(lane + rank.index) as u32; len]).unwrap();
            let stream = Stream::new();
            world.lane(lane as u64).all_reduce(stream.with(&buffer), Reduction::Sum).unwrap();
            (lane as u32, stream, buffer)
        };
        let calls: Vec<_> = random.permutation(60).into_iter().map(start).collect();
        for (lane, stream, buffer) in calls {
            stream.synchronize().unwrap();
            assert!(buffer.read().unwrap().iter().all(|&sum| sum == 4 * lane + 6), "lane {lane}");
        }
    });
}

#[test]
fn threads_share_a_rank_with_a_lane_each() {
    fn work(world: &Communicator, lane: usize) {
        let (world, mut random) = (world.lane(lane as u64), Random::new(&[10, lane]));
        for op in (0..8).flat_map(|_| Op::all()) {
            check_in_any_style(&world, &Case::random(&mut random, op, world.size(), 600 << 10));
        }
    }
    for job in [Job::processes(2), Job::threads(3)] {
        job.run(|rank| {
            let world = &rank.join();
            thread::scope(|scope| {
                (0..4).for_each(|lane| drop(scope.spawn(move || work(world, lane))))
            });
        });
    }
}

#[test]
fn credit_comes_back_even_behind_another_lanes_message() {
    hccl::Communicator::for_threads(
        2,
        &hccl::Config::new().timeout(std::time::Duration::from_secs(20)),
    )
    .and_then(|ranks| {
        let mut data = [0_u8; 1024];
        (0..16).try_for_each(|_| ranks[0].send(&data, 1))?;
        ranks[1].lane(1).send(&[7_u8], 0)?;
        (0..16).try_for_each(|_| ranks[1].recv(&mut data, 0))?;
        // Nobody receives this, so it ends only if it has credit.
        ranks[0].send(&data, 1)
    })
    .unwrap();
}

#[test]
fn a_send_that_lacks_credit_ends_when_earlier_ones_are_received() {
    Job::threads(2).run(|rank| {
        let (world, stream, mut data) = (rank.join(), Stream::new(), [0_u32; 256]);
        if rank.index == 0 {
            (0..16).try_for_each(|_| world.send(&data, 1)).unwrap();
            // Nobody receives this one.
            world.send(stream.with(&filled(1, 256)), 1).unwrap();
        }
        rank.meet();
        if rank.index == 1 {
            (0..16).try_for_each(|_| world.recv(&mut data, 0)).unwrap();
        }
        stream.synchronize().unwrap();
        rank.meet();
    });
}

#[test]
fn the_librarys_own_lanes_are_refused_and_their_neighbours_work() {
    let world = Communicator::for_threads(1, &hccl::Config::new()).unwrap().remove(0);
    for first in [0x009e_3779_u64 << 40, 0x00c2_b2ae << 40] {
        let last = first + (1 << 40) - 1;
        for reserved in [first, last] {
            let lane = world.lane(reserved);
            for result in [
                lane.barrier(),
                lane.send(&[0_u8], 0),
                lane.recv_any(&mut [0_u8]).map(drop),
                lane.all_to_all_vc(&mut [0_u8], &[1]),
                world.batch_send_recv([Transfer::send(&[0_u8], 0).lane(reserved)]),
                hccl::group(|| lane.send(Stream::new().with(&filled(0, 1)), 0)),
            ] {
                assert_error(result, ErrorKind::InvalidArgument, &["reserved"]);
            }
        }
        [first - 1, last + 1].into_iter().for_each(|free| world.lane(free).barrier().unwrap());
    }
}

#[test]
fn tags_that_count_upward_cost_no_memory_and_can_be_used_again() {
    let world = Communicator::for_threads(1, &hccl::Config::new()).unwrap().remove(0);
    let exchange = |tag: u64| {
        let (lane, mut got) = (world.lane(tag), [0; 2]);
        let len = 1 + tag as usize % 2;
        lane.send(&[tag; 2][..len], 0).and_then(|()| lane.recv(&mut got[..len], 0)).unwrap();
        assert_eq!(got[0], tag);
    };
    (0..2000).for_each(exchange);
    assert!(crate::allocations::kept_by(|| (2000..22_000).for_each(exchange)) < 20_000);
    (0..2000).for_each(exchange);
}

//! Receiving from whichever rank sends.

use std::time::Duration;

use hccl::{Config, ErrorKind, Stream};

use crate::harness::{Job, assert_error, assert_same, pattern};
use crate::streams::{assert_filled, filled};

#[test]
fn every_message_arrives_once_and_in_its_senders_order() {
    Job::processes(4).run(|rank| {
        let world = rank.join();
        for len in [0, 1, 5000, 400_000] {
            if rank.index > 0 {
                (0..5).for_each(|n| world.send(&pattern(10 * rank.index + n, len), 0).unwrap());
            } else {
                let (mut counts, mut data) = ([0; 4], vec![0; len]);
                for _ in 0..15 {
                    let from = world.recv_any(&mut data).unwrap().rank().unwrap();
                    assert_same(&data, &pattern(10 * from + counts[from], len), "the message");
                    counts[from] += 1;
                }
                assert_eq!(counts, [0, 5, 5, 5]);
            }
            world.barrier().unwrap();
        }
    });
}

#[test]
fn it_keeps_to_its_lane_and_leaves_what_an_earlier_receive_has_claimed() {
    Job::threads(2).run(|rank| {
        let world = rank.join();
        if rank.index == 1 {
            world.lane(7).send(&[70_u32], 0).unwrap();
            world.barrier().unwrap();
            return (1..=3_u32).for_each(|n| world.send(&[n], 0).unwrap());
        }
        let (stream, first, mut got) = (Stream::new(), filled(0, 1), [0_u32]);
        world.recv(stream.with(&first), 1).unwrap();
        world.barrier().unwrap();
        assert_eq!((world.recv_any(&mut got).unwrap().rank(), got), (Some(1), [2]));
        world.recv(&mut got, 1).unwrap();
        assert_eq!(got, [3]);
        world.lane(7).recv_any(&mut got).unwrap();
        assert_eq!(got, [70]);
        assert_filled(&first, 1);
    });
}

#[test]
fn a_queued_one_goes_on_without_being_waited_for() {
    Job::processes(3).run(|rank| {
        let (world, stream, data) = (rank.join(), Stream::new(), filled(0, 500_000));
        let sender = (rank.index == 0).then(|| world.recv_any(stream.with(&data)).unwrap());
        world.barrier().unwrap();
        if rank.index == 2 {
            world.send(&vec![9_u32; 500_000], 0).unwrap();
        }
        rank.meet();
        if let Some(sender) = sender {
            assert_filled(&data, 9);
            assert_eq!(sender.rank(), Some(2));
        }
    });
}

#[test]
fn it_fails_only_when_every_other_rank_has_gone() {
    Job::processes(3).run(|rank| {
        let world = rank.join();
        world.barrier().unwrap();
        match rank.index {
            0 => {
                assert_eq!(world.recv_any(&mut [0_u8]).unwrap().rank(), Some(2));
                assert_error(world.recv_any(&mut [0_u8]), ErrorKind::PeerLost, &["any rank"]);
            }
            1 => {
                drop(world);
                rank.reach("gone");
            }
            _ => {
                rank.wait_until(1, "gone");
                // Longer than a lost rank is given to be explained.
                std::thread::sleep(Duration::from_millis(400));
                world.send(&[1_u8], 0).unwrap();
            }
        }
    });
}

#[test]
fn it_checks_the_message_and_obeys_the_timeout() {
    Job::threads(2).run(|rank| {
        let world = rank.join();
        let hasty = world.subset(&[0, 1], &Config::new().timeout(Duration::from_millis(100)));
        if rank.index == 1 {
            world.send(&[1_u8, 2], 0).unwrap();
        } else {
            assert_error(world.recv_any(&mut [0_u8]), ErrorKind::Mismatch, &["count is 1"]);
            let result = hasty.as_ref().unwrap().recv_any(&mut [0_u8]);
            assert_error(result, ErrorKind::Timeout, &["Recv #0 from any rank"]);
        }
        rank.meet();
    });
}

#[test]
fn the_rank_that_could_have_sent_is_blamed_and_not_one_that_waits_for_the_receiver() {
    for late in [1, 2] {
        Job::threads(3).run(move |rank| {
            let world = rank.join_with(&Config::new().timeout(Duration::from_secs(3)));
            rank.meet();
            if rank.index != late {
                let result = match rank.index {
                    0 => world.recv_any(&mut [0_u8]).map(drop),
                    _ => world.recv(&mut [0_u8], 0),
                };
                assert_eq!(assert_error(result, ErrorKind::Timeout, &["late"]).ranks(), [late]);
            }
            rank.meet();
        });
    }
}

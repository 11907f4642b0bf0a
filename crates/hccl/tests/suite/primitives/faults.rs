//! Waits that cannot end.

use std::time::Duration;

use hccl::ErrorKind::{Aborted, Mismatch, PeerLost, Timeout};
use hccl::primitives::{Channel, Thread};
use hccl::{Buffer, Config};

use super::{Mesh, NEVER, over};
use crate::harness::{Job, assert_error};

const BRIEF: Duration = Duration::from_millis(500);

#[test]
fn a_wait_times_out_and_names_the_peer_even_through_another_thread() {
    for (link, has_helper) in [("shm", false), ("shm", true), ("tcp", false), ("tcp", true)] {
        Job::threads(3).run(move |rank| {
            let mesh = Mesh::join(rank, &over(link));
            if rank.index == 0 {
                let (helper, last) = (Thread::new(&mesh.world), &mesh.channels[1]);
                let call = if has_helper {
                    helper.wait_for_peer(last, 3, NEVER).unwrap();
                    mesh.main.wait(2, BRIEF).map(|()| "ThreadNotifyWait")
                } else {
                    mesh.main.wait_for_peer(last, 2, BRIEF).map(|()| "ChannelNotifyWait")
                };
                let words = [call.unwrap(), "of notify 2 for rank 2", "raise this call's timeout"];
                assert_eq!(assert_error(mesh.stream.synchronize(), Timeout, &words).ranks(), [2]);
            }
            rank.meet();
            assert_error(mesh.world.barrier(), Timeout, &["rank 2"]);
        });
    }
}

#[test]
fn a_wait_for_a_thread_that_never_records_times_out() {
    Job::threads(1).run(|rank| {
        let mesh = Mesh::join(rank, &Config::new());
        mesh.main.wait(7, BRIEF).unwrap();
        let words = ["ThreadNotifyWait #0 of notify 7 for rank 0"];
        assert_error(mesh.stream.synchronize(), Timeout, &words);
    });
}

#[test]
fn a_waits_own_timeout_beats_the_communicators() {
    Job::threads(2).run(|rank| {
        let mesh = Mesh::join(rank, &Config::new().timeout(Duration::from_millis(20)));
        if rank.index == 0 {
            mesh.main.wait_for_peer(&mesh.channels[0], 0, NEVER).unwrap();
            assert!(!mesh.stream.synchronize_within(BRIEF).unwrap());
        }
        rank.meet();
        if rank.index == 1 {
            mesh.main.notify_peer(&mesh.channels[0], 0).unwrap();
        }
        mesh.stream.synchronize().unwrap();
    });
}

#[test]
fn a_peers_death_ends_what_needs_it_but_not_what_it_has_recorded() {
    for (link, is_read) in [("shm", false), ("tcp", false), ("tcp", true)] {
        Job::processes(2).losing(1).run(move |rank| {
            let mesh = Mesh::join(rank, &over(link));
            let channel = &mesh.channels[0];
            if rank.index == 1 {
                mesh.main.notify_peer(channel, 0).and(mesh.stream.synchronize()).unwrap();
                rank.reach("recorded");
                rank.hang();
            }
            rank.wait_until(1, "recorded");
            rank.kill(1);
            rank.outlive(1);
            mesh.main.wait_for_peer(channel, 0, NEVER).and(mesh.stream.synchronize()).unwrap();
            let (from, into) = (channel.window::<u8>().slice(0..9), Buffer::<u8>::zeroed(9));
            let queued = match is_read {
                true => mesh.main.read(channel, &from.unwrap(), &into.unwrap()),
                false => mesh.main.wait_for_peer(channel, 0, NEVER),
            };
            let error = assert_error(queued.and(mesh.stream.synchronize()), PeerLost, &["rank 1"]);
            assert_eq!(error.ranks(), [1]);
        });
    }
}

#[test]
fn closing_ends_the_waits_of_every_thread_on_every_rank() {
    Job::threads(2).run(|rank| {
        let mesh = Mesh::join(rank, &Config::new());
        let helper = Thread::new(&mesh.world);
        helper.wait(0, NEVER).unwrap();
        mesh.main.wait_for_peer(&mesh.channels[0], 0, NEVER).unwrap();
        rank.meet();
        if rank.index == 1 {
            mesh.world.close().unwrap();
        }
        for stream in [&mesh.stream, hccl::internal::own_stream(&helper).unwrap()] {
            assert_error(stream.synchronize(), Aborted, &["NotifyWait", "rank 1 closed"]);
        }
    });
}

#[test]
fn a_channel_whose_other_end_is_not_opened_times_out() {
    Job::threads(2).run(|rank| {
        let half = rank.join().subset(&[0, 1], &Config::new().connect_timeout(BRIEF)).unwrap();
        if rank.index == 0 {
            let error = assert_error(Channel::open(&half, &[1]), Timeout, &["ChannelAcquire"]);
            assert_eq!(error.ranks(), [1]);
        }
        rank.meet();
    });
}

#[test]
fn windows_of_different_sizes_are_a_mismatch() {
    Job::threads(2).run(|rank| {
        let config = Config::new().variable("HCCL_BUFFSIZE", 1 + rank.index);
        let half = rank.join().subset(&[0, 1], &config).unwrap();
        assert_error(Channel::open(&half, &[1 - rank.index]), Mismatch, &["HCCL_BUFFSIZE"]);
        rank.meet();
    });
}

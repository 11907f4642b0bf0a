//! A dispatcher's pieces of work end in any order, and share one thread.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use hccl::internal::Dispatcher;
use hccl::{Buffer, Communicator, Config, ErrorKind, Reduction};

use crate::harness::{Job, Random, Rank, assert_error};

type Report = Receiver<hccl::Result<()>>;

fn sum(dispatcher: &Dispatcher, lane: &Communicator, buffer: &Buffer<u32>) -> Report {
    let (done, report) = channel();
    let calls = |stream: &hccl::Stream| lane.all_reduce(stream.with(buffer), Reduction::Sum);
    dispatcher.start(calls, move |result| drop(done.send(result)));
    report
}

fn ones(len: usize) -> Buffer<u32> {
    Buffer::from_slice(&vec![1; len]).unwrap()
}

fn threads() -> usize {
    std::fs::read_dir("/proc/self/task").unwrap().count()
}

fn sum_in_any_order(rank: &Rank) {
    const LANES: usize = 3000;
    let (world, dispatcher) = (rank.join(), Dispatcher::new().unwrap());
    let len = |lane: usize| if lane.is_multiple_of(1000) { 1 << 20 } else { [0, 1, 700][lane % 3] };
    let fill = |lane| Buffer::from_slice(&vec![(lane + rank.index) as u32; len(lane)]).unwrap();
    let (buffers, threads_before) = (Vec::from_iter((0..LANES).map(fill)), threads());
    if rank.index == 0 {
        rank.wait_until(1, "all started");
    }
    let order = Random::new(&[rank.index]).permutation(LANES);
    let start = |lane: usize| sum(&dispatcher, &world.lane(lane as u64), &buffers[lane]);
    let reports = Vec::from_iter(order.into_iter().map(start));
    assert!(threads() <= threads_before);
    rank.reach("all started");

    reports.iter().for_each(|report| report.recv().unwrap().unwrap());
    for (lane, buffer) in buffers.iter().enumerate() {
        let expected: u32 = (0..rank.size).map(|peer| (lane + peer) as u32).sum();
        assert!(buffer.read().unwrap().iter().all(|&value| value == expected), "lane {lane}");
    }
}

#[test]
fn thousands_of_collectives_meet_in_any_order_on_one_thread() {
    Job::processes(3).run(sum_in_any_order);
}

#[test]
fn they_do_between_servers_too() {
    Job::on_servers(&[0, 1, 1]).run(sum_in_any_order);
}

#[test]
fn a_refused_call_is_reported_after_those_queued_before_it() {
    Job::threads(2).run(|rank| {
        let (world, dispatcher, buffer) = (rank.join(), Dispatcher::new().unwrap(), ones(4));
        let (done, report) = channel();
        if rank.index == 1 {
            rank.wait_until(0, "started");
        }
        let calls = |stream: &hccl::Stream| {
            world.all_reduce(stream.with(&buffer), Reduction::Sum)?;
            world.broadcast(stream.with(&buffer), 7)
        };
        dispatcher.start(calls, move |result| done.send(result).unwrap());
        assert!(rank.index == 1 || report.try_recv().is_err());
        rank.reach("started");
        assert_error(report.recv().unwrap(), ErrorKind::InvalidArgument, &["root is 7"]);
        assert_eq!(*buffer.read().unwrap(), [2; 4]);
    });
}

#[test]
fn a_timeout_ends_every_piece_and_names_the_late_rank() {
    Job::threads(2).run(|rank| {
        let world = rank.join_with(&Config::new().timeout(Duration::from_secs(1)));
        if rank.index == 0 {
            let dispatcher = Dispatcher::new().unwrap();
            let start = |lane| sum(&dispatcher, &world.lane(lane), &ones(100_000));
            for report in Vec::from_iter((0..50).map(start)) {
                let error = assert_error(report.recv().unwrap(), ErrorKind::Timeout, &[]);
                assert_eq!(error.ranks(), [1]);
            }
        }
        rank.meet();
    });
}

#[test]
fn a_lost_peer_is_noticed_behind_many_that_wait_for_another() {
    Job::threads(3).run(|rank| {
        let (world, dispatcher) = (rank.join(), Dispatcher::new().unwrap());
        let pair = |peer| world.subset(&[0, peer], &Config::new()).unwrap();
        let start_many = |pair: &Communicator| {
            Vec::from_iter((0..100).map(|lane| sum(&dispatcher, &pair.lane(lane), &ones(1))))
        };
        match rank.index {
            0 => {
                let (slow, lost) = (pair(1), pair(2));
                let reports = start_many(&slow);
                let result = sum(&dispatcher, &lost, &ones(1)).recv().unwrap();
                assert_error(result, ErrorKind::PeerLost, &["rank 1"]);
                rank.reach("noticed");
                reports.iter().for_each(|report| report.recv().unwrap().unwrap());
            }
            1 => {
                rank.wait_until(0, "noticed");
                start_many(&pair(1)).iter().for_each(|report| report.recv().unwrap().unwrap());
            }
            _ => drop(pair(2)),
        }
        rank.meet();
    });
}

#[test]
fn a_report_may_panic_or_start_more_work_or_drop_the_dispatcher() {
    Job::threads(2).run(|rank| {
        let (world, buffer) = (rank.join(), ones(1));
        if rank.index == 1 {
            rank.wait_until(0, "started");
            return (0..3).for_each(|_| world.all_reduce(&mut [1_u32], Reduction::Sum).unwrap());
        }
        let dispatcher = Arc::new(Dispatcher::new().unwrap());
        let add = |stream: &hccl::Stream| world.all_reduce(stream.with(&ones(1)), Reduction::Sum);
        dispatcher.start(add, |_| panic!("on purpose"));
        let (pass, passed) = channel();
        let owned = (dispatcher.clone(), world.clone(), buffer.clone());
        dispatcher.start(add, move |_| pass.send(sum(&owned.0, &owned.1, &owned.2)).unwrap());
        drop(dispatcher);
        rank.reach("started");
        passed.recv().unwrap().recv().unwrap().unwrap();
        assert_eq!(*buffer.read().unwrap(), [2]);
    });
}

#[test]
fn dropping_it_waits_for_its_work() {
    Job::threads(2).run(|rank| {
        let (world, dispatcher) = (rank.join(), Dispatcher::new().unwrap());
        if rank.index == 1 {
            rank.wait_until(0, "started");
        }
        let report = sum(&dispatcher, &world, &ones(1 << 20));
        rank.reach("started");
        drop(dispatcher);
        report.try_recv().unwrap().unwrap();
    });
}

//! A peer that disagrees, is late or dies is named, and no stream is left waiting for it.

use std::thread;
use std::time::Duration;

use hccl::ErrorKind::{Aborted, Mismatch, OutOfMemory, PeerLost, Timeout};
use hccl::Reduction::Sum;
use hccl::cuda::{Buffer, Device, Stream};
use hccl::{Blocks, Communicator, Config};

use crate::harness::{Gate, Job, Log, Rank, attached, eventually, fails};

const SECOND: Duration = Duration::from_secs(1);

fn ones(stream: &Stream, len: usize) -> Buffer<i32> {
    Buffer::from_slice(stream, &vec![1; len]).unwrap()
}

/// Only `waiter` has the `config`, and only once the start-up is over.
fn with_one(rank: &Rank, waiter: usize, config: Config) -> (Communicator, Stream) {
    let (world, device) = (rank.join(&Config::new()), Device::open(0).unwrap());
    let config = if rank.index == waiter { config } else { Config::new() };
    rank.meet("opened");
    attached(world.subset(&Vec::from_iter(0..rank.size), &config).unwrap(), device)
}

fn impatient(rank: &Rank, waiter: usize) -> (Communicator, Stream) {
    with_one(rank, waiter, Config::new().timeout(2 * SECOND))
}

/// Checks that `text` has these `parts`, in this order.
#[track_caller]
fn reads(text: &str, parts: &[&str]) {
    let rest = parts.iter().try_fold(text, |rest, part| Some(rest.split_once(part)?.1));
    assert!(rest.is_some(), "{text}");
}

#[test]
fn a_mismatched_collective_writes_nothing() {
    Job::new(3, 1).run(|rank| {
        let (world, stream) = rank.start();
        let (earlier, len) = (ones(&stream, 1), if rank.index == 2 { 9 } else { 8 });
        let (input, output) = (ones(&stream, len), Buffer::zeroed(&stream, len).unwrap());
        world.all_reduce(stream.with(&earlier), Sum).unwrap();
        stream.synchronize().unwrap();
        rank.meet("finished");
        let result = world.all_reduce(stream.with_pair(&input, &output), Sum);
        assert!(fails(result, Mismatch, "the count is").ranks().contains(&2));
        assert_eq!(output.to_vec(&stream).unwrap(), vec![0; len]);
    });
}

#[test]
fn a_mismatched_pair_of_an_all_to_all_gets_nothing() {
    // Rank 0 first declines to serve it, and then it is staged.
    Job::new(1, 2).run(|rank| {
        let (world, stream) = rank.start();
        let (input, output) = (ones(&stream, 8), Buffer::zeroed(&stream, 8).unwrap());
        let received = if rank.index == 1 { [0, 4] } else { [4, 4] };
        let data = stream.with_pair(&input, &output);
        let result = world.all_to_all_v(data, Blocks::packed(&[4, 4]), Blocks::packed(&received));
        fails(result, Mismatch, "byte count is 0 on rank 1 but 16 on rank 0");
        let output = output.to_vec(&stream).unwrap();
        assert!(rank.index == 0 || output == [0; 8]);
    });
}

#[test]
fn a_mismatched_receive_gets_nothing() {
    Job::new(1, 2).run(|rank| {
        let (world, stream) = rank.start();
        let buffer = Buffer::from_slice(&stream, &vec![rank.index as u8; 4 + rank.index]).unwrap();
        let result = match rank.index {
            0 => world.send(stream.with(&buffer), 1),
            _ => world.recv(stream.with(&buffer), 0),
        };
        fails(result, Mismatch, "the count is 5 on rank 1 but 4 on rank 0");
        assert!(buffer.to_vec(&stream).unwrap().iter().all(|&byte| byte == rank.index as u8));
    });
}

#[test]
fn a_call_on_the_host_does_not_match_one_on_the_gpu() {
    Job::new(2, 1).run(|rank| {
        let (world, stream) = rank.start();
        let result = if rank.index == 0 { world.barrier() } else { world.barrier_on_gpu(&stream) };
        fails(result, Mismatch, "Barrier");
    });
}

#[test]
fn a_rank_that_never_calls_is_named() {
    Job::new(2, 1).run(|rank| {
        let (world, stream) = impatient(rank, 0);
        if rank.index == 0 {
            let result = world.all_reduce(stream.with(&ones(&stream, 8)), Sum);
            assert_eq!(fails(result, Timeout, "AllReduce #").ranks(), [1]);
        }
        rank.meet("end of test");
    });
}

#[test]
fn a_rank_that_never_receives_is_named() {
    Job::new(2, 1).run(|rank| {
        let (world, stream) = impatient(rank, 0);
        if rank.index == 0 {
            let result = world.send(stream.with(&ones(&stream, 8)), 1);
            assert_eq!(fails(result, Timeout, "Send #0 to rank 1").ranks(), [1]);
        }
        rank.meet("end of test");
    });
}

#[test]
fn a_stall_warning_follows_the_chain_of_calls_and_fails_nothing() {
    Job::new(3, 1).run(|rank| {
        let log = Log::start();
        let (world, stream) = with_one(rank, 0, Config::new().stall_warning(SECOND));
        let number = Buffer::from_slice(&stream, &[rank.index as u8]).unwrap();
        let (world, data) = (world.lane(7), || stream.with(&number));
        thread::scope(|scope| match rank.index {
            0 => {
                scope.spawn(|| {
                    eventually("a warning", || !log.text().is_empty());
                    rank.reach("warned");
                });
                world.recv(data(), 1)
            }
            1 => world.recv(data(), 2).and_then(|()| world.send(data(), 0)),
            _ => {
                rank.wait_until(0, "warned");
                world.send(data(), 1)
            }
        })
        .unwrap();
        assert_eq!(number.to_vec(&stream).unwrap(), [2]);
        let chain = [
            "stall warning",
            "rank 0 waits in Recv #0 from rank 1 on lane 7",
            "which waits in Recv #0 from rank 2 on lane 7",
            "for rank 2, which is alive but late",
        ];
        if rank.index == 0 {
            reads(&log.text(), &chain);
        }
    });
}

#[test]
fn a_send_to_a_rank_that_has_closed_the_communicator_fails() {
    Job::new(2, 1).run(|rank| {
        let (world, stream) = rank.start();
        rank.meet("started");
        match rank.index {
            0 => drop(fails(world.send(stream.with(&ones(&stream, 8)), 1), PeerLost, "or closed")),
            _ => world.close().unwrap(),
        }
        rank.meet("end of test");
    });
}

/// Every rank queues some calls, which `held`'s stream does not reach until the gate is opened.
fn held_up(
    rank: &Rank,
    (world, stream): &(Communicator, Stream),
    held: usize,
) -> (Gate, Buffer<i32>) {
    let (gate, numbers) = (Gate::new(), ones(stream, 8));
    if rank.index == held {
        gate.hold(stream);
    }
    for _ in 0..5 {
        world.all_reduce(stream.with(&numbers), Sum).unwrap();
    }
    rank.meet("queued");
    (gate, numbers)
}

#[test]
fn a_rank_whose_stream_is_stuck_is_named_and_the_others_are_freed() {
    Job::new(3, 1).run(|rank| {
        let config = Config::new().timeout(2 * SECOND).stall_warning(SECOND);
        let (log, started) = (Log::start(), with_one(rank, 1, config));
        let (gate, numbers) = held_up(rank, &started, 2);
        if rank.index == 2 {
            // This wait is not what holds up its stream, so there is no cycle.
            fails(started.0.barrier(), Timeout, "late");
            (0..2).for_each(|peer| rank.wait_until(peer, "freed"));
            gate.open();
        }
        let error = fails(numbers.to_vec(&started.1), Timeout, "nothing has moved");
        let chain = [
            "rank 1 waits in its GPU stream's AllReduce #",
            "for rank 0, which waits in its GPU stream's AllReduce #",
            "for rank 2, which is alive but late",
        ];
        reads(&error.to_string(), &chain);
        assert_eq!(error.ranks(), [2]);
        if rank.index == 1 {
            reads(&log.text(), &[&["stall warning"], &chain[..]].concat());
        }
        rank.reach("freed");
        started.1.synchronize().unwrap();
        rank.meet("end of test");
    });
}

#[test]
fn a_rank_that_is_killed_with_calls_queued_frees_the_others() {
    Job::new(3, 1).on_one_queue().losing(1).run(|rank| {
        let started @ (world, stream) = &rank.start();
        let (_gate, numbers) = held_up(rank, started, 1);
        if rank.index == 1 {
            rank.die();
        }
        assert_eq!(fails(numbers.to_vec(stream), PeerLost, "rank 1 has exited").ranks(), [1]);

        let (world, stream) = attached(world.shrink(&[1]).unwrap(), Device::open(0).unwrap());
        let numbers = ones(&stream, 8);
        world.all_reduce(stream.with(&numbers), Sum).unwrap();
        assert_eq!(numbers.to_vec(&stream).unwrap(), [2; 8]);
    });
}

#[test]
fn a_rank_that_is_killed_before_a_call_is_named() {
    Job::new(3, 1).losing(0).run(|rank| {
        let (world, stream) = rank.start();
        let numbers = ones(&stream, 8);
        rank.meet("started");
        let result = match rank.index {
            0 => rank.die(),
            1 => world.send(stream.with(&numbers), 0),
            _ => world.recv(stream.with(&numbers), 0),
        };
        assert_eq!(fails(result, PeerLost, "rank 0 has exited").ranks(), [0]);
    });
}

#[test]
fn a_rank_that_is_killed_after_its_last_call_harms_nobody() {
    Job::new(2, 1).losing(0).run(|rank| {
        let (world, stream) = rank.start();
        let number = Buffer::from_slice(&stream, &[7 + rank.index as u8]).unwrap();
        world.broadcast(stream.with(&number), 0).unwrap();
        if rank.index == 0 {
            stream.synchronize().unwrap();
            rank.die();
        }
        eventually("the loss", || world.lost_ranks() == [0]);
        assert_eq!(number.to_vec(&stream).unwrap(), [7]);
    });
}

#[test]
fn an_abort_frees_the_streams_and_spoils_every_ranks_result() {
    Job::new(2, 1).run(|rank| {
        let started = rank.start();
        let (gate, numbers) = held_up(rank, &started, 1);
        if rank.index == 0 {
            started.0.abort();
        } else {
            rank.wait_until(0, "freed");
            gate.open();
        }
        assert_eq!(fails(numbers.to_vec(&started.1), Aborted, "aborted").ranks(), [0]);
        rank.meet("freed");
    });
}

#[test]
fn a_rank_that_closes_with_calls_queued_spoils_every_ranks_result() {
    Job::new(2, 1).run(|rank| {
        let started = rank.start();
        let (gate, numbers) = held_up(rank, &started, 1);
        if rank.index == 0 {
            started.0.close().unwrap();
            fails(numbers.to_vec(&started.1), Aborted, "closed");
        } else {
            rank.wait_until(0, "freed");
            gate.open();
            assert_eq!(fails(numbers.to_vec(&started.1), PeerLost, "or closed").ranks(), [0]);
        }
        rank.meet("freed");
    });
}

#[test]
fn a_staging_buffer_that_does_not_fit_fails_the_attachment() {
    Job::new(2, 1).variable("HCCL_BUFFSIZE", 1 << 20).run(|rank| {
        let (world, device) = (rank.join(&Config::new()), Device::open(0).unwrap());
        fails(world.attach(device), OutOfMemory, "the GPU is out of memory");
        fails(world.check(), OutOfMemory, "the GPU is out of memory");
    });
}

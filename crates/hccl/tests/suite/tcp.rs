//! What only the TCP link can get wrong.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use hccl::{Communicator, Config, Transfer};
use test_servers::faults::Nic;
use test_servers::ipv4;

use crate::collectives::check_every_operation;
use crate::harness::{Job, Random, assert_error, assert_same, machine, pattern, set_variable};
use crate::resets::{PORT, fix_port, slow_down, sum_and_strike};

fn receive_pattern(world: &Communicator, key: usize, len: usize) {
    let mut got = vec![0; len];
    world.recv(&mut got, 0).unwrap();
    assert_same(&got, &pattern(key, len), &format!("message {key}"));
}

/// The link is slow, so the end of the message is still in the sender's socket when it exits.
#[test]
fn a_completed_send_survives_the_senders_exit() {
    for (bytes, is_received_later) in [(3 << 20, true), (12 << 20, false)] {
        let job = Job::on_servers(&[0, 1]).after(|servers| servers.shape(0, "200mbit").unwrap());
        job.losing(0).run(move |rank| {
            let world = rank.join();
            if rank.index == 0 {
                rank.wait_until(1, "sent");
                world.send(&pattern(1, bytes / 4), 1).unwrap();
                // SAFETY: it only ends the process.
                unsafe { libc::_exit(0) }
            }
            // Input that is never taken must not cost the sender its output.
            world.send(&pattern(2, 10_000), 0).unwrap();
            rank.reach("sent");
            if is_received_later {
                rank.outlive(0);
            }
            receive_pattern(&world, 1, bytes / 4);
        });
    }
}

#[test]
fn tagged_messages_beyond_the_credit_are_received_in_reverse() {
    // Each is several times the 4 MiB that a receiver takes unasked.
    for (tags, len) in [(3, 3 << 19), (60, 70_000), (3000, 1000)] {
        Job::processes(2).run(move |rank| {
            set_variable("HCCL_LINK", "tcp");
            let world = rank.join();
            assert_eq!(world.servers(), [0, 1]);
            if rank.index == 0 {
                let payloads: Vec<_> = (0..tags).map(|tag| pattern(tag, len)).collect();
                let sends = payloads.iter().zip(0..);
                let sends = sends.map(|(data, tag)| Transfer::send(data, 1).lane(tag));
                return world.batch_send_recv(sends).unwrap();
            }
            (0..tags).rev().for_each(|tag| receive_pattern(&world.lane(tag as u64), tag, len));
        });
    }
}

#[test]
fn garbage_and_silence_on_a_links_port_harm_nobody() {
    Job::on_servers(&[0, 1, 2]).run(|rank| {
        fix_port();
        let world = rank.join();
        rank.meet();
        let call = |bytes: &[u8]| {
            let mut stranger = TcpStream::connect((ipv4((rank.index + 1) % 3), PORT)).unwrap();
            stranger.write_all(bytes).unwrap();
            stranger
        };
        // More than the rank that they call has descriptors for.
        let crowd = if rank.index == 0 { 600 } else { 10 };
        if rank.index == 1 {
            machine::limit(libc::RLIMIT_NOFILE, 256);
        }
        rank.meet();
        let _silent: Vec<_> = (0..crowd).map(|index| call(&[0; 35][..index % 36])).collect();
        for garbage in [&[0; 36][..], &[0xff; 500], b"GET / HTTP/1.1\r\nHost: server0.test\r\n\r\n"]
        {
            let answer = call(garbage).read(&mut [0]).map_err(|error| error.kind());
            assert!(matches!(answer, Ok(0) | Err(ErrorKind::ConnectionReset)), "{answer:?}");
        }
        drop(call(b"gone"));
        check_every_operation(&world, &mut Random::new(&[14]), 700 << 10);
        rank.meet();
    });
}

#[test]
fn whoever_takes_a_dead_ranks_port_gets_no_data() {
    // Ranks 0 and 4 are not linked at the start.
    Job::on_servers(&[0, 0, 0, 0, 1, 0]).losing(4).run(|rank| {
        fix_port();
        set_variable("HCCL_ENCRYPT", 0);
        let world = rank.join_with(&Config::new().timeout(Duration::from_secs(3)));
        rank.meet();
        let (secret, overheard) = (b"a gradient", rank.path("overheard"));
        match rank.index {
            4 => {
                drop(world);
                let stranger = TcpListener::bind((ipv4(1), PORT)).unwrap();
                rank.reach("port");
                rank.wait_until(0, "failure");
                stranger.set_nonblocking(true).unwrap();
                let mut bytes = Vec::new();
                while let Ok((mut caller, _)) = stranger.accept() {
                    // The others may have called too, and still be waiting.
                    caller.set_nonblocking(true).unwrap();
                    drop(caller.read_to_end(&mut bytes));
                }
                std::fs::write(overheard, bytes).unwrap();
            }
            0 => {
                rank.wait_until(4, "port");
                world.send(secret, 4).unwrap_err();
                rank.reach("failure");
                rank.wait_until(4, "end");
                let bytes = std::fs::read(overheard).unwrap();
                assert!(!bytes.is_empty() && !bytes.windows(secret.len()).any(|it| it == secret));
            }
            _ => rank.wait_until(0, "failure"),
        }
    });
}

/// The news waits behind megabytes of the call.
#[test]
fn an_abort_in_a_long_call_is_not_taken_for_the_exit_that_follows() {
    Job::on_servers(&[0, 1, 2]).after(slow_down).run(|rank| {
        let world = rank.join();
        let result = sum_and_strike(&world, Nic(0), || world.abort());
        drop(world);
        assert_eq!(assert_error(result, hccl::ErrorKind::Aborted, &[]).ranks(), [1]);
    });
}

//! What only the TCP link can get wrong.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use hccl::{Communicator, Config, Transfer};
use test_servers::ipv4;

use crate::collectives::check_every_operation;
use crate::harness::{Job, Random, assert_same, machine, pattern, set_variable};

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
    const PORT: u16 = 61_001;
    Job::on_servers(&[0, 1, 2]).run(|rank| {
        set_variable("HCCL_HOST_SOCKET_PORT_RANGE", format!("{}-{PORT}", PORT - 1));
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
        // Zeroes claim to come from rank 0.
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
    const PORT: u16 = 61_001;
    // Ranks 0 and 4 are not linked at the start.
    Job::on_servers(&[0, 0, 0, 0, 1, 0]).losing(4).run(|rank| {
        set_variable("HCCL_HOST_SOCKET_PORT_RANGE", format!("{}-{PORT}", PORT - 9));
        let world = rank.join_with(&Config::new().timeout(Duration::from_secs(3)));
        rank.meet();
        let (secret, overheard) = (b"a gradient", rank.path("overheard"));
        match rank.index {
            4 => {
                drop(world);
                let stranger = TcpListener::bind((ipv4(1), PORT)).unwrap();
                rank.reach("port");
                let mut bytes = Vec::new();
                // The others may call too.
                while bytes.get(..4) != Some(&[0; 4]) {
                    bytes = vec![0; 4];
                    let (mut caller, _) = stranger.accept().unwrap();
                    if caller.read_exact(&mut bytes).is_ok() && bytes == [0; 4] {
                        caller.read_to_end(&mut bytes).unwrap();
                    } else {
                        bytes.clear();
                    }
                }
                std::fs::write(overheard, bytes).unwrap();
            }
            0 => {
                rank.wait_until(4, "port");
                world.send(secret, 4).unwrap_err();
                drop(world);
                rank.wait_until(4, "end");
                let bytes = std::fs::read(overheard).unwrap();
                assert!(bytes.len() >= 36 && !bytes.windows(secret.len()).any(|it| it == secret));
            }
            _ => {}
        }
    });
}

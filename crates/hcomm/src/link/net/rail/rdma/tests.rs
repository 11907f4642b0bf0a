use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::*;
use crate::link::net::channel::{Bytes, Channel, Shared, Sought};
use crate::memory::Allocation;
use crate::sys::span::Span;
use crate::wire::{Envelope, Wanted};

#[test]
fn layouts_and_constants_are_the_headers() {
    if !std::path::Path::new("/usr/include/infiniband/verbs.h").exists() {
        return test_skip::skip("needs libibverbs-dev");
    }
    let mut program = String::from("#include <stddef.h>\n#include <infiniband/verbs.h>\n");
    for claim in ffi::assumptions() {
        program += &format!("_Static_assert({claim}, \"{claim}\");\n");
    }
    let mut compiler = Command::new("cc");
    compiler.args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped());
    let mut compiler = compiler.spawn().unwrap();
    compiler.stdin.take().unwrap().write_all(program.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success());
}

type End = (Rdma, Channel, Shared);

/// Moves the notes of the set-up and the rails' bytes until `is_done`.
fn run(ends: &mut [End; 2], mut is_done: impl FnMut(&mut [End; 2]) -> bool) {
    let start = Instant::now();
    while !is_done(ends) {
        assert!(start.elapsed() < Duration::from_secs(60), "it hangs");
        ends.reverse();
        let [(rdma, channel, shared), (_, other, _)] = ends;
        other.pass_to(channel, shared);
        rdma.poll();
        rdma.receive(channel, shared).unwrap();
        for note in std::mem::take(&mut channel.notes) {
            rdma.heed(postcard::from_bytes(&note).unwrap(), channel);
        }
        rdma.hand_over(channel, &mut shared.pool);
        rdma.send(channel, shared);
    }
}

fn packets_sent(adapter: &Adapter) -> usize {
    let port = &adapter.device.port;
    let file = format!("{}/{}/ports/1/hw_counters/sent_pkts", SYSFS, port.device);
    // The kernel keeps a reading for 10 ms.
    std::thread::sleep(Duration::from_millis(50));
    std::fs::read_to_string(file).unwrap().trim().parse().unwrap()
}

#[test]
#[ignore = "needs Soft-RoCE; run `cargo xtask test-roce`"]
fn messages_past_the_devices_limit_are_split() {
    const LIMIT: usize = 100;
    let mut adapter = Adapter::open(&Settings::default(), 0, [127, 0, 0, 1].into()).unwrap();
    Arc::get_mut(&mut adapter.device).unwrap().max_message = LIMIT;
    let adapter = Arc::new(adapter);
    let mut ends = [1, 0].map(|peer| {
        let mut channel = Channel::new(peer);
        channel.open_plain_stream();
        (Rdma::offer(&adapter, &mut channel).unwrap(), channel, Shared::default())
    });
    run(&mut ends, |ends| ends.iter().all(|(rdma, ..)| rdma.is_open()));
    ends.iter_mut().for_each(|(rdma, channel, _)| channel.open_stream(rdma.stream));
    let bytes = Vec::from_iter((0..50_001).map(|at| (at % 251) as u8));
    let (place, len) = (Allocation::new(DIRECT_FROM).unwrap(), bytes.len());
    let envelope = &Envelope::default();
    for (step, is_direct) in [(0, false), (1, true)] {
        let (before, first) = (packets_sent(&adapter), envelope.key_at(step));
        let whole = Destination { first, stride: 1, fingerprint: [0; 2], piece: len, len };
        let sought = Sought { wanted: Wanted { envelope, step, len }, destination: None };
        let (mut is_sent, mut found) = (false, None);
        run(&mut ends, |[(sender, output, shared), (receiver, input, _)]| {
            if output.peer == 0 {
                return false;
            }
            if is_direct {
                // SAFETY: this test leaves the allocation alone until the message is in place.
                unsafe { receiver.direct.grant(whole, place.as_ptr()) };
            }
            if !is_sent {
                let copy = Bytes::Owned(shared.pool.copy(Span::from(&bytes[..])));
                let message = output.number(first, [0; 2], copy);
                is_sent = if is_direct {
                    sender.direct.send(message).is_none()
                } else {
                    output.send(message);
                    true
                };
            }
            found = input.find(&sought).unwrap();
            found.is_some()
        });
        assert_eq!(found == Some(place.as_ptr()), is_direct);
        // SAFETY: `find` gives `len` readable bytes, and only once their write is over.
        assert!(unsafe { std::slice::from_raw_parts(found.unwrap(), len) } == bytes);
        assert!(packets_sent(&adapter) - before > len / LIMIT);
    }
}

use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::*;
use crate::memory::Allocation;
use crate::wire::{Fingerprint, Key};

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

struct Message(Vec<u8>);

impl Outgoing for Message {
    fn label(&self) -> (Key, Fingerprint) {
        Default::default()
    }

    fn bytes(&self) -> &[u8] {
        &self.0
    }
}

type Ends = [Connection<Message>; 2];

/// Passes notes and polls until `is_done`, which is also told whether a message has been placed.
fn run(ends: &mut Ends, mut is_done: impl FnMut(&mut Ends, bool) -> bool) {
    let (start, mut is_placed) = (Instant::now(), false);
    while !is_done(ends, is_placed) {
        assert!(start.elapsed() < Duration::from_secs(60), "it hangs");
        for from in 0..2 {
            ends[from].poll();
            let mut notes = std::mem::take(&mut ends[from].notes);
            for step in ends[from].direct.steps.drain(..) {
                match step {
                    Step::Tell(note) => notes.push(note),
                    Step::Announce(_) => is_placed = true,
                    Step::Resend(_) | Step::Warn(_) => panic!("a direct write has failed"),
                }
            }
            notes.into_iter().for_each(|note| ends[1 - from].heed(note));
        }
    }
}

fn packets_sent(adapter: &Adapter) -> usize {
    let port = &adapter.device.port;
    let file = format!("{}/{}/ports/1/hw_counters/sent_pkts", ports::SYSFS, port.device);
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
    let mut ends = [(); 2].map(|()| Connection::offer(&adapter).unwrap());
    run(&mut ends, |ends, _| ends.iter().all(Connection::is_open));
    let bytes = Vec::from_iter((0..50_001).map(|at| (at % 251) as u8));

    let (before, mut sent, mut got) = (packets_sent(&adapter), 0, Vec::new());
    run(&mut ends, |[sender, receiver], _| {
        sent += sender.write(&mut [std::io::IoSlice::new(&bytes[sent..])]);
        receiver.pipe.read_to_end(&mut got).unwrap_err();
        receiver.repay();
        got.len() == bytes.len()
    });
    assert!(got == bytes);
    let between = packets_sent(&adapter);
    assert!(between - before > bytes.len() / LIMIT);

    let (place, len) = (Allocation::new(DIRECT_FROM).unwrap(), bytes.len());
    let whole =
        Destination { first: Key::default(), stride: 1, fingerprint: [0; 2], slice: len, len };
    let mut unsent = Some(Message(bytes.clone()));
    run(&mut ends, |[sender, receiver], is_placed| {
        // SAFETY: nothing else uses the allocation until the message is in place.
        unsafe { receiver.direct.grant(whole, place.as_ptr()) };
        unsent = unsent.take().and_then(|message| sender.direct.send(message));
        is_placed
    });
    // SAFETY: the allocation is longer, and the write is over.
    assert!(unsafe { std::slice::from_raw_parts(place.as_ptr(), len) } == bytes);
    assert!(packets_sent(&adapter) - between > len / LIMIT);
}

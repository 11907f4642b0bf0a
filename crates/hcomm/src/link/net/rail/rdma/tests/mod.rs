mod mock;

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::note::{RailId, Trouble};
use super::*;
use crate::link::net::Retry;
use crate::link::net::channel::{Bytes, Channel, Message, Shared, Sought};
use crate::memory::Allocation;
use crate::sys::poller::Poller;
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

const LEN: usize = 50_001;

struct End {
    rdma: Rdma,
    channel: Channel,
    shared: Shared,
}

impl End {
    /// Does what its link would, with what has come.
    fn turn(&mut self) {
        let Self { rdma, channel, shared } = self;
        while rdma.receive(channel, shared).unwrap() {}
        self.heed_notes();
        self.rdma.review(&mut self.channel, &mut self.shared).unwrap();
        self.heed_notes();
        self.rdma.send(&mut self.channel, &mut self.shared);
    }

    fn heed_notes(&mut self) {
        let Self { rdma, channel, shared } = self;
        rdma.hand_over(channel, shared);
        while !channel.notes.is_empty() {
            let note = postcard::from_bytes(&channel.notes.remove(0)).unwrap();
            rdma.heed(note, channel, shared).unwrap();
            rdma.hand_over(channel, shared);
        }
    }

    fn break_rail(&mut self) {
        self.channel.notes.push(closing().encode());
        self.heed_notes();
        assert!(!self.rdma.is_open());
    }

    fn message(&mut self, step: u32) -> Message {
        let copy = Bytes::Owned(self.shared.pool.copy(Span::from(&pattern()[..])));
        self.channel.number(Envelope::default().key_at(step), [0; 2], copy)
    }
}

fn closing() -> Note {
    Note::Closed(RailId { pair: 0, attempt: 1 }, Trouble { why: "a test".into(), mtu: None })
}

fn pattern() -> Vec<u8> {
    (0..LEN).map(|at| (at % 251) as u8 + 1).collect()
}

/// Two ends on `rxe0`, whose other rail moves frames only when it is told to.
struct Link {
    sender: End,
    receiver: End,
    place: Allocation,
}

impl Link {
    /// Its rail is open, and its devices take at most `limit` bytes in a write.
    fn new(limit: usize) -> Self {
        let [sender, receiver] = [0, 1].map(|rank| {
            let settings = Settings { devices: vec![("rxe0".into(), None)], ..Settings::default() };
            let poller = Arc::new(Poller::new().unwrap());
            let mut adapter =
                Adapter::open(&settings, (rank, [127, 0, 0, 1].into()), &poller).unwrap();
            Arc::get_mut(&mut adapter.devices[0]).unwrap().max_message = limit;
            let mut channel = Channel::new(1 - rank);
            channel.open_plain_stream();
            let rdma =
                Rdma::new(&Arc::new(adapter), 1 - rank, (Retry::UntilTimeout, Duration::MAX));
            End { rdma, channel, shared: Shared::default() }
        });
        let mut link = Self { sender, receiver, place: Allocation::new(DIRECT_FROM).unwrap() };
        link.run(|link| link.sender.rdma.is_open() && link.receiver.rdma.is_open());
        link
    }

    fn run(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) {
        let start = Instant::now();
        while !is_done(self) {
            assert!(start.elapsed() < Duration::from_secs(60), "it hangs");
            self.deliver();
            self.receiver.channel.pass_to(&mut self.sender.channel, &mut self.sender.shared);
            self.sender.turn();
        }
    }

    /// The sender hears nothing back.
    fn deliver(&mut self) {
        self.sender.channel.pass_to(&mut self.receiver.channel, &mut self.receiver.shared);
        self.receiver.turn();
    }

    /// Grants room for two messages, and writes the first in place. So the second may be too.
    fn grant(&mut self) {
        let first = Envelope::default().key_at(0);
        let both = Destination { first, stride: 1, fingerprint: [0; 2], piece: LEN, len: 2 * LEN };
        let mut unsent = Some(self.sender.message(0));
        self.run(|link| {
            // SAFETY: the tests leave a message's place alone until it has been found.
            unsafe { link.receiver.rdma.grant(both, link.place.as_ptr()) };
            unsent = unsent.take().and_then(|it| link.sender.rdma.place(it));
            unsent.is_none()
        });
        assert!(self.receive(0));
    }

    /// Checks a message if it has come, and tells whether it is in place.
    fn find(&mut self, step: u32) -> Option<bool> {
        let wanted = Wanted { envelope: &Envelope::default(), step, len: LEN };
        let found = self.receiver.channel.find(&Sought { wanted, destination: None }).unwrap()?;
        // SAFETY: `find` gives `LEN` readable bytes, and only once their write is over.
        assert!(unsafe { std::slice::from_raw_parts(found, LEN) } == pattern());
        Some(found == self.place.as_ptr().wrapping_add(step as usize * LEN))
    }

    fn receive(&mut self, step: u32) -> bool {
        self.run(|link| link.find(step).is_some());
        self.find(step).unwrap()
    }

    fn place_second(&mut self) {
        let message = self.sender.message(1);
        assert!(self.sender.rdma.place(message).is_none());
    }
}

/// The kernel keeps a reading for 10 ms, and the device finishes what it has.
fn packets_sent() -> usize {
    std::thread::sleep(Duration::from_millis(100));
    let file = format!("{SYSFS}/rxe0/ports/1/hw_counters/sent_pkts");
    std::fs::read_to_string(file).unwrap().trim().parse().unwrap()
}

#[test]
#[ignore = "needs Soft-RoCE; run `cargo xtask test-roce`"]
fn messages_past_the_devices_limit_are_split() {
    const LIMIT: usize = 100;
    let (mut link, before) = (Link::new(LIMIT), packets_sent());
    link.grant();
    let between = packets_sent();
    let message = link.sender.message(1);
    link.sender.channel.send(message);
    assert!(!link.receive(1));
    assert!(between - before > LEN / LIMIT && packets_sent() - between > LEN / LIMIT);
}

#[test]
#[ignore = "needs Soft-RoCE; run `cargo xtask test-roce`"]
fn a_message_is_in_place_though_its_note_outlives_the_rail() {
    let mut link = Link::new(usize::MAX);
    link.grant();
    link.place_second();
    let End { rdma, channel, shared } = &mut link.sender;
    let start = Instant::now();
    while !rdma.has_output(channel) {
        assert!(start.elapsed() < Duration::from_secs(60), "it hangs");
        rdma.receive(channel, shared).unwrap();
        rdma.hand_over(channel, shared);
    }
    link.receiver.break_rail();
    assert!(link.receive(1));
}

#[test]
#[ignore = "needs Soft-RoCE; run `cargo xtask test-roce`"]
fn an_unfinished_write_is_sent_again_and_the_rail_is_made_again() {
    let mut link = Link::new(usize::MAX);
    link.grant();
    link.receiver.break_rail();
    link.place_second();
    assert!(!link.receive(1));
    link.run(|link| link.sender.rdma.is_open() && link.receiver.rdma.is_open());
}

#[test]
#[ignore = "needs Soft-RoCE; run `cargo xtask test-roce`"]
fn a_write_that_comes_after_its_message_touches_nothing() {
    let mut link = Link::new(usize::MAX);
    link.grant();
    // The sender's pair lives on, and stands for packets that are still in the network.
    let message = link.sender.message(1);
    let End { rdma, channel, shared } = &mut link.sender;
    channel.close_stream(1);
    channel.note(&closing().encode(), None, &mut shared.pool);
    channel.send(message);
    assert!(rdma.is_open());
    link.deliver();
    assert_eq!(link.find(1), Some(false));

    let (second, before) = (link.place.as_ptr().wrapping_add(LEN), packets_sent());
    // SAFETY: the allocation has room for both messages, and the second has been found.
    unsafe { second.write_bytes(0, LEN) };
    link.place_second();
    assert!(packets_sent() > before);
    // SAFETY: as above. What is being tested is that nothing writes there.
    assert!(unsafe { std::slice::from_raw_parts(second, LEN) } == [0; LEN]);
}

#[test]
#[ignore = "needs Soft-RoCE; run `cargo xtask test-roce`"]
fn what_the_device_has_acknowledged_is_read_before_its_rail_goes() {
    let mut link = Link::new(usize::MAX);
    let message = link.sender.message(0);
    let (serial, start) = (message.serial, Instant::now());
    link.sender.channel.send(message);
    while !link.sender.channel.reclaim(serial, &mut link.sender.shared.pool) {
        assert!(start.elapsed() < Duration::from_secs(60), "it hangs");
        link.sender.turn();
    }
    link.receiver.break_rail();
    assert_eq!(link.find(0), Some(false));
}

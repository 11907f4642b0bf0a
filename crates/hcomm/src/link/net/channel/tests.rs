//! Two channels on the simulated rail.

use fastrand::Rng;

use super::frame::{CREDIT, HEADER_BYTES, charge};
use super::reader::READ_AHEAD;
use super::*;
use crate::link::net::rail::simulated::Simulated;
use crate::wire::{Envelope, Key, MAX_MESSAGE, Wanted};

const ENVELOPE: &Envelope =
    &Envelope { key: Key { context: 1, lane: 2, sequence: 3, step: 0 }, fingerprint: [4, 5] };

/// Message number `step` has these bytes.
fn bytes(step: usize, len: usize) -> &'static [u8] {
    static ALL: std::sync::LazyLock<Vec<u8>> =
        std::sync::LazyLock::new(|| (0..2 * MAX_MESSAGE).map(|at| (at % 251) as u8 + 1).collect());
    &ALL[step..step + len]
}

impl Channel {
    /// Gives `peer` all that is queued in the first stream.
    pub(crate) fn pass_to(&mut self, peer: &mut Self, peers: &mut Shared) {
        self.write(FIRST, &mut Shared::default(), |spans| {
            for mut span in spans.iter().copied() {
                peer.read(FIRST, None, peers, |room| span.scatter(room)).unwrap();
            }
            spans.iter().map(|span| span.len()).sum()
        });
    }
}

struct End {
    channel: Channel,
    shared: Shared,
    rail: Simulated,
}

fn pair(seed: u64, reset_at: usize) -> [End; 2] {
    let mut channels = [1, 0].map(Channel::new);
    channels.iter_mut().for_each(Channel::trust);
    let mut rails = Simulated::between(channels.each_mut(), seed, reset_at).into_iter();
    channels.map(|channel| End { channel, shared: Shared::default(), rail: rails.next().unwrap() })
}

impl End {
    /// Queues messages of these lengths, whose serial numbers are their steps.
    fn send(&mut self, lens: &[usize]) {
        for (step, &len) in lens.iter().enumerate() {
            let (key, bytes) = (ENVELOPE.key_at(step as u32), Bytes::Lent(bytes(step, len).into()));
            let message = self.channel.number(key, ENVELOPE.fingerprint, bytes);
            self.channel.send(message);
        }
    }

    /// Tells whether the rail still works.
    fn turn(&mut self, sought: Option<&Sought<'_>>) -> bool {
        self.rail.turn(&mut self.channel, sought, &mut self.shared).unwrap().is_none()
    }

    /// Takes the sought message if it has come, and checks its bytes.
    fn take(&mut self, sought: &Sought<'_>) -> bool {
        let Some(found) = self.channel.find(sought).unwrap() else { return false };
        let Wanted { step, len, .. } = sought.wanted;
        // SAFETY: `find` keeps that many bytes readable until they are freed, and no rail is
        // running.
        assert!(unsafe { std::slice::from_raw_parts(found, len) } == bytes(step as usize, len));
        let payload = self.channel.take_found().1.unwrap();
        self.channel.free(payload, &mut self.shared.pool);
        true
    }
}

fn sought(step: usize, len: usize, destination: Option<&mut [u8]>) -> Sought<'_> {
    let wanted = Wanted { envelope: ENVELOPE, step: step as u32, len };
    Sought { wanted, destination: destination.map(|it| (&mut it[..len]).into()) }
}

#[test]
fn messages_come_whole_in_any_order_however_the_stream_is_cut_and_whoever_reads_it() {
    let short = [0, 1, HEADER_BYTES - 1, READ_AHEAD - HEADER_BYTES, READ_AHEAD, READ_AHEAD + 1];
    for seed in 0..30 {
        println!("seed {seed}");
        let (mut random, mut ends) = (Rng::with_seed(seed), pair(seed, usize::MAX));
        // Together they need more than the credit.
        let mut lens = [&short[..], &short, &[70_000; 10], &[MAX_MESSAGE; 20]].concat();
        random.shuffle(&mut lens);
        ends.iter_mut().for_each(|end| end.send(&lens));
        let mut order = Vec::from_iter((0..lens.len()).flat_map(|step| [(step, 0), (step, 1)]));
        random.shuffle(&mut order[..seed as usize % 3 * lens.len()]);
        for (step, side) in order {
            let mut destination = vec![0; lens[step]];
            let sought = sought(step, lens[step], random.bool().then_some(&mut destination));
            let has_come = (0..100_000).any(|_| {
                ends[1 - side].turn(None);
                ends[side].turn(random.bool().then_some(&sought));
                ends[side].take(&sought)
            });
            assert!(has_come, "message {step} never comes");
        }
        (0..1000).for_each(|turn| assert!(ends[turn % 2].turn(None)));
        for End { channel, .. } in &ends {
            assert!((0..lens.len()).all(|serial| channel.is_sent(serial as u64)));
            assert!(channel.sending.wanted.is_empty());
        }
    }
}

#[test]
fn a_receiver_that_asks_for_nothing_is_sent_no_more_than_the_credit() {
    let mut ends = pair(0, usize::MAX);
    ends[0].send(&[MAX_MESSAGE; 40]);
    (0..5000).for_each(|turn| assert!(ends[turn % 2].turn(None)));
    let sent = (0..40).filter(|&serial| ends[0].channel.is_sent(serial)).count();
    assert_eq!(sent as u64, CREDIT.div_ceil(charge(MAX_MESSAGE)));
}

#[test]
fn after_a_reset_at_any_byte_just_the_messages_that_count_as_sent_have_come() {
    let lens = [5, 0, 100];
    for reset_at in 0..=lens.iter().map(|len| HEADER_BYTES + len).sum() {
        let [mut sender, mut receiver] = pair(reset_at as u64, reset_at);
        sender.send(&lens);
        assert!((0..1000).any(|_| !(sender.turn(None) & receiver.turn(None))));
        let mut end = 0;
        for (step, len) in lens.into_iter().enumerate() {
            end += HEADER_BYTES + len;
            assert_eq!(sender.channel.is_sent(step as u64), end <= reset_at);
            assert_eq!(receiver.take(&sought(step, len, None)), end <= reset_at);
        }
    }
}

#[test]
fn lent_bytes_are_not_read_once_their_context_is_purged() {
    let ([mut sender, mut receiver], mut lent) = (pair(0, usize::MAX), bytes(0, 100).to_vec());
    // SAFETY: `lent` outlives the channel's use of it, and is next touched after the purge.
    let span = unsafe { crate::sys::span::Span::new(lent.as_ptr(), lent.len()) };
    let message = sender.channel.number(ENVELOPE.key, ENVELOPE.fingerprint, Bytes::Lent(span));
    sender.channel.send(message);
    sender.channel.purge(ENVELOPE.key.context, &mut sender.shared.pool);
    lent.fill(0);
    (0..100).for_each(|_| assert!(sender.turn(None) & receiver.turn(None)));
    assert!(receiver.take(&sought(0, 100, None)));
}

#[test]
fn a_context_that_the_peer_has_closed_awaits_no_confirmation() {
    let [mut sender, _] = pair(0, 0);
    sender.send(&[8]);
    (0..100).for_each(|_| _ = sender.turn(None));
    for context in [0, 1] {
        assert!(!sender.channel.is_sent(0));
        sender.channel.confirm_context(context);
    }
    assert!(sender.channel.is_sent(0));
}

#[test]
fn only_whole_packets_precede_trust_and_a_fall_back_loses_no_message() {
    let (mut ours, [mut theirs, _], shared) = (Channel::new(1), pair(0, 0), &mut Shared::default());
    [b"lost", b"kept"].into_iter().for_each(|packet| ours.post(packet, &mut shared.pool));
    let stream = ours.add_stream();
    let message = ours.number(ENVELOPE.key, ENVELOPE.fingerprint, Bytes::Lent(bytes(0, 8).into()));
    ours.send(message);
    ours.write(FIRST, shared, |_| 1);
    ours.restart(FIRST);
    assert!(!ours.has_output(stream));
    ours.trust();
    ours.pass_to(&mut theirs.channel, shared);
    assert!(ours.has_output(stream) && !ours.is_sent(0));
    ours.fall_back();
    ours.pass_to(&mut theirs.channel, shared);
    assert!(ours.is_sent(0));
    assert!(shared.mail == [(1, b"kept".to_vec())] && theirs.take(&sought(0, 8, None)));
}

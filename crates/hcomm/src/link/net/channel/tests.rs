//! Two channels on simulated rails.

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
    /// Opens a stream for [`pass_to`](Self::pass_to), if it is the first.
    pub(crate) fn open_plain_stream(&mut self) -> usize {
        let stream = self.add_stream(Class::Tcp, None);
        self.open_stream(stream);
        stream
    }

    /// Gives `peer` all that is queued in the first stream.
    pub(crate) fn pass_to(&mut self, peer: &mut Self, peers: &mut Shared) {
        self.pass(0, peer, peers);
    }

    fn pass(&mut self, stream: usize, peer: &mut Self, peers: &mut Shared) {
        let reader = &mut Reader::default();
        self.write(stream, &mut Shared::default(), |spans| {
            for mut span in spans.iter().copied() {
                peer.read(reader, None, peers, |room| span.scatter(room)).unwrap();
            }
            spans.iter().map(|span| span.len()).sum()
        });
    }
}

struct End {
    channel: Channel,
    shared: Shared,
    rails: Vec<Simulated>,
}

fn pair(seed: u64, rails: u64) -> [End; 2] {
    let end = |peer| End { channel: Channel::new(peer), shared: Shared::default(), rails: vec![] };
    let mut ends = [1, 0].map(end);
    for rail in 0..rails {
        let both = Simulated::between(ends.each_mut().map(|it| &mut it.channel), seed + rail);
        ends.iter_mut().zip(both).for_each(|(end, rail)| end.rails.push(rail));
    }
    ends
}

fn run(ends: &mut [End; 2], turns: usize) {
    (0..turns).for_each(|turn| ends[turn % 2].turn(None));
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

    fn turn(&mut self, sought: Option<&Sought<'_>>) {
        for rail in &mut self.rails {
            self.channel.now += Duration::from_micros(10);
            rail.turn(&mut self.channel, sought, &mut self.shared).unwrap();
        }
    }

    fn reclaim(&mut self, serial: usize) -> bool {
        self.channel.reclaim(serial as u64, &mut self.shared.pool)
    }

    /// Lends these bytes as message 0.
    ///
    /// # Safety
    /// They outlive the channel, and are left alone until it has let go of them.
    unsafe fn lend(&mut self, lent: &[u8]) {
        // SAFETY: the caller keeps them readable, and free of other references while they are read.
        let bytes = Bytes::Lent(unsafe { Span::new(lent.as_ptr(), lent.len()) });
        let message = self.channel.number(ENVELOPE.key, ENVELOPE.fingerprint, bytes);
        self.channel.send(message);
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
fn messages_come_whole_in_any_order_however_many_rails_cut_delay_and_lose_them() {
    let short = [0, 1, HEADER_BYTES - 1, READ_AHEAD - HEADER_BYTES, READ_AHEAD, READ_AHEAD + 1];
    for seed in 0..30 {
        println!("seed {seed}");
        let (mut random, mut ends) = (Rng::with_seed(seed), pair(seed, 1 + seed % 4));
        for rail in ends.iter_mut().flat_map(|end| &mut end.rails).filter(|_| seed >= 8) {
            let magnitudes = Vec::from_iter((0..12).map(|_| random.u32(..21)));
            rail.breaks = magnitudes.into_iter().map(|it| random.usize(..1 << it)).collect();
        }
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
        ends.iter_mut().for_each(|end| _ = end.channel.ask_for_ack());
        run(&mut ends, 1000);
        for end in &mut ends {
            assert!((0..lens.len()).all(|serial| end.reclaim(serial)));
            assert!(end.channel.sending.wanted.is_empty() && end.channel.is_settled());
            let again = |step| end.channel.has(&sought(step, 0, None));
            assert!(!(0..lens.len()).any(again));
        }
    }
}

#[test]
fn a_receiver_that_asks_for_nothing_is_sent_no_more_than_the_credit() {
    let mut ends = pair(0, 1);
    ends[0].send(&[MAX_MESSAGE; 40]);
    run(&mut ends, 5000);
    let sent = (0..40).filter(|&serial| ends[0].reclaim(serial)).count();
    assert_eq!(sent as u64, CREDIT.div_ceil(charge(MAX_MESSAGE)));
}

#[test]
fn a_reset_at_any_byte_of_either_direction_loses_and_repeats_nothing() {
    let (lens, packets) = ([5, 0, 100], [b"one", b"two"]);
    // The packets, and the acknowledgements that resets cause, take less than as many frames again.
    let bytes = 2 * lens.iter().map(|len| HEADER_BYTES + len).sum::<usize>();
    for (reset_at, rails) in (0..=bytes).flat_map(|at| [(at, 1), (at, 2)]) {
        println!("a reset after {reset_at} bytes, on one of {rails} rails");
        let mut ends = pair(reset_at as u64, rails);
        ends[0].rails[0].breaks = vec![reset_at];
        ends[1].rails[0].breaks = vec![bytes - reset_at];
        for end in &mut ends {
            end.channel.post(packets[0], &mut end.shared.pool);
            end.send(&lens);
            end.channel.post(packets[1], &mut end.shared.pool);
        }
        let mut taken = Vec::new();
        for turn in 0..200 {
            let end = &mut ends[turn % 2];
            end.turn(None);
            let steps = (0..lens.len()).filter(|&step| end.take(&sought(step, lens[step], None)));
            taken.extend(steps.map(|step| (turn % 2, step)));
        }
        taken.sort_unstable();
        assert_eq!(taken, [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2)]);
        for end in &ends {
            assert!(end.shared.mail.iter().map(|it| &it.1[..]).eq(packets));
        }
    }
}

#[test]
fn lent_bytes_are_not_read_once_their_context_is_purged() {
    let (mut lent, mut ends) = (bytes(0, 100).to_vec(), pair(0, 1));
    run(&mut ends, 20);
    // SAFETY: `lent` is next touched after the purge.
    unsafe { ends[0].lend(&lent) };
    ends[0].channel.purge(ENVELOPE.key.context, &mut ends[0].shared.pool);
    lent.fill(0);
    run(&mut ends, 200);
    assert!(ends[1].take(&sought(0, 100, None)));
}

#[test]
fn a_reclaimed_message_is_sent_again_from_a_copy() {
    let (mut lent, [mut sender, mut receiver]) = (bytes(0, MAX_MESSAGE).to_vec(), pair(0, 0));
    let streams = [(); 2].map(|()| sender.channel.open_plain_stream());
    // SAFETY: `lent` is next touched after it has been reclaimed.
    unsafe { sender.lend(&lent) };
    for stream in streams {
        assert!(!sender.reclaim(0));
        sender.channel.pass(stream, &mut Channel::new(0), &mut Shared::default());
        sender.channel.confirm(stream, u64::MAX);
    }
    assert!(sender.reclaim(0));
    lent.fill(0);
    sender.channel.close_stream(streams[1]);
    sender.channel.open_stream(streams[0]);
    sender.channel.pass_to(&mut receiver.channel, &mut receiver.shared);
    assert!(receiver.take(&sought(0, MAX_MESSAGE, None)));
}

#[test]
fn what_a_broken_rail_had_taken_counts_as_sent_only_if_the_peer_has_exited() {
    let [mut sender, mut receiver] = pair(0, 0);
    let stream = sender.channel.open_plain_stream();
    sender.send(&[8]);
    sender.channel.pass_to(&mut receiver.channel, &mut receiver.shared);
    sender.send(&[8]);
    sender.channel.close_stream(stream);
    assert!(!sender.reclaim(0));
    sender.channel.note_exit(&mut sender.shared);
    assert!(sender.reclaim(0) && !sender.reclaim(1));
}

#[test]
fn an_exit_frees_the_frames_that_waited_for_a_lost_one() {
    let [mut sender, mut receiver] = pair(0, 0);
    sender.channel.open_plain_stream();
    sender.channel.open_plain_stream();
    sender.send(&[MAX_MESSAGE, 8]);
    sender.channel.pass_to(&mut receiver.channel, &mut receiver.shared);
    assert!(!receiver.take(&sought(1, 8, None)));
    receiver.channel.note_exit(&mut receiver.shared);
    assert!(receiver.take(&sought(1, 8, None)) && !receiver.take(&sought(0, MAX_MESSAGE, None)));
}

#[test]
fn a_standby_carries_frames_only_while_no_other_stream_is_open() {
    let [mut sender, _] = pair(0, 0);
    let [standby, main] = [(); 2].map(|()| sender.channel.open_plain_stream());
    sender.channel.set_class(standby, Class::Standby);
    sender.send(&[MAX_MESSAGE]);
    assert!(sender.channel.has_output(main) && !sender.channel.has_output(standby));
    sender.channel.close_stream(main);
    assert!(sender.channel.has_output(standby));
}

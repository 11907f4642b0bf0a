//! What every link must do. One thread drives two endpoints, of which rank 1 sends to rank 0.

use std::collections::VecDeque;
use std::time::Duration;

mod pulls;

use super::*;
use crate::kernel::Store;
use crate::link::Notice;
use crate::link::net::rail::simulated::Simulated;
use crate::link::shm::{CELL_BYTES, INLINE_BYTES};
use crate::memory::Allocation;
use crate::wire::{Envelope, Key, MAX_MESSAGE};

macro_rules! on_every_link {
    ($($test:ident,)*) => {
        on_every_link!(shm, Pair::new(false, Usage::Never), all(), $($test)*);
        on_every_link!(tcp, Pair::new(true, Usage::Never), all(), $($test)*);
        on_every_link!(simulated, Pair::simulated(&[]), all(), $($test)*);
        on_every_link!(breaking, Pair::simulated(&[1_000_000, 3000, 100, 30]), all(), $($test)*);
        on_every_link!(rdma, Pair::new(true, Usage::Always), any(), $($test)*);
    };
    ($link:ident, $pair:expr, $is_everywhere:meta, $($test:ident)*) => {
        mod $link {
            use super::*;
            $(
                #[test]
                #[cfg_attr(not($is_everywhere), ignore = "needs RDMA; run `cargo xtask test-roce`")]
                fn $test() {
                    super::$test(&mut $pair);
                }
            )*
        }
    };
}

on_every_link! {
    every_length_arrives_whether_lent_or_copied,
    messages_beyond_the_credit_are_received_in_reverse,
    short_and_long_messages_arrive_in_any_mix,
    a_message_of_another_call_yields_no_data,
    a_completed_send_survives_an_exit_which_fails_the_rest,
    a_closed_context_holds_up_no_other,
    messages_and_announcements_arrive,
    two_contexts_interleave_their_phases,
}

struct Pair {
    ends: Vec<Endpoint>,
    /// The sender's, by id.
    contexts: Vec<Context>,
    loans: VecDeque<Loan>,
    notices: Vec<Notice>,
    /// Dropped after the endpoints that may be using them.
    buffers: Vec<Allocation>,
}

fn envelope(context: usize) -> Envelope {
    Envelope { key: Key { context: context as u64, ..Key::default() }, ..Envelope::default() }
}

fn pattern(step: u32, len: usize) -> Vec<u8> {
    (0..len).map(|at| ((at + step as usize) % 251) as u8 + 1).collect()
}

fn only<T: Clone>(item: T) -> impl Iterator<Item = T> + Clone {
    std::iter::once(item)
}

impl Pair {
    fn new(only_tcp: bool, usage: Usage) -> Self {
        let timeout = Duration::from_secs(60);
        let handle = &Handle::start_root(timeout, None, "").unwrap();
        let mut terms = Terms { ranks: 2, timeout, only_tcp, ..Terms::default() };
        (terms.rdma.usage, terms.network.ip) = (usage, Some([127, 0, 0, 1].into()));
        let mut ends = std::thread::scope(|scope| {
            let join = |rank| {
                let terms = Terms { rank, ..terms.clone() };
                scope.spawn(move || Endpoint::join(handle, &terms).unwrap())
            };
            [0, 1].map(join).map(|joining| joining.join().unwrap())
        });
        let contexts = (0..2).map(|id| ends[1].open(id).unwrap()).collect();
        let (loans, notices, buffers) = Default::default();
        Self { ends: ends.into(), contexts, loans, notices, buffers }
    }

    fn simulated(breaks: &[usize]) -> Self {
        let mut pair = Self::new(true, Usage::Never);
        let mut links = pair.ends.iter_mut().flat_map(|end| &mut end.links).flatten();
        let (Some(Link::Net(a)), Some(Link::Net(b))) = (links.next(), links.next()) else {
            panic!("the overlay has not linked the two");
        };
        let rails = Simulated::between([&mut a.channel, &mut b.channel], 0);
        [a.simulated, b.simulated] = rails.map(|mut rail| {
            rail.breaks = breaks.into();
            Some(rail)
        });
        pair
    }

    /// Does the progress threads' work between attempts.
    fn until(&mut self, mut attempt: impl FnMut(&mut Self) -> Result<Outcome>) -> Result<()> {
        let start = Instant::now();
        while attempt(self)? != Outcome::Done {
            assert!(start.elapsed() < Duration::from_secs(60), "it hangs");
            for end in &mut self.ends {
                end.announce_nap();
                end.service(&end.poller.wait(Some(Duration::ZERO)), &mut self.notices).unwrap();
                end.drain().and_then(|()| end.keep_time()).unwrap();
                end.flush();
            }
        }
        Ok(())
    }

    fn await_notice(&mut self, is_it: impl Fn(&Notice) -> bool) {
        let outcome = |has_come| Ok(if has_come { Outcome::Done } else { Outcome::Waiting(0) });
        self.until(|pair| outcome(pair.notices.iter().any(&is_it))).unwrap();
    }

    /// Memory in the heap that starts with these bytes, and lasts as long as the pair.
    fn buffer(&mut self, bytes: &[u8]) -> *mut u8 {
        let buffer = Allocation::new(bytes.len() + 1).unwrap();
        let start = buffer.as_ptr();
        self.buffers.push(buffer);
        // SAFETY: the allocation is new, and longer than the slice.
        unsafe { start.copy_from(bytes.as_ptr(), bytes.len()) };
        start
    }

    fn send(&mut self, context: usize, step: u32, len: usize, delivery: Delivery) {
        let (data, to) = (self.buffer(&pattern(step, len)), only(Target { rank: 0, step }));
        // SAFETY: the pair keeps the buffer, which is changed only if it is not lent.
        unsafe {
            self.until(|Self { ends, contexts, loans, .. }| {
                let payload = (data.cast_const(), len);
                ends[1].send(
                    &contexts[context],
                    &envelope(context),
                    to.clone(),
                    payload,
                    delivery,
                    loans,
                )
            })
            .unwrap();
            data.write_bytes(0, if delivery == Delivery::Copy { len } else { 0 });
        }
    }

    /// Waits until every send is complete.
    fn complete(&mut self) -> Result<()> {
        std::mem::take(&mut self.loans)
            .into_iter()
            .try_for_each(|loan| self.until(|pair| pair.ends[1].reclaim(loan)))
    }

    /// Checks that the message's bytes arrive, or that after an error none have. Odd steps may
    /// land.
    fn receive(&mut self, envelope: &Envelope, step: u32, len: usize) -> Result<()> {
        let (into, from) = ((self.buffer(&vec![0; len]), len), Target { rank: 1, step });
        let operand = if step % 2 == 1 { Operand::Copied(from) } else { Operand::Peer(from) };
        // SAFETY: the pair keeps the buffer, which is read only once no fold is left to write it.
        unsafe {
            let result = self.until(|Self { ends, .. }| {
                if step % 2 == 1 {
                    ends[0].expect(envelope, (from, 1), into, MAX_MESSAGE)?;
                }
                ends[0].fold(envelope, into, only(operand), None, Store::Cached)
            });
            let expected = if result.is_ok() { pattern(step, len) } else { vec![0; len] };
            assert!(std::slice::from_raw_parts(into.0, len) == expected, "{len} bytes at {step}");
            result
        }
    }
}

fn every_length_arrives_whether_lent_or_copied(pair: &mut Pair) {
    let lens = [0, 1, 4, 8, CELL_BYTES, CELL_BYTES + 1, INLINE_BYTES, INLINE_BYTES + 1];
    let lens = [&lens[..], &[8 << 10, 70_001, MAX_MESSAGE]].concat();
    for (step, len) in (0..).zip(lens.into_iter().flat_map(|len| [len; 4])) {
        pair.send(0, step, len, if step % 4 < 2 { Delivery::MayLend } else { Delivery::Copy });
        pair.receive(&envelope(0), step, len).and_then(|()| pair.complete()).unwrap();
    }
}

fn messages_beyond_the_credit_are_received_in_reverse(pair: &mut Pair) {
    for (context, count, len) in [(0, 24, MAX_MESSAGE), (1, 300, 100), (0, 40, INLINE_BYTES)] {
        (0..count).for_each(|step| pair.send(context, step, len, Delivery::Copy));
        (0..count).rev().for_each(|step| pair.receive(&envelope(context), step, len).unwrap());
        pair.complete().unwrap();
    }
}

/// Over TCP, short ones are only peeked at, up to a number and a size.
fn short_and_long_messages_arrive_in_any_mix(pair: &mut Pair) {
    let len_of = |step: u32| [8, 200, 0, 256, 5000][(step * step / 7 % 23 / 5) as usize];
    let mut steps = 0..;
    for burst in (0..60).map(|burst| 1 + burst * burst % 13) {
        let steps = Vec::from_iter(steps.by_ref().take(burst));
        steps.iter().for_each(|&step| pair.send(0, step, len_of(step), Delivery::Copy));
        pair.complete().unwrap();
        steps.iter().for_each(|&step| pair.receive(&envelope(0), step, len_of(step)).unwrap());
    }
}

fn a_message_of_another_call_yields_no_data(pair: &mut Pair) {
    let other = Envelope { fingerprint: [0, 1], ..envelope(0) };
    let calls = [8, MAX_MESSAGE].map(|len| [(len, other, len), (len, envelope(0), len - 1)]);
    for (step, (len, ours, our_len)) in (1..).step_by(2).zip(calls.concat()) {
        pair.send(0, step, len, Delivery::MayLend);
        let error = pair.receive(&ours, step, our_len).unwrap_err();
        assert!(matches!(*error, Error::Mismatch { peer: 1, theirs: [0, 0], .. }), "{error}");
    }
}

fn a_completed_send_survives_an_exit_which_fails_the_rest(pair: &mut Pair) {
    let messages = [(0, 8), (1, 70_001)];
    messages.into_iter().for_each(|(step, len)| pair.send(0, step, len, Delivery::Copy));
    pair.complete().unwrap();
    pair.ends.pop();
    pair.await_notice(|notice| matches!(notice, Notice::Exit(1)));
    messages.into_iter().for_each(|(step, len)| pair.receive(&envelope(0), step, len).unwrap());
    assert!(matches!(*pair.receive(&envelope(0), 2, 8).unwrap_err(), Error::Exited(1)));
    assert_eq!(pair.notices.len(), 1);
}

fn a_closed_context_holds_up_no_other(pair: &mut Pair) {
    // The receiver closes it with one message waiting, and more than the credit to come.
    pair.send(1, 0, 8, Delivery::Copy);
    pair.send(0, 0, 8, Delivery::Copy);
    pair.receive(&envelope(0), 0, 8).unwrap();
    let closed = pair.ends[0].open(1).unwrap();
    pair.ends[0].close(closed);
    (1..24).for_each(|step| pair.send(1, step, MAX_MESSAGE, Delivery::MayLend));
    pair.complete().unwrap();
    // The sender closes it with messages on their way.
    (24..48).for_each(|step| pair.send(1, step, MAX_MESSAGE, Delivery::MayLend));
    pair.ends[1].close(pair.contexts.remove(1));
    pair.send(0, 1, MAX_MESSAGE, Delivery::MayLend);
    pair.receive(&envelope(0), 1, MAX_MESSAGE).and_then(|()| pair.complete()).unwrap();
}

fn messages_and_announcements_arrive(pair: &mut Pair) {
    pair.ends[1].post(0, vec![1]);
    [2, 3].into_iter().for_each(|byte| pair.ends[1].announce(7, vec![byte]));
    pair.await_notice(|notice| matches!(notice, Notice::Announcement(7)));
    assert!(matches!(&pair.notices[0], Notice::Control { from: 1, bytes } if bytes == &[1]));
    assert_eq!(pair.ends[0].announcement(7), Some(&[2][..]));
}

/// Takes message 0 of a context off the link, for a fold into `got`.
///
/// # Safety
/// `got` is left alone until the fold is finished.
unsafe fn start_fold(pair: &mut Pair, context: usize, got: &mut [u8]) -> Fold {
    let (mut fold, into) = (Fold::default(), (got.as_mut_ptr(), got.len()));
    let from = only(Operand::Peer(Target { rank: 1, step: 0 }));
    // SAFETY: the caller keeps `got` for the fold, whose one operand is a message.
    pair.until(|Pair { ends, .. }| unsafe {
        ends[0].start_fold(&mut fold, &envelope(context), into, from.clone(), None, Store::Cached)
    })
    .unwrap();
    fold
}

fn two_contexts_interleave_their_phases(pair: &mut Pair) {
    let (data, to) = (pattern(0, MAX_MESSAGE), only(Target { rank: 0, step: 0 }));
    let (mut staging, mut got) = (Staging::default(), [vec![0; MAX_MESSAGE], vec![0; 100]]);
    let mut start = |staging: &mut Staging, len| {
        pair.ends[1].start_send(staging, to.clone(), (data.as_ptr(), len), Delivery::Copy).unwrap()
    };
    assert!(!start(&mut staging, 100) && start(&mut staging, MAX_MESSAGE));
    pair.send(1, 0, 100, Delivery::Copy);
    // SAFETY: `data` and `got` outlive the transfers, and each fold runs once.
    unsafe {
        staging.fill();
        pair.until(|Pair { ends, contexts, loans, .. }| {
            ends[1].finish_send(&mut staging, &contexts[0], &envelope(0), to.clone(), loans)
        })
        .unwrap();
        let folds = [1, 0].map(|context| start_fold(pair, context, &mut got[context]));
        let closed = pair.ends[0].open(0).unwrap();
        pair.ends[0].close(closed);
        for mut fold in folds.into_iter().rev() {
            fold.run();
            pair.ends[0].finish_fold(&mut fold).unwrap();
        }
    }
    assert!(got == [data, pattern(0, 100)]);
}

#[test]
fn a_loan_that_is_revoked_during_a_fold_is_wiped() {
    let (pair, mut got) = (&mut Pair::new(false, Usage::Never), vec![1; MAX_MESSAGE]);
    pair.send(0, 0, MAX_MESSAGE, Delivery::MayLend);
    // SAFETY: `got` is next used once the fold is finished.
    let mut fold = unsafe { start_fold(pair, 0, &mut got) };
    pair.ends[1].close(pair.contexts.remove(0));
    // SAFETY: it has been started, and runs once.
    unsafe { fold.run() };
    assert!(matches!(*pair.ends[0].finish_fold(&mut fold).unwrap_err(), Error::Revoked(1)));
    assert!(got.iter().all(|&byte| byte == 0));
}

#[test]
fn an_announcement_behind_long_messages_arrives_before_its_sender_may_close() {
    let pair = &mut Pair::new(true, Usage::Never);
    pair.send(0, 0, 8, Delivery::Copy);
    pair.complete().unwrap();
    (1..40).for_each(|step| pair.send(0, step, MAX_MESSAGE, Delivery::MayLend));
    pair.ends[1].announce(0, vec![1]);
    pair.ends[1].close(pair.contexts.remove(0));
    pair.ends[1].start_closing();
    assert!(!pair.ends[1].may_close());
    let outcome = |may_close| Ok(if may_close { Outcome::Done } else { Outcome::Waiting(0) });
    pair.until(|pair| outcome(pair.ends[1].may_close())).unwrap();
    pair.ends.pop();
    pair.await_notice(|notice| matches!(notice, Notice::Exit(1)));
    assert!(matches!(pair.notices[0], Notice::Announcement(0)));
}

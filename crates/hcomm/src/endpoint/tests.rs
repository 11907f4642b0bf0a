//! Two endpoints, driven by one thread.

use std::time::Duration;

use super::*;
use crate::kernel::Store;
use crate::memory::Allocation;
use crate::wire::{Envelope, Key, MAX_MESSAGE};

fn pair(only_tcp: bool) -> [Endpoint; 2] {
    let timeout = Duration::from_secs(60);
    let handle = &Handle::start_root(timeout, None).unwrap();
    let mut terms = Terms { ranks: 2, timeout, only_tcp, ..Terms::default() };
    (terms.rdma.usage, terms.network.ip) = (Usage::Never, Some([127, 0, 0, 1].into()));
    std::thread::scope(|scope| {
        let join = |rank| {
            let terms = Terms { rank, ..terms.clone() };
            scope.spawn(move || Endpoint::join(handle, &terms).unwrap())
        };
        [0, 1].map(join).map(|joining| joining.join().unwrap())
    })
}

fn until(ends: &mut [Endpoint; 2], mut attempt: impl FnMut(&mut [Endpoint; 2]) -> Outcome) {
    let start = Instant::now();
    while attempt(ends) != Outcome::Done {
        assert!(start.elapsed() < Duration::from_secs(60), "it hangs");
        for end in ends.iter_mut() {
            end.announce_nap();
            end.service(&end.poller.wait(Some(Duration::ZERO)), &mut Vec::new()).unwrap();
            end.drain().unwrap();
            end.flush();
        }
    }
}

#[test]
fn two_contexts_interleave_their_phases_on_one_link() {
    for (only_tcp, len) in [(false, 100), (false, MAX_MESSAGE), (true, MAX_MESSAGE)] {
        let ends = &mut pair(only_tcp);
        let contexts = [1, 2].map(|id| ends[0].open(id).unwrap());
        let envelope = |at: usize| Envelope {
            key: Key { context: at as u64 + 1, ..Key::default() },
            ..Envelope::default()
        };
        let (to, loans) = (|| [Target { rank: 1, step: 0 }].into_iter(), &mut Default::default());
        let (data, mut got) = ([1, 2].map(|byte| vec![byte; len]), [0; 2].map(|_| vec![0_u8; len]));
        let (mut stagings, mut folds): ([Staging; 2], [Fold; 2]) = Default::default();
        for (staging, data) in stagings.iter_mut().zip(&data) {
            let copies = ends[0].start_send(staging, to(), (data.as_ptr(), len), Delivery::Copy);
            assert_eq!(copies.unwrap(), len > 100);
        }
        for at in 0..2 {
            let (staging, context, payload) =
                (&mut stagings[at], &contexts[at], (data[at].as_ptr(), len));
            let from = [Operand::Peer(Target { rank: 0, step: 0 })].into_iter();
            let (fold, into, envelope) =
                (&mut folds[at], (got[at].as_mut_ptr(), len), &envelope(at));
            // SAFETY: `data` and `got` have `len` bytes each, and outlive the transfers.
            unsafe {
                staging.fill();
                until(ends, |[sender, _]| match staging.is_started() {
                    true => sender.finish_send(staging, context, envelope, to(), loans).unwrap(),
                    false => sender
                        .send(context, envelope, to(), payload, Delivery::Copy, loans)
                        .unwrap(),
                });
                until(ends, |[_, receiver]| {
                    receiver
                        .start_fold(fold, envelope, into, from.clone(), None, Store::Cached)
                        .unwrap()
                });
            }
        }
        let closed = ends[1].open(1).unwrap();
        ends[1].close(closed);
        for fold in folds.iter_mut().rev() {
            // SAFETY: each has been started once.
            unsafe { fold.run() };
            ends[1].finish_fold(fold).unwrap();
        }
        assert!(got == data);
    }
}

#[test]
fn a_loan_that_is_revoked_during_a_fold_is_wiped() {
    let (ends, len) = (&mut pair(false), MAX_MESSAGE);
    let (context, data, mut got) =
        (ends[0].open(0).unwrap(), Allocation::new(len).unwrap(), vec![1; len]);
    let (envelope, fold) = (&Envelope::default(), &mut Fold::default());
    let [from, to] = [0, 1].map(|rank| [Target { rank, step: 0 }].into_iter());
    let (payload, into) = ((data.as_ptr().cast_const(), len), (got.as_mut_ptr(), len));
    // SAFETY: `data` and `got` have `len` bytes each, and outlive the transfers.
    unsafe {
        data.as_ptr().write_bytes(7, len);
        until(ends, |[sender, _]| {
            let loans = &mut Default::default();
            sender.send(&context, envelope, to.clone(), payload, Delivery::MayLend, loans).unwrap()
        });
        until(ends, |[_, receiver]| {
            let from = from.clone().map(Operand::Peer);
            receiver.start_fold(fold, envelope, into, from, None, Store::Cached).unwrap()
        });
        ends[0].close(context);
        fold.run();
    }
    assert!(matches!(*ends[1].finish_fold(fold).unwrap_err(), Error::Revoked(0)));
    assert!(got.iter().all(|&byte| byte == 0));
}

//! The ring under `loom`, which fails on a data race, a lost message or a sleeper never woken.

use std::sync::atomic::Ordering::Relaxed;

use loom::sync::{Arc, Condvar, Mutex};
use loom::thread;

use super::*;

/// One end, with the socket that wakes it.
struct End {
    half: Half<u32>,
    rung: Mutex<bool>,
    bell: Condvar,
}

impl End {
    fn new() -> Arc<Self> {
        let cell = |_| Cell { flag: AtomicU32::new(0), body: UnsafeCell::new(0) };
        let half = Half {
            progress: Line([AtomicU32::new(0), AtomicU32::new(0)]),
            nap: Line(AtomicU32::new(0)),
            seal: Line(std::array::from_fn(|_| AtomicU32::new(0))),
            cells: std::array::from_fn(cell),
        };
        Arc::new(Self { half, rung: Mutex::new(false), bell: Condvar::new() })
    }

    fn sleep_until(&self, mut ready: impl FnMut() -> bool) {
        while !ready() {
            self.half.announce_nap();
            order_wakeups();
            if ready() {
                return;
            }
            let mut rung = self.rung.lock().unwrap();
            while !std::mem::take(&mut *rung) {
                rung = self.bell.wait(rung).unwrap();
            }
        }
    }

    fn wake_if_needed(&self, ring: &mut Ring) {
        order_wakeups();
        if ring.must_wake(&self.half) {
            *self.rung.lock().unwrap() = true;
            self.bell.notify_one();
        }
    }
}

#[test]
fn messages_arrive_whole_and_in_order_though_both_ends_sleep() {
    const MESSAGES: u32 = CELLS + 2;
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let (writer, reader) = (End::new(), End::new());
        let (us, peer) = (writer.clone(), reader.clone());
        let writing = thread::spawn(move || {
            let mut ring = Ring::default();
            for number in 0..MESSAGES {
                us.sleep_until(|| ring.has_room(Some(&peer.half)));
                // SAFETY: the ring gives the writer this cell; loom checks that claim.
                ring.push(&us.half, number, |body| unsafe { body.write(100 + number) });
                peer.wake_if_needed(&mut ring);
            }
        });
        let mut ring = Ring::default();
        for number in 0..MESSAGES {
            reader.sleep_until(|| ring.peek(&writer.half).is_some());
            let (tag, body) = ring.peek(&writer.half).unwrap();
            // SAFETY: `peek` gives the reader this cell until `pop`; loom checks that claim.
            assert_eq!((tag, body.with(|body| unsafe { body.read() })), (number, 100 + number));
            ring.pop(&reader.half);
            writer.wake_if_needed(&mut ring);
        }
        writing.join().unwrap();
    });
}

#[test]
fn a_reader_never_trusts_what_was_written_after_a_revocation() {
    loom::model(|| {
        let lent = Arc::new((Promise(AtomicU32::new(0)), AtomicU32::new(1)));
        lent.0.make(7);
        let owner = lent.clone();
        let giving_up = thread::spawn(move || {
            owner.0.revoke();
            owner.1.store(2, Relaxed);
        });
        let value = lent.1.load(Relaxed);
        assert!(!lent.0.held(7) || value == 1);
        giving_up.join().unwrap();
    });
}

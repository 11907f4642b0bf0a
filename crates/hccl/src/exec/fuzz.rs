//! What an engine makes of control messages and announcements that no peer would write.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use hcomm::bootstrap::{Handle, Terms};
use hcomm::{Endpoint, Key};

use super::state::State;
use super::waits::Thread;
use crate::base::{Config, Timeout};
use crate::call::Position;
use crate::health::{Wait, WaitEdge};

/// Rank 0's engine, and rank 1's endpoint.
fn pair() -> (State, Endpoint) {
    let handle = Handle::start_root(Duration::MAX, None, "").unwrap();
    let join = |rank| {
        let terms = Terms { rank, ranks: 2, timeout: Duration::MAX, ..Terms::default() };
        Endpoint::join(&handle, &terms).unwrap()
    };
    thread::scope(|scope| {
        let peer = scope.spawn(|| join(1));
        (State::new(join(0), Position { rank: 0, ranks: 2 }, Arc::default()), peer.join().unwrap())
    })
}

/// Each kind of a message, with the same small number in all its fields.
fn samples() -> Vec<Vec<u8>> {
    let sample = |kind, number| [vec![kind], vec![number; 24]].concat();
    let plain = (0..12).flat_map(|kind| [0, 1, 2].map(|number| sample(kind, number)));
    // An answer to wait 1, whose chain has one link.
    let answer = vec![3, 0, 1, 1, 5, 1, 2, 1, b'c', 0, 0, 0, 1, b'h', 0, 0];
    plain.chain([answer]).collect()
}

/// A message counts as accepted if it fails the communicator, or changes who is blamed.
#[test]
fn a_control_message_leads_to_errors_that_name_real_ranks() {
    let ((mut state, _peer), settings) = (pair(), Config::new().settle().unwrap());
    let node = state.node;
    let link =
        WaitEdge { waiter: node, number: 1, call: "Recv #0".into(), communicator: None, peer: 1 };
    let unanswered = Wait::new(link.clone(), "host").blame();
    test_fuzz::fuzz(10_000, &samples(), |bytes| {
        let group = state.open(1, 0, vec![0, 1], settings.clone()).unwrap();
        let (call, times) = ((Key::default(), Thread::current()), Default::default());
        state.waits.note((link.clone(), "host"), call, times, &mut state.outbox);
        state.read_control(1, bytes);
        let blame = Some(state.waits.get(1).unwrap().blame()).filter(|blame| *blame != unanswered);
        state.waits.end(1);
        let limit = Timeout { length: Duration::ZERO, name: "the timeout" };
        let timeout = blame.map(|blame| state.timeout_error(group, blame, limit));
        assert!(timeout.iter().flat_map(|error| error.ranks()).all(|&rank| rank < 2));
        let failure = state.health(group).err();
        assert!(failure.iter().flat_map(|error| error.ranks()).all(|&rank| rank < 2));
        state.remove(group);
        if failure.is_some() {
            (state, _) = pair();
        }
        timeout.is_some() || failure.is_some()
    });
}

#[test]
fn any_announcement_fails_its_communicator_and_names_real_ranks() {
    let ((mut state, _peer), settings) = (pair(), Config::new().settle().unwrap());
    let mut context = 0;
    test_fuzz::fuzz(5000, &samples(), |bytes| {
        context += 1;
        state.endpoint.announce(context, bytes.to_vec());
        let group = state.open(context, 0, vec![0, 1], settings.clone()).unwrap();
        let error = state.health(group).unwrap_err();
        assert!(error.ranks().iter().all(|&rank| rank < 2));
        state.remove(group);
        !error.to_string().contains("another rank failed")
    });
}

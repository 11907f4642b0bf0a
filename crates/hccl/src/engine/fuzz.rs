//! What an engine makes of letters and announcements that no peer would write.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use hcomm::Endpoint;
use hcomm::rendezvous::{Invitation, Terms};

use super::state::State;
use crate::Config;

/// Rank 0's engine, and rank 1's endpoint.
fn pair() -> (State, Endpoint) {
    let invitation = Invitation::host(Duration::MAX, None).unwrap();
    let join = |rank| {
        let terms = Terms { rank, ranks: 2, timeout: Duration::MAX, ..Terms::default() };
        Endpoint::join(&invitation, &terms).unwrap()
    };
    thread::scope(|scope| {
        let peer = scope.spawn(|| join(1));
        (State::new(join(0), 0, 2, Arc::default()), peer.join().unwrap())
    })
}

/// Each kind of a message, with the same small number in all its fields.
fn samples() -> Vec<Vec<u8>> {
    let sample = |kind, number| [vec![kind], vec![number; 24]].concat();
    (0..12).flat_map(|kind| [0, 1, 2].map(|number| sample(kind, number))).collect()
}

/// A letter counts as accepted if it fails the communicator, or changes who is blamed.
#[test]
fn a_letter_leads_to_errors_that_name_real_ranks() {
    let ((mut state, _peer), settings) = (pair(), Config::new().settle().unwrap());
    let (long_ago, mut last) = (Instant::now() - Duration::from_secs(10), None);
    test_fuzz::fuzz(10_000, &samples(), |bytes| {
        let group = state.open(1, 0, vec![0, 1], settings.clone()).unwrap();
        state.read_letter(1, bytes);
        let blame = state.inquiries.blame("Recv #0".into(), 1, long_ago);
        let timeout = blame.into_timeout(state.group(group), Duration::ZERO);
        assert!(timeout.ranks().iter().all(|&rank| rank < 2));
        let failure = state.health(group).err();
        assert!(failure.iter().flat_map(|error| error.ranks()).all(|&rank| rank < 2));
        state.remove(group);
        if failure.is_some() {
            (state, _) = pair();
        }
        last.replace(timeout.clone()) != Some(timeout) || failure.is_some()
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

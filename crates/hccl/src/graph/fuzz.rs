//! What ordering makes of outlines that no peer would write.

use super::order::order;
use super::outline::{Entry, Outline, Route, Summary};
use crate::exec::Membership;

fn sample(rank: usize) -> Outline {
    let transfer = [Route::To(1), Route::From(0)][rank];
    let call = |route| {
        Some(Summary { member: 0, route, lane: 0, fingerprint: [4, 0], small: Some(4), balance: 0 })
    };
    let entries = [
        (vec![], call(Route::Everyone)),
        (vec![], call(Route::Everyone)),
        (vec![0], None),
        (vec![1, 2], call(transfer)),
    ];
    Outline {
        members: vec![Membership { communicator: (1, 0), label: None, rank, ranks: 2 }],
        entries: entries.map(|(after, call)| Entry { after, call, is_script: false }).into(),
    }
}

#[test]
fn a_peers_outline_leads_to_an_error_or_to_each_own_node_once_in_a_valid_order() {
    let (own, theirs) = (sample(0), postcard::to_stdvec(&sample(1)).unwrap());
    test_fuzz::fuzz(5000, &[theirs], |bytes| {
        let Some(theirs) = postcard::from_bytes(bytes).ok().filter(Outline::is_sound) else {
            return false;
        };
        let Ok(order) = order(&[own.clone(), theirs], 0) else { return false };
        let step_of = |node| order.steps.iter().position(|step| step.contains(&node)).unwrap();
        assert_eq!(order.steps.concat().len(), own.entries.len());
        for (node, entry) in own.entries.iter().enumerate() {
            assert!(entry.after.iter().all(|&earlier| step_of(earlier) < step_of(node)));
        }
        true
    });
}

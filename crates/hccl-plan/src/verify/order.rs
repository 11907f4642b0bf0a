//! Finds an order in which events can happen, or the cycle of waits that rules one out.

use super::Fault;
use super::unroll::{Event, EventId};

#[derive(Clone, Copy, PartialEq)]
enum State {
    Unseen,
    Waiting,
    Done,
}

/// A depth-first search. It keeps its own stack, as a chain of waits can span every event.
pub(super) fn order(events: &[Event]) -> Result<Vec<EventId>, Fault> {
    let mut states = vec![State::Unseen; events.len()];
    let mut order = Vec::with_capacity(events.len());
    let mut chain = Vec::new();
    for start in 0..events.len() {
        if states[start] == State::Unseen {
            chain.push((start, events[start].waits_for.iter()));
        }
        while let Some((id, awaited)) = chain.last_mut() {
            states[*id] = State::Waiting;
            match awaited.find(|&&next| states[next] != State::Done) {
                Some(&next) if states[next] == State::Waiting => {
                    let cycle = chain.iter().map(|(id, _)| *id).skip_while(|&id| id != next);
                    return Err(deadlock(events, &cycle.collect::<Vec<_>>()));
                }
                Some(&next) => chain.push((next, events[next].waits_for.iter())),
                None => {
                    states[*id] = State::Done;
                    order.push(*id);
                    chain.pop();
                }
            }
        }
    }
    Ok(order)
}

/// Names the rounds in which ranks are stuck: those where the cycle leaves one rank for another.
fn deadlock(events: &[Event], cycle: &[EventId]) -> Fault {
    let sites = cycle.iter().map(|&id| events[id].at);
    let waits = sites.clone().zip(sites.cycle().skip(1));
    let stuck = waits.filter(|(at, next)| at.rank != next.rank).map(|(at, _)| at);
    Fault::Deadlock { cycle: stuck.collect() }
}

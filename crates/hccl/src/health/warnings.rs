//! Choosing the one rank that warns of a stall, however many it holds up.
//!
//! A waiter claims the stall from each of a few judges in turn, and each judge grants it to the
//! first that asks. The routes merge like a tree's branches, so no judge hears from many.

use std::time::Duration;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::{Node, Outbox, SILENCE};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    Claim { wait: u64, origin: Node },
    Ruling { wait: u64, is_granted: bool },
    Release { wait: u64 },
}

#[derive(Default)]
pub(crate) struct Warnings {
    /// As a judge: the endpoint and the wait that each stall is granted to.
    holders: FxHashMap<Node, (usize, u64)>,
    /// By this rank's waits.
    claims: FxHashMap<u64, Claim>,
}

struct Claim {
    origin: Node,
    judges: Vec<usize>,
    passed: usize,
    /// When, within the wait, the next judge was first asked.
    asked: Option<Duration>,
    is_refused: bool,
}

/// Descending, and all ending alike, so that whoever is refused has lost to one that is ahead.
/// With two at the end, one is left if the other is the culprit.
fn route(endpoint: usize, endpoints: usize) -> impl Iterator<Item = usize> {
    let ancestors = std::iter::successors(Some(endpoint), |&child| Some(child.checked_sub(1)? / 8));
    ancestors.filter(|&judge| judge > 1).chain((0..endpoints.min(2)).rev())
}

impl Warnings {
    /// Starts a claim, unless the wait has one. `is_absent` tells whom not to ask.
    pub fn claim(
        &mut self,
        wait: u64,
        origin: Node,
        (endpoint, endpoints): (usize, usize),
        is_absent: impl Fn(usize) -> bool,
    ) {
        self.claims.entry(wait).or_insert_with(|| {
            let judges = route(endpoint, endpoints).filter(|&judge| !is_absent(judge)).collect();
            Claim { origin, judges, passed: 0, asked: None, is_refused: false }
        });
    }

    /// Whether the wait is the one to warn, once that is decided.
    pub fn pursue(&mut self, wait: u64, waited: Duration, out: &mut Outbox) -> Option<bool> {
        let claim = self.claims.get_mut(&wait)?;
        if claim.is_refused {
            return Some(false);
        }
        // Better two warnings than none.
        if claim.asked.take_if(|asked| waited.saturating_sub(*asked) >= SILENCE).is_some() {
            claim.passed += 1;
        }
        let Some(&judge) = claim.judges.get(claim.passed) else { return Some(true) };
        if claim.asked.is_none() {
            claim.asked = Some(waited);
            out.push(addressed(judge, Message::Claim { wait, origin: claim.origin }));
        }
        None
    }

    /// Lets a later stall with the same origin have its own warning.
    pub fn release(&mut self, wait: u64, out: &mut Outbox) {
        if let Some(Claim { judges, passed, .. }) = self.claims.remove(&wait) {
            let asked = judges.into_iter().take(passed + 1);
            out.extend(asked.map(|judge| addressed(judge, Message::Release { wait })));
        }
    }

    /// Releases what an endpoint held when it went.
    pub fn forget(&mut self, endpoint: usize) {
        self.holders.retain(|_, holder| holder.0 != endpoint);
    }

    pub fn hear(&mut self, from: usize, message: Message, out: &mut Outbox) {
        match message {
            Message::Claim { wait, origin } => {
                let is_granted =
                    *self.holders.entry(origin).or_insert((from, wait)) == (from, wait);
                out.push(addressed(from, Message::Ruling { wait, is_granted }));
            }
            Message::Ruling { wait, is_granted } => {
                let is_awaited = |claim: &&mut Claim| claim.judges.get(claim.passed) == Some(&from);
                match self.claims.get_mut(&wait).filter(is_awaited) {
                    Some(claim) if is_granted => {
                        (claim.passed, claim.asked) = (claim.passed + 1, None)
                    }
                    Some(claim) => claim.is_refused = true,
                    None => {}
                }
            }
            Message::Release { wait } => self.holders.retain(|_, holder| *holder != (from, wait)),
        }
    }
}

fn addressed(to: usize, message: Message) -> (usize, super::Message) {
    (to, super::Message::Warning(message))
}

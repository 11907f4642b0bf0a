//! The streams of one rank's calls. Nothing here takes longer for there being many.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Bound::{Excluded, Unbounded};

use hccl::Stream;
use hccl::internal::{Pending, StreamExt};

/// With more than this, the idle ones go.
const KEPT_TRACKS: usize = 16;

/// How many other tracks are tidied along with one. A call adds at most one, so they keep up.
const TIDIED_IN_TURN: usize = 2;

/// The calls of one route run in order. No route holds up another.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Route {
    #[default]
    Collectives,
    /// The collectives of another lane.
    Lane(u64),
    Send {
        to: usize,
        tag: u64,
    },
    Recv {
        from: Option<usize>,
        tag: u64,
    },
}

/// A call, and the arrays that it keeps alive.
pub type Call = (Pending, Box<dyn Send>);

#[derive(Default)]
pub struct Tracks {
    by_route: BTreeMap<Route, Track>,
    /// The routes with calls that have not been left to the background.
    unstarted: BTreeSet<Route>,
    last_tidied: Route,
}

#[derive(Default)]
struct Track {
    /// Before the arrays, because dropping it waits for their calls.
    stream: Stream,
    calls: VecDeque<Call>,
}

impl Tracks {
    pub fn stream(&mut self, route: Route) -> &Stream {
        &self.by_route.entry(route).or_default().stream
    }

    /// Keeps a call that has been queued on the [`stream`](Self::stream) of `route`.
    pub fn keep(&mut self, route: Route, call: Call) {
        self.by_route.entry(route).or_default().calls.push_back(call);
        self.unstarted.insert(route);
    }

    /// Has the calls of `route` go on in the background.
    pub fn start(&mut self, route: Route) {
        if self.unstarted.remove(&route) {
            self.by_route[&route].stream.start();
        }
    }

    /// As [`start`](Self::start), for every route but the `exception`.
    pub fn start_all(&mut self, exception: Option<Route>) {
        while let Some(&route) = self.unstarted.iter().find(|&&route| Some(route) != exception) {
            self.start(route);
        }
    }

    /// Takes out the finished calls of `route`, and those of a few other routes in turn.
    pub fn take_finished(&mut self, route: Route) -> Vec<Call> {
        let mut finished = Vec::new();
        self.tidy(route, &mut finished);
        for _ in 0..TIDIED_IN_TURN.min(self.by_route.len().saturating_sub(1)) {
            let later = self.by_route.range((Excluded(self.last_tidied), Unbounded)).next();
            let Some((&next, _)) = later.or(self.by_route.first_key_value()) else { break };
            self.last_tidied = next;
            self.tidy(next, &mut finished);
        }
        finished
    }

    fn tidy(&mut self, route: Route, finished: &mut Vec<Call>) {
        let Some(Track { calls, .. }) = self.by_route.get_mut(&route) else { return };
        let over = calls.iter().take_while(|(call, _)| call.is_finished()).count();
        finished.extend(calls.drain(..over));
        if calls.is_empty() {
            self.unstarted.remove(&route);
            if self.by_route.len() > KEPT_TRACKS {
                self.by_route.remove(&route);
            }
        }
    }

    /// The last call of each route that has any, beginning with the collectives.
    pub fn last_calls(&self) -> Vec<(Route, Pending)> {
        let last = |(&route, track): (_, &Track)| Some((route, track.calls.back()?.0.clone()));
        self.by_route.iter().filter_map(last).collect()
    }
}

//! Chains of waits, and the rank at their end.

use std::fmt::Write;
use std::mem::{Discriminant, discriminant};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A chain whose description is longer loses its middle, so that it fits a control message.
const LONGEST_DESCRIPTION: usize = 12 << 10;
const WORDS_AROUND_A_CALL: usize = 48;

/// An endpoint of any job. One rank has several if it has joined more than once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Node {
    pub job: u64,
    pub endpoint: usize,
}

/// One call that is waiting for one peer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct WaitEdge {
    pub waiter: Node,
    /// Tells apart the waiter's waits.
    pub number: u64,
    pub call: String,
    pub communicator: Option<String>,
    pub peer: usize,
}

impl WaitEdge {
    /// With its communicator.
    pub fn full_call(&self) -> String {
        match &self.communicator {
            Some(name) => format!("{} of {name}", self.call),
            None => self.call.clone(),
        }
    }

    fn awaited(&self) -> Node {
        Node { endpoint: self.peer, ..self.waiter }
    }

    fn is(&self, wait: (Node, u64)) -> bool {
        (self.waiter, self.number) == wait
    }
}

/// Why a rank is not getting on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Blame {
    /// Each waits for the next, and the last for the culprit.
    chain: Vec<WaitEdge>,
    /// The index of the link before which some are left out.
    gap: Option<usize>,
    /// The culprit's, followed by its process.
    host: String,
    pub cause: Cause,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Cause {
    /// It answers, and waits for nobody.
    Late {
        last_call: Option<String>,
    },
    /// It answers, but has no such communicator.
    Absent,
    Silent {
        lasting: Duration,
        last_call: Option<String>,
    },
    /// It is held up by this wait, which is earlier in the chain.
    Cycle(Node, u64),
}

impl Blame {
    pub fn new(host: &str, cause: Cause) -> Self {
        Self { chain: Vec::new(), gap: None, host: host.to_owned(), cause }
    }

    /// The blame for a call that waits for the start of this chain.
    pub fn passed_on_by(mut self, link: WaitEdge) -> Self {
        if let Some(again) = self.position((link.waiter, link.number)) {
            self.chain.truncate(again);
            self.cause = Cause::Cycle(link.waiter, link.number);
        }
        self.gap = self.gap.filter(|&gap| gap <= self.chain.len()).map(|gap| gap + 1);
        self.chain.insert(0, link);
        let bytes = |link: &WaitEdge| {
            WORDS_AROUND_A_CALL
                + link.call.len()
                + link.communicator.as_ref().map_or(0, String::len)
        };
        let mut length: usize = self.chain.iter().map(bytes).sum();
        while length > LONGEST_DESCRIPTION && self.chain.len() > 2 {
            let dropped = self.gap.map_or(self.chain.len() / 2, |gap| gap - 1);
            let dropped = dropped.clamp(1, self.chain.len() - 2);
            length -= bytes(&self.chain.remove(dropped));
            self.gap = Some(dropped);
        }
        self
    }

    /// False while the end of the chain may simply not have had the time to answer.
    pub fn is_certain(&self, silence: Duration) -> bool {
        !matches!(self.cause, Cause::Silent { lasting, .. } if lasting < silence)
    }

    /// What all the ranks that are held up by one thing agree on: the culprit, or the least
    /// member of the cycle.
    pub fn origin(&self) -> Option<Node> {
        match self.start_of_cycle() {
            Some(start) => self.chain[start..].iter().map(|link| link.waiter).min(),
            None => self.chain.last().map(WaitEdge::awaited),
        }
    }

    /// Changes whenever the chain has a new end.
    pub(super) fn end(&self) -> (Discriminant<Cause>, Option<Node>) {
        (discriminant(&self.cause), self.chain.last().map(WaitEdge::awaited))
    }

    pub(super) fn length(&self) -> usize {
        self.chain.len()
    }

    /// The endpoints of `job` that are at fault.
    pub fn culprits(&self, job: u64) -> Vec<usize> {
        let end = self.chain.len();
        let nodes =
            (self.start_of_cycle().unwrap_or(end)..=end).filter_map(|at| self.rank(at, job));
        nodes.filter(|node| node.job == job).map(|node| node.endpoint).collect()
    }

    /// A sentence for a rank of `job`, whose endpoints are called as `name` says.
    pub fn describe(&self, job: u64, name: impl Fn(usize) -> String) -> String {
        let name = |at| match self.rank(at, job) {
            Some(node) if node.job == job => name(node.endpoint),
            Some(node) => format!("rank {} of another communicator", node.endpoint),
            None => "a rank".to_owned(),
        };
        let mut text = name(0);
        for (index, link) in self.chain.iter().enumerate() {
            let which = if index == 0 { "" } else { ", which" };
            let foreign = (link.waiter.job != job).then_some("another communicator");
            let of = link.communicator.as_deref().or(foreign).map(|name| format!(" of {name}"));
            let through = if self.gap == Some(index + 1) { ", through further ranks," } else { "" };
            let (call, of, next) = (&link.call, of.unwrap_or_default(), name(index + 1));
            let _ = write!(text, "{which} waits in {call}{of}{through} for {next}");
        }
        let host = &self.host;
        text + &match &self.cause {
            Cause::Late { last_call } => format!(
                ", which is alive but late (host {host}; its last call was {}); \
                 see what holds it up",
                last_call.as_deref().unwrap_or("none")
            ),
            Cause::Absent => format!(
                ", which is alive but has not made this communicator (host {host}); \
                 check that all its members list the same ranks in the same order"
            ),
            Cause::Silent { last_call, .. } => format!(
                ", which is unresponsive (host {host}; its last known call was {}); \
                 check whether it is stopped or cut off",
                last_call.as_deref().unwrap_or("none")
            ),
            Cause::Cycle(..) => "; reorder the calls to break this cycle".to_owned(),
        }
    }

    /// As [`describe`](Self::describe), after the time that the first call has `waited`.
    pub fn describe_stall(
        &self,
        job: u64,
        name: impl Fn(usize) -> String,
        waited: Duration,
    ) -> String {
        format!("nothing has moved for {waited:.1?}: {}", self.describe(job, name))
    }

    /// The last call of the rank at the start of this chain, as far as it shows.
    pub(super) fn first_call(&self) -> Option<String> {
        match (self.chain.first(), &self.cause) {
            (Some(link), _) => Some(link.call.clone()),
            (None, Cause::Late { last_call }) => last_call.clone(),
            _ => None,
        }
    }

    fn position(&self, wait: (Node, u64)) -> Option<usize> {
        self.chain.iter().position(|link| link.is(wait))
    }

    fn start_of_cycle(&self) -> Option<usize> {
        let Cause::Cycle(node, number) = self.cause else { return None };
        self.position((node, number)).or(self.gap).filter(|&start| start < self.chain.len())
    }

    /// The rank at this place in the chain. It may be awaited as an endpoint of one job while it
    /// waits as an endpoint of another, and then the one of `job` is preferred.
    fn rank(&self, at: usize, job: u64) -> Option<Node> {
        let start = match self.cause {
            Cause::Cycle(node, number) => self.position((node, number)),
            _ => None,
        };
        let at = start.filter(|_| at == self.chain.len()).unwrap_or(at);
        let waiter = self.chain.get(at).map(|link| link.waiter);
        let before = at.checked_sub(1).filter(|_| self.gap != Some(at));
        let awaited = before.map(|before| self.chain[before].awaited());
        let closing = self.chain.last().filter(|_| start == Some(at)).map(WaitEdge::awaited);
        [waiter, awaited, closing].into_iter().flatten().min_by_key(|node| node.job != job)
    }
}

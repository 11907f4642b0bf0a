//! What this user's ranks on this machine are doing, as `hccl status` shows it.
//!
//! ```
//! let world = hccl::Communicator::from_env()?;
//! world.barrier()?;
//! let ranks = hccl::internal::status::ranks();
//! let this = ranks.iter().find(|rank| rank.process == std::process::id()).unwrap();
//! assert_eq!((this.call.as_deref(), this.is_in_call), (Some("Barrier #0"), false));
//! # Ok::<(), hccl::Error>(())
//! ```

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use hcomm::status_page::{self, Reading, StatusPage};
use hcomm::sys::machine;
use hcomm::{Envelope, Key};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::base::spawn;
use crate::call::{CallName, Pattern, Signature};
use crate::health::{Node, WaitEdge};

const MOST_WAITS: usize = 32;

/// One rank of a communicator that it joined. Its subsets and shrunk communicators count as part of
/// that one, whose numbers ranks keep here.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Rank {
    /// The same for all ranks of the communicator.
    pub job: u64,
    /// The communicator's [name](crate::Config::name).
    pub name: Option<String>,
    /// Its number.
    pub rank: usize,
    /// How many ranks the communicator has, on all servers.
    pub size: usize,
    /// The id of its process.
    pub process: u32,
    /// Whether a signal or a debugger has stopped that process.
    pub is_stopped: bool,
    /// The last call that it started, such as "AllReduce #3".
    pub call: Option<String>,
    /// That call's count, type, reduction and root.
    pub arguments: Option<String>,
    /// Whether it has started a call that is not over.
    pub is_in_call: bool,
    /// Its calls that have not moved for 50 ms or more, the oldest first.
    pub waits: Vec<Wait>,
    /// The latest error that failed one of its communicators.
    pub failure: Option<String>,
}

/// A call that is waiting.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Wait {
    /// Such as "Recv #0 from rank 2".
    pub call: String,
    /// The rank that it is waiting for.
    pub peer: usize,
    /// How long it has not moved.
    pub lasting: Duration,
}

/// Every rank of this user that `/proc` shows, by job and then by rank. They do not notice.
pub fn ranks() -> Vec<Rank> {
    ranks_found_within(Duration::MAX)
}

fn ranks_found_within(limit: Duration) -> Vec<Rank> {
    let parse = |text: &[u8]| serde_json::from_slice::<Text>(text).ok();
    let readings = status_page::read_all(limit, |text| parse(text).is_some()).into_iter();
    let mut ranks: Vec<_> =
        readings.filter_map(|reading| Some(parse(&reading.text)?.with(&reading))).collect();
    ranks.sort_by_key(|rank| (rank.job, rank.rank, rank.process));
    // Between a fork and its exec, a child has its parent's page.
    ranks.dedup_by_key(|rank| (rank.job, rank.rank));
    ranks
}

/// Searches for the last calls of ranks that do not answer. Each reads `/proc`, which may take long,
/// so it has a thread of its own.
#[derive(Default)]
pub(super) struct Lookups(FxHashMap<Node, (Instant, Arc<Answer>)>);

type Answer = OnceLock<Option<String>>;

impl Lookups {
    const LIMIT: Duration = Duration::from_millis(500);

    /// `None` while the search goes on. Its answer serves all who ask within a moment.
    pub fn last_call(&mut self, node: Node) -> Option<Option<String>> {
        self.0.retain(|_, (began, _)| began.elapsed() < 4 * Self::LIMIT);
        let (began, call) = self.0.entry(node).or_insert_with(|| {
            let call = Arc::<OnceLock<_>>::default();
            let (found, is_it) =
                (call.clone(), move |it: &Rank| (it.job, it.rank) == (node.job, node.endpoint));
            let find = move || ranks_found_within(Self::LIMIT).into_iter().find(is_it)?.call;
            // Without a thread, the time runs out.
            let _ = spawn("hccl-status", move || found.set(find()));
            (Instant::now(), call)
        });
        call.get().cloned().or_else(|| (began.elapsed() >= 2 * Self::LIMIT).then_some(None))
    }
}

/// What changes seldom.
#[derive(Serialize, Deserialize)]
struct Text {
    node: Node,
    size: usize,
    name: Option<String>,
    /// Each one's call, peer and start.
    waits: Vec<(String, usize, Duration)>,
    failure: Option<String>,
}

impl Text {
    fn with(self, reading: &Reading) -> Rank {
        let [running, started, context, lane, sequence, count, kinds, pattern] = reading.words;
        let key = Key { context, lane, sequence: sequence as u32, step: 0 };
        let pattern = Pattern::from_code(pattern);
        let last = (started > 0).then_some(Envelope { key, fingerprint: [count, kinds] });
        let of = if context == 0 { "" } else { " of a subset" };
        let wait = |(call, peer, since)| Wait {
            call,
            peer,
            lasting: machine::now().saturating_sub(since),
        };
        Rank {
            job: self.node.job,
            name: self.name,
            rank: self.node.endpoint,
            size: self.size,
            process: reading.process,
            is_stopped: reading.is_stopped,
            call: last.map(|call| format!("{}{of}", CallName(&call, pattern))),
            arguments: (last.and_then(|call| Signature::from_fingerprint(call.fingerprint)))
                .map(|signature| signature.to_string()),
            is_in_call: running > 0,
            waits: self.waits.into_iter().map(wait).collect(),
            failure: self.failure,
        }
    }
}

/// The writing side. A rank that is out of descriptors goes without.
pub(crate) struct Page {
    shared: Option<StatusPage>,
    text: Text,
}

impl Page {
    pub fn new(node: Node, size: usize) -> Self {
        let text = Text { node, size, name: None, waits: Vec::new(), failure: None };
        Self { shared: StatusPage::new().ok(), text }
    }

    #[inline(always)]
    pub fn start_call(&self, call: &Envelope, pattern: Option<Pattern>) {
        let Some(shared) = &self.shared else { return };
        let (Key { context, lane, sequence, .. }, [count, kinds]) = (call.key, call.fingerprint);
        let pattern = pattern.map_or(0, Pattern::code);
        let words = shared.words();
        let running = words[0].load(Relaxed) + 1;
        let values = [running, 1, context, lane, sequence.into(), count, kinds, pattern];
        for (word, value) in words.iter().zip(values) {
            word.store(value, Relaxed);
        }
    }

    #[inline(always)]
    pub fn end_call(&self) {
        if let Some([running, ..]) = self.shared.as_ref().map(StatusPage::words) {
            running.store(running.load(Relaxed).saturating_sub(1), Relaxed);
        }
    }

    pub fn set_name(&mut self, name: Option<&str>) {
        self.text.name = name.map(|name| name.chars().take(256).collect());
        self.write();
    }

    pub fn set_waits<'a>(&mut self, waits: impl Iterator<Item = (&'a WaitEdge, Duration)>) {
        let describe = |(link, since): (&WaitEdge, _)| match &link.communicator {
            Some(name) => (format!("{} of {name}", link.call), link.peer, since),
            None => (link.call.clone(), link.peer, since),
        };
        self.text.waits = waits.take(MOST_WAITS).map(describe).collect();
        self.write();
    }

    pub fn set_failure(&mut self, failure: String) {
        self.text.failure = Some(failure);
        self.write();
    }

    fn write(&self) {
        if let (Some(shared), Ok(text)) = (&self.shared, serde_json::to_string(&self.text)) {
            shared.set_text(&text);
        }
    }
}

#[test]
fn the_page_is_as_recorded() {
    let mut page = Page::new(Node { job: 1, endpoint: 2 }, 3);
    let key = Key { context: 4, lane: 5, sequence: 6, step: 0 };
    page.start_call(&Envelope { key, fingerprint: [7, 8] }, Some(Pattern::Send { to: 9 }));
    page.text.waits.push(("call".into(), 10, Duration::new(11, 12)));
    let words = page.shared.as_ref().unwrap().words().iter();
    let words = words.flat_map(|word| word.load(Relaxed).to_le_bytes()).collect();
    let text = serde_json::to_vec(&page.text).unwrap();
    test_golden::bytes("status-page", [("words", words), ("text", text)]);
}

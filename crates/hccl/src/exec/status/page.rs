//! A rank's status page: its writing, and its reading by others on the machine.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use hcomm::status_page::{self, Reading, StatusPage};
use hcomm::sys::machine;
use hcomm::{Contact, Envelope, Key};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::{MOST_WAITS, Rank, Wait};
use crate::base::spawn;
use crate::call::{CallName, Pattern, Signature};
use crate::health::report::Activity;
use crate::health::{Node, WaitEdge};

/// How much of a failure's message a rank reports, in characters.
const LONGEST_FAILURE: usize = 2048;

/// Every rank of this user that `/proc` shows, by job and then by rank. They do not notice.
pub fn ranks() -> Vec<Rank> {
    found_within(Duration::MAX).into_iter().map(|(rank, _)| rank).collect()
}

pub(super) fn found_within(limit: Duration) -> Vec<(Rank, Option<Contact>)> {
    let parse = |text: &[u8]| serde_json::from_slice::<Text>(text).ok();
    let readings = status_page::read_all(limit, |text| parse(text).is_some()).into_iter();
    let mut ranks: Vec<_> =
        readings.filter_map(|reading| Some(parse(&reading.text)?.with(&reading))).collect();
    ranks.sort_by_key(|(rank, _)| (rank.job, rank.rank, rank.process));
    // Between a fork and its exec, a child has its parent's page.
    ranks.dedup_by_key(|(rank, _)| (rank.job, rank.rank));
    ranks
}

/// Searches for the last calls of ranks that do not answer. Each reads `/proc`, which may take long,
/// so it has a thread of its own.
#[derive(Default)]
pub(crate) struct Lookups(FxHashMap<Node, (Instant, Arc<Answer>)>);

type Answer = OnceLock<Option<String>>;

impl Lookups {
    const LIMIT: Duration = Duration::from_millis(500);

    /// `None` while the search goes on. Its answer serves all who ask within a moment.
    pub fn last_call(&mut self, node: Node) -> Option<Option<String>> {
        self.0.retain(|_, (began, _)| began.elapsed() < 4 * Self::LIMIT);
        let (began, call) = self.0.entry(node).or_insert_with(|| {
            let call = Arc::<OnceLock<_>>::default();
            let found = call.clone();
            let is_it = move |(it, _): &(Rank, _)| (it.job, it.rank) == (node.job, node.endpoint);
            let find = move || found_within(Self::LIMIT).into_iter().find(is_it)?.0.call;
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
    contact: Option<Contact>,
}

impl Text {
    fn with(self, reading: &Reading) -> (Rank, Option<Contact>) {
        let Activity { call, arguments, is_in_call, .. } = activity(reading.words, |_| None);
        let wait = |(call, peer, since)| {
            let lasting = machine::now().saturating_sub(since);
            Wait { call, peer, lasting, ..Wait::default() }
        };
        let rank = Rank {
            job: self.node.job,
            name: self.name,
            rank: self.node.endpoint,
            global_rank: self.node.endpoint,
            size: self.size,
            host: machine::host_name().to_string(),
            is_known: true,
            process: reading.process,
            is_stopped: reading.is_stopped,
            call,
            arguments,
            is_in_call,
            waits: self.waits.into_iter().map(wait).collect(),
            failure: self.failure,
            ..Rank::default()
        };
        (rank, self.contact)
    }
}

/// What a page's words tell. `label` says what a subset is called, given its context.
fn activity(words: [u64; 8], label: impl FnOnce(u64) -> Option<String>) -> Activity {
    let [running, started, context, lane, sequence, count, kinds, pattern] = words;
    let key = Key { context, lane, sequence: sequence as u32, step: 0 };
    let last = (started > 0).then_some(Envelope { key, fingerprint: [count, kinds] });
    let subset = (context != 0).then(|| label(context).unwrap_or_else(|| "a subset".into()));
    let of = subset.map(|name| format!(" of {name}")).unwrap_or_default();
    Activity {
        call: last.map(|call| format!("{}{of}", CallName(&call, Pattern::from_code(pattern)))),
        arguments: (last.and_then(|call| Signature::from_fingerprint(call.fingerprint)))
            .map(|signature| signature.to_string()),
        is_in_call: running > 0,
        ..Activity::default()
    }
}

/// The writing side. A rank that is out of descriptors goes without.
pub(crate) struct Page {
    shared: Option<StatusPage>,
    text: Text,
}

impl Page {
    pub fn new(node: Node, size: usize, contact: Option<Contact>) -> Self {
        let text = Text { node, size, name: None, waits: Vec::new(), failure: None, contact };
        Self { shared: StatusPage::new().ok(), text }
    }

    /// The `pattern` is its [code](Pattern::code).
    #[inline(always)]
    pub fn start_call(&self, call: &Envelope, pattern: u64) {
        let Some(shared) = &self.shared else { return };
        let (Key { context, lane, sequence, .. }, [count, kinds]) = (call.key, call.fingerprint);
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
        let describe = |(link, since): (&WaitEdge, _)| (link.full_call(), link.peer, since);
        self.text.waits = waits.take(MOST_WAITS).map(describe).collect();
        self.write();
    }

    pub fn set_failure(&mut self, failure: Option<String>) {
        self.text.failure = failure;
        self.write();
    }

    /// Without the waits.
    pub(super) fn activity(&self, label: impl FnOnce(u64) -> Option<String>) -> Activity {
        let words = self.shared.as_ref().map(|it| it.words().each_ref().map(|it| it.load(Relaxed)));
        let failure =
            self.text.failure.as_ref().map(|it| it.chars().take(LONGEST_FAILURE).collect());
        Activity { failure, ..activity(words.unwrap_or_default(), label) }
    }

    fn write(&self) {
        if let (Some(shared), Ok(text)) = (&self.shared, serde_json::to_string(&self.text)) {
            shared.set_text(&text);
        }
    }
}

#[test]
fn the_page_is_as_recorded() {
    let contact = serde_json::json!({
        "credential": {"name": vec![1; 16], "secret": vec![2; 32]},
        "namespace": 3, "local": vec![4; 16], "remote": ["192.0.2.1:5"],
    });
    let contact = Some(serde_json::from_value(contact).unwrap());
    let mut page = Page::new(Node { job: 1, endpoint: 2 }, 3, contact);
    let key = Key { context: 4, lane: 5, sequence: 6, step: 0 };
    page.start_call(&Envelope { key, fingerprint: [7, 8] }, Pattern::Send { to: 9 }.code());
    page.text.waits.push(("call".into(), 10, Duration::new(11, 12)));
    let words = page.shared.as_ref().unwrap().words().iter();
    let words = words.flat_map(|word| word.load(Relaxed).to_le_bytes()).collect();
    let text = serde_json::to_vec(&page.text).unwrap();
    test_golden::bytes("status-page", [("words", words), ("text", text)]);
}

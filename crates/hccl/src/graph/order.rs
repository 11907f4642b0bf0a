//! From all ranks' outlines to one order of steps, or to what is wrong with their graphs.
//!
//! The calls that meet one another become one event, which follows all that any of them follows.
//! Every rank works this out from the same outlines, and so gets the same answer.

use hcomm::wire::hash_of;
use rustc_hash::FxHashMap;

use super::dag::Dag;
use super::outline::{Outline, Route, Summary};
use crate::base::{Error, ErrorKind, Result};
use crate::call::Signature;
use crate::exec::{Identity, Membership};

/// A fused call stays within the cache, and within one chunk.
const MOST_FUSED_BYTES: usize = 256 << 10;

/// How many links of a cycle an error shows.
const SHOWN: usize = 8;

/// One rank's view of the common order.
pub(super) struct Order {
    /// The nodes of each step. Several are fused, unless they are a send to this rank and its
    /// receive.
    pub steps: Vec<Vec<usize>>,
    /// A hash of all the outlines.
    pub digest: u64,
}

/// One rank's node.
#[derive(Clone, Copy)]
struct Part {
    outline: usize,
    entry: usize,
    /// Its place among the calls of its route and lane.
    number: usize,
}

/// A communicator, and for a send or a receive the source and the destination.
type Channel = (Identity, Option<(usize, usize)>);

struct Events<'a> {
    outlines: &'a [Outline],
    parts: Vec<Vec<Part>>,
    /// By outline and entry.
    event_of: Vec<Vec<usize>>,
}

/// The `outlines` are sound, and in the same order on every rank. This rank's is number `own`.
pub(super) fn order(outlines: &[Outline], own: usize) -> Result<Order> {
    let events = Events::gather(outlines);
    let len = events.parts.len();
    events.parts.iter().try_for_each(|parts| events.check(parts))?;
    // Staying near the order of capture keeps what one step writes in the cache for the next.
    let place = |event: usize| events.parts[event][0].entry;
    let dag = Dag::new(len, events.edges());
    let sorted = dag.sort(place).map_err(|cycle| events.deadlock(&cycle))?;

    let host = events.fuse(&dag, &sorted);
    let fused = Dag::new(len, events.edges().map(|(earlier, later)| (host[earlier], host[later])));
    let mut nodes = vec![Vec::new(); len];
    for &event in &sorted {
        let ours = events.parts[event].iter().filter(|part| part.outline == own);
        nodes[host[event]].extend(ours.map(|part| part.entry));
    }
    let sorted = fused.sort(place).map_err(|cycle| events.deadlock(&cycle))?;
    let steps = sorted.into_iter().map(|event| std::mem::take(&mut nodes[event]));
    Ok(Order { steps: steps.filter(|step| !step.is_empty()).collect(), digest: hash_of(outlines) })
}

impl<'a> Events<'a> {
    fn gather(outlines: &'a [Outline]) -> Self {
        let (mut parts, mut event_of) = (Vec::<Vec<Part>>::new(), Vec::new());
        let mut known = FxHashMap::default();
        for (outline, Outline { members, entries }) in outlines.iter().enumerate() {
            let (mut counts, mut events) = (FxHashMap::<_, usize>::default(), Vec::new());
            for (entry, call) in entries.iter().map(|entry| entry.call).enumerate() {
                let (mut event, mut number) = (parts.len(), 0);
                if let Some(Summary { member, route, lane, .. }) = call {
                    let count = counts.entry((member, route, lane)).or_default();
                    number = std::mem::replace(count, *count + 1);
                    let key = (channel(&members[member], route), lane, number);
                    event = *known.entry(key).or_insert(event);
                }
                parts.resize_with(parts.len().max(event + 1), Vec::new);
                parts[event].push(Part { outline, entry, number });
                events.push(event);
            }
            event_of.push(events);
        }
        Self { outlines, parts, event_of }
    }

    fn call(&self, part: Part) -> Option<(&'a Membership, &'a Summary)> {
        let outline = &self.outlines[part.outline];
        let call = outline.entries[part.entry].call.as_ref()?;
        Some((&outline.members[call.member], call))
    }

    fn calls(&self, parts: &[Part]) -> impl Iterator<Item = (&'a Membership, &'a Summary)> {
        parts.iter().filter_map(|&part| self.call(part))
    }

    /// The entries that `part` follows, and their events.
    fn before(&self, part: Part) -> impl Iterator<Item = (usize, usize)> {
        let after = &self.outlines[part.outline].entries[part.entry].after;
        after.iter().map(move |&entry| (entry, self.event_of[part.outline][entry]))
    }

    fn edges(&self) -> impl Iterator<Item = (usize, usize)> {
        self.parts.iter().enumerate().flat_map(move |(later, parts)| {
            let earlier = parts.iter().flat_map(|&part| self.before(part));
            earlier.map(move |(_, earlier)| (earlier, later))
        })
    }

    /// Checks that all who take part in an event are there, with the same arguments.
    fn check(&self, parts: &[Part]) -> Result<()> {
        let Some((member, call)) = self.call(parts[0]) else { return Ok(()) };
        let (first, ours) = (member.rank, call.fingerprint);
        let mismatch = |other: usize, what: String| {
            let (name, advice) = (self.name(parts[0]), "capture the same calls in the same order");
            let message = format!("the ranks' graphs differ: in {name}, {what}; {advice} on both");
            Err(Error::new(ErrorKind::Mismatch, message).blaming([first, other]))
        };
        if let Some((member, call)) = self.calls(parts).find(|(_, call)| call.fingerprint != ours) {
            let [here, there] = [ours, call.fingerprint].map(Signature::from_fingerprint);
            let other = member.rank;
            return match here.zip(there).and_then(|(here, there)| here.difference(&there)) {
                Some((name, here, there)) => mismatch(
                    other,
                    format!("{name} is {here} on rank {first} but {there} on rank {other}"),
                ),
                None => mismatch(other, format!("ranks {first} and {other} give other counts")),
            };
        }
        let is_absent = |rank: &usize| self.calls(parts).all(|(member, _)| member.rank != *rank);
        let absent = match call.route.peer() {
            Some(peer) => (parts.len() < 2).then_some(peer),
            None => (parts.len() < member.ranks).then(|| (0..).find(is_absent)).flatten(),
        };
        absent.map_or(Ok(()), |other| {
            mismatch(other, format!("rank {first} has no counterpart in the graph of rank {other}"))
        })
    }

    /// For each event, the first of those that it travels with.
    ///
    /// An event's level is the most calls on any path to it. So no path joins two calls of one
    /// level, and fusing them closes no cycle. They must also follow the same scripts, or one could
    /// come to wait for a notify that follows it.
    fn fuse(&self, dag: &Dag, sorted: &[usize]) -> Vec<usize> {
        let (mut levels, mut host) = (vec![0; sorted.len()], Vec::from_iter(0..sorted.len()));
        let (mut open, eras) = (FxHashMap::default(), self.eras(dag, sorted));
        for &event in sorted {
            let (level, call) = (levels[event], self.call(self.parts[event][0]));
            for &follower in &dag.followers[event] {
                levels[follower] = levels[follower].max(level + usize::from(call.is_some()));
            }
            if let Some(((member, call), bytes)) = call.zip(self.fusable_bytes(event)) {
                let kind = (channel(member, call.route), Signature::kind(call.fingerprint));
                let (first, filled) = open.entry((level, eras[event], kind)).or_insert((event, 0));
                if *filled + bytes > MOST_FUSED_BYTES {
                    (*first, *filled) = (event, 0);
                }
                (host[event], *filled) = (*first, *filled + bytes);
            }
        }
        host
    }

    /// For each event a number, which only events that follow the same scripts share.
    fn eras(&self, dag: &Dag, sorted: &[usize]) -> Vec<Option<usize>> {
        let (mut eras, mut inherited) = (vec![None; sorted.len()], vec![Vec::new(); sorted.len()]);
        let mut mergers = FxHashMap::default();
        for &event in sorted {
            let mut before: Vec<usize> = std::mem::take(&mut inherited[event]);
            before.sort_unstable();
            before.dedup();
            let Part { outline, entry, .. } = self.parts[event][0];
            eras[event] = match before[..] {
                _ if self.outlines[outline].entries[entry].is_script => Some(event),
                [] => None,
                [only] => Some(only),
                _ => Some(*mergers.entry(before).or_insert(event)),
            };
            dag.followers[event].iter().for_each(|&later| inherited[later].extend(eras[event]));
        }
        eras
    }

    /// Pairs that disagree on their bytes travel alone, so that their call tells who they are.
    fn fusable_bytes(&self, event: usize) -> Option<usize> {
        let (mut most, mut balance) = (0, 0_u64);
        for (member, call) in self.calls(&self.parts[event]) {
            most = most.max(call.small.filter(|_| call.route.peer() != Some(member.rank))?);
            balance = balance.wrapping_add(call.balance);
        }
        (balance == 0).then_some(most as usize)
    }

    fn deadlock(&self, cycle: &[usize]) -> Error {
        let pairs = cycle.iter().zip(cycle.iter().cycle().skip(1));
        let links = pairs.filter_map(|(&earlier, &later)| {
            self.parts[later].iter().find_map(|&waiter| {
                let (entry, _) = self.before(waiter).find(|&(_, event)| event == earlier)?;
                let is_awaited = |it: &&Part| (it.outline, it.entry) == (waiter.outline, entry);
                Some((waiter, *self.parts[earlier].iter().find(is_awaited)?))
            })
        });
        let (mut clauses, mut ranks) = (Vec::new(), Vec::new());
        for (waiter, awaited) in links {
            let member = self.call(waiter).or(self.call(awaited)).map(|(member, _)| member);
            let Some(rank) = member.map(|member| member.rank) else { continue };
            let (waiter, awaited) = (self.name(waiter), self.name(awaited));
            clauses.push(format!("on rank {rank}, {waiter} waits for {awaited}"));
            ranks.push(rank);
        }
        let more = if clauses.len() > SHOWN { "; and so on" } else { "" };
        let message = format!(
            "the ranks' graphs would deadlock: {}{more}; reorder those calls, or give them \
             separate buffers",
            clauses[..clauses.len().min(SHOWN)].join("; ")
        );
        // A rank's number means something in one communicator only.
        let is_clear = self.outlines.iter().all(|outline| outline.members.len() == 1);
        Error::new(ErrorKind::Mismatch, message).blaming(ranks.into_iter().filter(|_| is_clear))
    }

    fn name(&self, part: Part) -> String {
        let Some((member, call)) = self.call(part) else { return "a local step".into() };
        let number = part.number;
        let mut name = match (call.route, Signature::from_fingerprint(call.fingerprint)) {
            (Route::To(peer), _) => format!("Send #{number} to rank {peer}"),
            (Route::From(peer), _) => format!("Recv #{number} from rank {peer}"),
            (Route::Everyone, Some(signature)) => format!("{} #{number}", signature.op),
            (Route::Everyone, None) => format!("call #{number}"),
        };
        name.extend((call.lane != 0).then(|| format!(" on lane {}", call.lane)));
        name.extend(member.label.as_ref().map(|label| format!(" of {label}")));
        name
    }
}

fn channel(member: &Membership, route: Route) -> Channel {
    let ends = match route {
        Route::Everyone => None,
        Route::To(peer) => Some((member.rank, peer)),
        Route::From(peer) => Some((peer, member.rank)),
    };
    (member.communicator, ends)
}

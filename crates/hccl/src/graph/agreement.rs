//! How each rank comes by the outlines of all that its graph depends on, directly or not.
//!
//! Ranks pass on what they have newly learnt, round by round, over each of their links: all the
//! ranks of a communicator in which the graph has collectives, or else a peer that it sends to or
//! receives from. A round begins by swapping headers. Once all on a link say there that they lack
//! nothing, it is closed.

use hccl_plan::Collective;
use hcomm::Envelope;
use rustc_hash::{FxHashMap, FxHashSet};

use super::in_flight::{InFlight, MemberRef};
use super::outline::{Outline, Route};
use crate::DataType;
use crate::base::{Effort, Error, ErrorKind, Memory, Progress, Result};
use crate::call::{Arguments, Blocks, Buffers, Form, Op, Pattern, Position, Request};
use crate::exec::{Identity, in_graph};

/// In a header, whose other bits are the length of the news.
const LACKS_NOTHING: u64 = 1 << 63;

/// A member, and the peer unless the link is to all its ranks.
pub(super) type Ends = (usize, Option<usize>);

pub(super) struct Agreement {
    links: Vec<Exchange>,
    knowledge: Knowledge,
    phase: Phase,
}

#[derive(Clone, Copy)]
enum Phase {
    Start,
    Headers,
    News,
}

struct Exchange {
    member: usize,
    position: Position,
    communicator: Identity,
    peer: Option<usize>,
    /// What the replay has reserved for it, and how many swaps it has made.
    reserved: Envelope,
    swaps: u64,
    /// Everyone's, or this rank's and then its peer's.
    headers: Vec<u64>,
    /// What this rank tells, and what it hears.
    told: Vec<u8>,
    heard: Vec<u8>,
}

#[derive(Default)]
struct Knowledge {
    /// This rank's first.
    outlines: Vec<Outline>,
    /// How many of them have been passed on.
    passed_on: usize,
    /// The ranks that they are from.
    ranks: FxHashMap<Identity, FxHashSet<usize>>,
}

/// The links of the graph with this outline.
pub(super) fn links(outline: &Outline) -> Vec<Ends> {
    let mut links: Vec<_> = outline.calls().map(|call| (call.member, call.route.peer())).collect();
    links.sort_unstable();
    links.dedup_by(|later, earlier| later == earlier || *earlier == (later.0, None));
    links.retain(|&(member, peer)| peer != Some(outline.members[member].rank));
    links
}

impl Agreement {
    pub fn new(
        own: Outline,
        members: &[MemberRef],
        links: impl Iterator<Item = (Ends, Envelope)>,
    ) -> Self {
        let link = |((member, peer), reserved): (Ends, _)| Exchange {
            member,
            position: members[member].position(),
            communicator: members[member].membership.communicator,
            peer,
            reserved,
            swaps: 0,
            headers: Vec::new(),
            told: Vec::new(),
            heard: Vec::new(),
        };
        let mut knowledge = Knowledge::default();
        knowledge.add(own);
        Self { links: links.map(link).collect(), knowledge, phase: Phase::Start }
    }

    /// Ends with all the outlines in a common order, and the index of this rank's. After an error,
    /// what is in flight must be cleared before this is dropped.
    pub fn poll(
        &mut self,
        in_flight: &mut InFlight,
        effort: Effort,
    ) -> Result<Progress<(Vec<Outline>, usize)>> {
        if !in_flight.tasks.is_empty() {
            let mut outcome = Ok(());
            let progress =
                in_flight.sweep(effort, |_, result| outcome = outcome.clone().and(result));
            return outcome.map(|()| progress);
        }
        match self.phase {
            Phase::Headers => {
                let is_served = |header: &u64| header & LACKS_NOTHING != 0;
                self.links.retain(|link| !link.headers.iter().all(is_served));
                self.links.iter_mut().try_for_each(|link| link.swap_news(in_flight))?;
                self.phase = Phase::News;
            }
            Phase::Start | Phase::News => {
                for link in &self.links {
                    link.news().try_for_each(|news| self.knowledge.read(news))?;
                }
                if self.links.is_empty() {
                    return Ok(Progress::Done(std::mem::take(&mut self.knowledge).sorted()));
                }
                let lacks_nothing = self.knowledge.is_complete();
                for link in &mut self.links {
                    link.told = self.knowledge.news_for(link);
                    link.swap_headers(lacks_nothing, in_flight)?;
                }
                (self.knowledge.passed_on, self.phase) =
                    (self.knowledge.outlines.len(), Phase::Headers);
            }
        }
        Ok(Progress::Moved)
    }
}

impl Exchange {
    fn swap_headers(&mut self, lacks_nothing: bool, in_flight: &mut InFlight) -> Result<()> {
        let own = self.told.len() as u64 | if lacks_nothing { LACKS_NOTHING } else { 0 };
        let Position { rank, ranks } = self.position;
        self.headers = vec![own; if self.peer.is_some() { 2 } else { ranks }];
        let (all, len) = (self.headers.as_mut_ptr().cast::<u8>(), size_of::<u64>());
        let (mark, start) = (self.next_mark(), |index: usize| all.wrapping_add(index * len));
        match self.peer {
            Some(peer) => self.swap_with(peer, (start(0), len), (start(1), len), mark, in_flight),
            None => {
                let gather = self.call(ALL_GATHER, start(rank), all, len).even()?;
                in_flight.launch(0, self.member, &[gather], mark);
                Ok(())
            }
        }
    }

    fn swap_news(&mut self, in_flight: &mut InFlight) -> Result<()> {
        let lengths: Vec<_> = self.lengths().collect();
        let total = lengths.iter().fold(0, |sum: usize, &len| sum.saturating_add(len));
        self.heard.clear();
        self.heard.try_reserve_exact(total).map_err(|_| {
            let message = format!("the ranks' graphs take {total} bytes to describe; split them");
            Error::new(ErrorKind::OutOfMemory, message)
        })?;
        self.heard.resize(total, 0);
        let (told, heard) = (self.told.as_mut_ptr(), self.heard.as_mut_ptr());
        let (mark, len) = (self.next_mark(), self.told.len());
        match self.peer {
            Some(peer) => self.swap_with(peer, (told, len), (heard, total), mark, in_flight),
            None => {
                let gather = self.call(ALL_GATHER, told, heard, len);
                in_flight.launch(0, self.member, &[gather.uneven(Blocks::packed(&lengths))?], mark);
                Ok(())
            }
        }
    }

    fn swap_with(
        &self,
        peer: usize,
        (from, sent): (*mut u8, usize),
        (into, received): (*mut u8, usize),
        mark: Envelope,
        in_flight: &mut InFlight,
    ) -> Result<()> {
        let requests: [Request<'_>; 2] = [
            self.call(Pattern::Send { to: peer }, from, from, sent).even()?,
            self.call(Pattern::Recv { from: peer }, into, into, received).even()?,
        ];
        in_flight.launch(0, self.member, &requests, mark);
        Ok(())
    }

    fn call(
        &self,
        pattern: Pattern,
        from: *mut u8,
        into: *mut u8,
        len: usize,
    ) -> Arguments<'static> {
        // The pointers are into this link's vectors, which stay as they are until nothing is in flight.
        let (input, output, form) =
            (Memory::raw(from), Memory::raw(into), Form::Raw { count: len });
        let buffers = Buffers { data_type: DataType::U8, input, output, form };
        let (position, op) = (self.position, Op::Graph);
        Arguments { position, lane: 0, op, pattern, reduction: None, buffers }
    }

    /// The first is the replay's own, which meets any other call that a peer makes instead. The rest
    /// count down, away from the steps' numbers.
    fn next_mark(&mut self) -> Envelope {
        self.swaps += 1;
        if self.swaps == 1 { self.reserved } else { in_graph(self.reserved, !self.swaps) }
    }

    /// Of each piece of news that is heard.
    fn lengths(&self) -> impl Iterator<Item = usize> {
        let heard = self.headers.iter().skip(self.peer.iter().len());
        heard.map(|header| (header & !LACKS_NOTHING) as usize)
    }

    fn news(&self) -> impl Iterator<Item = &[u8]> {
        self.lengths().scan(&self.heard[..], |rest, len| rest.split_off(..len))
    }
}

const ALL_GATHER: Pattern = Pattern::Collective(Collective::AllGather);

impl Knowledge {
    fn add(&mut self, outline: Outline) {
        let mut is_new = true;
        for member in &outline.members {
            is_new &= self.ranks.entry(member.communicator).or_default().insert(member.rank);
        }
        self.outlines.extend(is_new.then_some(outline));
    }

    fn read(&mut self, news: &[u8]) -> Result<()> {
        let outlines = postcard::from_bytes::<Vec<Outline>>(news).ok();
        let outlines =
            outlines.filter(|all| all.iter().all(Outline::is_sound)).ok_or_else(|| {
                let message =
                    "a rank describes its graph unreadably; run the same build everywhere";
                Error::new(ErrorKind::Mismatch, message)
            })?;
        outlines.into_iter().for_each(|outline| self.add(outline));
        Ok(())
    }

    /// Those on a link hear of one another from the source.
    fn news_for(&self, link: &Exchange) -> Vec<u8> {
        let is_on_link = |outline: &Outline| {
            let members = outline.members.iter().filter(|it| it.communicator == link.communicator);
            members.map(|member| member.rank).any(|rank| link.peer.is_none_or(|peer| peer == rank))
        };
        let fresh = self.outlines.iter().enumerate().skip(self.passed_on);
        let news = fresh.filter(|&(index, outline)| index == 0 || !is_on_link(outline));
        postcard::to_stdvec(&Vec::from_iter(news.map(|(_, outline)| outline))).unwrap_or_default()
    }

    /// Whether every call that it knows of is among ranks that it knows.
    fn is_complete(&self) -> bool {
        self.outlines.iter().all(|outline| {
            outline.calls().all(|call| {
                let member = &outline.members[call.member];
                let known = &self.ranks[&member.communicator];
                match call.route {
                    Route::Everyone => known.len() >= member.ranks,
                    Route::To(peer) | Route::From(peer) => known.contains(&peer),
                }
            })
        })
    }

    fn sorted(mut self) -> (Vec<Outline>, usize) {
        let key = |it: &Outline| it.members.iter().map(|it| (it.communicator, it.rank)).min();
        let own = key(&self.outlines[0]);
        self.outlines.sort_by_cached_key(key);
        let index = self.outlines.partition_point(|outline| key(outline) < own);
        (self.outlines, index)
    }
}

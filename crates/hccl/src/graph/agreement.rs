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
use crate::call::{Arguments, Blocks, Buffers, Form, Op, Pattern, Position};
use crate::exec::{Identity, in_graph};

/// In a header, whose other bits are the length of the news.
const LACKS_NOTHING: u64 = 1 << 63;

/// A member, and the peer unless the link is to all its ranks.
pub(super) type Ends = (usize, Option<usize>);

pub(super) struct Agreement {
    links: Vec<Exchange>,
    knowledge: Knowledge,
    /// While headers are being swapped, whether this rank has said that it lacks nothing.
    lacks_nothing: Option<bool>,
}

struct Exchange {
    member: usize,
    position: Position,
    communicator: Identity,
    peer: Option<usize>,
    /// What the replay has reserved for it, and how many swaps it has made.
    reserved: Envelope,
    swaps: u64,
    /// Of each piece that is heard.
    lengths: Vec<usize>,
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
            lengths: Vec::new(),
            told: Vec::new(),
            heard: Vec::new(),
        };
        let mut knowledge = Knowledge::default();
        knowledge.add(own);
        Self { links: links.map(link).collect(), knowledge, lacks_nothing: None }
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
        if let Some(lacks_nothing) = self.lacks_nothing.take() {
            let is_served = |header: u64| lacks_nothing && header & LACKS_NOTHING != 0;
            self.links.retain(|link| !link.headers().all(is_served));
            for link in &mut self.links {
                let lengths = link.headers().map(|it| (it & !LACKS_NOTHING) as usize).collect();
                link.swap(self.knowledge.news_for(link), lengths, in_flight)?;
            }
            self.knowledge.passed_on = self.knowledge.outlines.len();
            return Ok(Progress::Moved);
        }
        for link in &self.links {
            link.pieces().try_for_each(|news| self.knowledge.read(news))?;
        }
        if self.links.is_empty() {
            return Ok(Progress::Done(std::mem::take(&mut self.knowledge).sorted()));
        }
        let flag = if *self.lacks_nothing.insert(self.knowledge.is_complete()) {
            LACKS_NOTHING
        } else {
            0
        };
        for link in &mut self.links {
            let header = (self.knowledge.news_for(link).len() as u64 | flag).to_le_bytes();
            let speakers = if link.peer.is_some() { 1 } else { link.position.ranks };
            link.swap(header.into(), vec![header.len(); speakers], in_flight)?;
        }
        Ok(Progress::Moved)
    }
}

impl Exchange {
    /// Tells the peer or all ranks something, and hears a piece of one of these `lengths` from each.
    fn swap(&mut self, told: Vec<u8>, lengths: Vec<usize>, in_flight: &mut InFlight) -> Result<()> {
        let total = lengths.iter().fold(0, |sum: usize, &len| sum.saturating_add(len));
        (self.told, self.lengths, self.swaps) = (told, lengths, self.swaps + 1);
        self.heard.clear();
        self.heard.try_reserve_exact(total).map_err(|_| {
            let message = format!("the ranks' graphs take {total} bytes to describe; split them");
            Error::new(ErrorKind::OutOfMemory, message)
        })?;
        self.heard.resize(total, 0);
        // The first mark is the replay's own, which meets any other call that a peer makes instead.
        // The rest count down, away from the steps' numbers.
        let mark =
            if self.swaps == 1 { self.reserved } else { in_graph(self.reserved, !self.swaps) };
        let (told, heard, len) = (self.told.as_mut_ptr(), self.heard.as_mut_ptr(), self.told.len());
        let requests = match self.peer {
            Some(peer) => vec![
                self.call(Pattern::Send { to: peer }, told, told, len).even()?,
                self.call(Pattern::Recv { from: peer }, heard, heard, total).even()?,
            ],
            None => {
                let gather =
                    self.call(Pattern::Collective(Collective::AllGather), told, heard, len);
                vec![gather.uneven(Blocks::packed(&self.lengths))?]
            }
        };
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

    fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        self.lengths.iter().scan(&self.heard[..], |rest, &len| rest.split_off(..len))
    }

    fn headers(&self) -> impl Iterator<Item = u64> {
        self.heard.as_chunks().0.iter().map(|&bytes| u64::from_le_bytes(bytes))
    }
}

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

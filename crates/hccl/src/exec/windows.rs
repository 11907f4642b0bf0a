//! Users' windows: blocks of the heap that peers on this server map for writing.
//!
//! A rank asks for a peer's window when it first needs a pointer, and the peer's progress thread
//! grants it. An owner lets go of its memory only after each such rank has said that it is unmapped,
//! or has exited. Whoever waits repeats its message, since a full socket loses it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use hcomm::sys::machine;
use hcomm::{Allocation, PeerBlock};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::control::{ControlMessage, post};
use super::state::{GroupId, State};
use crate::base::{Error, ErrorKind, Nap, Progress, Result};

const SHORTEST_GAP: Duration = Duration::from_millis(1);
const LONGEST_GAP: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct WindowId(u64);

/// What two ranks call the windows that they pair: the number of earlier registrations in the
/// communicator, or of earlier exchanges between the two.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Name {
    Symmetric(u64),
    Pairwise(u64),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Message {
    /// The communicator's first context.
    origin: u64,
    name: Name,
    says: Says,
}

#[derive(Serialize, Deserialize)]
enum Says {
    Ask,
    Grant {
        offset: usize,
        len: usize,
    },
    /// Also the answer for a window that has gone.
    Revoke,
    Released,
}

/// One rank's windows in one communicator. Peers are known by their endpoints.
#[derive(Default)]
pub(super) struct Windows {
    open: BTreeMap<WindowId, Window>,
    made: u64,
    symmetric: u64,
    exchanges: FxHashMap<usize, u64>,
}

struct Window {
    memory: Arc<Allocation>,
    len: usize,
    /// Its name with every peer, if it is symmetric.
    name: Option<Name>,
    pairs: BTreeMap<usize, Pair>,
    is_closing: bool,
}

/// A window and its counterpart on one peer.
struct Pair {
    name: Name,
    /// Whether the peer may have ours mapped.
    is_granted: bool,
    is_asked_for: bool,
    /// The peer's, with its length.
    theirs: Option<Result<(PeerBlock, usize)>>,
    is_revoked: bool,
}

/// How long a thread has waited for peers' answers, and when it repeats its message.
pub(crate) struct Patience {
    since: Duration,
    limit: Duration,
    next_message: Duration,
}

impl Patience {
    pub fn new(limit: Duration) -> Self {
        Self { since: machine::now(), limit, next_message: Duration::ZERO }
    }
}

impl Pair {
    fn new(name: Name) -> Self {
        Self { name, is_granted: false, is_asked_for: false, theirs: None, is_revoked: false }
    }

    /// Tells whether the peer's memory is out of reach now.
    fn revoke(&mut self) -> bool {
        if !self.is_revoked {
            self.is_revoked = self.theirs.iter_mut().flatten().all(|(block, _)| block.revoke());
        }
        self.is_revoked
    }
}

impl Window {
    fn name_with(&self, peer: usize) -> Option<Name> {
        self.name.or_else(|| Some(self.pairs.get(&peer)?.name))
    }

    fn pair(&mut self, peer: usize, name: Name) -> &mut Pair {
        self.pairs.entry(peer).or_insert_with(|| Pair::new(name))
    }

    /// The peers that may have it mapped.
    fn holders(&self) -> Vec<(usize, Name)> {
        self.pairs.iter().filter(|it| it.1.is_granted).map(|(&peer, it)| (peer, it.name)).collect()
    }
}

impl Windows {
    fn get(&mut self, window: WindowId) -> Result<&mut Window> {
        self.open.get_mut(&window).ok_or_else(|| Error::invalid("the window is deregistered"))
    }

    fn named(&mut self, peer: usize, name: Name) -> Option<&mut Window> {
        self.open.values_mut().find(|window| window.name_with(peer) == Some(name))
    }

    /// Whether a window has ever had this name.
    fn has_used(&self, peer: usize, name: Name) -> bool {
        match name {
            Name::Symmetric(number) => number < self.symmetric,
            Name::Pairwise(number) => self.exchanges.get(&peer).is_some_and(|&all| number < all),
        }
    }

    /// For a peer that has exited.
    pub fn part_from(&mut self, peer: usize) {
        for pair in self.open.values_mut().filter_map(|window| window.pairs.get_mut(&peer)) {
            pair.is_granted = false;
            pair.revoke();
        }
    }
}

impl State {
    pub fn connect_timeout(&mut self, id: GroupId) -> Duration {
        self.group(id).settings.connect_timeout.length
    }

    /// Makes a window of the first `len` bytes of `memory`.
    pub fn open_window(
        &mut self,
        id: GroupId,
        (memory, len): (Arc<Allocation>, usize),
        is_symmetric: bool,
    ) -> WindowId {
        let windows = &mut self.group(id).windows;
        let name = is_symmetric.then_some(Name::Symmetric(windows.symmetric));
        windows.symmetric += u64::from(is_symmetric);
        windows.made += 1;
        let window = Window { memory, len, name, pairs: BTreeMap::new(), is_closing: false };
        windows.open.insert(WindowId(windows.made), window);
        WindowId(windows.made)
    }

    /// Pairs a window with the next that each of `ranks` exchanges with this one, unless it is
    /// paired with one of that rank's already.
    pub fn exchange_window(
        &mut self,
        id: GroupId,
        window: WindowId,
        ranks: &[usize],
    ) -> Result<()> {
        let group = self.group(id);
        for peer in ranks.iter().map(|&rank| group.members[rank]) {
            let number = group.windows.exchanges.get(&peer).copied().unwrap_or(0);
            let window = group.windows.get(window)?;
            if window.name_with(peer).is_none() {
                window.pair(peer, Name::Pairwise(number));
                group.windows.exchanges.insert(peer, number + 1);
            }
        }
        Ok(())
    }

    /// Ends with the start and the length of `rank`'s counterpart of a window.
    pub fn poll_peer_window(
        &mut self,
        (id, window): (GroupId, WindowId),
        rank: usize,
        patience: &mut Patience,
    ) -> Result<Progress<(*mut u8, usize)>> {
        let group = self.groups.get(id);
        let (peer, servers) = (group.members[rank], self.endpoint.servers());
        if servers[peer] != servers[self.node.endpoint] {
            let message = format!(
                "rank {rank} is on another server (host {}), or HCCL_LINK makes it count as one, so \
                 no pointer leads to its window; use HcclSend and HcclRecv, or a channel",
                self.endpoint.host(peer)
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if self.exits.contains(peer) {
            return Err(self.loss_of(id, peer));
        }
        let window = group.windows.get(window)?;
        let name = window.name_with(peer).ok_or_else(|| {
            Error::invalid(format!(
                "the window is not shared with rank {rank}; list it in HcclCommExchangeMem first"
            ))
        })?;
        let pair = window.pair(peer, name);
        if pair.is_revoked {
            let message =
                format!("rank {rank} has deregistered its window; do that only after use");
            return Err(Error::invalid(message));
        }
        // The next attempt asks again.
        pair.theirs.take_if(|theirs| theirs.is_err()).transpose()?;
        if let Some(Ok((block, len))) = &pair.theirs {
            return Ok(Progress::Done((block.as_ptr(), *len)));
        }
        pair.is_asked_for = true;
        self.health(id)?;
        self.insist(id, &[(peer, name)], || Says::Ask, patience).ok_or_else(|| {
            let message = format!(
                "rank {rank} (host {}) has not shared its window within {:?}; register and exchange \
                 windows in the same order on all ranks, or raise HCCL_CONNECT_TIMEOUT",
                self.whereabouts(peer),
                patience.limit
            );
            Error::new(ErrorKind::Timeout, message).blaming([rank])
        })
    }

    /// Ends when no peer can reach the window any more, and forgets it.
    pub fn poll_closing_window(
        &mut self,
        (id, window): (GroupId, WindowId),
        patience: &mut Patience,
    ) -> Result<Progress<()>> {
        let closing = self.group(id).windows.get(window)?;
        closing.is_closing = true;
        let holders = closing.holders();
        let Some(&(late, _)) = holders.first() else {
            self.forget_window(id, window);
            return Ok(Progress::Done(()));
        };
        self.insist(id, &holders, || Says::Revoke, patience).ok_or_else(|| {
            let (place, group) = (self.whereabouts(late), self.group(id));
            let message = format!(
                "{} (host {place}) has not let go of the window within {:?}, so it stays \
                 registered; continue or end that process, and try again",
                group.name(late),
                patience.limit
            );
            Error::new(ErrorKind::Timeout, message).blaming(group.rank_of(late))
        })
    }

    /// If a peer may still write the window, its memory is never used for anything else.
    pub fn forget_window(&mut self, id: GroupId, window: WindowId) {
        let group = self.groups.get(id);
        let (origin, Some(window)) = (group.origin, group.windows.open.remove(&window)) else {
            return;
        };
        if !window.holders().is_empty() {
            std::mem::forget(window.memory);
        }
        for (peer, Pair { name, is_asked_for, theirs, .. }) in window.pairs {
            drop(theirs);
            if is_asked_for {
                self.say(peer, Message { origin, name, says: Says::Released });
            }
        }
    }

    /// Tells the `peers` something if that is due, and gives a nap. `None` once the time is up.
    fn insist<T>(
        &mut self,
        id: GroupId,
        peers: &[(usize, Name)],
        says: impl Fn() -> Says,
        patience: &mut Patience,
    ) -> Option<Progress<T>> {
        let (waited, origin) = (machine::now() - patience.since, self.group(id).origin);
        if waited >= patience.next_message {
            patience.next_message = waited + waited.clamp(SHORTEST_GAP, LONGEST_GAP);
            for &(peer, name) in peers {
                self.say(peer, Message { origin, name, says: says() });
            }
        }
        let (news, longest) = (self.news.clone(), patience.next_message - waited);
        (waited < patience.limit)
            .then(|| Progress::Sleep(Nap { seen: news.count(), news, longest }))
    }

    pub(super) fn hear_window(&mut self, from: usize, Message { origin, name, says }: Message) {
        let id = self.groups.iter().find(|(_, group)| group.origin == origin).map(|(id, _)| id);
        let windows = id.map(|id| &mut self.groups.get(id).windows);
        let has_been = match &windows {
            Some(windows) => windows.has_used(from, name),
            None => self.endpoint.has_closed(origin),
        };
        let answer = match (says, windows.and_then(|windows| windows.named(from, name))) {
            (Says::Ask, Some(window)) if !window.is_closing && !self.exits.contains(from) => {
                window.pair(from, name).is_granted = true;
                Some(Says::Grant { offset: window.memory.offset(), len: window.len })
            }
            (Says::Ask, _) => has_been.then_some(Says::Revoke),
            (Says::Grant { offset, len }, Some(window)) => {
                let pair = window.pair(from, name);
                if pair.is_asked_for && !pair.is_revoked && pair.theirs.is_none() {
                    let block = self.endpoint.map_block(from, offset, len);
                    pair.theirs = Some(block.map(|it| (it, len)).map_err(Error::from_hcomm));
                }
                None
            }
            (Says::Revoke, window) => {
                window.is_none_or(|it| it.pair(from, name).revoke()).then_some(Says::Released)
            }
            (Says::Released, Some(window)) => {
                window.pair(from, name).is_granted = false;
                None
            }
            (Says::Grant { .. } | Says::Released, None) => None,
        };
        answer.into_iter().for_each(|says| self.say(from, Message { origin, name, says }));
    }

    fn say(&mut self, to: usize, message: Message) {
        post(&mut self.endpoint, to, &ControlMessage::Window(message));
        self.endpoint.flush();
    }
}

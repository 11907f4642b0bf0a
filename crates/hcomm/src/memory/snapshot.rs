//! Gives the child of a `fork` the heap as it was, like the rest of its parent's memory.
//!
//! Peers map the heap, so it cannot be copy-on-write itself. The parent updates a [`Shadow`] just
//! before it forks, and the child moves that to the heap's addresses. The parent keeps a large one
//! while any child lives: it costs nothing then, and the next child shares it.

use std::cell::Cell;
use std::cmp::Reverse;
use std::io::{self, PipeReader, PipeWriter, Read};
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, MutexGuard, PoisonError, RwLockWriteGuard};

use super::heap::{Heap, Space};
use super::shadow::Shadow;
use crate::log::{self, Level};
use crate::sys::fork::{self, Descriptor, Maker, PerProcess};
use crate::sys::limits::Room;
use crate::sys::lock;
use crate::sys::mapping::{Access, HUGE_PAGE, Mapping};
use crate::sys::stream::is_readable;

/// A smaller shadow is not worth a thread, so each child gets its own.
const KEPT_FROM: usize = 8 << 20;

/// What a process keeps from one fork to the next.
#[derive(Default)]
struct Parent {
    forks: u64,
    shadow: Option<Shadow>,
    /// A pipe from each child, which closes when that exits or calls `exec`.
    children: Vec<Descriptor<PipeReader>>,
    is_watching: bool,
    has_complained: bool,
}

/// A fork in progress. Its locks keep back other forks, huge pages, allocating and freeing.
struct Fork {
    heap: &'static Heap,
    parent: MutexGuard<'static, Parent>,
    space: MutexGuard<'static, Space>,
    _no_collapse: RwLockWriteGuard<'static, ()>,
    /// No allocation goes beyond this offset.
    len: usize,
    /// The child's end of its pipe, if the shadow is to be kept.
    pipe: Option<PipeWriter>,
}

static PARENT: PerProcess<Mutex<Parent>> = PerProcess::new(Mutex::default);
static UNDER_WAY: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// It has no destructor, so a thread can fork even while it ends.
    static FORK: Cell<Option<ManuallyDrop<Fork>>> = const { Cell::new(None) };
}

/// The number of the snapshot that a fork is taking now. Other threads go on meanwhile, so the
/// child may lack what they write, though the rest of its memory says that they have finished.
#[inline(always)]
pub fn snapshot_under_way() -> Option<u64> {
    Some(UNDER_WAY.load(Relaxed)).filter(|&number| number != 0)
}

pub(super) fn handle_forks() {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    if !IS_DONE.load(Acquire) {
        // The handlers bear being registered twice, as threads that race here do.
        fork::on_fork(before_fork, Some(in_parent), in_child);
        IS_DONE.store(true, Release);
    }
}

extern "C" fn before_fork() {
    FORK.set(FORK.take().or_else(|| Heap::existing().map(Fork::begin).map(ManuallyDrop::new)));
}

extern "C" fn in_parent() {
    let Some(fork) = FORK.take() else { return };
    let Fork { mut parent, pipe, .. } = ManuallyDrop::into_inner(fork);
    UNDER_WAY.store(0, Relaxed);
    parent.is_watching = parent.is_watching
        || (pipe.is_some() && fork::spawn_in_handler(&(c"hccl-snapshot", watch)));
    let is_kept = pipe.is_some() && parent.is_watching;
    match &mut parent.shadow {
        Some(shadow) if is_kept => shadow.put_aside(),
        shadow => *shadow = None,
    }
    // Under the lock, so that no later child gets it.
    drop(pipe);
}

/// The fork is never dropped here, so the pipe stays open.
extern "C" fn in_child() {
    let Some(mut fork) = FORK.take() else { return };
    UNDER_WAY.store(0, Relaxed);
    fork.install();
}

impl Fork {
    fn begin(heap: &'static Heap) -> Self {
        let (mut parent, space) = (lock(&PARENT), lock(&heap.space));
        let _no_collapse = heap.collapsing.write().unwrap_or_else(PoisonError::into_inner);
        parent.forks += 1;
        UNDER_WAY.store(parent.forks, SeqCst);
        let whole = heap.segment.len();
        let len = space.free.end_of_taken(whole).next_multiple_of(HUGE_PAGE).min(whole);
        let spare = || {
            let cgroup = Room::in_cgroup().map(|room| room.less(heap.untouched(&space)));
            let rooms = [Room::in_machine(), cgroup];
            rooms.into_iter().flatten().map(Room::with_swap).min().unwrap_or(usize::MAX)
        };
        let kept = parent.shadow.take();
        if len > 0 {
            let shadow = kept.and_then(|it| it.reopen(len)).or_else(|| Shadow::new(len));
            parent.shadow = shadow.and_then(|it| it.update(heap, spare));
        }
        let pipe = match &parent.shadow {
            Some(it) if it.is_private && it.committed >= KEPT_FROM => parent.add_child(),
            None if len > 0 => {
                parent.complain(heap.segment.committed());
                None
            }
            _ => None,
        };
        Self { heap, parent, space, _no_collapse, len, pipe }
    }

    /// The child has inherited no mapping of any heap. What it cannot be given is made
    /// inaccessible, so that it never takes other memory for its parent's buffers.
    fn install(&mut self) {
        for (&address, &len) in &self.space.peer_blocks {
            Mapping::occupy(ptr::with_exposed_provenance_mut(address), len);
        }
        let (start, shadow) = (self.heap.mapping.start(), self.parent.shadow.take());
        let is_private = shadow.as_ref().is_some_and(|shadow| shadow.is_private);
        let place = Mapping::occupy(start, self.len).zip(shadow);
        let is_installed = place.is_some_and(|(mut place, shadow)| shadow.install(&mut place));
        if is_installed {
            let _ = self.heap.snapshot.set((self.parent.forks, (!is_private).then(Maker::default)));
        }

        // An allocation that has aliases is used only through them, so its pages move to the
        // longest, and the others get copies.
        let mut aliases: Vec<(&usize, &Range<usize>)> = self.space.aliases.iter().collect();
        aliases.sort_unstable_by_key(|(_, range)| (range.start, Reverse(range.end)));
        let mut moved: Option<(usize, *mut u8)> = None;
        for (&address, range) in aliases {
            let (into, len) = (ptr::with_exposed_provenance_mut(address), range.len());
            let Some(mut place) = Mapping::occupy(into, len).filter(|_| is_installed) else {
                continue;
            };
            match moved.filter(|&(offset, _)| offset == range.start) {
                // SAFETY: the sort put a longer or equal alias at `from`, `place` has just been
                // made writable, and the child has no other thread.
                Some((_, from)) if place.protect(Access::Write) => unsafe {
                    into.copy_from_nonoverlapping(from, len)
                },
                Some(_) => {}
                None => {
                    // SAFETY: the range lies in the installed shadow, which nothing unmaps, and
                    // users reach this allocation only through its aliases.
                    let has_moved = unsafe { place.take_pages(start.add(range.start)) };
                    moved = has_moved.then_some((range.start, into));
                }
            }
        }
    }
}

impl Parent {
    fn add_child(&mut self) -> Option<PipeWriter> {
        self.children.retain(|pipe| !is_readable(pipe));
        let (reader, writer) = io::pipe().ok()?;
        self.children.push(reader.into());
        Some(writer)
    }

    /// No handler can make a fork fail, and most children never look at a buffer.
    fn complain(&mut self, bytes: usize) {
        if !std::mem::replace(&mut self.has_complained, true) && log::enabled(Level::Error) {
            log::print(format_args!(
                "fork: there is no room to copy {bytes} bytes of buffers, so the child cannot use \
                 them; if it must, free memory or raise the container's limit or `ulimit -v`"
            ));
        }
    }
}

/// Frees the shadow when the last child has gone.
fn watch() {
    let mut state = lock(&PARENT);
    while let Some(pipe) = state.children.pop() {
        drop(state);
        let _ = (&*pipe).read_exact(&mut [0]);
        state = lock(&PARENT);
    }
    (state.shadow, state.is_watching) = (None, false);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::{Allocation, note_use};

    #[test]
    fn no_page_is_made_huge_during_a_snapshot() {
        let (heap, block) = (Heap::get().unwrap(), Allocation::new(HUGE_PAGE).unwrap());
        let before = heap.mapping.resident(block.range.start);
        before_fork();
        note_use(block.as_ptr(), HUGE_PAGE);
        in_parent();
        assert_eq!(heap.mapping.resident(block.range.start), before);
    }
}

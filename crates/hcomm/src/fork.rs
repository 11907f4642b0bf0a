//! What a forked child gets of this library, and what it must leave alone.
//!
//! A child inherits the memory but not the threads, so any lock in it may be held for ever. It
//! also shares the links with its parent. So it makes no use of what it did not make itself.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, Range};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::ptr::{self, null_mut};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

/// The kernel's usual ceiling. A child keeps descriptors beyond it.
const DESCRIPTORS: usize = 1 << 20;

/// What one process holds. It lies in pages that any kind of child finds zeroed, even one of a raw
/// `clone`, which runs no handler. A process id would need a system call, and may repeat.
#[repr(C)]
struct Estate {
    is_ours: AtomicBool,
    belongings: AtomicPtr<Belongings>,
}

/// What the child of a `fork` closes and copies.
struct Belongings {
    /// A bit for each descriptor, and how many of the words were ever used.
    descriptors: Box<[AtomicU64]>,
    words_used: AtomicUsize,
    heap: OnceLock<(Range<usize>, RawFd)>,
    /// Those that were [`NEWEST`] before.
    older: AtomicPtr<Self>,
}

static ESTATE: AtomicPtr<Estate> = AtomicPtr::new(null_mut());
/// The belongings of the process that last called `fork`, if it had any.
static BEQUEST: AtomicPtr<Belongings> = AtomicPtr::new(null_mut());
/// A leak checker does not look into an estate's pages, so it finds all belongings from here.
static NEWEST: AtomicPtr<Belongings> = AtomicPtr::new(null_mut());

impl Estate {
    fn existing() -> Option<&'static Self> {
        // SAFETY: estates are never freed, and zeroes are a valid one.
        unsafe { ESTATE.load(Acquire).as_ref() }.filter(|estate| estate.is_ours.load(Relaxed))
    }

    fn get() -> &'static Self {
        loop {
            let previous = ESTATE.load(Acquire);
            if let Some(estate) = Self::existing() {
                return estate;
            }
            let new = ptr::from_ref(Self::new()).cast_mut();
            if ESTATE.compare_exchange(previous, new, AcqRel, Relaxed).is_ok() && previous.is_null()
            {
                // SAFETY: the handlers take no lock. Children inherit them.
                unsafe { libc::pthread_atfork(Some(before_fork), None, Some(in_child)) };
            }
        }
    }

    #[cold]
    fn new() -> &'static Self {
        let (len, access) = (size_of::<Self>(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks unused addresses, which are never unmapped, and zeroes are a
        // valid estate. Without the advice, `in_child` still clears it.
        let estate = unsafe {
            let page = mm::mmap_anonymous(null_mut(), len, access, MapFlags::PRIVATE);
            let page = page.inspect(|&page| _ = mm::madvise(page, len, Advice::LinuxWipeOnFork));
            &*page.map_or_else(
                |_| Box::into_raw(Box::new(std::mem::zeroed())),
                |it| it.cast::<Self>(),
            )
        };
        let belongings: &Belongings = Box::leak(Box::new(Belongings {
            descriptors: vec![0; DESCRIPTORS / 64].into_iter().map(AtomicU64::new).collect(),
            words_used: AtomicUsize::new(0),
            heap: OnceLock::new(),
            older: AtomicPtr::default(),
        }));
        let address = ptr::from_ref(belongings).cast_mut();
        belongings.older.store(NEWEST.swap(address, Relaxed), Relaxed);
        estate.belongings.store(address, Relaxed);
        estate.is_ours.store(true, Relaxed);
        estate
    }
}

fn belongings() -> &'static Belongings {
    // SAFETY: this process's own estate has belongings, which are never freed.
    unsafe { &*Estate::get().belongings.load(Relaxed) }
}

extern "C" fn before_fork() {
    let belongings = Estate::existing().map(|estate| estate.belongings.load(Relaxed));
    BEQUEST.store(belongings.unwrap_or(null_mut()), Release);
}

extern "C" fn in_child() {
    if let Some(estate) = Estate::existing() {
        estate.is_ours.store(false, Relaxed);
    }
    // SAFETY: belongings are never freed.
    let Some(bequest) = (unsafe { BEQUEST.load(Acquire).as_ref() }) else { return };
    if let Some((addresses, file)) = bequest.heap.get() {
        let start = ptr::with_exposed_provenance_mut(addresses.start);
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED_NOREPLACE;
        // SAFETY: the file is open until the loop below, and no other mapping is replaced.
        unsafe {
            let (len, file) = (addresses.len(), BorrowedFd::borrow_raw(*file));
            if mm::mmap(start, len, ProtFlags::READ | ProtFlags::WRITE, flags, file, 0).is_ok() {
                let _ = mm::madvise(start, len, Advice::LinuxDontDump);
            }
        }
    }
    for (index, word) in bequest.descriptors[..bequest.words_used.load(Relaxed)].iter().enumerate()
    {
        let bits = word.load(Relaxed);
        for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
            // SAFETY: its `Descriptor` is the parent's, so nothing here uses or closes it again.
            unsafe { libc::close((64 * index + bit) as RawFd) };
        }
    }
}

/// Has the child of a `fork` map the heap's file privately at `addresses`, which it does not
/// inherit. So it can read and write there, and its parent's calls see none of that.
pub(crate) fn copy_on_write(addresses: Range<usize>, file: BorrowedFd<'_>) {
    let _ = belongings().heap.set((addresses, file.as_raw_fd()));
}

/// The process that made something. By default, this one.
#[derive(Clone, Copy, Debug)]
pub struct Maker(&'static AtomicBool);

impl Default for Maker {
    fn default() -> Self {
        Self(&Estate::get().is_ours)
    }
}

impl Maker {
    /// False in a forked child.
    #[inline(always)]
    pub fn is_this_process(self) -> bool {
        self.0.load(Relaxed)
    }
}

/// A value for a `static`, made on first use like a `LazyLock`'s, and again in a forked child.
pub struct PerProcess<T> {
    current: AtomicPtr<(Maker, T)>,
    make: fn() -> T,
    shared: PhantomData<T>,
}

impl<T> PerProcess<T> {
    /// Threads that race may each call `make`. One result is kept, and never dropped.
    pub const fn new(make: fn() -> T) -> Self {
        Self { current: AtomicPtr::new(null_mut()), make, shared: PhantomData }
    }

    #[cold]
    fn replace(&self, stale: *mut (Maker, T)) -> &T {
        let new = Box::into_raw(Box::new((Maker::default(), (self.make)())));
        let swapped = self.current.compare_exchange(stale, new, AcqRel, Acquire);
        // SAFETY: a value that lost the race was never shared, and the winner is never freed.
        unsafe { &(*swapped.inspect_err(|_| drop(Box::from_raw(new))).err().unwrap_or(new)).1 }
    }
}

impl<T> Deref for PerProcess<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        let current = self.current.load(Acquire);
        // SAFETY: values are never freed.
        match unsafe { current.as_ref() } {
            Some((maker, value)) if maker.is_this_process() => value,
            _ => self.replace(current),
        }
    }
}

/// A descriptor that the child of a `fork` closes at once, so that it ends with its maker.
pub(crate) struct Descriptor<T: AsFd = OwnedFd> {
    file: ManuallyDrop<T>,
    maker: Maker,
}

impl<T: AsFd> From<T> for Descriptor<T> {
    fn from(file: T) -> Self {
        let (number, belongings) = (file.as_fd().as_raw_fd() as usize, belongings());
        if let Some(word) = belongings.descriptors.get(number / 64) {
            belongings.words_used.fetch_max(number / 64 + 1, Relaxed);
            word.fetch_or(1 << (number % 64), Relaxed);
        }
        Self { file: ManuallyDrop::new(file), maker: Maker::default() }
    }
}

impl<T: AsFd> Deref for Descriptor<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.file
    }
}

impl<T: AsFd> AsFd for Descriptor<T> {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl<T: AsFd> Drop for Descriptor<T> {
    fn drop(&mut self) {
        if !self.maker.is_this_process() {
            return;
        }
        let number = self.as_fd().as_raw_fd() as usize;
        if let Some(word) = belongings().descriptors.get(number / 64) {
            word.fetch_and(!(1 << (number % 64)), Relaxed);
        }
        // SAFETY: this is its last use.
        unsafe { ManuallyDrop::drop(&mut self.file) };
    }
}

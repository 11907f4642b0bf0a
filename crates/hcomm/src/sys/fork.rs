//! What a forked child gets of this library, and what it must leave alone.
//!
//! A child inherits the memory but not the threads, so any lock in it may be held for ever. It
//! also shares the links with its parent. So it makes no use of what it did not make itself.

use std::ffi::{CStr, c_void};
use std::marker::PhantomData;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::ptr::{self, null_mut};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

/// The kernel's usual ceiling. A child keeps descriptors beyond it.
const DESCRIPTORS: usize = 1 << 20;

/// One process's state. It lies in pages that any kind of child finds zeroed, even one of a raw
/// `clone`, which runs no handler. A process id would need a system call, and may repeat.
#[repr(C)]
struct Process {
    is_this_one: AtomicBool,
    descriptors: AtomicPtr<DescriptorSet>,
}

/// The descriptors that the child of a `fork` closes.
struct DescriptorSet {
    /// A bit for each descriptor, and how many of the words were ever used.
    words: Box<[AtomicU64]>,
    words_used: AtomicUsize,
    /// The set that was [`NEWEST_SET`] before.
    older: AtomicPtr<Self>,
}

static PROCESS: AtomicPtr<Process> = AtomicPtr::new(null_mut());
/// The descriptors of the process that last called `fork`, if it had a set.
static TO_CLOSE: AtomicPtr<DescriptorSet> = AtomicPtr::new(null_mut());
/// A leak checker does not look into a [`Process`]'s pages, so it finds all sets from here.
static NEWEST_SET: AtomicPtr<DescriptorSet> = AtomicPtr::new(null_mut());

impl Process {
    fn existing() -> Option<&'static Self> {
        // SAFETY: only `get` sets `PROCESS`, to one that `new` has leaked. The zeroes that a child
        // finds there are a valid `Process` too.
        unsafe { PROCESS.load(Acquire).as_ref() }.filter(|it| it.is_this_one.load(Relaxed))
    }

    fn get() -> &'static Self {
        loop {
            let previous = PROCESS.load(Acquire);
            if let Some(process) = Self::existing() {
                return process;
            }
            let new = ptr::from_ref(Self::new()).cast_mut();
            if PROCESS.compare_exchange(previous, new, AcqRel, Relaxed).is_ok()
                && previous.is_null()
            {
                // Children inherit the handlers.
                on_fork(before_fork, None, in_child);
            }
        }
    }

    #[cold]
    fn new() -> &'static Self {
        let (len, access) = (size_of::<Self>(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks unused addresses, which are never unmapped, and zeroes are a
        // valid `Process`. Without the advice, `in_child` still clears it.
        let process = unsafe {
            let page = mm::mmap_anonymous(null_mut(), len, access, MapFlags::PRIVATE);
            let page = page.inspect(|&page| _ = mm::madvise(page, len, Advice::LinuxWipeOnFork));
            &*page.map_or_else(
                |_| Box::into_raw(Box::new(std::mem::zeroed())),
                |it| it.cast::<Self>(),
            )
        };
        let set: &DescriptorSet = Box::leak(Box::new(DescriptorSet {
            words: vec![0; DESCRIPTORS / 64].into_iter().map(AtomicU64::new).collect(),
            words_used: AtomicUsize::new(0),
            older: AtomicPtr::default(),
        }));
        let address = ptr::from_ref(set).cast_mut();
        set.older.store(NEWEST_SET.swap(address, Relaxed), Relaxed);
        process.descriptors.store(address, Relaxed);
        process.is_this_one.store(true, Relaxed);
        process
    }
}

fn own_descriptors() -> &'static DescriptorSet {
    // SAFETY: `Process::new` gave this process a set, and sets are never freed.
    unsafe { &*Process::get().descriptors.load(Relaxed) }
}

type Handler = extern "C" fn();

/// Has every later `fork` call these. The child's must take no lock that `before` has not taken.
pub(crate) fn on_fork(before: Handler, in_parent: Option<Handler>, in_child: Handler) {
    // SAFETY: the handlers are safe functions, and the C library forgets them if ours is unloaded.
    unsafe { libc::pthread_atfork(Some(before), in_parent.map(|it| it as _), Some(in_child)) };
}

/// Runs a function on a new thread of that name, and tells whether there is one. A fork's handler
/// cannot use `std::thread`, whose new thread takes a lock that the next child could inherit held.
pub(crate) fn spawn_in_handler(task: &'static (&CStr, fn())) -> bool {
    extern "C" fn run(task: *mut c_void) -> *mut c_void {
        // SAFETY: `spawn_in_handler` passes a `'static` reference of this type.
        let (name, work) = unsafe { *task.cast::<(&CStr, fn())>() };
        let _ = rustix::thread::set_name(name);
        work();
        null_mut()
    }
    let (mut thread, task) = (MaybeUninit::uninit(), ptr::from_ref(task).cast_mut().cast());
    // SAFETY: `run` only reads the task, and `pthread_create` initialises `thread` if it succeeds.
    unsafe {
        libc::pthread_create(thread.as_mut_ptr(), ptr::null(), run, task) == 0
            && libc::pthread_detach(thread.assume_init()) == 0
    }
}

extern "C" fn before_fork() {
    let set = Process::existing().map(|process| process.descriptors.load(Relaxed));
    TO_CLOSE.store(set.unwrap_or(null_mut()), Release);
}

extern "C" fn in_child() {
    if let Some(parent) = Process::existing() {
        parent.is_this_one.store(false, Relaxed);
    }
    // SAFETY: `before_fork` stored null, or a set that `Process::new` has leaked.
    let Some(set) = (unsafe { TO_CLOSE.load(Acquire).as_ref() }) else { return };
    for (index, word) in set.words[..set.words_used.load(Relaxed)].iter().enumerate() {
        let bits = word.load(Relaxed);
        for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
            // SAFETY: its `Descriptor` is the parent's, so nothing here uses or closes it again.
            unsafe { libc::close((64 * index + bit) as RawFd) };
        }
    }
}

/// The process that made something. By default, this one.
#[derive(Clone, Copy, Debug)]
pub struct Maker(&'static AtomicBool);

impl Default for Maker {
    fn default() -> Self {
        Self(&Process::get().is_this_one)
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
        // SAFETY: only `replace` sets `current`, to a box that it has leaked.
        match unsafe { current.as_ref() } {
            Some((maker, value)) if maker.is_this_process() => value,
            _ => self.replace(current),
        }
    }
}

/// A descriptor that the child of a `fork` closes at once, so that it ends with its maker.
#[derive(derive_more::Deref, derive_more::DerefMut)]
pub(crate) struct Descriptor<T: AsFd = OwnedFd> {
    #[deref(forward)]
    #[deref_mut(forward)]
    file: ManuallyDrop<T>,
    maker: Maker,
}

impl<T: AsFd> From<T> for Descriptor<T> {
    fn from(file: T) -> Self {
        let (number, set) = (file.as_fd().as_raw_fd() as usize, own_descriptors());
        if let Some(word) = set.words.get(number / 64) {
            set.words_used.fetch_max(number / 64 + 1, Relaxed);
            word.fetch_or(1 << (number % 64), Relaxed);
        }
        Self { file: ManuallyDrop::new(file), maker: Maker::default() }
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
        if let Some(word) = own_descriptors().words.get(number / 64) {
            word.fetch_and(!(1 << (number % 64)), Relaxed);
        }
        // SAFETY: only `drop` drops the field, and nothing can use `self` afterwards.
        unsafe { ManuallyDrop::drop(&mut self.file) };
    }
}

//! Memory that calls take turns with. One that finds none to suit it makes more if it can, so
//! that no call waits for another lane's.

use hcomm::cuda::{Device, Error, Event, Result, Stream};

use crate::base::Lock;

pub(super) struct Pool<T> {
    most: usize,
    /// Those that no call has, the smallest first, and how many have been made.
    free: Lock<(Vec<Pooled<T>>, usize)>,
}

#[derive(derive_more::Deref, derive_more::DerefMut)]
pub(super) struct Pooled<T> {
    #[deref]
    #[deref_mut]
    item: T,
    bytes: usize,
    /// The end of the last call that had it, and that call's lane and stream.
    latest: Event,
    lane: u64,
    stream: usize,
}

impl<T> Pooled<T> {
    fn new(device: Device, item: T, bytes: usize) -> Result<Self> {
        Ok(Self { item, bytes, latest: Event::new(device)?, lane: 0, stream: 0 })
    }
}

impl<T> Pool<T> {
    pub fn new(most: usize) -> Self {
        Self { most, free: Lock::default() }
    }

    pub fn starting_with(most: usize, device: Device, first: T, bytes: usize) -> Result<Self> {
        Ok(Self { most, free: Lock::new((vec![Pooled::new(device, first, bytes)?], 1)) })
    }

    /// One of at least `bytes`, for what is queued on `stream` from here on. `make` is told how many
    /// there are. If no more may be made and all are taken, ask again later.
    pub fn take(
        &self,
        (stream, lane): (&Stream, u64),
        bytes: usize,
        make: impl FnOnce(usize) -> Result<T>,
    ) -> Result<Option<Pooled<T>>> {
        let (free, made) = &mut *self.free.lock();
        let (fitting, handle) =
            (free.partition_point(|it| it.bytes < bytes), stream.handle().addr());
        // A driver that cannot answer fails the wait below.
        let is_no_delay = |it: &Pooled<T>| {
            it.lane == lane || it.stream == handle || it.latest.is_reached().unwrap_or(true)
        };
        let (has_fitting, taken) =
            (fitting < free.len(), |it| Ok(Some(Pooled { lane, stream: handle, ..it })));
        let index = match free[fitting..].iter().position(is_no_delay) {
            Some(index) => fitting + index,
            None if *made < self.most => match make(*made) {
                // A framework's allocator may hold all the rest of the device's memory.
                Err(Error::OutOfMemory(_)) if has_fitting => fitting,
                item => {
                    let new = Pooled::new(stream.device(), item?, bytes)?;
                    *made += 1;
                    return taken(new);
                }
            },
            None if has_fitting => fitting,
            None => return Ok(None),
        };
        // If this fails it stays here, since queued work may still be using it.
        stream.wait(&free[index].latest)?;
        taken(free.remove(index))
    }

    /// Its next user's work will follow what `stream` holds now.
    pub fn give_back(&self, stream: &Stream, taken: Option<Pooled<T>>) -> Result<()> {
        let Some(taken) = taken else { return Ok(()) };
        let recorded = stream.record(&taken.latest);
        let free = &mut self.free.lock().0;
        free.insert(free.partition_point(|it| it.bytes < taken.bytes), taken);
        recorded
    }
}

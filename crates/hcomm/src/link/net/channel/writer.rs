//! The frames that the peer has yet to acknowledge, and the streams that they are written to.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use super::frame::{HEADER_BYTES, Header};
use super::pool::{Bytes, Pool};
use super::rates::Rates;
use crate::sys::span::Span;

/// Frames in one write.
const BATCH: usize = 32;

/// What a stream's rail is, from the last choice to the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Class {
    Standby,
    Tcp,
    Rdma,
}

/// The message that a frame delivers, or a part of.
#[derive(Clone, Copy)]
pub(super) struct Owner {
    pub serial: u64,
    pub context: u64,
}

struct Kept {
    header: [u8; HEADER_BYTES],
    bytes: Bytes,
    owner: Option<Owner>,
    /// The payload bytes of all frames before it.
    offset: usize,
    /// The open stream that has it, and its end's position in that.
    place: Option<(usize, u64)>,
    /// Whether a stream that has since closed had written it.
    was_written: bool,
}

enum Entry {
    Frame(u64),
    Ack([u8; HEADER_BYTES]),
}

#[derive(Default)]
struct Queue {
    entries: VecDeque<Entry>,
    /// Positions in the stream: where the entries start and end, how far the rail has taken it, and
    /// how far it would survive this process.
    front: u64,
    back: u64,
    written: u64,
    confirmed: u64,
}

#[derive(Default)]
pub(super) struct Writer {
    /// In order, from number `first` on.
    kept: VecDeque<Kept>,
    first: u64,
    /// The payload bytes of all frames so far.
    pushed: usize,
    /// How many frames the peer has taken.
    pub acked: u64,
    /// By stream. A closed one has an empty queue and is not among the `open`.
    classes: Vec<Class>,
    queues: Vec<Queue>,
    open: Vec<usize>,
    /// The open streams of the highest class. The first is the *home* of all but long messages.
    active: Vec<usize>,
    rates: Rates,
}

impl Writer {
    pub fn add(&mut self, class: Class, speed: Option<u32>) -> usize {
        self.classes.push(class);
        self.queues.push(Queue::default());
        self.rates.add(speed);
        self.queues.len() - 1
    }

    pub fn set_class(&mut self, stream: usize, class: Class) {
        self.classes[stream] = class;
        self.choose();
    }

    pub fn open(&mut self, stream: usize) {
        self.close(stream);
        self.open.push(stream);
        self.choose();
    }

    pub fn close(&mut self, stream: usize) {
        let written = std::mem::take(&mut self.queues[stream]).written;
        for kept in &mut self.kept {
            let place = kept.place.take_if(|place| place.0 == stream);
            kept.was_written |= place.is_some_and(|(_, end)| end <= written);
        }
        self.open.retain(|&it| it != stream);
        self.rates.interrupt();
        self.choose();
    }

    /// The class of the streams that are in use.
    pub fn class(&self) -> Option<Class> {
        self.active.first().map(|&home| self.classes[home])
    }

    pub fn is_home(&self, stream: usize) -> bool {
        self.active.first() == Some(&stream)
    }

    pub fn is_striping(&self) -> bool {
        self.active.len() > 1
    }

    pub fn has_output(&self, stream: usize) -> bool {
        !self.queues[stream].entries.is_empty()
    }

    pub fn next_number(&self) -> u64 {
        self.first + self.kept.len() as u64
    }

    /// The stream and the length of each of the next frames, if they are to be one long message.
    pub fn cut(&mut self, len: usize, now: Duration) -> Vec<(usize, usize)> {
        self.choose_home();
        let number = self.next_number();
        self.rates.cut((len, number), &self.active, now)
    }

    /// Keeps the next frame, and queues it in this stream, or else at home.
    pub fn push(
        &mut self,
        header: Header,
        (bytes, owner): (Bytes, Option<Owner>),
        on: Option<usize>,
    ) {
        let offset = self.pushed;
        self.pushed = offset.wrapping_add(bytes.span().len());
        let kept =
            Kept { header: header.encode(), bytes, owner, offset, place: None, was_written: false };
        self.kept.push_back(kept);
        if let Some(stream) = on.or(self.active.first().copied()) {
            self.place(header.number, stream);
        }
    }

    /// One that waits for room is enough.
    pub fn takes_ack(&self, stream: usize) -> bool {
        self.is_home(stream) && !matches!(self.queues[stream].entries.back(), Some(Entry::Ack(_)))
    }

    pub fn push_ack(&mut self, stream: usize, ack: Header) {
        self.queues[stream].back += HEADER_BYTES as u64;
        self.queues[stream].entries.push_back(Entry::Ack(ack.encode()));
    }

    /// Offers a queue to `write` until that takes less than all, and tells if it took anything.
    pub fn write(&mut self, stream: usize, mut write: impl FnMut(&[Span<'_>]) -> usize) -> bool {
        let Queue { entries, front, written, .. } = &mut self.queues[stream];
        let (before, mut has_room) = (*written, true);
        while has_room && !entries.is_empty() {
            let (mut spans, mut ends) = ([[Span::EMPTY; 2]; BATCH], [u64::MAX; BATCH]);
            let (mut skipped, mut end) = ((*written - *front) as usize, *front);
            for (index, entry) in entries.iter().take(BATCH).enumerate() {
                let (header, payload) = match entry {
                    Entry::Ack(header) => (header, Span::EMPTY),
                    Entry::Frame(number) => {
                        let kept = &self.kept[(number - self.first) as usize];
                        (&kept.header, kept.bytes.span())
                    }
                };
                end += (HEADER_BYTES + payload.len()) as u64;
                let payload = payload.skip(skipped.saturating_sub(HEADER_BYTES));
                let header = Span::from(&header[..]).skip(std::mem::take(&mut skipped));
                (spans[index], ends[index]) = ([header, payload], end);
            }
            *written += write(spans[..entries.len().min(BATCH)].as_flattened()) as u64;
            has_room = *written == end;
            for end in ends.into_iter().take_while(|end| end <= written) {
                entries.pop_front();
                *front = end;
            }
        }
        *written > before
    }

    pub fn confirm(&mut self, stream: usize, position: u64) {
        self.queues[stream].confirmed = position.min(self.queues[stream].written);
    }

    /// Takes an acknowledgement, and drops the frames that no stream needs any more. It gives
    /// `sent` the serial number of each message that is among them to its end.
    #[inline]
    pub fn take_ack(
        &mut self,
        (acked, early): (u64, u128),
        (now, pool): (Duration, &mut Pool),
        mut sent: impl FnMut(u64),
    ) {
        self.acked = self.acked.max(acked);
        let is_early = |place| place < u128::BITS.into() && early >> place & 1 == 1;
        self.rates.note_ack(|number| number.checked_sub(acked).is_none_or(is_early), now);
        while self.is_finished(self.first)
            && let Some(Kept { bytes, owner, .. }) = self.kept.pop_front()
        {
            self.first += 1;
            bytes.recycle(pool);
            let next = self.kept.front().and_then(|it| it.owner).map(|it| it.serial);
            owner.map(|it| it.serial).filter(|&it| Some(it) != next).map(&mut sent);
        }
    }

    /// Whether these frames would reach the peer even if this process exited now. One that has
    /// exited may have taken all that was ever written.
    pub fn has_sent(&self, frames: Range<u64>, has_peer_exited: bool) -> bool {
        (frames.start.max(self.acked)..frames.end).all(|number| {
            let Kept { place, was_written, .. } = self.kept[(number - self.first) as usize];
            let reaches = |mark: fn(&Queue) -> u64| {
                place.is_some_and(|(stream, end)| end <= mark(&self.queues[stream]))
            };
            reaches(|it| it.confirmed)
                || has_peer_exited && (was_written || reaches(|it| it.written))
        })
    }

    /// The payload bytes of the frames that are kept.
    pub fn backlog(&self) -> usize {
        self.kept.front().map_or(0, |it| self.pushed.wrapping_sub(it.offset))
    }

    /// Stops using the lent memory of these frames. Those that may be needed again get a copy.
    pub fn release(&mut self, frames: Range<u64>, pool: &mut Pool) {
        for number in frames.start.max(self.first)..frames.end {
            let is_finished = self.is_finished(number);
            let bytes = &mut self.kept[(number - self.first) as usize].bytes;
            if let Bytes::Lent(span) = *bytes {
                *bytes = if is_finished { Bytes::NONE } else { Bytes::Owned(pool.copy(span)) };
            }
        }
    }

    pub fn release_context(&mut self, context: u64, pool: &mut Pool) {
        for number in self.first..self.next_number() {
            let owner = self.kept[(number - self.first) as usize].owner;
            if owner.is_some_and(|owner| owner.context == context) {
                self.release(number..number + 1, pool);
            }
        }
    }

    /// A frame that is being repeated may be acknowledged before it is written to its end.
    fn is_finished(&self, number: u64) -> bool {
        number < self.acked
            && (self.kept[(number - self.first) as usize].place)
                .is_none_or(|(stream, end)| end <= self.queues[stream].written)
    }

    fn place(&mut self, number: u64, stream: usize) {
        let (kept, queue) =
            (&mut self.kept[(number - self.first) as usize], &mut self.queues[stream]);
        queue.back += (HEADER_BYTES + kept.bytes.span().len()) as u64;
        queue.entries.push_back(Entry::Frame(number));
        kept.place = Some((stream, queue.back));
    }

    /// Picks the streams to use, and gives the home all frames that have none.
    fn choose(&mut self) {
        let best = self.open.iter().map(|&it| self.classes[it]).max();
        let home = self.active.first().copied();
        self.active =
            self.open.iter().copied().filter(|&it| Some(self.classes[it]) == best).collect();
        self.active.sort_by_key(|&it| Some(it) != home);
        self.choose_home();
        let Some(&home) = self.active.first() else { return };
        for number in self.acked..self.next_number() {
            if self.kept[(number - self.first) as usize].place.is_none() {
                self.place(number, home);
            }
        }
    }

    /// Only for a much faster one, since the peer looks first where it last found something.
    fn choose_home(&mut self) {
        for index in 1..self.active.len() {
            if self.rates.of(self.active[index]) > 2.0 * self.rates.of(self.active[0]) {
                self.active.swap(0, index);
            }
        }
    }
}

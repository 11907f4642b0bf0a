//! Prefix reductions.
//!
//! A rank collects a table with a row from each rank, and folds each row into the next. So an element
//! is reduced from left to right, whatever the size and the cluster. For short data each rank has the
//! whole table. Otherwise each has some of its columns, and sends every rank its row of those.

use std::ptr;

use hccl::internal::{StreamExt, raw_parts};
use hccl::{Blocks, DataType, Reduction, Stream};
use hcomm::kernel::{Reducer, Store};
use pyo3::exceptions::PyValueError;

use super::output::Output;
use super::{Answer, Communicator, Object};
use crate::array::{Sides, Template, deliver, scratch};
use crate::tracks::Route;

/// The largest table that every rank collects whole, which saves an exchange.
const MOST_GATHERED_BYTES: usize = 64 << 10;

/// A multiple of every scalar's size.
const CACHE_LINE: usize = 64;

pub(super) fn scan<'py>(
    this: &Communicator,
    (data, out): (Object<'_, 'py>, Option<Object<'_, 'py>>),
    (op, is_exclusive): (&str, bool),
    wait: bool,
) -> Answer<'py> {
    this.refuse_in_capture("a scan; end the capture first")?;
    let (world, rank, ranks) = (this.world()?, this.rank(), this.size());
    let out = Output::or_new(out, || Template::of(data))?;
    let arrays = Sides::Both(data, out.array()).borrow()?;
    let (from, into, bytes) = arrays.for_copy()?;
    let (scalar, reduction) = (arrays.element.scalar, arrays.element.reduction(op)?);
    let reducer = Reducer::new(scalar, reduction).filter(|_| reduction != Reduction::Average);
    let reducer =
        reducer.ok_or_else(|| PyValueError::new_err("a scan has no avg; divide a sum"))?;

    let (len, is_short) = (bytes / scalar.size(), bytes <= MOST_GATHERED_BYTES / ranks);
    let columns = Vec::from_iter((0..ranks).map(|it| len / ranks + usize::from(it < len % ranks)));
    let width = if is_short { len } else { columns[rank] };
    let (row_bytes, widths) = (width * scalar.size(), vec![width; ranks]);
    // The ranks' rows follow one of the identity, with which an exclusive scan begins.
    let mut memory = scratch(row_bytes.saturating_mul(ranks + 1))?;
    if is_exclusive {
        memory.resize(row_bytes.div_ceil(size_of::<u64>()), arrays.element.identity(reduction));
    }
    let start = memory.as_mut_ptr().cast::<u8>();
    let rows = start.wrapping_add(row_bytes);
    let results = if is_exclusive { start } else { rows };
    let rounds_once = matches!(scalar, DataType::F8E4M3 | DataType::F8E5M2);
    let mut table = Table { rows, row_bytes, ranks, reducer, rounds_once, done: 0 };

    let tasks = |_: &_, stream: &Stream| {
        // SAFETY: each use is within `arrays` or `memory`, which `compound` keeps until it is over.
        let on = |input, output| unsafe { raw_parts(Some(input), output, scalar, Some(stream)) };
        // This has the ranks compare what the exchanges do not show: the type and the kind of scan.
        let nothing = on((ptr::null(), 0), (ptr::null_mut(), 0));
        match is_exclusive {
            true => world.reduce_scatter(nothing, reduction)?,
            false => world.all_reduce(nothing, reduction)?,
        }
        let (columns, widths) = (Blocks::packed(&columns), Blocks::packed(&widths));
        let collecting = on((from, len), (rows, ranks * width));
        match is_short {
            true => world.all_gather(collecting)?,
            false => world.all_to_all_v(collecting, columns, widths)?,
        }
        // SAFETY: as above.
        stream.compute(move |bytes| unsafe { table.accumulate(bytes) })?;
        if is_short {
            let own = Row { from: results.wrapping_add(rank * bytes), into, bytes };
            // SAFETY: as above.
            deliver(stream, move |_| unsafe { own.copy() })?;
        } else {
            world.all_to_all_v(on((results, ranks * width), (into, len)), widths, columns)?;
        }
        Ok(None)
    };
    let request = this.compound(data.py(), Route::Collectives, (arrays, memory), wait, tasks);
    out.answer(request?, wait)
}

struct Table {
    rows: *mut u8,
    row_bytes: usize,
    ranks: usize,
    reducer: Reducer,
    /// Whether each row is folded from all the original ones up to it.
    rounds_once: bool,
    /// The bytes of each row that are folded.
    done: usize,
}

// SAFETY: the memory belongs to no thread.
unsafe impl Send for Table {}

impl Table {
    /// Folds about `bytes` more, and says whether that was all.
    ///
    /// # Safety
    /// The rows are valid and used by nothing else.
    unsafe fn accumulate(&mut self, bytes: usize) -> bool {
        let Self { rows, row_bytes, ranks, reducer, rounds_once, done } = *self;
        let len = bytes.div_ceil(ranks).next_multiple_of(CACHE_LINE).min(row_bytes - done);
        let part = |rank: usize| rows.wrapping_add(rank * row_bytes + done);
        let parts = Vec::from_iter((0..ranks).map(|rank| part(rank).cast_const()));
        // SAFETY: the caller vouches for the rows, and these are whole scalars of each.
        let fold = |first: usize, last: usize| unsafe {
            reducer.fold(part(last), &parts[first..=last], len, None, Store::Cached);
        };
        match rounds_once {
            true => (1..ranks).rev().for_each(|rank| fold(0, rank)),
            false => (1..ranks).for_each(|rank| fold(rank - 1, rank)),
        }
        self.done += len;
        self.done == row_bytes
    }
}

/// A short scan's result, and its output.
struct Row {
    from: *const u8,
    into: *mut u8,
    bytes: usize,
}

// SAFETY: the memory belongs to no thread.
unsafe impl Send for Row {}

impl Row {
    /// Copies it all, and says so.
    ///
    /// # Safety
    /// Both sides are valid.
    unsafe fn copy(&self) -> bool {
        if self.bytes > 0 {
            // SAFETY: the caller vouches for both, and the table is no part of any array.
            unsafe { self.from.copy_to_nonoverlapping(self.into, self.bytes) };
        }
        true
    }
}

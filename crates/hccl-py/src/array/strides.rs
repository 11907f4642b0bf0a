//! Where the elements of a strided array lie, and copying them to and from C order.

use std::ops::Range;

/// Contiguous rows of up to this many bytes are copied whole.
const LONGEST_ITEM: usize = 4 << 10;

#[derive(Clone, Copy)]
struct Axis {
    extent: usize,
    /// In bytes.
    stride: isize,
}

/// Items of contiguous bytes, at least one, along as few axes as will do.
#[derive(Clone)]
pub(super) struct Strides {
    start: *mut u8,
    item: usize,
    inner: Axis,
    outer: Vec<Axis>,
}

#[derive(Clone, Copy)]
pub(super) enum Direction {
    Pack,
    Unpack,
}

impl Strides {
    /// `axes` are extents and strides, the outermost first. The elements, of this `size`, must have
    /// fewer bytes in all than an address can count.
    pub fn new(start: *mut u8, size: usize, axes: impl Iterator<Item = (usize, isize)>) -> Self {
        let mut outer = Vec::<Axis>::new();
        for (extent, stride) in axes.filter(|&(extent, _)| extent > 1) {
            let continued =
                outer.pop_if(|it| Some(it.stride) == stride.checked_mul(extent as isize));
            outer.push(Axis { extent: extent * continued.map_or(1, |it| it.extent), stride });
        }
        let row = outer.pop_if(|it| it.stride == size as isize && it.extent <= LONGEST_ITEM / size);
        let item = size * row.map_or(1, |row| row.extent);
        Self { start, item, inner: outer.pop().unwrap_or(Axis { extent: 1, stride: 0 }), outer }
    }

    fn axes(&self) -> impl Iterator<Item = &Axis> {
        self.outer.iter().chain([&self.inner])
    }

    /// From the lowest address to just past the highest.
    pub fn span(&self) -> Range<usize> {
        let reaches = || self.axes().map(|it| it.stride.saturating_mul(it.extent as isize - 1));
        let add = usize::saturating_add_signed;
        let lowest = reaches().filter(|&reach| reach < 0).fold(self.start.addr(), add);
        lowest..reaches().filter(|&reach| reach > 0).fold(self.start.addr() + self.item, add)
    }

    /// Whether an axis steps by less than the shorter ones span, as that of a broadcast does.
    pub fn may_overlap_itself(&self) -> bool {
        let mut axes = Vec::from_iter(self.axes().filter(|axis| axis.extent > 1));
        axes.sort_by_key(|axis| axis.stride.unsigned_abs());
        let widen = |span: usize, axis: &&Axis| {
            let step = axis.stride.unsigned_abs();
            (step >= span).then(|| span.saturating_add(step.saturating_mul(axis.extent - 1)))
        };
        axes.iter().try_fold(self.item, widen).is_none()
    }

    /// A copy to or from `packed`, in the form that `StreamExt::compute` takes.
    ///
    /// # Safety
    /// Whenever the result is called, the elements and as many bytes at `packed` are valid, and the
    /// side that it copies to is writable.
    pub unsafe fn copier(
        &self,
        packed: *mut u8,
        direction: Direction,
    ) -> impl FnMut(usize) -> bool + Send + use<> {
        let items = self.axes().map(|axis| axis.extent).product();
        let mut copier = Copier { strides: self.clone(), packed, direction, left: 0..items };
        move |bytes| copier.advance(bytes)
    }
}

struct Copier {
    strides: Strides,
    packed: *mut u8,
    direction: Direction,
    /// The numbers of the items that are yet to be copied.
    left: Range<usize>,
}

// SAFETY: the memory belongs to no thread.
unsafe impl Send for Copier {}

impl Copier {
    fn advance(&mut self, bytes: usize) -> bool {
        let Strides { start, item, inner, ref outer } = self.strides;
        let end = self.left.start + self.left.len().min(bytes.div_ceil(item));
        while self.left.start < end {
            let next = self.left.start;
            let (mut row, column) = (next / inner.extent, next % inner.extent);
            let mut first = start.wrapping_offset(column as isize * inner.stride);
            for axis in outer.iter().rev() {
                first = first.wrapping_offset((row % axis.extent) as isize * axis.stride);
                row /= axis.extent;
            }
            let count = (inner.extent - column).min(end - next);
            let strided = (first, inner.stride);
            let packed = (self.packed.wrapping_add(next * item), item as isize);
            let (from, into) = match self.direction {
                Direction::Pack => (strided, packed),
                Direction::Unpack => (packed, strided),
            };
            // SAFETY: these are items of one row, for which the caller of `copier` vouches.
            unsafe {
                // With a constant size, each item is one load and one store.
                match item {
                    _ if from.1 == into.1 => copy(from, into, 1, count * item),
                    1 => copy(from, into, count, 1),
                    2 => copy(from, into, count, 2),
                    4 => copy(from, into, count, 4),
                    8 => copy(from, into, count, 8),
                    16 => copy(from, into, count, 16),
                    _ => copy(from, into, count, item),
                }
            }
            self.left.start += count;
        }
        self.left.is_empty()
    }
}

/// Each side is a start and a stride.
///
/// # Safety
/// Both have `count` items of this `size`, and share none.
#[inline(always)]
unsafe fn copy(from: (*mut u8, isize), into: (*mut u8, isize), count: usize, size: usize) {
    for index in 0..count as isize {
        // SAFETY: the caller vouches for each item.
        unsafe {
            from.0
                .offset(index * from.1)
                .copy_to_nonoverlapping(into.0.offset(index * into.1), size)
        };
    }
}

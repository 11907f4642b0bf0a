//! A buffer's sums in one window. Most spans hold one sum throughout, which is then handled once.

use crate::schedule::Span;

/// The sums of a span.
#[derive(Clone, Copy)]
pub(super) enum Values<'a> {
    Same(u64),
    /// Every `stride`th of these.
    Each {
        sums: &'a [u64],
        stride: usize,
    },
}

impl Values<'_> {
    pub fn position(self, is_sought: impl Fn(u64) -> bool) -> Option<(usize, u64)> {
        match self {
            Self::Same(sum) => is_sought(sum).then_some((0, sum)),
            Self::Each { sums, stride } => {
                sums.iter().copied().step_by(stride).enumerate().find(|&(_, sum)| is_sought(sum))
            }
        }
    }
}

#[derive(Clone, Default)]
pub(super) struct Cells {
    /// What all cells hold while `each` is empty.
    same: u64,
    each: Vec<u64>,
}

/// Memory that cells have given up. Few ranks need any in one window, and others do in the next.
pub(super) type Spare = Vec<Vec<u64>>;

impl Cells {
    pub fn fill(&mut self, sum: u64, spare: &mut Spare) {
        self.same = sum;
        if !self.each.is_empty() {
            self.each.clear();
            spare.push(std::mem::take(&mut self.each));
        }
    }

    pub fn read(&self, cells: Span) -> Values<'_> {
        if self.each.is_empty() {
            return Values::Same(self.same);
        }
        let (sums, stride) = (&self.each[cells.first..=cells.nth(cells.count - 1)], cells.stride);
        match sums.iter().step_by(stride).fold(0, |differs, sum| differs | (sum ^ sums[0])) {
            0 => Values::Same(sums[0]),
            _ => Values::Each { sums, stride },
        }
    }

    /// Writes some of the window's `width` cells.
    pub fn write(&mut self, cells: Span, values: Values<'_>, width: usize, spare: &mut Spare) {
        if let Values::Same(sum) = values
            && cells.count == width
        {
            return self.fill(sum, spare);
        }
        if self.each.is_empty() {
            self.each = spare.pop().unwrap_or_default();
            self.each.resize(width, self.same);
        }
        let cells = self.each[cells.first..].iter_mut().step_by(cells.stride).take(cells.count);
        match values {
            Values::Same(sum) => cells.for_each(|cell| *cell = sum),
            Values::Each { sums, stride } => {
                cells.zip(sums.iter().step_by(stride)).for_each(|(cell, sum)| *cell = *sum);
            }
        }
    }
}

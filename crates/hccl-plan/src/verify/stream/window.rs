//! The blocks that are followed together, and the part of a span that lies among them.

use std::ops::Range;

use crate::schedule::Span;

/// Data never changes blocks, so any set of blocks can be followed without the rest.
#[derive(Clone, Debug)]
pub(super) enum Window {
    Adjacent(Range<usize>),
    /// Every block whose number ends in these `bits` bits. A level's spans are evenly spaced too, so
    /// most of them miss such a window or fill it.
    Spaced {
        first: usize,
        bits: u32,
        blocks: usize,
    },
}

/// The blocks of a span that are in a window, of which there is at least one.
#[derive(Clone, Copy)]
pub(super) struct Part {
    pub blocks: Span,
    /// Their places in the window.
    pub cells: Span,
    /// They are every `period`th of the span's, after the first `skipped`.
    pub skipped: usize,
    pub period: usize,
}

impl Window {
    pub fn len(&self) -> usize {
        match *self {
            Self::Adjacent(ref range) => range.len(),
            Self::Spaced { first, bits, blocks } => (blocks - first).div_ceil(1 << bits),
        }
    }

    /// `span` has at least one block.
    #[inline(always)]
    pub fn clip(&self, span: Span) -> Option<Part> {
        match *self {
            Self::Adjacent(ref range) => clip_to_range(span, range),
            Self::Spaced { first, bits, .. } => {
                // All of the span's blocks end in the same `fixed` bits.
                let fixed =
                    if span.count == 1 { bits } else { span.stride.trailing_zeros().min(bits) };
                let gap = first.wrapping_sub(span.first);
                if gap.trailing_zeros() < fixed {
                    return None;
                }
                let period = 1 << (bits - fixed);
                let skipped = (gap >> fixed).wrapping_mul(inverse(span.stride >> fixed)) % period;
                let count = span.count.checked_sub(skipped + 1)? / period + 1;
                let blocks = Span { count, stride: span.stride * period, ..span.after(skipped) };
                let stride = (blocks.stride >> bits).max(1);
                let cells = Span { first: blocks.first >> bits, stride, ..blocks };
                Some(Part { blocks, cells, skipped, period })
            }
        }
    }
}

fn clip_to_range(span: Span, range: &Range<usize>) -> Option<Part> {
    if span.first >= range.end || span.nth(span.count - 1) < range.start {
        return None;
    }
    let stride = span.stride.max(1);
    let before = |bound: usize| bound.saturating_sub(span.first).div_ceil(stride).min(span.count);
    let (skipped, end) =
        if span.count == 1 { (0, 1) } else { (before(range.start), before(range.end)) };
    (skipped < end).then(|| {
        let blocks = Span { count: end - skipped, stride, ..span.after(skipped) };
        let cells = Span { first: blocks.first - range.start, ..blocks };
        Part { blocks, cells, skipped, period: 1 }
    })
}

/// The inverse of an odd number modulo 2²⁴, by Newton's method: each step doubles the right bits.
fn inverse(odd: usize) -> usize {
    (0..3).fold(odd, |guess, _| guess.wrapping_mul(2_usize.wrapping_sub(odd.wrapping_mul(guess))))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schedule::Buffer::Input;

    #[test]
    fn a_spaced_window_clips_a_span_to_the_blocks_that_both_have() {
        let windows = (0..6).flat_map(|bits| (0..1 << bits).map(move |first| (first, bits)));
        for (first, bits) in windows.chain([(77_777, 20)]) {
            let window = Window::Spaced { first, bits, blocks: usize::MAX };
            for (start, stride) in (0..9).flat_map(|start| (1..=24).map(move |it| (start, it))) {
                let long = if (start, stride) == (2, 11) { 1 << bits } else { 9 };
                for count in [1, 2, 40, long] {
                    let span = Span { buffer: Input, first: start, count, stride };
                    let shared =
                        span.numbers().enumerate().filter(|it| it.1 % (1 << bits) == first);
                    let clipped = window.clip(span).into_iter().flat_map(|part| {
                        assert!(
                            part.cells.numbers().eq(part.blocks.numbers().map(|it| it >> bits))
                        );
                        (part.skipped..).step_by(part.period).zip(part.blocks.numbers())
                    });
                    assert!(clipped.eq(shared), "{span:?} in {window:?}");
                }
            }
        }
    }
}

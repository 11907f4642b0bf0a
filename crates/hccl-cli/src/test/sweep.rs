//! Which sizes to test.

use std::iter;

use anyhow::{Result, ensure};

use crate::say;

const DEFAULT_MIN: usize = 16;
const DEFAULT_MAX: usize = 64 << 20;
const DEFAULT_FACTOR: f64 = 4.0;
/// Beyond any memory, yet far from overflowing when rounded up or doubled.
const LARGEST: usize = 1 << 50;

#[derive(Default, clap::Args)]
pub struct SizeOptions {
    /// The first size in bytes, with an optional K, M or G
    #[arg(short = 'b', long = "minbytes", value_name = "SIZE", value_parser = parse_size)]
    min: Option<usize>,
    /// The largest size
    #[arg(short = 'e', long = "maxbytes", value_name = "SIZE", value_parser = parse_size)]
    max: Option<usize>,
    /// Bytes added at each step; 0 repeats the first size for ever
    #[arg(short = 'i', long = "stepbytes", value_name = "BYTES")]
    step: Option<usize>,
    /// The multiplier at each step, which wins over -i
    #[arg(short = 'f', long = "stepfactor", value_name = "FACTOR", value_parser = parse_factor)]
    factor: Option<f64>,
}

pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    let units = [(['K', 'k'], 1 << 10), (['M', 'm'], 1 << 20), (['G', 'g'], 1 << 30)];
    let with_unit =
        units.iter().find_map(|&(suffix, unit)| Some((text.strip_suffix(suffix)?, unit)));
    let (digits, unit) = with_unit.unwrap_or((text, 1));
    let size = digits.parse::<usize>().ok().and_then(|number| number.checked_mul(unit));
    size.filter(|size| (1..=LARGEST).contains(size))
        .ok_or("give a whole number of bytes from 1 to 2^50, such as 4096, 8K, 64M or 1G")
}

fn parse_factor(text: &str) -> Result<f64, &'static str> {
    let factor = text.parse::<f64>().ok().filter(|factor| factor.is_finite() && *factor > 1.0);
    factor.ok_or("give a number above 1")
}

#[derive(Clone, Copy)]
enum Step {
    Add(usize),
    Multiply(f64),
}

#[derive(Clone, Copy)]
pub struct Sweep {
    pub min: usize,
    pub max: usize,
    step: Step,
}

impl SizeOptions {
    pub fn warn_of_unused_step(&self) {
        if self.step.is_some() && self.factor.is_some() {
            say("--stepfactor wins over --stepbytes; give only one");
        }
    }

    fn step(&self) -> Option<Step> {
        self.factor.map(Step::Multiply).or(self.step.map(Step::Add))
    }
}

impl Sweep {
    pub fn of_tester(options: &SizeOptions) -> Result<Self> {
        let (min, max) = (options.min.unwrap_or(DEFAULT_MAX), options.max.unwrap_or(DEFAULT_MAX));
        ensure!(min <= max, "--minbytes is {min}, above --maxbytes, {max}; lower it");
        let tenth = Step::Add(((max - min) / 10).max(1));
        Ok(Self { min, max, step: options.step().unwrap_or(tenth) })
    }

    /// As the tester's when both bounds are given. A missing one opens the range instead.
    pub fn of_hccl_test(options: &SizeOptions) -> Result<Self> {
        let (min, max) = match (options.min, options.max) {
            (Some(_), Some(_)) => return Self::of_tester(options),
            (Some(min), None) => (min, DEFAULT_MAX.max(min)),
            (None, Some(max)) => (DEFAULT_MIN.min(max), max),
            (None, None) => (DEFAULT_MIN, DEFAULT_MAX),
        };
        Ok(Self { min, max, step: options.step().unwrap_or(Step::Multiply(DEFAULT_FACTOR)) })
    }

    /// Rounds as the tester does where each rank has a block.
    pub fn shared_among(self, ranks: usize) -> Self {
        let round = |bound: usize| {
            let unit = if bound > 16 << 20 { 512 * ranks } else { ranks };
            bound.max(unit) / unit * unit
        };
        let step = match self.step {
            Step::Add(bytes) => Step::Add(bytes.min(LARGEST).next_multiple_of(ranks)),
            multiply => multiply,
        };
        let min = round(self.min);
        Self { min, max: round(self.max).max(min), step }
    }

    pub fn sizes(self) -> impl Iterator<Item = usize> {
        let next = move |&size: &usize| match self.step {
            Step::Add(bytes) => size.checked_add(bytes),
            // Truncation alone would keep 1 x 1.5 at 1 for ever.
            Step::Multiply(factor) => {
                size.checked_add(1).max(Some((size as f64 * factor) as usize))
            }
        };
        iter::successors(Some(self.min), next).take_while(move |&size| size <= self.max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sweep(min: usize, max: usize, step: Option<usize>, factor: Option<f64>) -> Sweep {
        Sweep::of_hccl_test(&SizeOptions { min: Some(min), max: Some(max), step, factor }).unwrap()
    }

    fn sizes(sweep: Sweep) -> Vec<usize> {
        sweep.sizes().take(20).collect()
    }

    #[test]
    fn the_tester_tries_one_size_by_default_and_hccl_test_a_range() {
        assert_eq!(sizes(Sweep::of_tester(&SizeOptions::default()).unwrap()), [64 << 20]);
        let range = sizes(Sweep::of_hccl_test(&SizeOptions::default()).unwrap());
        assert_eq!((range[0], range[1], range.last()), (16, 64, Some(&(64 << 20))));
    }

    #[test]
    fn only_a_step_of_zero_never_ends() {
        assert_eq!(sizes(sweep(100, 200, None, None)).len(), 11);
        assert_eq!(sizes(sweep(5, 7, None, None)), [5, 6, 7]);
        assert_eq!(sizes(sweep(1, 6, Some(0), Some(1.5))), [1, 2, 3, 4, 6]);
        assert_eq!(sizes(sweep(1, 6, None, Some(1e300))), [1]);
        assert_eq!(sizes(sweep(3, 6, Some(usize::MAX), None).shared_among(3)), [3]);
        assert_eq!(sizes(sweep(5, 7, Some(0), None)), [5; 20]);
    }

    #[test]
    fn blocks_round_the_bounds_and_the_step() {
        assert_eq!(sizes(sweep(8192, 16384, None, Some(2.0)).shared_among(3)), [8190, 16380]);
        assert_eq!(sizes(sweep(1, 16, Some(4), None).shared_among(3)), [3, 9, 15]);
        assert_eq!(sizes(sweep(64 << 20, 64 << 20, None, None).shared_among(3)), [67_107_840]);
        let straddling = sweep(16 << 20, (16 << 20) + 1, None, None).shared_among(3);
        assert_eq!(sizes(straddling), [(16 << 20) - 1]);
    }

    #[test]
    fn sizes_take_one_suffix() {
        assert_eq!(["7", "8k", "2M", "1g"].map(parse_size), [7, 8192, 2 << 20, 1 << 30].map(Ok));
        for bad in ["", "0", "K", "1KK", "1.5M", "-1", "1é", "99999999999G"] {
            assert!(parse_size(bad).is_err(), "{bad}");
        }
    }
}

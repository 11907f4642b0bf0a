//! Timing and checking one size.

use anyhow::Result;
use hccl::{Communicator, Reduction};

use super::call::Call;
use super::check::{Checker, Faults};
use super::operator::Operator;
use super::options::{CheckLevel, Options};
use super::shape::Shape;
use super::values::Values;

/// The check's result on all ranks together.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Success,
    Failed,
    Unchecked,
}

pub struct Outcome {
    pub shape: Shape,
    /// The mean time of a call on this rank.
    pub microseconds: f64,
    pub verdict: Verdict,
    pub own_faults: Option<Faults>,
}

pub struct Trial<'a> {
    world: &'a Communicator,
    options: &'a Options,
    shape: Shape,
    call: Call<'a>,
}

impl<'a> Trial<'a> {
    pub fn new(
        world: &'a Communicator,
        operator: Operator,
        options: &'a Options,
        size: usize,
    ) -> Result<Self> {
        let shape = Shape {
            operator,
            rank: world.rank(),
            ranks: world.size(),
            root: options.root,
            element_size: options.data_type.value.size(),
            size,
            in_place: options.in_place,
        };
        Ok(Self { world, options, shape, call: Call::new(world, shape, options)? })
    }

    pub fn run(mut self) -> Result<Outcome> {
        let microseconds = self.time()?;
        let (verdict, own_faults) = match self.options.check {
            CheckLevel::Off => (Verdict::Unchecked, None),
            CheckLevel::On | CheckLevel::Detailed => self.check()?,
        };
        Ok(Outcome { shape: self.shape, microseconds, verdict, own_faults })
    }

    fn time(&mut self) -> Result<f64> {
        self.prepare(0)?;
        // Ranks finish filling at different times, and there may be no warm-up to absorb that.
        self.world.barrier()?;
        let Options { warmup_iters, iters, only_device_time, .. } = *self.options;
        let time = match only_device_time {
            0 => self.call.time(warmup_iters, iters)?,
            _ => self.call.time_without_queueing(warmup_iters, iters)?,
        };
        Ok(time.as_secs_f64() * 1e6 / f64::from(iters))
    }

    fn check(&mut self) -> Result<(Verdict, Option<Faults>)> {
        // New values, so that nothing left over from an earlier call can pass.
        let checker = self.prepare(self.shape.size as u64)?;
        self.call.repeat(1)?;
        let faults = self.call.with_memory(|memory| checker.faults(memory))?;
        let mut any_failed = [u8::from(faults.is_some())];
        self.world.all_reduce(&mut any_failed, Reduction::Max)?;
        // The library under test carries the news, so a rank also trusts its own finding.
        let failed = any_failed != [0] || faults.is_some();
        Ok((if failed { Verdict::Failed } else { Verdict::Success }, faults))
    }

    fn prepare(&mut self, seed: u64) -> Result<Checker> {
        let Self { shape, options, .. } = *self;
        let reduction = shape.operator.reduces().then_some(options.reduction().value);
        let values =
            Values { data_type: options.data_type.value, reduction, ranks: shape.ranks, seed };
        let checker = Checker { shape, values };
        self.call.with_memory(|memory| checker.prepare(memory))?;
        Ok(checker)
    }
}

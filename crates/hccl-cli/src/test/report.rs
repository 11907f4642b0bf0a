//! Printing results.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde_json::json;

use super::check::Faults;
use super::memory::DeviceKind;
use super::operator::Operator;
use super::options::{CheckLevel, Options};
use super::sweep::Sweep;
use super::trial::{Outcome, Verdict};
use crate::say;

const TESTER_HEADER: &str =
    "data_size(Bytes): | aveg_time(us): | alg_bandwidth(GB/s): | check_result:";
const TESTER_UNUSED_OP: &str = "Warning: The -o,--op <sum/prod/min/max> option does not take \
                                effect. Check the cmd parameter.";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Table,
    Json,
    /// What scripts written for the tester expect.
    Tester,
}

/// One rank's share of the printing: the root has the rows, and every rank its own faults.
pub struct Report<'a> {
    pub format: Format,
    pub operator: Operator,
    pub options: &'a Options,
    pub rank: usize,
    pub ranks: usize,
}

impl Report<'_> {
    pub fn start(&self, Sweep { min, max, .. }: Sweep) -> Result<()> {
        if self.rank != self.options.root {
            return Ok(());
        }
        self.warn_of_unused_options();
        let Options { iters, warmup_iters, .. } = self.options;
        match self.format {
            Format::Json => Ok(()),
            Format::Table => print(format_args!(
                "{}\n{:>12} {:>12} {:>14} {:>14}  check",
                self.title(),
                "size (B)",
                "time (us)",
                "alg bw (GB/s)",
                "bus bw (GB/s)"
            )),
            Format::Tester => print(format_args!(
                "the minbytes is {min}, maxbytes is {max}, iters is {iters}, \
                 warmup_iters is {warmup_iters}\n{TESTER_HEADER}"
            )),
        }
    }

    pub fn row(&self, outcome: &Outcome) -> Result<()> {
        let &Outcome { shape, microseconds, verdict, ref own_faults } = outcome;
        let (size, options) = (shape.size, self.options);
        if let Some(faults) = own_faults {
            self.faults(size, faults)?;
        }
        if self.rank != options.root {
            return Ok(());
        }
        let bandwidth = shape.bytes() as f64 / microseconds / 1000.0;
        let bus_bandwidth = bandwidth * self.operator.bus_factor(self.ranks);
        let check = match verdict {
            Verdict::Success => Some("success"),
            Verdict::Failed => Some("failed"),
            Verdict::Unchecked => None,
        };
        let word = check.unwrap_or("NULL");
        match self.format {
            Format::Table => print(format_args!(
                "{size:>12} {microseconds:>12.2} {bandwidth:>14.3} {bus_bandwidth:>14.3}  {word}"
            )),
            Format::Tester => {
                if self.has_unused_reduction() {
                    print(TESTER_UNUSED_OP)?;
                }
                print(format_args!(
                    "{size:<17} | {microseconds:<14.2} | {bandwidth:<20.5} | {word}"
                ))
            }
            Format::Json => print(json!({
                "operation": name_of(self.operator),
                "ranks": self.ranks,
                "datatype": options.data_type.name,
                "reduction": self.operator.reduces().then_some(options.reduction().name),
                "algorithm": options.algorithm.map(|forced| forced.name),
                "memory": self.memory(),
                "in_place": options.in_place,
                "only_device_time": options.only_device_time == 1,
                "size": size,
                "count": shape.count(),
                "bytes": shape.bytes(),
                "time_us": microseconds,
                "algorithm_bandwidth": bandwidth,
                "bus_bandwidth": bus_bandwidth,
                "check": check,
            })),
        }
    }

    fn faults(&self, size: usize, Faults { count, first }: &Faults) -> Result<()> {
        let rank = self.rank;
        let detail = match self.options.check {
            CheckLevel::Detailed => first.to_string(),
            _ => "-c 2 shows the first".to_owned(),
        };
        say(format_args!("rank {rank}: {count} wrong elements at size {size}; {detail}"));
        if self.format == Format::Tester {
            print(format_args!(
                "total err is {count}\nlocal rank_id {rank}, check result failed, "
            ))?;
        }
        Ok(())
    }

    fn title(&self) -> String {
        let Options { data_type, in_place, algorithm, iters, .. } = *self.options;
        let parts = [
            Some(name_of(self.operator)),
            Some(data_type.name.to_owned()),
            self.operator.reduces().then(|| self.options.reduction().name.to_owned()),
            Some(format!("{} rank{}", self.ranks, if self.ranks == 1 { "" } else { "s" })),
            Some(format!("{} memory", self.memory())),
            in_place.then(|| "in place".to_owned()),
            algorithm.map(|forced| forced.name.to_owned()),
            (self.options.only_device_time == 1).then(|| "queueing left out".to_owned()),
            Some(format!("mean of {iters}")),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }

    fn memory(&self) -> String {
        match self.options.device {
            DeviceKind::Cpu => name_of(self.options.memory),
            gpu => name_of(gpu),
        }
    }

    fn has_unused_reduction(&self) -> bool {
        self.options.op.is_some() && !self.operator.reduces()
    }

    fn warn_of_unused_options(&self) {
        self.options.sizes.warn_of_unused_step();
        if self.has_unused_reduction() && self.format != Format::Tester {
            say(format_args!("{} does not reduce, so --op has no effect", name_of(self.operator)));
        }
    }
}

fn name_of(choice: impl ValueEnum) -> String {
    choice.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// Writes to standard output in one piece, since ranks share it.
pub fn print(lines: impl Display) -> Result<()> {
    io::stdout().write_all(format!("{lines}\n").as_bytes()).context("cannot print the results")
}

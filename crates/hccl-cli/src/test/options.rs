//! The flags that `hccl test` shares with the tester's programs.

use anyhow::{Result, ensure};
use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::value_parser;
use hccl::{Algorithm, Config, DataType, Reduction};

use super::memory::{DeviceKind, MemoryKind};
use super::operator::Operator;
use super::sweep::SizeOptions;
use super::values;
use crate::spelling::{AnySpelling, any_variant};

const DATA_TYPES: &[(&str, DataType)] = &[
    ("int8", DataType::I8),
    ("int16", DataType::I16),
    ("int32", DataType::I32),
    ("int64", DataType::I64),
    ("int128", DataType::I128),
    ("uint8", DataType::U8),
    ("uint16", DataType::U16),
    ("uint32", DataType::U32),
    ("uint64", DataType::U64),
    ("fp16", DataType::F16),
    ("bfp16", DataType::Bf16),
    ("fp32", DataType::F32),
    ("fp64", DataType::F64),
    ("hif8", DataType::HiF8),
    ("fp8e4m3", DataType::F8E4M3),
    ("fp8e5m2", DataType::F8E5M2),
    ("fp8e8m0", DataType::F8E8M0),
    ("fp8e4m3fnuz", DataType::F8E4M3Fnuz),
    ("fp8e5m2fnuz", DataType::F8E5M2Fnuz),
];

const SUM: Named<Reduction> = Named { name: "sum", value: Reduction::Sum };

const REDUCTIONS: &[(&str, Reduction)] = &[
    (SUM.name, SUM.value),
    ("prod", Reduction::Product),
    ("max", Reduction::Max),
    ("min", Reduction::Min),
    ("avg", Reduction::Average),
    ("band", Reduction::And),
    ("bor", Reduction::Or),
    ("bxor", Reduction::Xor),
];

pub const ALGORITHMS: &[(&str, Algorithm)] = &[
    ("mesh", Algorithm::Mesh),
    ("ring", Algorithm::Ring),
    ("rhd", Algorithm::Rhd),
    ("nhr", Algorithm::Nhr),
    ("nb", Algorithm::Nb),
    ("pairwise", Algorithm::Pairwise),
    ("star", Algorithm::Star),
    ("pipeline", Algorithm::Pipeline),
    ("ahc", Algorithm::Ahc),
];

const ACCELERATORS: [&str; 8] =
    ["default", "host_ts", "aicpu_ts", "aiv", "aiv_only", "ccu_ms", "ccu_sched", "aicpu"];

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    pub sizes: SizeOptions,
    /// Timed calls for each size
    #[arg(short = 'n', long, value_name = "N", default_value_t = 20)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    pub iters: u32,
    /// Untimed calls before them
    #[arg(short, long = "warmup_iters", value_name = "N", default_value_t = 10)]
    pub warmup_iters: u32,
    /// The type of the elements
    #[arg(short, long = "datatype", value_name = "TYPE", default_value = "fp32")]
    #[arg(value_parser = one_of(DATA_TYPES))]
    pub data_type: Named<DataType>,
    /// The reduction [default: sum]
    #[arg(short, long, value_name = "REDUCTION", value_parser = one_of(REDUCTIONS))]
    pub op: Option<Named<Reduction>>,
    /// The root of operations that have one, and the rank that times and prints
    #[arg(short, long, value_name = "RANK", default_value_t = 0)]
    pub root: usize,
    /// Whether to check results
    #[arg(short, long, value_name = "LEVEL", default_value = "1")]
    pub check: CheckLevel,
    /// 1 holds the stream until all calls are queued, to leave that cost out of the time
    #[arg(short = 't', long = "onlydevicetime", value_name = "0|1", default_value_t = 0)]
    #[arg(value_parser = value_parser!(u8).range(..=1))]
    pub only_device_time: u8,
    /// Use one buffer as both input and output
    #[arg(long)]
    pub in_place: bool,
    /// Use this algorithm [default: chosen by size]
    #[arg(long, value_parser = one_of(ALGORITHMS))]
    pub algorithm: Option<Named<Algorithm>>,
    /// Where the buffers live
    #[arg(long, value_name = "KIND", default_value = "runtime")]
    #[arg(value_parser = any_variant::<MemoryKind>())]
    pub memory: MemoryKind,
    // Hidden, since it is not promised until it has run on a GPU.
    #[arg(long, env = "HCCL_DEVICE", default_value = "cpu", hide = true)]
    #[arg(value_parser = any_variant::<DeviceKind>())]
    pub device: DeviceKind,
    #[command(flatten)]
    inert: InertOptions,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The tester's options that have no effect here")]
struct InertOptions {
    /// Devices on each host
    #[arg(short = 'p', long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    npus: Option<u32>,
    /// Use activated memory
    #[arg(short, long = "zero_copy", value_name = "0|1")]
    #[arg(value_parser = value_parser!(u8).range(..=1))]
    zero_copy: Option<u8>,
    /// Use a symmetric window
    #[arg(short = 'm', long = "symmetric_memory", value_name = "0|1")]
    #[arg(value_parser = value_parser!(u8).range(..=1))]
    symmetric_memory: Option<u8>,
    /// Balance the network's load
    #[arg(short = 's', long, value_name = "VALUE")]
    nslb: Option<String>,
    /// The unit that expands operations
    #[arg(short, long, value_name = "MODE")]
    #[arg(value_parser = AnySpelling(PossibleValuesParser::new(ACCELERATORS)))]
    accelerator: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum CheckLevel {
    /// Do not check
    #[value(name = "0")]
    Off,
    /// Check
    #[value(name = "1")]
    On,
    /// Also show the first wrong element
    #[value(name = "2")]
    Detailed,
}

/// A value, and its spelling on the command line.
#[derive(Clone, Copy)]
pub struct Named<T> {
    pub name: &'static str,
    pub value: T,
}

pub fn one_of<T: Copy + Send + Sync>(
    table: &'static [(&'static str, T)],
) -> impl TypedValueParser<Value = Named<T>> {
    AnySpelling(PossibleValuesParser::new(table.iter().map(|&(name, _)| name))).try_map(
        move |given| {
            let entry = table.iter().find(|(name, _)| *name == given);
            entry.map(|&(name, value)| Named { name, value }).ok_or("not a listed value")
        },
    )
}

impl Options {
    pub fn reduction(&self) -> Named<Reduction> {
        self.op.unwrap_or(SUM)
    }

    pub fn config(&self) -> Config {
        self.algorithm.map_or_else(Config::new, |forced| Config::new().algorithm(forced.value))
    }

    /// Checks what no flag can show alone.
    pub fn validate(&self, operator: Operator, ranks: usize) -> Result<()> {
        let (root, Named { name, value: data_type }) = (self.root, self.data_type);
        ensure!(root < ranks, "--root is {root}; it must be below the number of ranks, {ranks}");
        let why = match data_type {
            DataType::HiF8 => ", since this library has no confirmed description of its encoding",
            _ => "",
        };
        ensure!(
            !operator.reduces() || values::can_reduce(data_type),
            "{name} cannot be reduced{why}; pick another --datatype, or an operation that only moves data"
        );
        if let Some(op) = self.op.filter(|_| operator.reduces()) {
            ensure!(
                op.value.applies_to(data_type),
                "{} needs integers, not {name}; pick another --datatype or --op",
                op.name
            );
        }
        ensure!(
            !(self.in_place && operator == Operator::SendRecv),
            "send-recv needs two buffers; leave out --in-place"
        );
        ensure!(
            self.only_device_time == 0 || self.memory == MemoryKind::Runtime,
            "calls on plain memory block, so they cannot be held; leave out --onlydevicetime"
        );
        if self.device == DeviceKind::Cuda {
            ensure!(
                cfg!(feature = "cuda"),
                "--device or HCCL_DEVICE is cuda, but this build is for CPUs; \
                 choose cpu, or build with `--features cuda`"
            );
            ensure!(
                self.memory == MemoryKind::Runtime
                    && self.only_device_time == 0
                    && self.algorithm.is_none(),
                "--memory, --onlydevicetime and --algorithm are not for a GPU; leave them out"
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_choice_of_the_library_has_a_name() {
        fn names_all<T: PartialEq>(table: &[(&str, T)], all: &[T]) -> bool {
            all.iter().all(|choice| table.iter().any(|(_, value)| value == choice))
        }
        assert!(names_all(DATA_TYPES, DataType::ALL));
        assert!(names_all(REDUCTIONS, Reduction::ALL));
        assert!(names_all(ALGORITHMS, Algorithm::ALL));
    }
}

//! The ops, as TensorFlow knows them.

use std::ffi::CStr;
use std::sync::OnceLock;

use crate::error::Result;
use crate::framework::{self, Definition, define};
use crate::kernel::{self, Initialize, Node, ShutDown};

/// TensorFlow's grammar cannot list the 8-bit floats, so `hccl_ops` checks the types instead.
const TYPE: &CStr = c"T: type";
const TYPES: &CStr = c"T: list(type)";
const GROUP: &CStr = c"group: string";
const MATCHING: &CStr = c"matching: {'order', 'name', 'frame'}";
const REDUCTION: &CStr = c"reduction: {'sum', 'prod', 'max', 'min'}";
const ROOT_RANK: &CStr = c"root_rank: int >= 0";
const RANK_SIZE: &CStr = c"rank_size: int >= 1";
const FUSION: &CStr = c"fusion: int";
const FUSION_ID: &CStr = c"fusion_id: int";
/// For the pass that merges nodes: the order in which they were built, and their bytes if known.
const PLACE: &CStr = c"place: int = -1";
const SIZE: &CStr = c"size: int = -1";
const SR_TAG: &CStr = c"sr_tag: int >= 0";

/// Registers the ops with the TensorFlow that this process has imported, and returns their names.
/// Only the first call has any effect.
pub fn register() -> Result<Vec<String>> {
    static NAMES: OnceLock<Result<Vec<String>>> = OnceLock::new();
    let define_all = || {
        framework::load()?;
        let defined = OPS.iter().map(|(define, op)| {
            define(op)?;
            Ok(op.name.to_string_lossy().into_owned())
        });
        defined.collect()
    };
    NAMES.get_or_init(define_all).clone()
}

/// From one tensor to one tensor.
const fn unary(name: &'static CStr, attributes: &'static [&'static CStr]) -> Definition {
    let (inputs, output) = (&[c"input: T"], Some(c"output: T"));
    Definition { name, inputs, output, attributes, keeps_shapes: false }
}

const fn bare(name: &'static CStr) -> Definition {
    Definition { name, inputs: &[], output: None, attributes: &[], keeps_shapes: false }
}

type Define = fn(&Definition) -> Result<()>;

const OPS: [(Define, Definition); 12] = [
    (
        define::<Node<kernel::AllReduce>>,
        Definition {
            keeps_shapes: true,
            ..unary(
                c"HcomAllReduce",
                &[TYPE, REDUCTION, GROUP, MATCHING, FUSION, FUSION_ID, PLACE, SIZE],
            )
        },
    ),
    (
        define::<Node<kernel::Reduce>>,
        Definition {
            keeps_shapes: true,
            ..unary(
                c"HcomReduce",
                &[TYPE, REDUCTION, ROOT_RANK, GROUP, MATCHING, FUSION, FUSION_ID, PLACE, SIZE],
            )
        },
    ),
    (
        define::<Node<kernel::Broadcast>>,
        Definition {
            keeps_shapes: true,
            ..unary(
                c"HcomBroadcast",
                &[TYPES, ROOT_RANK, GROUP, MATCHING, FUSION, FUSION_ID, PLACE, SIZE],
            )
        },
    ),
    (
        define::<Node<kernel::AllGather>>,
        unary(
            c"HcomAllGather",
            &[TYPE, RANK_SIZE, GROUP, MATCHING, FUSION, FUSION_ID, PLACE, SIZE],
        ),
    ),
    (
        define::<Node<kernel::ReduceScatter>>,
        unary(
            c"HcomReduceScatter",
            &[TYPE, REDUCTION, RANK_SIZE, GROUP, MATCHING, FUSION, FUSION_ID, PLACE, SIZE],
        ),
    ),
    (
        define::<Node<kernel::AllToAllV>>,
        Definition {
            inputs: &[
                c"send_data: T",
                c"send_counts: int64",
                c"send_displacements: int64",
                c"recv_counts: int64",
                c"recv_displacements: int64",
            ],
            ..unary(c"HcomAllToAllV", &[TYPE, GROUP, MATCHING])
        },
    ),
    (
        define::<Node<kernel::AllToAllVC>>,
        Definition {
            inputs: &[c"send_data: T", c"send_count_matrix: int64"],
            ..unary(
                c"HcomAllToAllVC",
                &[TYPE, c"rank: int >= 0", GROUP, MATCHING, FUSION, FUSION_ID, PLACE, SIZE],
            )
        },
    ),
    (
        define::<kernel::Sender>,
        Definition {
            output: None,
            ..unary(c"HcomSend", &[TYPE, SR_TAG, c"dest_rank: int >= 0", GROUP])
        },
    ),
    (
        define::<Node<kernel::Receive>>,
        Definition {
            inputs: &[],
            ..unary(
                c"HcomReceive",
                &[TYPE, c"shape: list(int)", SR_TAG, c"src_rank: int >= 0", GROUP],
            )
        },
    ),
    (
        define::<Node<kernel::Fused>>,
        Definition {
            inputs: &[c"input: Tin"],
            ..unary(
                c"HcomFused",
                &[
                    c"Tin: list(type)",
                    TYPES,
                    c"kind: string",
                    GROUP,
                    MATCHING,
                    c"fusion: int = 2",
                    c"reduction: string = 'sum'",
                    c"root_rank: int = 0",
                    c"rank_size: int = 1",
                    c"rank: int = 0",
                ],
            )
        },
    ),
    (define::<Initialize>, bare(c"NPUInit")),
    (define::<ShutDown>, bare(c"NPUShutdown")),
];

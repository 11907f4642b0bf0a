//! Every instruction set that this processor has, against a scalar reference, bit for bit.

mod compression;
mod copy;
mod fold;
mod memory;
mod reference;
mod values;

use super::isa::Isa;
use super::{DataType, Reduction, Store};

const STORES: [Store; 3] = [Store::Cached, Store::Streaming, Store::Prefetched];

fn runnable_isas() -> Vec<(&'static str, Isa)> {
    let runnable = |(name, isa): (_, Option<Isa>)| {
        if isa.is_none() {
            eprintln!("skipping {name}: this processor does not have it");
        }
        Some((name, isa?))
    };
    Isa::detect().filter_map(runnable).collect()
}

#[test]
fn lists_are_in_discriminant_order() {
    assert!(DataType::ALL.iter().enumerate().all(|(i, &data_type)| data_type as usize == i));
    assert!(Reduction::ALL.iter().enumerate().all(|(i, &reduction)| reduction as usize == i));
}

//! How an op finds its counterparts on the other ranks.
//!
//! TensorFlow runs a graph's independent nodes in any order, so each node has a lane of its own,
//! which is a hash of its name. Runs of one node then match in order.

use std::sync::Arc;

use sha2::{Digest, Sha256};

use crate::error::{Code, Error, Result};
use crate::framework::{Attributes, Run};

/// Iterations of a loop may run side by side, so each has its own lane. One that is this many
/// later has the same again, since a communicator remembers every lane that it has seen.
const ITERATION_LANES: u64 = 256;

/// A name's lane has these bits, which keep it from every tag and from the library's own lanes.
const NAMED: u64 = 0b111 << 61;

#[derive(Clone)]
pub enum Matching {
    /// Eager calls share lane 0, and each tag has the lane of its number.
    Lane(u64),
    /// With `by_frame`, a loop within another has new lanes for each iteration of the outer one.
    Name { name: Arc<str>, by_frame: bool },
}

impl Matching {
    pub fn of(attributes: &Attributes) -> Result<Self> {
        if attributes.has(c"sr_tag") {
            return attributes.integer(c"sr_tag").map(Self::Lane);
        }
        Ok(match &*attributes.text(c"matching")? {
            "order" => Self::Lane(0),
            other => Self::Name {
                name: without_serial_numbers(&attributes.node_name()).into(),
                by_frame: other == "frame",
            },
        })
    }

    pub fn lane(&self, run: &Run) -> u64 {
        match self {
            Self::Lane(lane) => *lane,
            Self::Name { name, by_frame } => {
                let (frame, iteration) = run.frame_and_iteration();
                lane_of(name, [if *by_frame { frame } else { 0 }, iteration % ITERATION_LANES])
            }
        }
    }

    /// Adds what a lane's number does not tell the user.
    pub fn explain(&self, error: Error) -> Error {
        match self {
            Self::Name { name, .. } if error.code == Code::DeadlineExceeded => Error::new(
                error.code,
                format!("{error}; every rank must run a node named {name:?}, as often as this one"),
            ),
            _ => error,
        }
    }
}

fn lane_of(name: &str, place: [u64; 2]) -> u64 {
    let mut hash = Sha256::new_with_prefix(name.as_bytes());
    place.iter().for_each(|number| hash.update(number.to_le_bytes()));
    let hash = hash.finalize();
    NAMED | u64::from_le_bytes(std::array::from_fn(|index| hash[index]))
}

/// TensorFlow numbers the bodies that it inlines, as in `while/body/_12/add`. The numbers depend on
/// the rest of the graph, which may differ from rank to rank.
fn without_serial_numbers(name: &str) -> String {
    let is_body = |part: &str| matches!(part, "then" | "else" | "body" | "cond");
    let is_number = |part: &str| part.strip_prefix('_').is_some_and(|n| n.parse::<u64>().is_ok());
    // What the pass that merges nodes calls one that it has kept.
    let name = name.strip_suffix("/_alone").unwrap_or(name);
    let parts = name.split('/').zip([""].into_iter().chain(name.split('/')));
    let kept = parts.filter(|&(part, before)| {
        !(is_number(part) && (is_body(before) || before.starts_with("branch")))
    });
    kept.map(|(part, _)| part).collect::<Vec<_>>().join("/")
}

#[cfg(test)]
mod tests {
    use super::{lane_of, without_serial_numbers};

    #[test]
    fn a_name_has_a_lane_beyond_those_of_tags_and_of_the_library() {
        for iteration in 0..256 {
            assert!(lane_of("HcomAllReduce", [0, iteration]) >> 40 > 0xc2b2ae);
        }
    }

    #[test]
    fn only_the_numbers_of_inlined_bodies_are_dropped() {
        for (name, expected) in [
            ("HcomAllReduce_3", "HcomAllReduce_3"),
            ("while/body/_1/cond_2/then/_27/sum", "while/body/cond_2/then/sum"),
            ("switch/branch1/_4/sum", "switch/branch1/sum"),
            ("layer/_1/body/_x/sum", "layer/_1/body/_x/sum"),
        ] {
            assert_eq!(without_serial_numbers(name), expected);
        }
    }
}

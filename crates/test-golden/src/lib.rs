//! Holds what crosses between processes to the records in a crate's `golden/` folder.
//!
//! A record has a line for each sample: a label, a tab, and the sample's bytes in hexadecimal. Two
//! builds that differ in any of them must not meet, so raise the protocol's version with any change,
//! and then run the tests with `UPDATE_GOLDEN=1`.

use std::path::PathBuf;
use std::{env, fs};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Compares labelled samples with the record of this name.
#[track_caller]
pub fn bytes<'a>(name: &str, samples: impl IntoIterator<Item = (&'a str, Vec<u8>)>) {
    let line = |(label, bytes): (&str, Vec<u8>)| {
        let digits: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        format!("{label}\t{digits}\n")
    };
    let found: String = samples.into_iter().map(line).collect();
    assert!(!found.is_empty(), "{name} has no samples");
    if env::var_os("UPDATE_GOLDEN").is_some() {
        fs::write(path(name), &found).unwrap();
    }
    let recorded = fs::read_to_string(path(name)).unwrap();
    let advice = "raise the protocol's version, and record it with UPDATE_GOLDEN=1";
    assert!(found == recorded, "{name} has changed; {advice}\nnow:\n{found}before:\n{recorded}");
}

/// For a type that travels in the postcard format. Each label of its record is a sample in JSON.
#[track_caller]
pub fn postcard<T: Serialize + DeserializeOwned>(name: &str) {
    let recorded = fs::read_to_string(path(name)).unwrap();
    let labels = recorded.lines().filter_map(|line| line.split('\t').next());
    let encode = |json| {
        let sample: T = serde_json::from_str(json).unwrap_or_else(|why| panic!("{json}: {why}"));
        let bytes = postcard::to_stdvec(&sample).unwrap();
        let decoded: T = postcard::from_bytes(&bytes).unwrap();
        assert_eq!(postcard::to_stdvec(&decoded).unwrap(), bytes, "{json}");
        (json, bytes)
    };
    bytes(name, labels.map(encode));
}

/// Tests run in their crate's folder.
fn path(name: &str) -> PathBuf {
    PathBuf::from(format!("golden/{name}.txt"))
}

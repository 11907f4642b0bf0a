//! The timeline that `HCCL_TRACE` and the profiling calls write.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::scenarios::scenario;
use crate::support::{Run, files};

/// The slices of the folder's one trace, by the name of their track.
pub fn tracks(folder: &Path) -> BTreeMap<String, Vec<Value>> {
    let [file] = &files(folder, "json")[..] else { panic!("{folder:?} has several traces") };
    let events: Vec<Value> = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    let mut tracks = BTreeMap::<_, Vec<_>>::new();
    for track in events.iter().filter(|event| event["name"] == "thread_name") {
        let slices = (events.iter())
            .filter(|event| event["ph"] == "X")
            .filter(|event| event["pid"] == track["pid"] && event["tid"] == track["tid"]);
        let name = track["args"]["name"].as_str().unwrap();
        tracks.entry(name.to_owned()).or_default().extend(slices.cloned());
    }
    tracks
}

fn of_category<'a>(slices: &'a [Value], category: &'a str) -> impl Iterator<Item = &'a Value> {
    slices.iter().filter(move |slice| slice["cat"] == category)
}

fn calls(slices: &[Value]) -> Vec<&str> {
    of_category(slices, "call").map(|call| call["name"].as_str().unwrap()).collect()
}

/// Allows for the rounding of microseconds in floating point.
fn lies_within(inner: &Value, outer: &Value) -> bool {
    let start = |slice: &Value| slice["ts"].as_f64().unwrap();
    let end = |slice: &Value| start(slice) + slice["dur"].as_f64().unwrap();
    start(outer) <= start(inner) && end(inner) <= end(outer) + 0.01
}

#[test]
fn one_trace_has_all_ranks_and_shows_the_late_one() {
    let folder = tempfile::tempdir().unwrap();
    let traces = folder.path().join("not/yet/made");
    assert_eq!(scenario("rank_2_is_late").env("HCCL_TRACE", &traces).prints(), "");

    let tracks = tracks(&traces);
    assert_eq!(tracks.len(), 3, "{:?}", tracks.keys());
    for (rank, (name, slices)) in tracks.iter().enumerate() {
        assert!(name.contains(&format!("rank {rank}")), "{name}");
        assert_eq!(calls(slices), ["AllReduce", "AllGather"]);
        assert!(of_category(slices, "transfer").count() > 0);
        for slice in slices {
            assert!(of_category(slices, "call").any(|call| lies_within(slice, call)), "{slice}");
        }
        let awaits_rank_2 = of_category(slices, "wait").any(|wait| wait["args"]["rank"] == 2);
        assert_eq!(awaits_rank_2, rank != 2, "{slices:?}");
    }
}

#[test]
fn a_profile_has_the_calls_between_start_and_stop() {
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(scenario("profile_the_broadcast").current_dir(&folder).prints(), "");
    let tracks = tracks(&folder.path().join("profile"));
    let profiled: Vec<_> = tracks.values().flat_map(|slices| calls(slices)).collect();
    assert_eq!(profiled, ["Broadcast"; 2]);
    let text = fs::read_to_string(folder.path().join("profile/hccl-trace.json")).unwrap();
    assert_eq!(["step starts", "step ends"].map(|mark| text.matches(mark).count()), [2, 2]);
}

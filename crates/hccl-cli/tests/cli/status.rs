//! `hccl status`.

use std::thread;

use hccl::{Communicator, Config, RootInfo};
use serde_json::{Value, json};

use crate::process::{hccl, wait_until};

#[test]
fn it_shows_who_waits_for_whom_and_disturbs_nobody() {
    let name = format!("a \"job\"\nof {}", std::process::id());
    let (root, config) = (RootInfo::new().unwrap(), Config::new().name(&name));
    let join = |rank| Communicator::with_config(&root, rank, 2, &config).unwrap();
    let rows = || -> Vec<Value> {
        let all = hccl("status --json").exited_with(0).json_rows();
        all.into_iter().filter(|row| row["name"] == name).collect()
    };
    thread::scope(|scope| {
        let waiter = scope.spawn(|| join(0).barrier());
        let late = join(1);
        wait_until("rank 0 waits", || rows().iter().any(|row| row["waits"][0]["peer"] == 1));
        let calls: Vec<_> = rows().iter().map(|row| json!([row["rank"], row["call"]])).collect();
        assert_eq!(calls, [json!([0, "Barrier #0"]), json!([1, null])]);

        let tables = hccl("status").exited_with(0).stdout;
        let title = format!("{name:?}: 2 of 2 ranks are here");
        let lines: Vec<_> = tables.lines().skip_while(|line| !line.ends_with(&title)).collect();
        assert!(lines[2].contains(&format!("in Barrier #0 of {name:?}, waiting")), "{tables}");
        assert!(lines[2].ends_with("for rank 1"), "{tables}");
        assert!(lines[3].ends_with("in no call so far"), "{tables}");

        late.barrier().unwrap();
        waiter.join().unwrap().unwrap();
    });
    assert_eq!(rows(), Vec::<Value>::new());
}

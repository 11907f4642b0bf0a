//! Many real processes.

use std::io::{self, Write};
use std::time::Instant;

use test_servers::Servers;

use crate::process::{HCCL, Running, command};

/// Outside the first user namespace not even root may exceed the limit on descriptors in flight.
#[test]
fn two_hundred_and_fifty_six_ranks_need_no_privileges_and_few_descriptors() {
    let Some(servers) = Servers::for_test(1) else { return };
    let mut job = command("unshare", "--map-user=1 --map-group=1 prlimit --nofile=1024:1024");
    job.arg(HCCL).args("test --ranks 256 --json -b 64K -e 64K -n 1 -w 0".split(' '));
    let start = Instant::now();
    assert_eq!(Running::start(servers.place(0, &mut job)).finish().passed_on(256).len(), 1);
    let note = format!("256 ranks started, reduced and stopped in {:.1?}\n", start.elapsed());
    io::stderr().write_all(note.as_bytes()).unwrap();
}

//! What an endpoint makes of packets that no peer would write.

use super::*;
use crate::bootstrap::{Handle, Terms};

#[test]
fn a_packet_brings_at_most_one_notice_and_no_more_bytes_than_it_had() {
    let handle = Handle::start_root(Duration::MAX, None, "").unwrap();
    let terms = Terms { ranks: 1, timeout: Duration::MAX, ..Terms::default() };
    let mut endpoint = Endpoint::join(&handle, &terms).unwrap();
    // Each kind of packet, with small numbers in all its fields.
    let samples: Vec<_> = (0..8).map(|kind| [vec![kind], vec![3; 40]].concat()).collect();
    test_fuzz::fuzz(20_000, &samples, |bytes| {
        let Ok(packet) = postcard::from_bytes(bytes) else { return false };
        let mut notices = Vec::new();
        endpoint.announcements.clear();
        endpoint.heed(0, packet, &mut notices);
        let carried = match &notices[..] {
            [] => 0,
            [Notice::Control { bytes, .. }] => bytes.len(),
            [Notice::Announcement(context)] => endpoint.announcement(*context).unwrap().len(),
            _ => usize::MAX,
        };
        assert!(carried < bytes.len());
        true
    });
}

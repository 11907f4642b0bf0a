//! What a link makes of cells that no peer would write.

use std::os::fd::AsFd;

use super::*;
use crate::link::shm::frame::{Body, Lent, Location};
use crate::link::shm::half::SPILL_AREA;
use crate::link::shm::outbox::Lease;
use crate::sys::poller::Poller;
use crate::wire::{Envelope, Wanted};

/// A tag, and as much of a body as has a meaning.
const MEANT_BYTES: usize = 4 + 40 + size_of::<Lent>();
const HEAP_BYTES: usize = 1 << 20;

fn share(segment: &Segment) -> Segment {
    Segment::adopt(segment.as_fd().try_clone_to_owned().unwrap()).unwrap()
}

fn cell(frame: Frame) -> Vec<u8> {
    let mut body = [0_u32; size_of::<Body>() / 4];
    // SAFETY: `body` is as large and as aligned as a `Body`, and the caller's payload is readable.
    unsafe { frame.write(Cell::of(&mut body)) };
    [&frame.tag().to_le_bytes(), &bytemuck::cast_slice(&body[..])[..MEANT_BYTES - 4]].concat()
}

#[test]
fn a_payload_that_is_found_can_be_read() {
    let (envelope, heap) = (Envelope::default(), Segment::new("fuzz", HEAP_BYTES).unwrap());
    let [mut ours, mut theirs] =
        [0, 1].map(|rank| Local::new(rank, 2, Poller::new().unwrap().into()).unwrap().0);
    ours.closed.insert(1);
    let lease = theirs.outbox.lease().unwrap();
    let lent = |offset, lease| Location::Lent(Lent { offset, serial: 0, lease });
    let message = |step, place| Frame::message((&envelope, step), 16, place);
    let frames = [
        message(2, lent(HEAP_BYTES as u64 - 16, lease)),
        Frame::Return([0, 9]),
        message(0, Location::Inline([7; 16].as_ptr())),
        message(1, lent(256, Lease::NONE)),
    ];
    test_fuzz::fuzz(3000, &[frames.map(cell).concat()], |bytes| {
        let (mut writer, mut link) =
            (ShmLink::new(0, &theirs).unwrap(), ShmLink::new(1, &ours).unwrap());
        // SAFETY: `writer` keeps its half mapped, and the last case's links have been dropped.
        unsafe { writer.ours.spill(0).sub(SPILL_AREA).write_bytes(0, SPILL_AREA) };
        for cell in bytes.chunks_exact(MEANT_BYTES).take(CELLS as usize) {
            let (tag, rest) = cell.split_first_chunk().unwrap();
            // SAFETY: `push` gives a whole body, and `MEANT_BYTES` is less than that.
            writer.ring.push(writer.ours.ring(), u32::from_le_bytes(*tag), |body| unsafe {
                body.cast::<u8>().copy_from_nonoverlapping(rest.as_ptr(), rest.len())
            });
        }
        link.attach([share(&theirs.outbox.segment), share(&heap)], &ours).unwrap();
        link.loans.add(Collateral::Heap);
        let mut take = |step| {
            let payload =
                link.find(&Wanted { envelope: &envelope, step, len: 16 }, None, &mut ours);
            // SAFETY: `find` promises 16 readable bytes, which is what is under test.
            payload.ok()?.map(|payload| unsafe { payload.cast::<[u8; 16]>().read_volatile() })?;
            link.finish().ok()
        };
        let taken = (0..3).filter_map(&mut take).count();
        let _ = link.drain(&mut ours);
        link.purge(0);
        assert!(link.kept.keys().all(|key| key.context > 1));
        taken == 3
    });
}

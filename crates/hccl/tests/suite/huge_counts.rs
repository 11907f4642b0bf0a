//! Counts that do not fit 32 bits. One test, because touching the memory is most of its time.

use hccl::{Buffer, Reduction};

use crate::harness::{Job, assert_same, machine};

const COUNT: usize = (1 << 32) + (1 << 20) + 5;

/// A prime, so that an offset that wraps at 2^32 lands on other values.
const PERIOD: usize = 65_521;

fn period(factor: u8) -> Vec<u8> {
    (0..PERIOD).map(|index| ((index ^ index >> 8) as u8).wrapping_mul(factor)).collect()
}

fn fill(data: &mut [u8], factor: u8) {
    let period = period(factor);
    data.chunks_mut(PERIOD).for_each(|chunk| chunk.copy_from_slice(&period[..chunk.len()]));
}

fn verify(data: &[u8], factor: u8) {
    let period = period(factor);
    for (index, chunk) in data.chunks(PERIOD).enumerate() {
        assert_same(chunk, &period[..chunk.len()], &format!("period {index}"));
    }
}

#[test]
fn more_than_2_to_the_32_elements_are_reduced_sent_and_broadcast() {
    let Some(_turn) = machine::reserve(2 * COUNT) else { return };
    Job::processes(2).run(|rank| {
        let world = rank.join();
        let lengths = if rank.index == 0 { (COUNT, 0) } else { (0, COUNT) };
        let (mut plain, buffer) = (vec![0_u8; lengths.0], Buffer::zeroed(lengths.1).unwrap());
        let mut guard = buffer.write().unwrap();
        let data = if rank.index == 0 { &mut plain[..] } else { &mut guard[..] };

        fill(data, [1, 2][rank.index]);
        world.all_reduce(&mut *data, Reduction::Sum).unwrap();
        verify(data, 3);

        if rank.index == 1 {
            fill(data, 5);
            world.send(&*data, 0).unwrap();
        } else {
            world.recv(&mut *data, 1).unwrap();
            verify(data, 5);
            fill(data, 7);
        }
        world.broadcast(&mut *data, 0).unwrap();
        verify(data, 7);
    });
}

//! What a reader makes of a stream that no peer would write.

use super::frame::{Frame, HEADER_BYTES};
use super::pool::Pool;
use super::reader::Reader;
use crate::sys::span::Span;
use crate::wire::{Key, MAX_MESSAGE};

/// The frames of a stream that comes in pieces of at most `cut` bytes, and whether it is sound.
fn read(stream: &[u8], cut: usize, pool: &mut Pool) -> (Vec<(Frame, Vec<u8>)>, bool) {
    let (mut reader, mut frames) = (Reader::new(), Vec::new());
    for mut piece in stream.chunks(cut).map(Span::from) {
        while piece.len() > 0 {
            reader.fill(None, |spans| piece.scatter(spans));
            while let Some(next) = reader.next(pool).transpose() {
                let Ok((frame, payload)) = next else { return (frames, false) };
                frames.push((frame, payload.to_vec()));
                pool.give(payload);
            }
        }
    }
    (frames, true)
}

#[test]
fn frames_are_bounded_and_the_same_wherever_the_stream_is_cut() {
    let key = Key { context: 1, lane: 2, sequence: 3, step: 4 };
    let frames = [
        Frame::Message { key, fingerprint: [5, 6], len: 20 },
        Frame::Control { len: 3 },
        Frame::Credit(7),
        Frame::Want(key),
        Frame::Got(key),
    ];
    let sample = frames.map(|it| [it.encode().to_vec(), vec![9; it.payload_len()]].concat());
    let mut pool = Pool::default();
    test_fuzz::fuzz(20_000, &[sample.concat()], |stream| {
        let (frames, is_sound) = read(stream, usize::MAX, &mut pool);
        assert!(read(stream, 1 + stream.len() % 61, &mut pool) == (frames.clone(), is_sound));
        let mut rest = stream;
        for (frame, payload) in frames {
            assert!(payload.len() == frame.payload_len() && payload.len() <= MAX_MESSAGE);
            rest = rest[HEADER_BYTES..].strip_prefix(&payload[..]).unwrap();
        }
        is_sound
    });
}

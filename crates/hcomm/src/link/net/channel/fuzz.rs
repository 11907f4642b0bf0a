//! What a reader and a channel make of a stream that no peer would write.

use super::frame::{Frame, HEADER_BYTES, Header};
use super::{Channel, Pool, Reader, Shared};
use crate::sys::span::Span;
use crate::wire::{Key, MAX_MESSAGE};

/// The frames of a stream that comes in pieces of at most `cut` bytes, and whether it is sound.
fn read(stream: &[u8], cut: usize, pool: &mut Pool) -> (Vec<(Frame, Vec<u8>)>, bool) {
    let (mut reader, mut frames) = (Reader::default(), Vec::new());
    for mut piece in stream.chunks(cut).map(Span::from) {
        while piece.len() > 0 {
            reader.fill(|_| None, |spans| piece.scatter(spans));
            while let Some(next) = reader.next(pool).transpose() {
                let Ok((Header { frame, .. }, payload)) = next else { return (frames, false) };
                frames.push((frame, payload[..frame.payload_len()].to_vec()));
                pool.give(payload);
            }
        }
    }
    (frames, true)
}

/// A frame of each kind, with two out of order and one twice.
fn sample() -> Vec<u8> {
    let key = Key { context: 1, lane: 2, sequence: 3, step: 4 };
    let frames = [
        (1, Frame::Fragment { len: 5 }),
        (0, Frame::Message { key, fingerprint: [5, 6], len: 15, whole: 20 }),
        (2, Frame::Control { len: 3 }),
        (2, Frame::Control { len: 3 }),
        (3, Frame::Credit(7)),
        (4, Frame::Want(key)),
        (5, Frame::Got(key)),
        (6, Frame::Note { len: 2 }),
        (7, Frame::Flush),
        (0, Frame::Ack(6)),
    ];
    let bytes = |(number, frame): (u64, Frame)| {
        let header = Header { frame, number, acked: number / 4 };
        [header.encode().to_vec(), vec![9; frame.payload_len()]].concat()
    };
    frames.map(bytes).concat()
}

#[test]
fn any_frames_in_any_order_leave_a_channel_able_to_answer_and_to_end() {
    let shared = &mut Shared::default();
    test_fuzz::fuzz(10_000, &[sample()], |stream| {
        let (mut channel, mut rest) = (Channel::new(1), Span::from(stream));
        let outgoing = channel.open_plain_stream();
        channel.post(b"ours", &mut shared.pool);
        let read = channel.read(&mut Reader::default(), None, shared, |room| rest.scatter(room));
        channel.write(outgoing, shared, |spans| spans.iter().map(|it| it.len()).sum());
        channel.note_exit(shared);
        assert!(!channel.has_gap());
        assert!(shared.mail.drain(..).map(|it| it.1.len()).sum::<usize>() <= stream.len());
        read.is_ok()
    });
}

#[test]
fn frames_are_bounded_and_the_same_wherever_the_stream_is_cut() {
    let mut pool = Pool::default();
    test_fuzz::fuzz(20_000, &[sample()], |stream| {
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

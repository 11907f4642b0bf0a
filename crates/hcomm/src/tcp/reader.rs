//! Cutting a stream of bytes into frames.

use std::io::{self, ErrorKind, IoSliceMut, Read};

use super::frame::{Frame, HEADER_BYTES};
use super::pool::{Payload, Pool};

/// One read takes many short frames, or the start of a long one.
const READ_AHEAD: usize = 8 << 10;

/// The frame that a receiver is waiting for, and where its payload is to go.
pub(super) struct Landing<'a> {
    pub frame: Frame,
    pub destination: &'a mut [u8],
}

pub(super) struct Reader {
    ahead: Box<[u8; READ_AHEAD]>,
    /// The part of `ahead` that is read and not yet used.
    unused: std::ops::Range<usize>,
    /// The frame whose payload is coming, and how much of it has.
    partial: Option<(Frame, Payload, usize)>,
    /// How many bytes have been read.
    pub total: u64,
}

impl Reader {
    pub fn new() -> Self {
        Self { ahead: Box::new([0; READ_AHEAD]), unused: 0..0, partial: None, total: 0 }
    }

    /// The next whole frame among the bytes read so far.
    pub fn next(&mut self, pool: &mut Pool) -> io::Result<Option<(Frame, Payload)>> {
        if self.partial.is_none() {
            let Some(header) = self.ahead[self.unused.clone()].first_chunk() else {
                return Ok(None);
            };
            let frame = Frame::decode(header).ok_or(ErrorKind::InvalidData)?;
            let (start, mut payload) =
                (self.unused.start + HEADER_BYTES, pool.take(frame.payload_len()));
            let here = payload.len().min(self.unused.end - start);
            payload[..here].copy_from_slice(&self.ahead[start..start + here]);
            self.unused.start = start + here;
            self.partial = Some((frame, payload, here));
        }
        let whole = self.partial.take_if(|(_, payload, filled)| *filled == payload.len());
        Ok(whole.map(|(frame, payload, _)| (frame, payload)))
    }

    /// Reads once, when [`next`](Self::next) has nothing, and tells whether more may be waiting.
    pub fn fill(
        &mut self,
        mut source: impl Read,
        landing: Option<&mut Landing>,
    ) -> io::Result<bool> {
        self.ahead.copy_within(self.unused.clone(), 0);
        self.unused = 0..self.unused.len();
        let landing = landing.filter(|it| self.partial.as_ref().is_some_and(|p| p.0 == it.frame));
        let is_landing = landing.is_some();
        let rest = match (&mut self.partial, landing) {
            (Some((_, payload, filled)), Some(Landing { destination, .. })) => {
                payload.land(destination, *filled);
                &mut destination[*filled..]
            }
            (Some((_, payload, filled)), None) => &mut payload[*filled..],
            (None, _) => &mut [],
        };
        let (missing, ahead) = (rest.len(), &mut self.ahead[self.unused.end..]);
        let room = missing + ahead.len();
        let read = match missing {
            0 => source.read(ahead),
            _ => source.read_vectored(&mut [IoSliceMut::new(rest), IoSliceMut::new(ahead)]),
        };
        match read {
            Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
            Ok(read) => {
                self.total += read as u64;
                if let Some((_, payload, filled)) = &mut self.partial {
                    *filled += read.min(missing);
                    if is_landing {
                        payload.landed = *filled;
                    }
                }
                self.unused.end += read.saturating_sub(missing);
                Ok(read == room)
            }
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::Key;

    #[test]
    fn frames_come_out_whole_wherever_the_stream_is_cut() {
        let frames = [0, 1, 47, READ_AHEAD - HEADER_BYTES, READ_AHEAD, 70_000, 0, 5].map(|len| {
            let payload: Vec<_> = (0..len).map(|at| (at * 7 + len) as u8).collect();
            (Frame::Message { key: Key::default(), fingerprint: [len as u64; 2], len }, payload)
        });
        let stream: Vec<_> = frames
            .iter()
            .flat_map(|(frame, bytes)| [&frame.encode()[..], bytes].concat())
            .collect();
        for cut in [1, 13, HEADER_BYTES, READ_AHEAD, READ_AHEAD + 1, stream.len()] {
            let (mut reader, mut pool, mut got) = (Reader::new(), Pool::default(), Vec::new());
            for mut piece in stream.chunks(cut) {
                while !piece.is_empty() {
                    reader.fill(&mut piece, None).unwrap();
                    while let Some((frame, payload)) = reader.next(&mut pool).unwrap() {
                        got.push((frame, payload.to_vec()));
                    }
                }
            }
            assert!(got == frames, "cut every {cut} bytes");
        }
    }

    #[test]
    fn a_payload_lands_whole_whoever_reads_its_pieces() {
        let bytes: Vec<_> = (0..50_000_usize).map(|at| (at % 251) as u8).collect();
        let message =
            |word| Frame::Message { key: Key::default(), fingerprint: [word; 2], len: bytes.len() };
        let stream = [&message(1).encode()[..], &bytes].concat();
        // Each bit says whether the receiver itself reads that piece.
        for (turns, awaited) in (0..1 << 7).flat_map(|turns| [(turns, 1), (turns, 2)]) {
            let (mut reader, mut pool, mut whole) = (Reader::new(), Pool::default(), None);
            let mut destination = vec![0; bytes.len()];
            let mut landing = Landing { frame: message(awaited), destination: &mut destination };
            for (index, piece) in stream.chunks(8000).enumerate() {
                reader.fill(piece, (turns >> index & 1 == 1).then_some(&mut landing)).unwrap();
                whole = reader.next(&mut pool).unwrap();
            }
            let (_, mut payload) = whole.unwrap();
            assert_eq!(payload.landed > 0, turns > 1 && awaited == 1);
            assert!(payload.landed > 0 || destination.iter().all(|&byte| byte == 0));
            payload.land(&mut destination, bytes.len());
            assert!(destination == bytes, "turns {turns:b}");
        }
    }
}

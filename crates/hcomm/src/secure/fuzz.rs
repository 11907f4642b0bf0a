//! What the handshake and the records make of damaged input.

use test_fuzz::fuzz;

use super::handshake::MAX_GREETING;
use super::record::{Cipher, HEADER_BYTES, MAX_PAYLOAD, TAG_BYTES};
use super::tests::{End, OURS, ends, shake};

/// Tells whether the `bytes` took the `end` a step on.
fn stays_shut(mut end: End, bytes: &[u8]) -> bool {
    end.hear(&[]);
    let answer = end.hear(bytes);
    assert!(!end.session.is_open() && answer.len() < MAX_GREETING);
    assert!(end.failure.is_some() || end.session.input.len() < 4 + MAX_GREETING);
    !answer.is_empty()
}

/// A recording of a handshake is as good as an outsider can get. These are one end's messages.
fn recordings(end: usize) -> [Vec<u8>; 2] {
    [false, true].map(|encrypts| {
        let messages = shake(&mut ends(encrypts), |_, _| {});
        [&messages[end][..], &messages[end + 2]].concat()
    })
}

#[test]
fn an_outsider_opens_no_listener() {
    fuzz(10_000, &recordings(0), |bytes| stays_shut(End::accepting(3), bytes));
}

#[test]
fn an_outsider_opens_no_dialler() {
    fuzz(4000, &recordings(1), |bytes| {
        [false, true].map(|it| stays_shut(End::dialling(OURS, 3, it), bytes)).contains(&true)
    });
}

#[test]
fn records_give_what_was_sealed_or_nothing() {
    let (payloads, secret) = ([&b"a"[..], &[2; 40], &[3; 300]], &[7; 32]);
    let (mut sender, mut stream) = (Cipher::new(secret), Vec::new());
    payloads.iter().for_each(|payload| sender.seal_onto(&mut stream, payload));
    fuzz(20_000, &[&stream], |bytes| {
        let (mut receiver, mut input, mut plain) = (Cipher::new(secret), bytes.to_vec(), vec![]);
        let outcome = std::iter::repeat_with(|| receiver.open_onto(&mut plain, &mut input))
            .find(|outcome| *outcome != Ok(true));
        assert!(payloads.concat().starts_with(&plain));
        assert!(stream.starts_with(&bytes[..bytes.len() - input.len()]));
        assert!(outcome != Some(Ok(false)) || input.len() < HEADER_BYTES + MAX_PAYLOAD + TAG_BYTES);
        !plain.is_empty()
    });
}

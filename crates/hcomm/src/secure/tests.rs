//! Sessions between honest ends, and with somebody in between.

use super::handshake::Greeting;
use super::record::{HEADER_BYTES, MAX_PAYLOAD, TAG_BYTES};
use super::tls::Tls;
use super::*;
use crate::wire::{PROTOCOL, put_record, take_record};

pub(super) const OURS: Credential = Credential { name: [3; 16], secret: [5; 32] };

/// A session, and all that it has made of its input.
pub(super) struct End {
    pub session: Session,
    pub heard: Vec<Input<String>>,
    pub failure: Option<CloseReason>,
}

impl End {
    fn new(session: Session) -> Self {
        Self { session, heard: Vec::new(), failure: None }
    }

    pub fn dialling(credential: Credential, nonce: u8, encrypts: bool) -> Self {
        Self::new(Session::dialling(credential, [nonce; 16], encrypts))
    }

    pub fn accepting(nonce: u8) -> Self {
        Self::new(Session::accepting(OURS.directory(), [nonce; 16]))
    }

    /// Returns its output.
    pub fn hear(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.session.input.extend(bytes);
        while self.failure.is_none() {
            match self.session.receive() {
                Ok(Some(input)) => self.heard.push(input),
                Ok(None) => break,
                Err(reason) => self.failure = Some(reason),
            }
        }
        std::mem::take(&mut self.session.output)
    }

    fn say(&mut self, text: &str) -> Vec<u8> {
        self.session.send(&text);
        self.hear(&[])
    }

    fn messages(&self) -> Vec<&str> {
        let texts = self.heard.iter().filter_map(|input| match input {
            Input::Message(text) => Some(text.as_str()),
            _ => None,
        });
        texts.collect()
    }
}

/// The dialler and the listener.
pub(super) fn ends(encrypts: bool) -> [End; 2] {
    [End::dialling(OURS, 1, encrypts), End::accepting(2)]
}

/// Runs the handshake, a byte at a time. Returns its four messages as `change` has left them.
pub(super) fn shake(
    ends: &mut [End; 2],
    mut change: impl FnMut(usize, &mut Vec<u8>),
) -> [Vec<u8>; 4] {
    let mut next = ends[0].hear(&[]);
    let messages = std::array::from_fn(|turn| {
        change(turn, &mut next);
        let answer = next.iter().flat_map(|&byte| ends[1 - turn % 2].hear(&[byte])).collect();
        std::mem::replace(&mut next, answer)
    });
    ends[1].hear(&next);
    messages
}

fn open(encrypts: bool) -> [End; 2] {
    let mut ends = ends(encrypts);
    shake(&mut ends, |_, _| {});
    ends
}

fn are_open(ends: &[End; 2]) -> [bool; 2] {
    ends.each_ref().map(|end| end.session.is_open())
}

/// Lets `change` see each greeting in the `bytes`.
fn rewrite(bytes: &mut Vec<u8>, mut change: impl FnMut(&mut Greeting)) {
    let mut old = std::mem::take(bytes);
    while let Some(mut greeting) = take_record(&mut old, usize::MAX).unwrap() {
        change(&mut greeting);
        put_record(bytes, &greeting);
    }
}

#[test]
fn the_handshake_is_as_recorded() {
    test_golden::postcard::<Greeting>("greeting");
    let labels = ["hello", "challenge", "response", "admission"];
    let others = [
        ("the links' secret", OURS.derive(&[3; 32]).into()),
        ("a link's name", link_credential(&[7; 32], 1, 2, 3).name.into()),
    ];
    let messages = shake(&mut ends(false), |_, _| {});
    test_golden::bytes("handshake", labels.into_iter().zip(messages).chain(others));
}

#[test]
fn messages_pass_only_between_holders_of_one_credential() {
    for encrypts in [false, true] {
        for (credential, failure) in [
            (OURS, None),
            (Credential { secret: [9; 32], ..OURS }, Some(CloseReason::WrongSecret)),
            (Credential { name: [9; 16], ..OURS }, Some(CloseReason::Absent)),
        ] {
            let mut ends = [End::dialling(credential, 1, encrypts), End::accepting(2)];
            ends.iter_mut().for_each(|end| end.session.send(&"early"));
            shake(&mut ends, |_, _| {});
            assert_eq!(are_open(&ends), [failure.is_none(); 2]);
            for end in ends {
                assert_eq!(end.failure, failure);
                assert_eq!(end.messages() == ["early"], failure.is_none());
                assert_eq!(end.session.into_ciphers().is_some(), encrypts && failure.is_none());
            }
        }
    }
}

#[test]
fn the_listener_proves_last_and_each_message_fits_a_small_packet() {
    let mut ends = ends(true);
    ends[0].session.send(&"early");
    let mut next = ends[0].hear(&[]);
    for (turn, expected) in [[false; 2], [false; 2], [false, true], [true; 2]].iter().enumerate() {
        assert!(next.len() < 600, "message {turn} has {} bytes", next.len());
        next = ends[1 - turn % 2].hear(&next);
        assert_eq!(are_open(&ends), *expected);
    }
    assert_eq!(ends[0].heard, [Input::ListenerProved]);
    assert_eq!(ends[1].heard, [Input::Named(OURS.name), Input::DiallerProved]);
}

#[test]
fn a_long_message_is_readable_only_without_encryption() {
    let text = "readable".repeat(MAX_PAYLOAD);
    for encrypts in [false, true] {
        let [mut dialler, mut listener] = open(encrypts);
        let bytes = listener.say(&text);
        assert_eq!(bytes.windows(8).any(|it| it == b"readable"), !encrypts);
        bytes.chunks(10_000).for_each(|chunk| _ = dialler.hear(chunk));
        assert!(dialler.messages() == [&text]);
        listener.hear(&dialler.say(&text));
        assert_eq!(listener.failure, Some(CloseReason::Dropped), "a dialler's limit is lower");
    }
}

#[test]
fn each_ends_ciphers_open_the_others_records() {
    let [mut one, mut other] = open(true).map(|end| end.session.into_ciphers().unwrap());
    let pairs =
        [(&mut one.sending, &mut other.receiving), (&mut other.sending, &mut one.receiving)];
    for (sending, receiving) in pairs {
        let mut record = [9; HEADER_BYTES + 5 + TAG_BYTES];
        sending.seal(&mut record, None);
        assert_eq!(receiving.open(&mut record), Ok(Some(5)));
        assert_eq!(record[HEADER_BYTES..][..5], [9; 5]);
    }
}

#[test]
fn only_the_next_record_of_this_direction_and_session_is_taken() {
    for case in ["changed", "replayed", "skipped", "reflected", "foreign", "plain"] {
        let [mut dialler, mut listener] = open(true);
        let [first, mut second, third] = ["a", "b", "c"].map(|text| dialler.say(text));
        let second_of = |end: &mut End| (end.say("a"), end.say("b")).1;
        let forged = match case {
            "changed" => [&second[..8], &[!second[8]], &second[9..]].concat(),
            "replayed" => first.clone(),
            "skipped" => third.clone(),
            "reflected" => second_of(&mut listener),
            "foreign" => second_of(&mut open(true)[0]),
            _ => second_of(&mut open(false)[0]),
        };
        second.extend(third);
        listener.hear(&[first, forged, second].concat());
        assert_eq!(listener.messages(), ["a"], "{case}");
        assert_eq!(listener.failure, Some(CloseReason::Dropped), "{case}");
        assert_eq!(listener.session.receive::<String>(), Err(CloseReason::Dropped));
    }
}

#[test]
fn a_changed_byte_of_the_handshake_admits_nobody() {
    for encrypts in [false, true] {
        let mut ignored = 0;
        for (turn, message) in shake(&mut ends(encrypts), |_, _| {}).iter().enumerate() {
            for at in 0..message.len() {
                let mut ends = ends(encrypts);
                shake(&mut ends, |now, bytes| _ = (now == turn).then(|| bytes[at] ^= 2));
                ignored += usize::from(ends[0].session.is_open());
            }
        }
        // TLS ignores the two bytes of the version in the headers of its six records.
        assert!(ignored <= if encrypts { 12 } else { 0 }, "{ignored}");
    }
}

#[test]
fn a_recording_is_useless_against_either_end() {
    for encrypts in [false, true] {
        let [hello, challenge, response, admission] = shake(&mut ends(encrypts), |_, _| {});
        let mut later = [End::dialling(OURS, 3, encrypts), End::accepting(4)];
        later[0].hear(&[challenge, admission].concat());
        later[1].hear(&[hello, response].concat());
        assert!(later.iter().all(|end| end.failure.is_some() && !end.session.is_open()));
    }
}

#[test]
fn a_dialler_does_not_take_its_own_proof() {
    // With equal nonces, only the roles tell the two proofs apart.
    let (mut ends, mut own) = ([End::dialling(OURS, 1, true), End::accepting(1)], [0; 32]);
    shake(&mut ends, |_, bytes| {
        rewrite(bytes, |greeting| match greeting {
            Greeting::Response { proof, .. } => own = *proof,
            Greeting::Admission { proof } => *proof = own,
            _ => {}
        })
    });
    assert_eq!(ends[0].failure, Some(CloseReason::WrongSecret));
}

#[test]
fn encryption_cannot_be_stripped() {
    let mut ends = ends(true);
    shake(&mut ends, |_, bytes| {
        rewrite(bytes, |greeting| {
            if let Greeting::Offer { flight } = greeting {
                flight.clear();
            }
        })
    });
    assert_eq!((are_open(&ends), &ends[0].failure), ([false; 2], &Some(CloseReason::Dropped)));
}

#[test]
fn whoever_runs_tls_with_either_end_or_both_cannot_pass_the_proofs_on() {
    for (with_dialler, with_listener) in [(true, true), (true, false), (false, true)] {
        let mut near = with_dialler.then(|| Tls::accepting().unwrap());
        let mut far = with_listener.then(|| Tls::dialling().unwrap());
        let answer = |tls: &mut Option<Tls>, flight: &[u8]| {
            tls.as_mut().map_or(Vec::new(), |tls| tls.answer(flight).unwrap())
        };
        let (mut ends, mut next) = (ends(with_dialler), answer(&mut far, &[]));
        shake(&mut ends, |_, bytes| {
            rewrite(bytes, |greeting| {
                let (tls, flight) = match greeting {
                    Greeting::Offer { flight } | Greeting::Response { flight, .. } => {
                        (&mut near, flight)
                    }
                    Greeting::Challenge { flight, .. } => (&mut far, flight),
                    _ => return,
                };
                *flight = std::mem::replace(&mut next, answer(tls, flight));
            })
        });
        assert!([near, far].into_iter().flatten().all(|tls| tls.export().is_some()));
        assert!(ends.iter().all(|end| end.failure == Some(CloseReason::WrongSecret)));
    }
}

#[test]
fn a_link_cannot_be_passed_off_as_another_ranks() {
    let [ours, theirs] = [1, 2].map(|from| link_credential(&OURS.secret, from, 0, 0));
    for claimed in [ours, theirs] {
        let listener = Session::accepting(link_directory(&OURS.secret, 0, 3), [2; 16]);
        let mut ends = [End::dialling(ours, 1, true), End::new(listener)];
        shake(&mut ends, |_, bytes| {
            rewrite(bytes, |greeting| {
                if let Greeting::Hello { name, .. } = greeting {
                    *name = claimed.name;
                }
            })
        });
        assert_eq!(ends[1].heard[0], Input::Named(claimed.name));
        assert_eq!(are_open(&ends), [claimed == ours; 2]);
    }
}

#[test]
fn a_listener_says_nothing_to_garbage() {
    let offer = |garbage: &[u8]| {
        let mut hello = End::dialling(OURS, 1, true).hear(&[]);
        rewrite(&mut hello, |greeting| {
            if let Greeting::Offer { flight } = greeting {
                *flight = garbage.into();
            }
        });
        hello
    };
    let request = b"GET / HTTP/1.1\r\n\r\n";
    for garbage in [request.into(), vec![0; 9], offer(request), offer(&[22, 3, 3])] {
        let mut listener = End::accepting(2);
        assert!(listener.hear(&garbage).is_empty() && listener.heard.is_empty());
        assert_eq!(listener.failure, Some(CloseReason::Dropped));
    }
}

#[test]
fn another_version_is_told_so() {
    let ([mut dialler, mut listener], mut hello) = (ends(true), Vec::new());
    put_record(&mut hello, &Greeting::Hello { protocol: 999, name: OURS.name, nonce: [1; 16] });
    dialler.hear(&listener.hear(&hello));
    assert_eq!(listener.failure, Some(CloseReason::Protocol(999)));
    assert_eq!(dialler.failure, Some(CloseReason::Protocol(PROTOCOL)));
}

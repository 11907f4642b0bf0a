//! What somebody between two servers can read and change.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream, UdpSocket};
use std::os::fd::FromRawFd;
use std::thread;

use hccl::{Communicator, Config, ErrorKind};
use test_servers::faults::Firewall;
use test_servers::ipv4;

use crate::harness::{Job, assert_error, assert_same, pattern, set_variable};
use crate::resets::{PORT, fix_port};

/// Gets a copy of each packet of this rank's server.
pub struct Tap(UdpSocket);

impl Tap {
    pub fn open() -> Self {
        let kind = libc::SOCK_RAW | libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC;
        // SAFETY: the first call touches no memory, and nothing else owns its socket.
        unsafe {
            let file = libc::socket(libc::AF_PACKET, kind, (libc::ETH_P_ALL as u16).to_be().into());
            assert!(file >= 0, "{}", io::Error::last_os_error());
            Self(UdpSocket::from_raw_fd(file))
        }
    }

    /// Takes the packets so far, of which there must be some.
    pub fn take(&self) -> Vec<u8> {
        let (mut bytes, mut packet) = (Vec::<u8>::new(), vec![0; 1 << 16]);
        while let Ok(len) = self.0.recv(&mut packet) {
            bytes.extend(&packet[..len]);
        }
        assert!(!bytes.is_empty());
        bytes
    }

    fn has_seen(&self, text: &str) -> bool {
        self.take().windows(text.len()).any(|it| it == text.as_bytes())
    }
}

#[test]
fn neither_bootstrap_nor_payloads_can_be_read_unless_the_network_is_trusted() {
    const SETTING: &str = "a model's settings";
    const PAYLOAD: &str = "a gradient of some length";
    for value in ["", "1", "0"] {
        Job::on_servers(&[0, 1]).run(move |rank| {
            set_variable("HCCL_ENCRYPT", value);
            let tap = Tap::open();
            rank.meet();
            let world = rank.join_with(&Config::new().agree_on("model", SETTING));
            assert_eq!(tap.has_seen(SETTING), value == "0");
            rank.meet();
            let mut both = [0; 2 * PAYLOAD.len()];
            world.all_gather((PAYLOAD.as_bytes(), &mut both)).unwrap();
            assert_eq!(tap.has_seen(PAYLOAD), value == "0");
        });
    }
}

/// What is done to the bytes of each connection in turn, some way into it.
const TAMPERINGS: [fn(&mut Vec<u8>); 4] = [
    |bytes| bytes[50_000] ^= 1,
    |bytes| bytes.extend_from_within(20_000..),
    |bytes| bytes.insert(50_000, 0),
    |bytes| drop(bytes.drain(20_000..60_000)),
];

/// Has this server's connections to the rank on server 1 pass through this process.
fn start_relay() {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let (relay, peer, unrelayed) = (listener.local_addr().unwrap().port(), ipv4(1), PORT + 1);
    let rules = format!(
        "ip daddr {peer} tcp dport {PORT} redirect to :{relay}; \
         ip daddr {peer} tcp dport {unrelayed} dnat to {peer}:{PORT}"
    );
    Firewall::raise("nat hook output", &rules);
    let pass = |mut from: &TcpStream, mut to: &TcpStream, tamper: Option<&fn(&mut Vec<u8>)>| {
        let mut copy = || {
            if let Some(tamper) = tamper {
                let mut bytes = vec![0; 100_000];
                io::copy(&mut from.take(100_000), &mut to)?;
                from.read_exact(&mut bytes)?;
                tamper(&mut bytes);
                to.write_all(&bytes)?;
            }
            io::copy(&mut from, &mut to)
        };
        drop(copy());
        [from, to].iter().for_each(|it| drop(it.shutdown(Shutdown::Both)));
    };
    thread::spawn(move || {
        for (turn, near) in listener.incoming().flatten().enumerate() {
            let far = TcpStream::connect((peer, unrelayed)).unwrap();
            thread::scope(|scope| {
                scope.spawn(|| pass(&far, &near, None));
                pass(&near, &far, TAMPERINGS.get(turn));
            });
        }
    });
}

#[test]
fn changed_replayed_injected_and_dropped_bytes_never_reach_a_result() {
    if !Firewall::available() {
        return;
    }
    Job::on_servers(&[0, 1]).run(|rank| {
        fix_port();
        rank.alone(0, start_relay);
        let (world, message) = (rank.join(), pattern(1, 1 << 20));
        if rank.index == 0 {
            world.send(&message, 1).unwrap();
        } else {
            let mut got = vec![0; message.len()];
            world.recv(&mut got, 0).unwrap();
            assert_same(&got, &message, "the message");
            rank.wait_for_line(&["changed bytes", "server0"]);
        }
        rank.meet();
    });
}

#[test]
fn ranks_that_disagree_on_encryption_are_told_both_values() {
    for values in [["0", "1", "1"], ["1", "0", "1"], ["", "", "0"]] {
        Job::on_servers(&[0, 1, 2]).run(move |rank| {
            set_variable("HCCL_ENCRYPT", values[rank.index]);
            let joined = Communicator::new(&rank.root_info(), rank.index, rank.size);
            let other = if values[0].is_empty() { "unset on rank" } else { "1 on rank" };
            assert_error(joined, ErrorKind::Mismatch, &["HCCL_ENCRYPT", "0 on rank", other]);
            rank.meet();
        });
    }
}

//! Whoever does not belong to a job can neither join its bootstrap nor hold it up.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixStream};
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, thread};

use hccl::ErrorKind::{InvalidArgument, Mismatch, Timeout};
use hccl::{Communicator, Config, RootInfo};
use sha2::{Digest, Sha256};
use test_servers::ipv4;

use crate::bootstrap::assert_connected;
use crate::harness::{Job, Random, Rank, assert_error, eventually, set_variable};
use crate::networks::listeners;

/// Each job has servers of its own, so the root has the first port and the only bootstrap.
fn root_port() -> SocketAddr {
    SocketAddr::new(ipv4(0), 60_000)
}

fn join(rank: &Rank, index: usize, size: usize, config: &Config) -> hccl::Result<Communicator> {
    set_variable("TORCHELASTIC_RUN_ID", rank.job_name());
    set_variable("RANK", index);
    set_variable("WORLD_SIZE", size);
    Communicator::from_env_with_config(config)
}

fn join_across(rank: &Rank, index: usize, config: &Config) -> hccl::Result<Communicator> {
    set_variable("MASTER_ADDR", "server0");
    join(rank, index, 3, config)
}

fn patient() -> Config {
    Config::new().connect_timeout(Duration::MAX)
}

fn brief() -> Config {
    Config::new().connect_timeout(Duration::from_secs(2))
}

fn dial_root() -> TcpStream {
    eventually("the root to listen", || TcpStream::connect(root_port()).is_ok());
    TcpStream::connect(root_port()).unwrap()
}

fn dial_root_nearby() -> UnixStream {
    let sockets = fs::read_to_string("/proc/net/unix").unwrap();
    let mut names = sockets.split_whitespace().filter_map(|word| word.strip_prefix('@'));
    let name = names.find(|name| name.starts_with("hccl-bootstrap-")).unwrap();
    UnixStream::connect_addr(&net::SocketAddr::from_abstract_name(name).unwrap()).unwrap()
}

/// Nothing, half a frame, a frame of 4 GiB, another protocol, or noise.
fn pester<T: Write>(mut stream: T, turn: usize) -> T {
    let mut random = Random::new(&[turn]);
    let noise: Vec<_> = (0..3000).map(|_| random.below(256) as u8).collect();
    let words: [&[u8]; 8] =
        [b"", b"", b"", b"\x20", b"\x20\0\0\0\0", &[0xff; 9], b"GET / HTTP/1.1\r\n\r\n", &noise];
    // The root may have hung up already.
    let _ = stream.write_all(words[turn % words.len()]);
    stream
}

#[test]
fn a_crowd_of_strangers_neither_stalls_nor_ends_a_bootstrap() {
    const CROWD: usize = 400;
    Job::on_servers(&[0, 1, 0]).run(|rank| {
        let mut crowd: Vec<Box<dyn Write>> = Vec::new();
        if rank.index == 0 {
            // Far fewer than the crowd would take, if the root kept it.
            let limit = libc::rlimit { rlim_cur: 100, rlim_max: 100 };
            // SAFETY: `limit` is a live local.
            assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
        } else if rank.index == 1 {
            let mut oldest = dial_root();
            crowd.extend((0..CROWD).map(|turn| Box::new(pester(dial_root(), turn)) as _));
            assert_eq!(oldest.read(&mut [0]).unwrap(), 0, "the root must say nothing to it");
            rank.reach("crowded");
        } else {
            rank.wait_until(1, "crowded");
            crowd.extend((0..CROWD).map(|turn| Box::new(pester(dial_root_nearby(), turn)) as _));
        }
        assert_connected(&join_across(rank, rank.index, &patient()).unwrap(), rank.index, 3);
    });
}

#[test]
fn a_wrong_token_is_turned_away_and_the_bootstrap_goes_on() {
    Job::on_servers(&[0, 1, 0, 1, 0]).run(|rank| {
        set_variable("HCCL_TOKEN", ["right", "right\r\n", "right", "wrong", "other"][rank.index]);
        if rank.index > 2 {
            drop(dial_root());
            assert_error(join_across(rank, 1, &brief()), Timeout, &["same HCCL_TOKEN"]);
            return;
        }
        if rank.index == 1 {
            [3, 4].into_iter().for_each(|stranger| rank.wait_until(stranger, "end"));
        }
        assert_connected(&join_across(rank, rank.index, &patient()).unwrap(), rank.index, 3);
    });
}

/// Gives this rank a home that only the ranks of the same `name` share.
fn move_home(rank: &Rank, name: &str) -> PathBuf {
    fs::create_dir_all(rank.path(name)).unwrap();
    set_variable("HOME", rank.path(name).display());
    rank.path(name).join(".hccl_key")
}

#[test]
fn knowing_the_jobs_identity_is_not_enough_to_join_but_a_copy_of_the_key_is() {
    Job::on_servers(&[0, 1, 0, 1]).run(|rank| {
        let key = move_home(rank, ["ours", "copy", "ours", "theirs"][rank.index]);
        if rank.index == 3 {
            let words = [key.to_str().unwrap(), "copy", "HCCL_TOKEN"];
            return drop(assert_error(join_across(rank, 1, &patient()), InvalidArgument, &words));
        }
        if rank.index == 1 {
            rank.wait_until(3, "end");
            fs::copy(rank.path("ours").join(".hccl_key"), key).unwrap();
        }
        assert_connected(&join_across(rank, rank.index, &patient()).unwrap(), rank.index, 3);
    });
}

#[test]
fn a_job_with_a_token_or_on_loopback_makes_no_key() {
    Job::on_servers(&[0, 0, 0]).run(|rank| {
        let key = move_home(rank, "home");
        join(rank, rank.index, 3, &patient()).unwrap();
        join_across(rank, rank.index, &patient().variable("HCCL_TOKEN", "sesame")).unwrap();
        assert!(!key.exists());
    });
}

#[test]
fn without_a_key_a_job_starts_on_one_server_only() {
    Job::on_servers(&[0, 0, 0]).run(|rank| {
        set_variable("HOME", "/nowhere");
        assert_connected(&join_across(rank, rank.index, &patient()).unwrap(), rank.index, 3);
    });
    Job::on_servers(&[0, 1, 0]).run(|rank| {
        set_variable("HOME", "/nowhere");
        let kind = if rank.index == 1 { InvalidArgument } else { Timeout };
        if rank.index == 2 {
            eventually("the root", || {
                fs::read_to_string("/proc/net/unix").unwrap().contains("@hccl-bootstrap-")
            });
            assert!(TcpStream::connect(root_port()).is_err(), "the root listens");
        }
        let config = if rank.index == 2 { brief() } else { patient() };
        assert_error(
            join_across(rank, rank.index, &config),
            kind,
            &["/nowhere/.hccl_key", "HCCL_TOKEN"],
        );
    });
}

#[test]
fn a_root_info_is_not_enough_if_its_maker_has_a_token() {
    Job::on_servers(&[0, 1, 1, 0]).run(|rank| {
        set_variable("HCCL_TOKEN", ["right", "right", "", "wrong"][rank.index]);
        let root = rank.root_info();
        if rank.index > 1 {
            let joined = Communicator::with_config(&root, 1, 2, &brief());
            return drop(assert_error(joined, Timeout, &["same HCCL_TOKEN"]));
        }
        [2, 3].into_iter().for_each(|other| rank.wait_until(other, "end"));
        assert_connected(&Communicator::new(&root, rank.index, 2).unwrap(), rank.index, 2);
    });
}

#[test]
fn ranks_that_time_out_learn_whom_the_root_turned_away() {
    Job::on_servers(&[0, 1, 0]).run(|rank| {
        if rank.index == 1 {
            drop(dial_root());
            let config = brief().variable("HCCL_TOKEN", "wrong");
            assert_error(join_across(rank, 1, &config), Timeout, &["same HCCL_TOKEN"]);
            return;
        }
        let config = match rank.index {
            0 => patient(),
            _ => {
                rank.wait_until(1, "end");
                brief()
            }
        };
        let words = ["rank 1 did not join", "turned away 192.0.2.2: it holds another secret"];
        assert_error(join_across(rank, rank.index, &config), Timeout, &words);
    });
}

#[test]
fn another_user_cannot_join_a_job_that_has_no_secret() {
    // SAFETY: the call touches no memory.
    let act_as = |user| unsafe { libc::seteuid(user) } == 0;
    let map = fs::read_to_string("/proc/self/uid_map").unwrap();
    // SAFETY: as above.
    if unsafe { libc::geteuid() } != 0 || !map.contains("4294967295") {
        return test_skip::skip("only the machine's root can act as another user");
    }
    Job::processes(3).run(move |rank| {
        if rank.index == 2 {
            assert!(act_as(65_534));
            assert_error(join(rank, 1, 2, &brief()), Timeout, &["rank 0 did not join"]);
            return assert!(act_as(0));
        }
        if rank.index == 1 {
            rank.wait_until(2, "end");
        }
        assert_connected(&join(rank, rank.index, 2, &patient()).unwrap(), rank.index, 2);
    });
}

#[test]
fn a_root_of_another_version_is_refused_at_once() {
    Job::on_servers(&[0, 1]).run(|rank| {
        if rank.index == 1 {
            let words = ["the root speaks protocol 99", "same version"];
            return drop(assert_error(join_across(rank, 1, &patient()), Mismatch, &words));
        }
        let listener = std::net::TcpListener::bind((Ipv4Addr::UNSPECIFIED, 60_000)).unwrap();
        thread::spawn(move || {
            for stream in listener.incoming() {
                let mut stream = stream.unwrap();
                // The layout of this greeting is fixed for all versions.
                stream.write_all(&[2, 0, 0, 0, 2, 99]).unwrap();
                let _ = stream.read_to_end(&mut Vec::new());
            }
        });
        rank.wait_until(1, "end");
    });
}

#[test]
fn a_bootstrap_is_encrypted_unless_the_dialler_trusts_the_network_and_a_mix_is_told_so() {
    for settings in [["", ""], ["0", "0"], ["0", ""], ["", "0"]] {
        Job::on_servers(&[0, 1]).run(move |rank| {
            set_variable("HCCL_ENCRYPT", settings[rank.index]);
            set_variable("MASTER_ADDR", "server0");
            // The root takes the next port, which the other rank tries after this one.
            let witness = std::net::TcpListener::bind((Ipv4Addr::UNSPECIFIED, 60_000)).unwrap();
            rank.meet();
            let joined = join(rank, rank.index, 2, &patient());
            match settings[0] == settings[1] {
                true => assert_connected(&joined.unwrap(), rank.index, 2),
                false => drop(assert_error(joined, Mismatch, &["HCCL_ENCRYPT"])),
            }
            if rank.index == 0 {
                let mut bytes = Vec::new();
                witness.accept().unwrap().0.read_to_end(&mut bytes).unwrap();
                // After the hello and the next record's header comes TLS's `ClientHello`, or nothing.
                assert_eq!(bytes.get(45..47), settings[1].is_empty().then_some(&[22, 3][..]));
            }
        });
    }
}

#[test]
fn a_root_info_of_another_version_is_refused() {
    let config = Config::new().variable("HCCL_LINK", "shm");
    let mut bytes = RootInfo::with_config(&config).unwrap().to_bytes();
    let (body, checksum) = bytes.split_at_mut(RootInfo::LEN - 8);
    body[8..10].copy_from_slice(&99_u16.to_le_bytes());
    checksum.copy_from_slice(&Sha256::digest(body)[..8]);
    assert_error(RootInfo::from_bytes(&bytes), Mismatch, &["protocol 99", "same version"]);
}

#[test]
fn a_root_info_for_shared_memory_alone_opens_no_port() {
    Job::on_servers(&[0]).run(|_| {
        let root = RootInfo::with_config(&Config::new().variable("HCCL_LINK", "shm")).unwrap();
        assert_eq!(listeners(), []);
        assert_connected(&Communicator::new(&root, 0, 1).unwrap(), 0, 1);
        let _open = RootInfo::new().unwrap();
        assert_eq!(listeners().len(), 1);
    });
}

//! A TCP connection that is reset while both of its ranks live.

use std::mem::ManuallyDrop;
use std::net::TcpStream;
use std::os::fd::FromRawFd;
use std::path::Path;
use std::process::Command;

use hccl::{Communicator, Config, ErrorKind, Reduction, Result};
use test_servers::ipv4;

use crate::failures::assert_works;
use crate::harness::{Job, assert_error, eventually, set_variable};

const PORT: u16 = 61_001;
pub const NFT: &str = "/usr/sbin/nft";

/// Resets the connection that this rank made to rank 2, or else the one that it accepted from it.
fn reset_connection(is_outgoing: bool) {
    for file in 0..256 {
        // SAFETY: the socket is never closed here, and other files only make its calls fail.
        let socket = ManuallyDrop::new(unsafe { TcpStream::from_raw_fd(file) });
        if socket
            .peer_addr()
            .is_ok_and(|it| it.ip() == ipv4(2) && (it.port() == PORT) == is_outgoing)
        {
            // SAFETY: zeroes are the address of no family. Connecting to it resets the socket.
            let status = unsafe {
                let nowhere: libc::sockaddr = std::mem::zeroed();
                libc::connect(file, &nowhere, size_of_val(&nowhere) as libc::socklen_t)
            };
            assert_eq!(status, 0);
        }
    }
}

/// Answers this server's packets to rank 2's port with resets, and tells rank 2 nothing.
fn raise_firewall() {
    let rules = format!(
        "add table ip wall; add chain ip wall out {{ type filter hook output priority 0; }}; \
         add rule ip wall out ip daddr {} tcp dport {PORT} reject with tcp reset",
        ipv4(2)
    );
    assert!(Command::new(NFT).arg(rules).status().unwrap().success());
}

/// Has rank 1 `strike` at its link with rank 2.
fn assert_names_both_ends(strike: fn(), meet_error: fn(&Communicator) -> Result<()>) {
    Job::on_servers(&[0, 1, 2, 0]).run(move |rank| {
        set_variable("HCCL_HOST_SOCKET_PORT_RANGE", format!("{}-{PORT}", PORT - 9));
        let world = rank.join_with(&Config::new().algorithm(hccl::Algorithm::Ring));
        assert_works(&world);
        rank.meet();
        if rank.index == 1 {
            strike();
        }
        let words = ["rank 1 (host server1)", "rank 2 (host server2)", "was reset"];
        assert_eq!(assert_error(meet_error(&world), ErrorKind::PeerLost, &words).ranks(), [1, 2]);
        assert!(world.lost_ranks().is_empty());
        rank.meet();
        if rank.index != 2 {
            assert_works(&world.shrink(&[2]).unwrap());
        }
        rank.meet();
    });
}

fn keep_summing(world: &Communicator) -> Result<()> {
    loop {
        let mut data = vec![1_u32; 100_000];
        world.all_reduce(&mut data, Reduction::Sum)?;
        assert!(data.iter().all(|&sum| sum == 4));
    }
}

fn stay_idle(world: &Communicator) -> Result<()> {
    eventually("the failure", || world.check().is_err());
    world.check()
}

#[test]
fn a_reset_that_both_ends_see_is_named_on_busy_and_idle_ranks() {
    for meet_error in [keep_summing, stay_idle] {
        assert_names_both_ends(|| reset_connection(true), meet_error);
        assert_names_both_ends(|| reset_connection(false), meet_error);
    }
}

#[test]
fn a_reset_that_only_the_sender_sees_is_not_taken_for_a_death() {
    if !Path::new(NFT).exists() {
        return test_skip::skip("needs nftables");
    }
    assert_names_both_ends(raise_firewall, keep_summing);
}

#[test]
fn with_no_third_rank_the_end_that_was_not_told_learns_of_it_too() {
    if !Path::new(NFT).exists() {
        return test_skip::skip("needs nftables");
    }
    Job::on_servers(&[1, 2]).run(|rank| {
        set_variable("HCCL_HOST_SOCKET_PORT_RANGE", format!("{}-{PORT}", PORT - 9));
        let world = rank.join();
        world.barrier().unwrap();
        rank.meet();
        if rank.index == 0 {
            raise_firewall();
        }
        let result = world.barrier().and_then(|()| world.barrier());
        assert_eq!(assert_error(result, ErrorKind::PeerLost, &["was reset"]).ranks(), [0, 1]);
        rank.meet();
    });
}

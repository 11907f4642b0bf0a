//! What a bootstrap makes of damaged input from users and its own members.

use std::cell::RefCell;

use sha2::{Digest, Sha256};
use test_fuzz::fuzz;

use super::message::{Message, Report};
use super::simulation::{Fault, Job, KEY, listeners, registration};
use super::{FANOUT, HANDLE_BYTES, Handle, Launch, PROTOCOL, Refusal, Roster, Table};
use crate::link::net::paths::MAX_PATHS;

/// A case is a turn, and the message that is heard at that turn in place of the true one.
#[test]
fn a_bootstrap_ends_whatever_one_message_says() {
    // One rank is on the root's server, and some of the rest wait at others.
    const RANKS: usize = FANOUT + 3;
    let case = |turn: usize, message: &Message| {
        [&(turn as u16).to_le_bytes()[..], &postcard::to_stdvec(message).unwrap()].concat()
    };
    let mut samples = Vec::new();
    Job::new(RANKS, 1).run(|_, message| {
        samples.push(case(samples.len(), message));
        Fault::None
    });
    let (turns, member) = (samples.len(), registration(5, RANKS, 5).member());
    let rare = [
        Message::Probe,
        Message::Return { rank: 33, lost: 1 },
        Message::Report(Report::Lost { rank: 1 }),
        Message::Report(Report::Fault(Refusal::Unresponsive(vec![member]))),
        Message::Verdict(Err(Refusal::Stale)),
    ];
    samples.extend((0..turns).map(|turn| case(turn, &rare[turn % rare.len()])));
    fuzz(6000, &samples, |bytes| {
        let Some((turn, bytes)) = bytes.split_first_chunk() else { return false };
        let Ok(forged) = postcard::from_bytes::<Message>(bytes) else { return false };
        let (mut job, mut heard) = (Job::new(RANKS, 1), 0);
        job.run(|_, _| {
            heard += 1;
            match heard - 1 == usize::from(u16::from_le_bytes(*turn)) % turns {
                true => Fault::Mishears(forged.clone()),
                false => Fault::None,
            }
        });
        assert!(job.have_all_ranks_ended());
        let refusal = job.verdicts().into_iter().find_map(Result::err);
        assert!(refusal.is_none_or(|refusal| refusal.to_string().len() < 1000 + 8 * bytes.len()));
        true
    });
}

#[test]
fn a_roster_that_unpacks_has_an_entry_for_every_rank() {
    let samples = [1, 3].map(|servers| {
        let all = [0, 1, 2, 3].map(|rank| registration(rank, 4, rank % servers));
        let network = vec![listeners("192.0.2.1:1"); if servers > 1 { 4 } else { 0 }];
        Roster::pack(&all.each_ref(), network, [7; 32])
    });
    let mut terms = registration(2, 4, 0).terms;
    terms.network.allowed = Some(Vec::new());
    fuzz(20_000, &samples, |bytes| {
        let Ok(mut roster) = Roster::unpack(bytes, &KEY, &terms) else { return false };
        assert_eq!([roster.addresses.len(), roster.servers.len(), roster.pods.len()], [4; 3]);
        assert!(roster.servers.iter().chain(&roster.pods).all(|&number| number < 4));
        assert!(roster.network.len() == 4 || roster.servers == [0; 4]);
        assert!((0..4).all(|rank| roster.host(rank).bytes().all(|it| it.is_ascii_graphic())));
        assert!(roster.check_allow_list(&terms).is_ok() || roster.servers != [0; 4]);
        assert!((0..4).all(|rank| roster.spares.of(rank).len() < MAX_PATHS));
        let paths = roster.take_paths(&terms);
        assert!((0..4).all(|it| paths.is_remote(it) == (roster.servers[it] != roster.servers[2])));
        (1..=4).contains(&roster.ranks_on_machine) || panic!("{roster:?}")
    });
}

/// With the checksum made good, which would otherwise stop every case.
#[test]
fn a_root_info_that_is_read_can_be_passed_on() {
    let place_and_port = [[1; 16].as_slice(), &[2, 3, 80]].concat();
    let addresses = [&[2, 0, 192, 0, 2, 1, 1][..], &[9; 16]].concat();
    let key = postcard::to_stdvec(&KEY).unwrap();
    let fields = [&b"hccl-rs\0"[..], &PROTOCOL.to_le_bytes(), &key, &place_and_port, &addresses];
    fuzz(20_000, &[fields.concat()], |bytes| {
        let mut bytes = bytes.to_vec();
        bytes.resize(HANDLE_BYTES - 8, 0);
        bytes.extend(&Sha256::digest(&bytes)[..8]);
        let Ok(handle) = Handle::from_bytes(&bytes) else { return false };
        assert!(Handle::from_bytes(&handle.to_bytes()) == Ok(handle));
        true
    });
}

#[test]
fn a_rank_table_is_whole_or_refused_in_few_words() {
    let servers = r#"{"status":"completed","version":"1.2","server_list":[
        {"server_id":"a","host_ip":"192.0.2.1","device":[{"device_id":4,"rank_id":"1"}]},
        {"server_id":"b","device":[{"device_id":"0","host_port":"61000","rank_id":0}]}],
        "super_pod_list":[{"super_pod_id":"0","server_list":[{"server_id":"a"}]}]}"#;
    let groups = r#"{"status":"completed","group_list":[{"instance_list":[
        {"pod_name":"p","server_id":"a","devices":[{"device_id":0},{"device_id":1}]},
        {"rank_id":"2","server_id":"192.0.2.2","devices":[{"device_id":0}]}]}]}"#;
    let ranks =
        r#"{"version":"2.0","ranks":[{"rank_id":1,"local_id":0},{"rank_id":0,"device_id":1}]}"#;
    fuzz(30_000, &[servers, groups, ranks], |bytes| match Table::from_bytes("t".as_ref(), bytes) {
        Ok(table) => {
            assert!(table.ranks() > 0 && table.device(table.ranks()).is_none());
            (0..table.ranks()).for_each(|rank| _ = table.super_pod(rank));
            _ = table.whereabouts.note(&[0, table.ranks() - 1]);
            assert!(table.pod("p").into_iter().flatten().all(|&rank| rank < table.ranks()));
            true
        }
        Err(refusal) => {
            let message = refusal.to_string();
            assert!(message.len() < 600 && !message.contains(char::is_control), "{message:?}");
            assert!(message.contains("line ") || message.contains("pass a rank table"));
            false
        }
    });
}

#[test]
fn a_launchers_variables_give_a_possible_rank_or_name_the_fault() {
    // These make the reader open a file, use a descriptor or look up a name.
    const OUTWARD: [&str; 3] = ["RANK_TABLE_FILE", "PMI_FD", "MPI_LOCALRANKID"];
    let samples = [
        "RANK=1 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 MASTER_ADDR=[2001:db8::1] MASTER_PORT=1",
        "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2 \
         SLURM_STEP_NODELIST=rack[2-3]-node[07,11-12],login",
        "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=1 \
         OMPI_MCA_orte_hnp_uri=7.0;tcp://192.0.2.1,192.0.2.2:99;tcp6://[2001:db8::1]:98",
        "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALNRANKS=1 --control-port=node:1",
    ];
    fuzz(20_000, &samples, |bytes| {
        let (text, asked) = (String::from_utf8_lossy(bytes), RefCell::new(Vec::new()));
        let variable = |name: &str| {
            asked.borrow_mut().push(name.to_owned());
            let mut pairs = text.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|it| it.0 == name && !OUTWARD.contains(&name)).map(|it| it.1.to_owned())
        };
        match Launch::read(&variable, Vec::new) {
            Ok(launch) => launch.inspect(|it| assert!(it.rank < it.ranks)).is_some(),
            Err(refusal) => {
                assert!(asked.take().iter().any(|name| refusal.to_string().contains(name)));
                false
            }
        }
    });
}

//! How ranks meet, and what they are told when they do not fit together.

use std::process::{self, Command};
use std::time::Duration;

use hccl::{Algorithm, Communicator, Config, ErrorKind, Reduction, RootInfo};

use crate::harness::{Job, assert_error, set_variable};

pub fn assert_connected(world: &Communicator, rank: usize, size: usize) {
    let mut all = vec![0; size];
    world.all_gather((&[rank as u64], &mut all)).unwrap();
    assert_eq!(all, Vec::from_iter(0..size as u64));
    assert_eq!((world.rank(), world.size()), (rank, size));
}

#[test]
fn the_maker_of_a_root_info_need_not_be_a_rank() {
    Job::processes(3).run(|rank| {
        let root = rank.root_info();
        if let Some(index) = rank.index.checked_sub(1) {
            let forever = Config::new().timeout(Duration::MAX).connect_timeout(Duration::MAX);
            let world = Communicator::with_config(&root, index, 2, &forever).unwrap();
            assert_connected(&world, index, 2);
        }
        rank.meet();
    });
}

#[test]
fn ranks_find_one_another_under_every_launcher() {
    for [index, size, job] in [
        ["HCCL_RANK", "HCCL_RANKS", "HCCL_JOB"],
        ["RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"],
        ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE"],
        ["PMI_RANK", "PMI_SIZE", "PMI_JOBID"],
        ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_JOB_ID"],
    ] {
        Job::processes(3).run(move |rank| {
            set_variable(index, rank.index);
            set_variable(size, rank.size);
            set_variable(job, rank.job_name());
            let worlds = [(); 3].map(|()| Communicator::from_env().unwrap());
            worlds.iter().for_each(|world| assert_connected(world, rank.index, rank.size));
        });
    }
}

#[test]
fn clones_of_a_running_machine_are_different_servers() {
    const LAYOUT: &[usize] = &[0, 1, 1, 0, 2];
    Job::on_servers(LAYOUT).run(|rank| {
        // All have one boot id already. With their namespaces hidden, they are as alike as clones.
        for folder in ["ns", "task"].map(|name| format!("/proc/{}/{name}", process::id())) {
            let mount = Command::new("mount").args(["-t", "tmpfs", "none", &folder]).status();
            assert!(mount.unwrap().success());
        }
        set_variable("RANK", rank.index);
        set_variable("WORLD_SIZE", rank.size);
        set_variable("MASTER_ADDR", "server0");
        // With `tcp`, each rank counts as a server.
        set_variable("HCCL_LINK", "");
        for world in [rank.join(), Communicator::from_env().unwrap()] {
            assert_eq!(world.servers(), LAYOUT);
            assert_connected(&world, rank.index, rank.size);
        }
    });
}

#[test]
fn variables_set_strict_mode_and_the_timeout() {
    Job::processes(3).run(|rank| {
        set_variable("HCCL_DETERMINISTIC", "strict");
        if rank.index == 0 {
            set_variable("HCCL_EXEC_TIMEOUT", 2);
        }
        let world = rank.join_with(&Config::new().algorithm(Algorithm::Ring));
        // Only rank order loses the 1.
        let mut data = vec![[1.0_f32, 1e8, -1e8][rank.index]; 30_000];
        world.all_reduce(&mut data, Reduction::Sum).unwrap();
        assert!(data.iter().all(|&sum| sum == 0.0));
        if rank.index == 0 {
            assert_error(world.barrier(), ErrorKind::Timeout, &["for 2.0s"]);
        }
        rank.meet();
    });
}

#[test]
fn a_disagreement_about_the_size_or_the_config_is_named_to_all() {
    for (size, config, words) in [
        (4, Config::new(), ["the number of ranks", "4 on rank 2", "3 on rank"]),
        (
            3,
            Config::new().strict(true),
            ["HCCL_DETERMINISTIC", "strict on rank 2", "false on rank"],
        ),
        (
            3,
            Config::new().algorithm(Algorithm::Rhd),
            ["algorithm", "rhd on rank 2", "unset on rank"],
        ),
    ] {
        Job::processes(3).run(move |rank| {
            let (size, config) =
                if rank.index == 2 { (size, &config) } else { (3, &Config::new()) };
            let result = Communicator::with_config(&rank.root_info(), rank.index, size, config);
            assert!(assert_error(result, ErrorKind::Mismatch, &words).ranks().contains(&2));
            rank.meet();
        });
    }
}

#[test]
fn damaged_root_info_is_refused_but_padding_is_not() {
    let root = RootInfo::new().unwrap();
    let (bytes, mut flipped) = (root.to_bytes(), root.to_bytes());
    flipped[20] ^= 4;
    for damaged in [&[][..], &bytes[..RootInfo::LEN - 1], &flipped, &[0; RootInfo::LEN]] {
        assert_error(RootInfo::from_bytes(damaged), ErrorKind::InvalidArgument, &["root info"]);
    }
    let padded = RootInfo::from_bytes(&[&bytes[..], &[9; 100]].concat()).unwrap();
    assert_connected(&Communicator::new(&padded, 0, 1).unwrap(), 0, 1);
}

#[test]
fn root_info_is_stale_once_used_or_once_its_maker_has_gone() {
    Job::processes(2).losing(0).run(|rank| {
        let (used, orphaned) = (rank.root_info(), rank.root_info());
        let _world = Communicator::new(&used, rank.index, 2).unwrap();
        if rank.index == 0 {
            rank.hang();
        }
        assert_error(Communicator::new(&used, 1, 2), ErrorKind::InvalidArgument, &["used up"]);
        rank.kill(0);
        rank.outlive(0);
        assert_error(Communicator::new(&orphaned, 1, 2), ErrorKind::InvalidArgument, &["exited"]);
    });
}

#[test]
fn an_impossible_rank_or_size_does_not_use_up_the_root_info() {
    let root = RootInfo::new().unwrap();
    assert_error(Communicator::new(&root, 2, 2), ErrorKind::InvalidArgument, &["rank is 2"]);
    assert_error(Communicator::new(&root, 0, 0), ErrorKind::InvalidArgument, &["ranks is 0"]);
    assert_error(Communicator::new(&root, 0, usize::MAX), ErrorKind::Unsupported, &["at most"]);
    assert_connected(&Communicator::new(&root, 0, 1).unwrap(), 0, 1);
}

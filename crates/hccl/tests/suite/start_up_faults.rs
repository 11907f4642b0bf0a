//! A rank never joins, joins twice, or fails in its own set-up.

use std::fs::{self, File};
use std::time::Duration;

use hccl::ErrorKind::{InvalidArgument, Mismatch, PeerLost, System, Timeout};
use hccl::{Communicator, Config, Joining, RootInfo};

use crate::bootstrap::assert_connected;
use crate::harness::{Job, Rank, assert_error, set_variable};

const LAYOUT: &[usize] = &[0, 1, 2, 1];

/// A way of joining, on one server or on those of [`LAYOUT`].
struct Bootstrap<'a> {
    rank: &'a Rank,
    /// Without one, the ranks meet by a launcher's variables.
    root: Option<RootInfo>,
    is_spread: bool,
}

impl Bootstrap<'_> {
    /// Joins as `index` of `size`, with all the time in the world unless `config` limits it.
    fn join(&self, index: usize, size: usize, config: &Config) -> hccl::Result<Communicator> {
        let Some(root) = &self.root else {
            set_variable("RANK", index);
            set_variable("WORLD_SIZE", size);
            return Communicator::from_env_with_config(config);
        };
        Communicator::with_config(root, index, size, config)
    }

    fn join_as_itself(&self, config: &Config) -> hccl::Result<Communicator> {
        self.join(self.rank.index, self.rank.size, config)
    }

    fn host(&self, index: usize) -> String {
        match self.is_spread {
            true => format!("server{}", LAYOUT[index]),
            false => fs::read_to_string("/proc/sys/kernel/hostname").unwrap().trim().into(),
        }
    }

    /// Checks what a rank gets whose peer `culprit` cannot start.
    fn assert_told(&self, culprit: usize, reason: &str) {
        let who = format!("rank {culprit} on {} cannot start", self.host(culprit));
        let error = assert_error(self.join_as_itself(&Config::new()), PeerLost, &[&who, reason]);
        assert_eq!(error.ranks(), [culprit]);
    }
}

/// Runs four processes, with and without a root info, on one server and on several.
fn in_every_way(body: impl Fn(&Rank, &Bootstrap) + Clone + Send + Sync + 'static) {
    for (is_spread, job) in [(false, Job::processes(4)), (true, Job::on_servers(LAYOUT))] {
        for has_root_info in [true, false] {
            let body = body.clone();
            job.run(move |rank| {
                // Beyond the test's deadline, so that a rank that is not told fails the test.
                set_variable("HCCL_CONNECT_TIMEOUT", 7200);
                set_variable("HCCL_DFS_CONFIG", "connection_fault_detection_time:7200");
                set_variable("TORCHELASTIC_RUN_ID", rank.job_name());
                set_variable("MASTER_ADDR", if is_spread { "server0" } else { "localhost" });
                let root = has_root_info.then(|| rank.root_info());
                body(rank, &Bootstrap { rank, root, is_spread });
            });
        }
    }
}

#[test]
fn ranks_that_never_join_are_named() {
    in_every_way(|rank, bootstrap| {
        rank.meet();
        let config = Config::new().connect_timeout(Duration::from_secs(2));
        let result = bootstrap.join([0, 2, 4, 5][rank.index], 6, &config);
        let words = ["ranks 1, 3 did not join", "raise the config's connect timeout"];
        assert_eq!(assert_error(result, Timeout, &words).ranks(), [1, 3]);
    });
}

#[test]
fn a_rank_number_used_twice_is_named_with_both_hosts() {
    in_every_way(|rank, bootstrap| {
        let result = bootstrap.join([0, 1, 1, 3][rank.index], 4, &Config::new());
        let hosts = [1, 2].map(|index| format!("from {}", bootstrap.host(index)));
        let words = ["rank 1 joined twice", &hosts[0], &hosts[1]];
        assert_eq!(assert_error(result, Mismatch, &words).ranks(), [1]);
    });
}

/// Each rank exits as soon as it knows, and the last starts only after another has.
#[test]
fn a_bad_variable_reaches_every_rank_even_from_the_root() {
    for culprit in [0, 1] {
        in_every_way(move |rank, bootstrap| {
            let words = "HCCL_BUFFSIZE (hcclBufferSize) is \"lots\"";
            if rank.index == 3 {
                rank.wait_until(2, "end");
            }
            if rank.index != culprit {
                return bootstrap.assert_told(culprit, words);
            }
            set_variable("HCCL_BUFFSIZE", "lots");
            assert_error(bootstrap.join_as_itself(&Config::new()), InvalidArgument, &[words]);
        });
    }
}

#[test]
fn a_bad_config_or_the_programs_own_failure_reaches_every_rank() {
    for (config, words) in [
        (Config::new().withdraw("no data set"), "no data set"),
        (Config::new().variable("HCCL_WHITELIST_DISABLE", 0), "HCCL_WHITELIST_FILE"),
        (Config::new().variable("HCCL_IF_IP", "x".repeat(100_000)), "HCCL_IF_IP is \"xxx"),
    ] {
        in_every_way(move |rank, bootstrap| {
            if rank.index != 2 {
                return bootstrap.assert_told(2, words);
            }
            assert_error(bootstrap.join_as_itself(&config), InvalidArgument, &[words]);
        });
    }
}

#[test]
fn a_rank_without_a_usable_interface_says_so_to_all_if_it_needs_one() {
    for (variable, value, words) in [
        ("HCCL_SOCKET_IFNAME", "=nothing0", "make it match one of eth0, lo"),
        ("HCCL_IF_IP", "192.0.2.99", "this server has no address 192.0.2.99"),
    ] {
        in_every_way(move |rank, bootstrap| {
            if rank.index == 1 {
                set_variable(variable, value);
            }
            if !bootstrap.is_spread {
                assert_connected(&bootstrap.join_as_itself(&Config::new()).unwrap(), rank.index, 4);
            } else if rank.index == 1 {
                assert_error(bootstrap.join_as_itself(&Config::new()), InvalidArgument, &[words]);
            } else {
                bootstrap.assert_told(1, words);
            }
        });
    }
}

#[test]
fn a_rank_with_one_descriptor_left_says_so_to_all() {
    in_every_way(|rank, bootstrap| {
        if rank.index != 2 {
            return bootstrap.assert_told(2, "ulimit -n");
        }
        let limit = libc::rlimit { rlim_cur: 64, rlim_max: 64 };
        // SAFETY: `limit` is a live local.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
        let mut hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        hoard.pop();
        assert_error(bootstrap.join_as_itself(&Config::new()), System, &["ulimit -n"]);
    });
}

#[test]
fn ranks_that_one_thread_starts_hear_of_a_bad_config() {
    let root = RootInfo::new().unwrap();
    let configs = [Config::new().variable("HCCL_LINK", "pigeon"), Config::new()];
    let [bad, good] = [0, 1].map(|rank| Joining::start(&root, rank, 2, &configs[rank]).unwrap());
    assert_error(bad.wait(), InvalidArgument, &["pigeon"]);
    assert_error(good.wait(), PeerLost, &["rank 0 on", "pigeon"]);
}

#[test]
fn a_launchers_ranks_may_try_again_after_a_failure() {
    in_every_way(|rank, bootstrap| {
        if bootstrap.root.is_none() {
            let config =
                if rank.index == 1 { Config::new().withdraw("oops") } else { Config::new() };
            assert!(bootstrap.join_as_itself(&config).is_err());
            assert_connected(&bootstrap.join_as_itself(&Config::new()).unwrap(), rank.index, 4);
        }
    });
}

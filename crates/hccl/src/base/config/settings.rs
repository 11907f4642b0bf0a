//! A config with every value decided.

use std::sync::Arc;
use std::time::Duration;

use hccl_plan::Policy;
use hcomm::Healing;
use hcomm::bootstrap::{Agreed, Network};
use hcomm::kernel::Compression;
use hcomm::log::{self, Level};
use hcomm::roce::Usage;

use super::operator::Part;
use super::variables::{Variables, title};
use super::{Config, healing, network, preferences, rdma};
use crate::base::error::{Error, Result};

const DEFAULT_TIMEOUT: u64 = 1836;
const DEFAULT_STALL_WARNING: u64 = 30;
const DEFAULT_CONNECT_TIMEOUT: u64 = 120;
const DEFAULT_GRACE: u64 = 20;
const DEFAULT_BUFFER_MEBIBYTES: u64 = 200;

/// So that a rank's terms fit one message.
const MAX_AGREED_BYTES: usize = 8 << 10;

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub name: Option<String>,
    pub policy: Policy,
    pub compression: Option<Compression>,
    pub operators: Vec<Arc<Part>>,
    pub timeout: Timeout,
    pub stall_warning: Duration,
    pub connect_timeout: Timeout,
    /// How much longer a joining rank waits to be told why it could not.
    pub grace: Duration,
    /// The size of the window, and a ceiling on what one call stages.
    pub buffer_bytes: usize,
    #[cfg(feature = "cuda")]
    pub maps_gpu_buffers: bool,
    /// Whether it uses the network, by TCP or RDMA, even within its server.
    pub only_tcp: bool,
    pub only_shm: bool,
    pub network: Network,
    pub rdma: hcomm::roce::Settings,
    pub healing: Healing,
    /// Whether giving a link up is [`RetryFailed`](crate::ErrorKind::RetryFailed).
    pub is_retry_set: bool,
    pub super_pod: Option<String>,
    /// Part of the job's secret.
    pub token: String,
    pub agreed: Agreed,
    pub diagnostics: Diagnostics,
}

/// A limit on waiting, and what an error tells the user to raise.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Timeout {
    pub length: Duration,
    pub name: &'static str,
}

/// What a communicator reports, and how hard it looks for faults.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Diagnostics {
    pub logs_calls: bool,
    pub logs_algorithms: bool,
    pub logs_tasks: bool,
    pub logs_resources: bool,
    pub logs_history_on_failure: bool,
    /// Whether every waiter gives the stall warning, rather than one.
    pub always_warns: bool,
    pub spreads_failures: bool,
    pub compares_stuck_calls: bool,
}

impl Config {
    pub(crate) fn settle(&self) -> Result<Settings> {
        log::read_variables();
        self.failure
            .as_ref()
            .map_or_else(|| self.settle_in(environment), |it| Err(Error::invalid(it)))
    }

    /// Leaves out whatever is wrong, so that a rank that cannot start still finds the others.
    pub(crate) fn settle_leniently(&self) -> Result<Settings> {
        let sound = |name: &str| {
            let value = self.variables.get(name).cloned().or_else(|| environment(name))?;
            let alone = Variables::read(|other| (other == name).then(|| value.clone()));
            // These may be the fault, and a bootstrap that is bound to fail needs neither.
            let is_suspect = matches!(
                (name, value.trim()),
                ("HCCL_WHITELIST_DISABLE" | "HCCL_COMPRESS", _) | ("HCCL_ENCRYPT", "1")
            );
            (alone.is_ok() && !is_suspect).then_some(value)
        };
        Self { connect_timeout: self.connect_timeout, ..Self::new() }.settle_in(sound)
    }

    fn settle_in(&self, environment: impl Fn(&str) -> Option<String>) -> Result<Settings> {
        let as_given = |name: &str| self.variables.get(name).cloned().or_else(|| environment(name));
        let variables = Variables::read(as_given)?;
        let seconds =
            |name, default| Duration::from_secs(variables.number(name).unwrap_or(default));
        let seconds_or_never = |name, default| match seconds(name, default) {
            Duration::ZERO => Duration::MAX,
            limit => limit,
        };
        let stall_warning = match self.stall_warning {
            _ if !log::enabled(Level::Error) => Duration::MAX,
            Some(after) => after,
            None => seconds_or_never("HCCL_STALL_WARNING", DEFAULT_STALL_WARNING),
        };
        let determinism = variables.text("HCCL_DETERMINISTIC").unwrap_or("false");
        let buffer = variables.number("HCCL_BUFFSIZE").unwrap_or(DEFAULT_BUFFER_MEBIBYTES);
        let grace = variables.entry("HCCL_DFS_CONFIG", "connection_fault_detection_time");

        let is_asked = |it: &Compression| variables.text("HCCL_COMPRESS") == Some(&it.to_string());
        let compression = Compression::ALL.iter().copied().find(is_asked);
        if let (Some(form), "strict") = (compression, determinism) {
            return Err(Error::invalid(format!(
                "HCCL_COMPRESS is {form} and HCCL_DETERMINISTIC is strict, but compression changes \
                 results; turn one of them off"
            )));
        }

        let mut agreed = self.agreed.clone();
        agreed.extend(compression.map(|form| (title("HCCL_COMPRESS"), form.to_string())));
        agreed.insert(title("HCCL_DETERMINISTIC"), determinism.into());
        agreed.insert(title("HCCL_BUFFSIZE"), buffer.to_string());
        for name in ["HCCL_ALGO", "HCCL_LINK", "HCCL_ENCRYPT"] {
            agreed.extend(variables.text(name).map(|text| (title(name), text.into())));
        }
        agreed.extend(self.algorithm.map(|forced| ("the algorithm".into(), forced.to_string())));
        if agreed.iter().map(|(name, value)| name.len() + value.len() + 4).sum::<usize>()
            > MAX_AGREED_BYTES
        {
            let message =
                format!("the values to agree on exceed {MAX_AGREED_BYTES} bytes; use a hash");
            return Err(Error::invalid(message));
        }

        let mut policy = variables
            .text("HCCL_ALGO")
            .and_then(|it| preferences::parse(it).ok())
            .unwrap_or_default();
        (policy.strict, policy.algorithm) = (determinism == "strict", self.algorithm);

        // What the program has set beats the variable, so raising that would do nothing.
        let origin = |set: Option<Duration>, variable, setting| {
            if set.is_some() || self.variables.contains_key(variable) { setting } else { variable }
        };
        let mut rdma = rdma::read(&variables, as_given);
        if variables.number("HCCL_ENCRYPT") == Some(1) {
            if variables.text("HCCL_LINK") == Some("roce") {
                return Err(Error::invalid(
                    "HCCL_ENCRYPT is 1 and HCCL_LINK is roce, but RDMA cannot be encrypted; \
                     unset one of them",
                ));
            }
            rdma.usage = Usage::Never;
        }
        Ok(Settings {
            name: self.name.clone(),
            policy,
            compression,
            operators: self.operators.clone(),
            timeout: Timeout {
                length: (self.timeout)
                    .unwrap_or(seconds_or_never("HCCL_EXEC_TIMEOUT", DEFAULT_TIMEOUT)),
                name: origin(self.timeout, "HCCL_EXEC_TIMEOUT", "the communicator's timeout"),
            },
            stall_warning,
            connect_timeout: Timeout {
                length: (self.connect_timeout)
                    .unwrap_or(seconds("HCCL_CONNECT_TIMEOUT", DEFAULT_CONNECT_TIMEOUT)),
                name: origin(
                    self.connect_timeout,
                    "HCCL_CONNECT_TIMEOUT",
                    "the config's connect timeout",
                ),
            },
            grace: Duration::from_secs(grace.and_then(|n| n.parse().ok()).unwrap_or(DEFAULT_GRACE)),
            buffer_bytes: (buffer as usize) << 20,
            #[cfg(feature = "cuda")]
            maps_gpu_buffers: variables.number("HCCL_CUDA_MAP_BUFFERS") == Some(1),
            only_tcp: rdma::forgoes_shared_memory(&variables, &rdma),
            only_shm: variables.text("HCCL_LINK") == Some("shm"),
            network: network::read(&variables, as_given)?,
            rdma,
            healing: healing::read(&variables),
            is_retry_set: healing::is_retry_set(&variables),
            super_pod: as_given("HCCL_LOGIC_SUPERPOD_ID")
                .map(|name| name.trim().to_owned())
                .filter(|name| !name.is_empty()),
            token: as_given("HCCL_TOKEN").unwrap_or_default().trim().to_owned(),
            agreed: Agreed(agreed),
            diagnostics: Diagnostics::new(&variables),
        })
    }
}

fn environment(name: &str) -> Option<String> {
    Some(std::env::var_os(name)?.to_string_lossy().into_owned())
}

impl Diagnostics {
    fn new(variables: &Variables) -> Self {
        let topics = variables.text("HCCL_DEBUG_CONFIG").unwrap_or_default();
        let logs =
            |topic, level| topics.contains(topic) != topics.starts_with('^') || log::enabled(level);
        let is_on = |name| variables.number(name) == Some(1);
        let is_left_on = |key| variables.entry("HCCL_DFS_CONFIG", key) != Some("off");
        Self {
            logs_calls: is_on("HCCL_ENTRY_LOG_ENABLE") || log::enabled(Level::Debug),
            logs_algorithms: logs("alg", Level::Info),
            logs_tasks: logs("task", Level::Debug),
            logs_resources: logs("resource", Level::Info),
            logs_history_on_failure: is_on("HCCL_DIAGNOSE_ENABLE"),
            always_warns: log::enabled(Level::Warning),
            spreads_failures: is_left_on("cluster_heartbeat"),
            compares_stuck_calls: is_left_on("stuck_detection"),
        }
    }
}

#[cfg(test)]
mod fuzz;

#[cfg(test)]
mod tests {
    use super::*;

    fn settle(config: &Config, variable: &str, value: &str) -> Settings {
        config.settle_in(|name| (name == variable).then(|| value.to_owned())).unwrap()
    }

    #[test]
    fn a_config_beats_a_variable_which_beats_the_default() {
        let (plain, lax) = (Config::new(), Config::new().strict(false));
        assert!(settle(&plain, "HCCL_DETERMINISTIC", "STRICT").policy.strict);
        assert!(!settle(&lax, "HCCL_DETERMINISTIC", "strict").policy.strict);
        assert!(!settle(&lax, "HCCL_DETERMINISTIC", "nonsense").policy.strict);
        assert_eq!(settle(&plain, "HCCL_UNKNOWN", "7").timeout.length.as_secs(), DEFAULT_TIMEOUT);
        assert_eq!(settle(&plain, "HCCL_EXEC_TIMEOUT", "7").timeout.length.as_secs(), 7);
        assert_eq!(settle(&plain, "HCCL_EXEC_TIMEOUT", "0").timeout.length, Duration::MAX);
        assert_eq!(settle(&plain, "HCCL_UNKNOWN", "7").stall_warning.as_secs(), 30);
        assert_eq!(settle(&plain, "HCCL_STALL_WARNING", "0").stall_warning, Duration::MAX);
    }

    #[test]
    fn a_subset_inherits_what_it_leaves_unset() {
        let parent = Config::new().strict(true).variable("HCCL_BUFFSIZE", 3).name("world");
        let child = settle(&Config::new().variable("HCCL_BUFFSIZE", 5).over(&parent), "", "");
        assert_eq!((child.policy.strict, child.buffer_bytes, child.name), (true, 5 << 20, None));
    }

    #[test]
    fn asking_for_encryption_keeps_data_off_rdma() {
        let usage = |value| settle(&Config::new(), "HCCL_ENCRYPT", value).rdma.usage;
        assert!(matches!(["", "0"].map(usage), [Usage::IfPossible, Usage::IfPossible]));
        assert!(matches!(usage("1"), Usage::Never));
        let both = Config::new().variable("HCCL_ENCRYPT", 1).variable("HCCL_LINK", "roce");
        let message = both.settle_in(|_| None).unwrap_err().to_string();
        assert!(message.contains("HCCL_ENCRYPT is 1 and HCCL_LINK is roce"), "{message}");
        assert!(both.settle_leniently().is_ok());
    }

    #[test]
    fn a_caret_inverts_the_debug_topics() {
        let logs = settle(&Config::new(), "HCCL_DEBUG_CONFIG", "^task").diagnostics;
        assert_eq!(
            [logs.logs_algorithms, logs.logs_tasks, logs.logs_resources],
            [true, false, true]
        );
    }
}

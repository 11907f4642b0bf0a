//! Settings, from code and from the environment.

mod healing;
mod network;
mod operator;
mod preferences;
mod rdma;
mod settings;
mod variables;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use hccl_plan::Algorithm;
use hcomm::kernel::Compression;

pub(crate) use operator::Part;
pub(crate) use settings::{Settings, Timeout};

/// How a communicator behaves. What is set here beats its variable, which beats the default.
///
/// ```
/// use std::time::Duration;
///
/// let config = hccl::Config::new().strict(true).timeout(Duration::from_secs(60));
/// let world = hccl::Communicator::from_env_with_config(&config)?;
/// # Ok::<(), hccl::Error>(())
/// ```
#[derive(Clone, Default, derive_more::Debug)]
#[must_use]
pub struct Config {
    name: Option<String>,
    algorithm: Option<Algorithm>,
    timeout: Option<Duration>,
    stall_warning: Option<Duration>,
    connect_timeout: Option<Duration>,
    /// Variables show only by name, since one may be the job's secret.
    ///
    /// ```
    /// let shown = format!("{:?}", hccl::Config::new().variable("HCCL_TOKEN", "sesame"));
    /// assert!(shown.contains("HCCL_TOKEN") && !shown.contains("sesame"));
    /// ```
    #[debug("{:?}", variables.keys())]
    variables: BTreeMap<String, String>,
    agreed: BTreeMap<String, String>,
    failure: Option<String>,
    /// Proven for one communicator, so no subset inherits them.
    #[debug(skip)]
    pub(crate) operators: Vec<Arc<Part>>,
}

impl Config {
    /// A config with nothing set.
    pub fn new() -> Self {
        Self::default()
    }

    /// What logs and traces call the communicator.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// Makes every reduction the left fold in rank order, with 16-bit floats accumulated in `f32`
    /// and rounded once. All ranks must agree. The variable is `HCCL_DETERMINISTIC=strict`.
    pub fn strict(self, strict: bool) -> Self {
        self.variable("HCCL_DETERMINISTIC", if strict { "strict" } else { "false" })
    }

    /// Sends sums and averages of `f32`s between servers in this form, from 16 KiB. That changes
    /// their results: each value is rounded up to twice. All ranks must agree, and none may be
    /// [strict](Self::strict). The variable is `HCCL_COMPRESS`.
    ///
    /// ```
    /// let config = hccl::Config::new().compress(Some(hccl::Compression::Int8));
    /// let world = hccl::Communicator::from_env_with_config(&config)?;
    /// # Ok::<(), hccl::Error>(())
    /// ```
    pub fn compress(self, compression: Option<Compression>) -> Self {
        self.variable("HCCL_COMPRESS", compression.map_or("none".into(), |it| it.to_string()))
    }

    /// Uses this algorithm whatever the size and `HCCL_ALGO`, except for strict or compressed
    /// reductions. Where there are several servers, it is the one between them. All ranks must agree.
    pub fn algorithm(mut self, algorithm: Algorithm) -> Self {
        self.algorithm = Some(algorithm);
        self
    }

    /// How long a call may wait without any progress. The variable is `HCCL_EXEC_TIMEOUT`, and the
    /// default 1,836 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// How long a call may wait without any progress before a warning names the rank that holds it
    /// up. The variable is `HCCL_STALL_WARNING`, and the default 30 s.
    pub fn stall_warning(mut self, after: Duration) -> Self {
        self.stall_warning = Some(after);
        self
    }

    /// How long to wait for all ranks to join. The variable is `HCCL_CONNECT_TIMEOUT`, and the
    /// default 120 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = Some(timeout);
        self
    }

    /// Acts, for this communicator, as if the `HCCL_*` variable `name` had this value.
    pub fn variable(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        self.variables.insert(name.into(), value.to_string());
        self
    }

    /// Makes it an error, which names `name`, for any rank to give another value or none. Use it
    /// for a short value that must not differ, such as the hash of a model's settings.
    pub fn agree_on(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        self.agreed.insert(name.into(), value.to_string());
        self
    }

    /// Makes joining fail, and gives every other rank this `reason` in place of a timeout. It is
    /// for a rank that has failed in a set-up of its own, as in loading its data.
    pub fn withdraw(mut self, reason: impl ToString) -> Self {
        self.failure = Some(reason.to_string());
        self
    }

    /// Fills in from a parent's config what is not set here, but for what is the parent's alone.
    pub(crate) fn over(&self, parent: &Self) -> Self {
        Self {
            algorithm: self.algorithm.or(parent.algorithm),
            timeout: self.timeout.or(parent.timeout),
            stall_warning: self.stall_warning.or(parent.stall_warning),
            connect_timeout: self.connect_timeout.or(parent.connect_timeout),
            variables: parent.variables.clone().into_iter().chain(self.variables.clone()).collect(),
            ..self.clone()
        }
    }
}

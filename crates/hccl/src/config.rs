//! Settings, from code and from the environment.

use std::time::Duration;

use hccl_plan::{Algorithm, Policy};

use crate::error::{Error, ErrorKind, Result};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1836);
const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(120);

/// How a communicator behaves. What is set here beats its variable, which beats the default.
///
/// ```
/// use std::time::Duration;
///
/// let config = hccl::Config::new().strict(true).timeout(Duration::from_secs(60));
/// let world = hccl::Communicator::from_env_with_config(&config)?;
/// # Ok::<(), hccl::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Config {
    strict: Option<bool>,
    algorithm: Option<Algorithm>,
    timeout: Option<Duration>,
    connect_timeout: Option<Duration>,
}

impl Config {
    /// A config with nothing set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes every reduction the left fold in rank order, with 16-bit floats accumulated in `f32`
    /// and rounded once. All ranks must agree. The variable is `HCCL_DETERMINISTIC=strict`.
    pub fn strict(mut self, strict: bool) -> Self {
        self.strict = Some(strict);
        self
    }

    /// Uses this algorithm whatever the size, except for strict reductions. All ranks must agree.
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

    /// How long to wait for all ranks to join. The variable is `HCCL_CONNECT_TIMEOUT`, and the
    /// default 120 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = Some(timeout);
        self
    }

    /// Fills in what is not set.
    pub(crate) fn over(&self, defaults: &Settings) -> Settings {
        Settings {
            policy: Policy {
                strict: self.strict.unwrap_or(defaults.policy.strict),
                algorithm: self.algorithm.or(defaults.policy.algorithm),
            },
            timeout: self.timeout.unwrap_or(defaults.timeout),
            connect_timeout: self.connect_timeout.unwrap_or(defaults.connect_timeout),
        }
    }
}

/// A [`Config`] with every value decided.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Settings {
    pub policy: Policy,
    pub timeout: Duration,
    pub connect_timeout: Duration,
}

impl Settings {
    pub fn from_env() -> Result<Self> {
        Self::read(|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()))
    }

    fn read(lookup: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let variable =
            |name| lookup(name).map(|text| text.trim().to_owned()).filter(|t| !t.is_empty());
        let bad = |name, text: &str, range: &str| {
            Error::invalid(format!("{name} is {text:?}; set it to {range}"))
        };
        let seconds = |name, least: u64, most: u64| match variable(name) {
            None => Ok(None),
            Some(text) => match text.parse() {
                Ok(seconds) if (least..=most).contains(&seconds) => Ok(Some(seconds)),
                _ => Err(bad(name, &text, &format!("whole seconds from {least} to {most}"))),
            },
        };

        let strict = match variable("HCCL_DETERMINISTIC").map(|text| text.to_lowercase()).as_deref()
        {
            None | Some("false" | "true") => false,
            Some("strict") => true,
            Some(text) => return Err(bad("HCCL_DETERMINISTIC", text, "false, true or strict")),
        };
        if let Some(link) = variable("HCCL_LINK").filter(|link| link != "shm") {
            let message = format!("HCCL_LINK is {link:?}, but the only link is shm; unset it");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(Self {
            policy: Policy { strict, algorithm: None },
            timeout: match seconds("HCCL_EXEC_TIMEOUT", 0, i32::MAX as u64)? {
                None => DEFAULT_TIMEOUT,
                Some(0) => Duration::MAX,
                Some(seconds) => Duration::from_secs(seconds),
            },
            connect_timeout: seconds("HCCL_CONNECT_TIMEOUT", 1, 7200)?
                .map_or(DEFAULT_CONNECT_TIMEOUT, Duration::from_secs),
        })
    }

    /// The names and values that all ranks must agree on.
    pub fn shared(&self) -> Vec<(String, String)> {
        let Policy { strict, algorithm } = self.policy;
        let algorithm = algorithm.map_or("chosen by size".to_owned(), |forced| forced.to_string());
        let strict = if strict { "on" } else { "off" };
        vec![
            ("strict mode (HCCL_DETERMINISTIC)".into(), strict.into()),
            ("the algorithm".into(), algorithm),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(variable: &str, value: &str) -> Result<Settings> {
        Settings::read(|name| (name == variable).then(|| value.to_owned()))
    }

    #[test]
    fn a_config_beats_a_variable_which_beats_the_default() {
        let from_env = with("HCCL_DETERMINISTIC", " Strict\r").unwrap();
        assert!(Config::new().over(&from_env).policy.strict);
        assert!(!Config::new().strict(false).over(&from_env).policy.strict);
        assert_eq!(with("HCCL_EXEC_TIMEOUT", "").unwrap().timeout, DEFAULT_TIMEOUT);
        assert_eq!(with("HCCL_EXEC_TIMEOUT", "7").unwrap().timeout, Duration::from_secs(7));
        assert_eq!(with("HCCL_EXEC_TIMEOUT", "0").unwrap().timeout, Duration::MAX);
    }

    #[test]
    fn a_bad_value_names_its_variable() {
        for (name, value) in [
            ("HCCL_DETERMINISTIC", "2"),
            ("HCCL_EXEC_TIMEOUT", "-1"),
            ("HCCL_CONNECT_TIMEOUT", "0"),
            ("HCCL_CONNECT_TIMEOUT", "7201"),
            ("HCCL_LINK", "tcp"),
        ] {
            let message = with(name, value).unwrap_err().to_string();
            assert!(message.starts_with(&format!("{name} is \"{value}\"")), "{message}");
        }
    }
}

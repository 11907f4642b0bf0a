//! `hccl.Config`.

use std::collections::BTreeMap;

use pyo3::prelude::*;

use crate::waiting::Seconds;

/// How a communicator behaves. What is set here beats its variable, which beats the default.
///
/// `compress` is `"bf16"`, `"int8"` or `"none"`: the form in which sums of `float32` travel between
/// servers.
///
/// Times are in seconds. `variables` act as if they were `HCCL_*` variables of the environment.
#[pyclass(frozen, module = "hccl")]
pub struct Config(hccl::Config);

#[pymethods]
impl Config {
    #[new]
    #[pyo3(signature = (*, name=None, strict=None, compress=None, timeout=None, connect_timeout=None, variables=None))]
    fn new(
        name: Option<String>,
        strict: Option<bool>,
        compress: Option<String>,
        timeout: Option<Seconds>,
        connect_timeout: Option<Seconds>,
        variables: Option<BTreeMap<String, String>>,
    ) -> Self {
        let mut config = hccl::Config::new();
        for (variable, value) in variables.into_iter().flatten() {
            config = config.variable(variable, value);
        }
        if let Some(name) = name {
            config = config.name(name);
        }
        if let Some(strict) = strict {
            config = config.strict(strict);
        }
        if let Some(form) = compress {
            config = config.variable("HCCL_COMPRESS", form);
        }
        if let Some(Seconds(timeout)) = timeout {
            config = config.timeout(timeout);
        }
        if let Some(Seconds(timeout)) = connect_timeout {
            config = config.connect_timeout(timeout);
        }
        Self(config)
    }
}

impl Config {
    pub fn or_default(config: Option<&Self>) -> hccl::Config {
        config.map(|config| config.0.clone()).unwrap_or_default()
    }
}

//! Learning that calls are over without waiting for them, which would run a receive's clock.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;

use crate::error::exception;
use crate::request::Request;

/// The tokens of the watched calls that are over, in the order in which they ended.
///
/// A forked child must make its own.
#[pyclass(frozen, module = "hccl._native")]
pub struct Endings(Arc<Shared>);

#[derive(Default)]
struct Shared {
    news: Mutex<News>,
    changed: Condvar,
}

#[derive(Default)]
struct News {
    tokens: VecDeque<u64>,
    is_woken: bool,
}

#[pymethods]
impl Endings {
    #[new]
    fn new() -> Self {
        Self(Arc::default())
    }

    /// Has the call go on in the background, and `token` be here before it is seen to be over.
    fn watch(&self, request: &Request, token: u64) -> PyResult<()> {
        let shared = self.0.clone();
        let notice = move || shared.post(|news| news.tokens.push_back(token));
        request.call()?.notify(notice).map_err(exception)?;
        request.done().map(drop)
    }

    /// Removes the oldest token.
    fn take(&self) -> Option<u64> {
        self.0.lock().tokens.pop_front()
    }

    /// Sleeps until there is a token, or a `wake`. It is deaf to signals.
    fn wait(&self, py: Python<'_>) {
        py.detach(|| {
            let is_quiet = |news: &mut News| news.tokens.is_empty() && !news.is_woken;
            let news = self.0.changed.wait_while(self.0.lock(), is_quiet);
            news.unwrap_or_else(PoisonError::into_inner).is_woken = false;
        });
    }

    /// Ends the present `wait`, or else the next.
    fn wake(&self) {
        self.0.post(|news| news.is_woken = true);
    }
}

impl Shared {
    fn post(&self, change: impl FnOnce(&mut News)) {
        change(&mut self.lock());
        self.changed.notify_one();
    }

    fn lock(&self) -> MutexGuard<'_, News> {
        self.news.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

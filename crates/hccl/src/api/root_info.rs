//! The bytes that tell ranks where to meet.

use hcomm::bootstrap::Handle;

use crate::base::{Config, Error, Result};

/// Where the ranks of one new communicator meet, with the secret that admits them.
///
/// One process makes it and carries its bytes to the others by any means.
///
/// ```
/// use hccl::{Communicator, RootInfo};
///
/// let bytes = RootInfo::new()?.to_bytes();
/// let ranks = (0..2).map(|rank| {
///     std::thread::spawn(move || Communicator::new(&RootInfo::from_bytes(&bytes)?, rank, 2)?.barrier())
/// });
/// for rank in ranks.collect::<Vec<_>>() {
///     rank.join().unwrap()?;
/// }
/// # Ok::<(), hccl::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, derive_more::Debug)]
#[debug("RootInfo {{ .. }}")]
pub struct RootInfo(pub(crate) Handle);

impl RootInfo {
    /// The length of a root info in bytes.
    pub const LEN: usize = 256;

    /// Starts waiting for ranks, in the background. The first must join within the connect
    /// timeout, and this process must live until all have. It need not be one of them.
    ///
    /// Until then it listens on a TCP port, for ranks on other servers, unless `HCCL_LINK` is `shm`.
    /// Root infos that are pending at once share that port and one thread.
    pub fn new() -> Result<Self> {
        Self::with_config(&Config::new())
    }

    /// As [`new`](Self::new), with the connect timeout, `HCCL_TOKEN` and the network's variables from `config`.
    pub fn with_config(config: &Config) -> Result<Self> {
        let settings = config.settle()?;
        let network = (!settings.only_shm).then_some(&settings.network);
        Handle::start_root(settings.connect_timeout.length, network, &settings.token)
            .map(Self)
            .map_err(Error::from_hcomm)
    }

    /// The bytes to carry.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        self.0.to_bytes()
    }

    /// Reads the first [`LEN`](Self::LEN) of `bytes`.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Handle::from_bytes(bytes).map(Self).map_err(|refusal| Error::from_hcomm(refusal.into()))
    }
}

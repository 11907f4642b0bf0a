//! Rank tables: JSON files that list a job's servers, devices and ranks.

mod forms;
mod json;
mod server;

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::net::IpAddr;
use std::path::Path;

use sha2::{Digest, Sha256};

use self::forms::{Listing, RankEntry};
use self::json::{Flaw, Node};
use super::Refusal;
use super::root_server::RootServer;

const MAX_BYTES: u64 = 64 << 20;

/// A checked table.
#[derive(Clone, Debug)]
pub struct Table {
    entries: Vec<RankEntry>,
    /// The ranks of each `pod_name`. These pods are containers, not super pods.
    pods: HashMap<String, Vec<usize>>,
    /// Each server's super pod, if it is in one.
    super_pods: Vec<Option<String>>,
    /// Where the table puts rank 0, if it has several servers.
    root: Option<RootServer>,
    /// A hash that is the same however the file is laid out.
    pub(super) meaning: String,
}

impl Table {
    /// Reads and checks the file at `path`.
    pub fn read(path: &Path) -> Result<Self, Refusal> {
        Self::from_bytes(path, &load(path).map_err(|flaw| Refusal::Table(in_file(path, flaw)))?)
    }

    pub(super) fn from_bytes(path: &Path, bytes: &[u8]) -> Result<Self, Refusal> {
        let wrong = |flaw| Refusal::Table(in_file(path, flaw));
        let text = encoding_rs::UTF_8.decode(bytes).0;
        let table = Node::root(&text).and_then(Node::object).map_err(wrong)?;
        if let Some(version) = table.optional("version").map_err(wrong)?
            && matches!(&*version.string().map_err(wrong)?, "2" | "2.0")
        {
            let advice = "version 2.0 is not supported, so write the table in 1.0 or 1.2";
            return Err(Refusal::Unsupported(in_file(path, version.flaw(advice))));
        }
        Listing::read(&table).and_then(Self::from_listing).map_err(wrong)
    }

    fn from_listing(listing: Listing<'_>) -> Result<Self, Flaw> {
        let (entries, pods) = listing.ranking()?;
        let names: Vec<_> =
            entries.iter().map(|entry| &listing.servers[entry.server].name).collect();
        let meaning = Sha256::digest(postcard::to_stdvec(&(names, &entries)).unwrap_or_default());
        let root = entries.first().filter(|_| listing.servers.len() > 1);
        let root = root.map(|entry| RootServer {
            port: entry.host_port(),
            ..listing.servers[entry.server].root()
        });
        let super_pods = listing.servers.into_iter().map(|server| server.super_pod).collect();
        Ok(Self { entries, pods, super_pods, root, meaning: format!("{meaning:x}") })
    }

    /// Where its root is. If the table gives no address, `master` goes before a mere name.
    pub(super) fn root(&self, master: Option<RootServer>) -> Option<RootServer> {
        let root = self.root.clone()?;
        let has_address = root.hosts.iter().any(|host| host.parse::<IpAddr>().is_ok());
        match master {
            Some(master) if !has_address => Some(RootServer { port: root.port, ..master }),
            _ => Some(root),
        }
    }

    /// The `super_pod_id` of a rank's server.
    pub(super) fn super_pod(&self, rank: usize) -> Option<&str> {
        self.super_pods[self.entries.get(rank)?.server].as_deref()
    }

    /// A rank's `backup_device_ip`.
    pub(super) fn backup(&self, rank: usize) -> Option<IpAddr> {
        self.entries.get(rank)?.backup
    }

    /// The number of ranks, at least 1.
    pub fn ranks(&self) -> usize {
        self.entries.len()
    }

    /// A rank's `device_id`.
    pub fn device(&self, rank: usize) -> Option<u32> {
        self.entries.get(rank).map(|entry| entry.device)
    }

    /// The ranks of the pod with this name, in the order of its devices.
    pub(super) fn pod(&self, name: &str) -> Option<&[usize]> {
        self.pods.get(name).map(Vec::as_slice)
    }
}

fn in_file(path: &Path, flaw: Flaw) -> String {
    format!("rank table {path:?}: {flaw}")
}

/// Pipes have no length to ask for, so the limit is found by reading.
fn load(path: &Path) -> Result<Vec<u8>, Flaw> {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes)) {
        Ok(len) if len as u64 <= MAX_BYTES => Ok(bytes),
        Ok(_) => Err(format!("it is over {} MiB; check the path", MAX_BYTES >> 20)),
        Err(error) => Err(format!("cannot read it: {error}; check the path")),
    }
}

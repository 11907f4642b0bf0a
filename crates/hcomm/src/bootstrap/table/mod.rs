//! Rank tables: JSON files that list a job's servers, devices and ranks.

mod forms;
mod json;
mod server;
mod whereabouts;

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use self::forms::{Listing, RankEntry};
use self::json::{Flaw, Node};
use self::server::Server;
pub use self::whereabouts::Whereabouts;
use super::Refusal;
use super::root_server::RootServer;

/// HCCL's limit for version 2.0.
const MAX_BYTES: usize = 1 << 30;
/// What is read of a file that does not start as a table does.
const MAX_OTHER_BYTES: usize = 64 << 20;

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
    pub(super) whereabouts: Arc<Whereabouts>,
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
        match Listing::read(&table).map_err(wrong)? {
            Some(listing) => Self::from_listing(listing).map_err(wrong),
            None => {
                let advice = "this layout of version 2.0 is not known, so give it a server_list, \
                              or a list whose entries have a rank_id";
                let version = table.required("version").map_err(wrong)?;
                Err(Refusal::Unsupported(in_file(path, version.flaw(advice))))
            }
        }
    }

    fn from_listing(listing: Listing<'_>) -> Result<Self, Flaw> {
        let (entries, pods) = listing.ranking()?;
        let server = |entry: &RankEntry| entry.server.map(|index| &listing.servers[index]);
        let names = Vec::from_iter(entries.iter().filter_map(server).map(|server| &server.name));
        let meaning = Sha256::digest(postcard::to_stdvec(&(names, &entries)).unwrap_or_default());
        let root = entries.first().filter(|_| listing.servers.len() > 1);
        let root = root.and_then(|entry| {
            Some(RootServer { port: entry.host_port(), ..server(entry)?.root() })
        });
        let whereabouts = Arc::new(Whereabouts {
            servers: listing.servers.iter().map(Server::describe).collect(),
            server_of: entries.iter().map(|entry| entry.server).collect(),
        });
        let super_pods = listing.servers.into_iter().map(|server| server.super_pod).collect();
        Ok(Self { entries, pods, super_pods, root, whereabouts, meaning: format!("{meaning:x}") })
    }

    /// Where its root is. If the table gives no address, `master` goes before a mere name.
    pub(super) fn root(&self, master: Option<RootServer>) -> Option<RootServer> {
        if self.whereabouts.servers.is_empty() {
            return master.filter(|it| !it.is_loopback());
        }
        let root = self.root.clone()?;
        let has_address = root.hosts.iter().any(|host| host.parse::<IpAddr>().is_ok());
        match master {
            Some(master) if !has_address => Some(RootServer { port: root.port, ..master }),
            _ => Some(root),
        }
    }

    /// The `super_pod_id` of a rank's server.
    pub(super) fn super_pod(&self, rank: usize) -> Option<&str> {
        self.super_pods[self.entries.get(rank)?.server?].as_deref()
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

    pub(super) fn has_pods(&self) -> bool {
        !self.pods.is_empty()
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
    let unreadable = |error| format!("cannot read it: {error}; check the path");
    let (mut file, mut bytes) = (File::open(path).map_err(unreadable)?, Vec::new());
    let mut limit = MAX_OTHER_BYTES;
    loop {
        let more = (limit + 1 - bytes.len()) as u64;
        file.by_ref().take(more).read_to_end(&mut bytes).map_err(unreadable)?;
        if bytes.len() <= limit {
            return Ok(bytes);
        }
        if limit == MAX_BYTES || !bytes[..16].contains(&b'{') {
            return Err(format!("it is over {} MiB; check the path", limit >> 20));
        }
        limit = MAX_BYTES;
    }
}

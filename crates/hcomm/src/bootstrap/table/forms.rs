//! The forms of a rank table. Unknown keys are ignored, and so are counts: the lists are trusted.

use std::collections::HashMap;
use std::net::IpAddr;
use std::ops::Range;

use super::json::{Flaw, Node, Object};
use super::server::Server;

/// Keys that mark the tables of other software, which is often given the same file name.
const FOREIGN: [(&str, &str); 3] = [
    ("server_group_list", "MindCluster's global table"),
    ("prefill_device_list", "vllm-ascend's table"),
    ("decode_device_list", "vllm-ascend's table"),
];

/// The name travels with each rank's registration, which is bounded.
const MAX_SUPER_POD_BYTES: usize = 1024;

/// What a table says about one rank.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub(super) struct RankEntry {
    /// An index into [`Listing::servers`], whose order means nothing.
    #[serde(skip)]
    pub server: Option<usize>,
    pub device: u32,
    /// `device_ip`, `device_port` and `host_port`. They tell apart the tables of two jobs.
    addresses: [String; 3],
    /// `backup_device_ip`, if that is an address.
    #[serde(skip)]
    pub backup: Option<IpAddr>,
}

impl RankEntry {
    pub fn host_port(&self) -> Option<u16> {
        self.addresses[2].parse().ok().filter(|&port| port > 0)
    }
}

#[derive(Default)]
pub(super) struct Listing<'a> {
    pub servers: Vec<Server<'a>>,
    /// Each server's index, by name.
    indices: HashMap<String, usize>,
    /// In the file's order, each with its `rank_id`.
    entries: Vec<(Option<Node<'a>>, RankEntry)>,
    /// Each pod's part of `entries`.
    pods: HashMap<String, (Node<'a>, Range<usize>)>,
}

/// The entries in rank order, and each pod's ranks.
pub(super) type Ranking = (Vec<RankEntry>, HashMap<String, Vec<usize>>);

impl<'a> Listing<'a> {
    /// Returns `None` for a table of version 2.0 in which no ranks are found.
    pub fn read(table: &Object<'a>) -> Result<Option<Self>, Flaw> {
        for (key, owner) in FOREIGN {
            if let Some(node) = table.optional(key)? {
                return Err(node.flaw(format!("that is {owner}, so pass HCCL's own instead")));
            }
        }
        let (servers, groups) = (table.optional("server_list")?, table.optional("group_list")?);
        // First, since an unfinished table has no lists yet.
        if let Some(status) = table.optional("status")? {
            check_status(status)?;
        }
        let version = table.optional("version")?.map(|it| it.string()).transpose()?;
        let is_version_2 = matches!(version.as_deref(), Some("2" | "2.0"));
        let mut listing = Self::default();
        match (servers, groups) {
            (Some(servers), None) => listing.add_servers(table, servers)?,
            (None, Some(groups)) => listing.add_groups(groups)?,
            (Some(_), Some(groups)) => return Err(groups.flaw("keep either it or server_list")),
            (None, None) if is_version_2 => match list_of_ranks(table)? {
                Some(ranks) => listing.add_ranks(ranks)?,
                None => return Ok(None),
            },
            (None, None) => {
                return Err("it has no server_list or group_list; pass a rank table".into());
            }
        }
        if !is_version_2 {
            table.required("status")?;
        }
        Ok(Some(listing))
    }

    /// Ranks that are not listed by server.
    fn add_ranks(&mut self, ranks: Node<'a>) -> Result<(), Flaw> {
        for rank in ranks.objects()? {
            let rank = rank?;
            let device = rank.optional("device_id")?.or(rank.optional("local_id")?);
            let device = device.ok_or_else(|| rank.lacks("device_id or local_id", "add one"))?;
            // Which of its fields hold addresses is not known, so all tell two jobs apart.
            let addresses = [rank.canonical(), String::new(), String::new()];
            let entry =
                RankEntry { server: None, device: device.number()?, addresses, backup: None };
            self.entries.push((Some(rank.required("rank_id")?), entry));
        }
        Ok(())
    }

    fn add_servers(&mut self, table: &Object<'a>, servers: Node<'a>) -> Result<(), Flaw> {
        let version = table.required("version")?;
        // Tools that rewrite JSON turn a bare 1.0 into 1.
        if !matches!(&*version.string()?, "1" | "1.0" | "1.2" | "2" | "2.0") {
            return Err(version.flaw("expected \"1.0\", \"1.2\" or \"2.0\""));
        }
        for server in servers.objects()? {
            let server = server?;
            let (known, index) = (self.servers.len(), self.add_server(&server)?);
            if index < known {
                let id = server.required("server_id")?;
                return Err(repeated(id, self.servers[index].id, "list each server once"));
            }
            for device in server.required("device")?.objects()? {
                let device = device?;
                self.entries.push((Some(device.required("rank_id")?), rank_entry(&device, index)?));
            }
        }
        table.optional("super_pod_list")?.map_or(Ok(()), |pods| self.add_super_pods(pods))
    }

    /// Returns its index, which is an old one if the name has appeared before.
    fn add_server(&mut self, entry: &Object<'a>) -> Result<usize, Flaw> {
        let server = Server::read(entry)?;
        let index = *self.indices.entry(server.name.clone()).or_insert(self.servers.len());
        if index == self.servers.len() {
            self.servers.push(server);
        }
        Ok(index)
    }

    fn add_super_pods(&mut self, pods: Node<'a>) -> Result<(), Flaw> {
        let mut placed = HashMap::new();
        // Generators leave the list empty where there are no super pods.
        for pod in pods.entries()? {
            let pod = pod?;
            let id = pod.required("super_pod_id")?;
            let name = id.string()?;
            if name.len() > MAX_SUPER_POD_BYTES {
                return Err(id.flaw(format!("keep it to {MAX_SUPER_POD_BYTES} bytes")));
            }
            for server in pod.required("server_list")?.objects()? {
                let id = server?.required("server_id")?;
                let Some(&index) = self.indices.get(&id.string()?) else {
                    return Err(id.flaw("the table's own server_list must have it too"));
                };
                self.servers[index].super_pod = Some(name.clone());
                if let Some(first) = placed.insert(id.string()?, id) {
                    return Err(repeated(id, first, "put each server in one super pod"));
                }
            }
        }
        Ok(())
    }

    fn add_groups(&mut self, groups: Node<'a>) -> Result<(), Flaw> {
        for group in groups.objects()? {
            for instance in group?.required("instance_list")?.objects()? {
                self.add_instance(&instance?)?;
            }
        }
        Ok(())
    }

    fn add_instance(&mut self, instance: &Object<'a>) -> Result<(), Flaw> {
        let server = self.add_server(instance)?;
        let (pod, first) = (instance.optional("pod_name")?, self.entries.len());
        let rank = instance.optional("rank_id")?;
        if pod.is_none() && rank.is_none() {
            return Err(instance.lacks("pod_name", "add it, or else a rank_id"));
        }
        let devices = instance.required("devices")?;
        for device in devices.objects()? {
            if rank.is_some() && self.entries.len() > first {
                return Err(devices.flaw("an instance with a rank_id must have just one device"));
            }
            self.entries.push((rank, rank_entry(&device?, server)?));
        }
        if let Some(pod) = pod
            && let Some((other, _)) =
                self.pods.insert(pod.string()?, (pod, first..self.entries.len()))
        {
            return Err(repeated(pod, other, "give each pod its own name"));
        }
        Ok(())
    }

    /// Checks that the ranks count from 0. Those of pods without a `rank_id` are in file order.
    pub fn ranking(&self) -> Result<Ranking, Flaw> {
        let count = self.entries.len();
        let (mut ranks, mut holders) = (Vec::new(), vec![None; count]);
        let mut beyond = None;
        for (index, (id, _)) in self.entries.iter().enumerate() {
            let rank = id.map_or(Ok(index), |id| id.number().map(|rank| rank as usize))?;
            match holders.get_mut(rank).map(|holder| holder.replace(index)) {
                Some(None) => {}
                Some(Some(first)) => return Err(self.clash(first, index)),
                None => beyond = beyond.or(*id),
            }
            ranks.push(rank);
        }
        if let Some(id) = beyond {
            let missing = holders.iter().take_while(|holder| holder.is_some()).count();
            let last = count - 1;
            return Err(id.flaw(format!("rank {missing} is missing, so number them 0 to {last}")));
        }
        let entries = holders.into_iter().flatten().map(|index| self.entries[index].1.clone());
        let pods =
            self.pods.iter().map(|(name, (_, own))| (name.clone(), ranks[own.clone()].into()));
        Ok((entries.collect(), pods.collect()))
    }

    fn clash(&self, first: usize, second: usize) -> Flaw {
        match (self.entries[first].0, self.entries[second].0) {
            (Some(first), Some(second)) => repeated(second, first, "give each rank its own"),
            (one, other) => one.or(other).map_or_else(Flaw::new, |id| {
                id.flaw("a pod has that rank by its position, so give all or none a rank_id")
            }),
        }
    }
}

/// Version 2.0's own keys are unconfirmed, so its ranks are known by their `rank_id`.
fn list_of_ranks<'a>(table: &Object<'a>) -> Result<Option<Node<'a>>, Flaw> {
    let has_id = |entry: Object<'_>| !matches!(entry.optional("rank_id"), Ok(None));
    let mut lists = table
        .values("a list of ranks")
        .filter(|list| list.entries().is_ok_and(|entries| entries.flatten().any(has_id)));
    match (lists.next(), lists.next(), table.optional("peer_list")?) {
        (Some(first), Some(second), _) => {
            Err(second.flaw(format!("there is another at {}, so keep one", first.place())))
        }
        (None, _, Some(peers)) => Err(peers.flaw(
            "that is the driver's topology file, which is not needed, so pass the rank table",
        )),
        (list, ..) => Ok(list),
    }
}

fn check_status(status: Node<'_>) -> Result<(), Flaw> {
    match &*status.keyword()? {
        "completed" => Ok(()),
        "initializing" => Err(status.flaw("wait until the table is filled in and \"completed\"")),
        _ => Err(status.flaw("expected \"completed\"")),
    }
}

fn rank_entry(device: &Object<'_>, server: usize) -> Result<RankEntry, Flaw> {
    let text = |name| device.optional(name)?.map_or(Ok(String::new()), |node| node.string());
    Ok(RankEntry {
        server: Some(server),
        device: device.required("device_id")?.number()?,
        addresses: [text("device_ip")?, text("device_port")?, text("host_port")?],
        backup: text("backup_device_ip")
            .ok()
            .and_then(|it| it.trim().parse().ok())
            .map(|ip: IpAddr| ip.to_canonical()),
    })
}

fn repeated(again: Node<'_>, first: Node<'_>, advice: &str) -> Flaw {
    again.flaw(format!("it repeats the one at {}, so {advice}", first.place()))
}

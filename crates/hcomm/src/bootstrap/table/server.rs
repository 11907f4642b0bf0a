//! What a rank table says about one server.

use std::net::IpAddr;

use super::json::{Flaw, Node, Object, shorten};
use crate::bootstrap::root_server::RootServer;

pub(super) struct Server<'a> {
    pub name: String,
    /// Its `server_id`, where that first appears.
    pub id: Node<'a>,
    /// The fields that may hold its address, best first.
    addresses: Vec<Node<'a>>,
    pub super_pod: Option<String>,
}

impl<'a> Server<'a> {
    pub fn read(entry: &Object<'a>) -> Result<Self, Flaw> {
        let id = entry.required("server_id")?;
        let addresses = [entry.optional("host_ip")?, entry.optional("server_ip")?, Some(id)];
        let addresses = addresses.into_iter().flatten().collect();
        Ok(Self { name: id.string()?, id, addresses, super_pod: None })
    }

    /// Its name and its address, for a message.
    pub fn describe(&self) -> String {
        let name = shorten(&self.name);
        match self.host() {
            Some((_, host)) if host == self.name => format!("{name:?}"),
            Some((_, host)) => format!("{name:?} at {}", shorten(&host)),
            None => format!("{name:?}, which has no usable address"),
        }
    }

    pub fn root(&self) -> RootServer {
        let advice = "give rank 0's server a host_ip";
        match self.host() {
            Some((node, host)) if host.parse::<IpAddr>().is_ok() => {
                RootServer::at(&host, node.flaw("that is rank 0's server in the rank table"))
            }
            Some((node, name)) => {
                RootServer::at(&name, node.flaw(format!("if that name does not resolve, {advice}")))
            }
            None => {
                let origin = self.id.flaw(format!("that is no usable address, so {advice}"));
                RootServer { origin, ..RootServer::default() }
            }
        }
    }

    /// The first usable address, or else the first thing that may be a host's name.
    fn host(&self) -> Option<(Node<'a>, String)> {
        let is_address = |text: &str| {
            text.parse().is_ok_and(|ip: IpAddr| !ip.is_unspecified() && !ip.is_loopback())
        };
        let is_name = |text: &str| {
            text.contains(char::is_alphabetic)
                && !text.starts_with(|first: char| first.is_ascii_digit())
                && text
                    .chars()
                    .all(|letter| letter.is_ascii_alphanumeric() || "-._".contains(letter))
        };
        let fields = || self.addresses.iter().filter_map(|node| Some((*node, node.string().ok()?)));
        fields().find(|it| is_address(&it.1)).or_else(|| fields().find(|it| is_name(&it.1)))
    }
}

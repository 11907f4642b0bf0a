//! The server of the root of a job without a root info, and finding it by name.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use super::message::Contact;
use super::network::Network;
use crate::error::{Result, failed_to};
use crate::sys::machine;
use crate::sys::stream::interfaces;

const LOOKUP_PAUSE: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct RootServer {
    /// Names or addresses of one server.
    pub hosts: Vec<String>,
    /// The first port, unless the variables give others.
    pub port: Option<u16>,
    /// The variable or field that says so.
    pub origin: String,
}

impl RootServer {
    pub fn at(host: &str, origin: String) -> Self {
        Self { hosts: vec![host.trim().trim_matches(['[', ']']).into()], port: None, origin }
    }

    /// Whether only this server can be meant.
    pub fn is_loopback(&self) -> bool {
        let is_loopback = |host: &String| {
            host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
        };
        self.hosts.iter().all(is_loopback)
    }

    /// Whether this server is meant.
    pub fn is_here(&self) -> bool {
        let own = interfaces();
        self.hosts.iter().any(|host| host == machine::host_name().as_str())
            || self.resolve().any(|ip| ip.is_loopback() || own.iter().any(|it| it.1 == ip))
    }

    fn resolve(&self) -> impl Iterator<Item = IpAddr> {
        let resolve = |host: &String| (host.as_str(), 0).to_socket_addrs().into_iter().flatten();
        self.hosts.iter().flat_map(resolve).map(|it| it.ip().to_canonical())
    }

    pub fn advice(&self, ports: &[u16]) -> String {
        let (first, last) = (ports.first().unwrap_or(&0), ports.last().unwrap_or(&0));
        format!(
            "{}; check that this leads to the root's server from every other, which loopback \
             does not, and that TCP ports {first} to {last} are open there",
            self.origin
        )
    }

    /// Reports its contacts for as long as anybody listens. A name may resolve late, or change, and
    /// asking may block, so this takes a thread.
    pub fn look_up(&self, network: &Network) -> Result<Receiver<Vec<Contact>>> {
        let ((sender, receiver), root, network) = (mpsc::channel(), self.clone(), network.clone());
        let look_up = move || {
            while sender.send(root.contacts(&network)).is_ok() {
                thread::sleep(LOOKUP_PAUSE);
            }
        };
        let thread = thread::Builder::new().name("hccl-lookup".into()).spawn(look_up);
        thread.map(|_| receiver).map_err(failed_to("start a thread"))
    }

    fn contacts(&self, network: &Network) -> Vec<Contact> {
        let mut ips: Vec<_> = self.resolve().collect();
        // A root on this server is found at its Unix socket.
        let own = interfaces();
        ips.retain(|ip| {
            !ip.is_loopback() && !ip.is_unspecified() && own.iter().all(|it| it.1 != *ip)
        });
        network.narrow(&mut ips);
        let at = |port| ips.iter().map(move |&ip| Contact::Tcp(SocketAddr::new(ip, port)));
        network.root_ports(self.port).into_iter().flat_map(at).collect()
    }
}

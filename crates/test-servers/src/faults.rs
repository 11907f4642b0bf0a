//! Faults of the network, which a process causes for itself or for the server that it is on.
//!
//! Whatever would change more than its own sockets panics unless it was [placed](crate::Servers::place).

use std::mem::{self, ManuallyDrop};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{FromRawFd, RawFd};
use std::path::Path;
use std::{env, fs};

use crate::WHEREABOUTS;
use crate::namespaces::{self, shell};

/// This server's interface on the network of that number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Nic(pub u8);

impl Nic {
    /// Takes it down or brings it up, which this server's kernel knows at once.
    pub fn set_up(self, is_up: bool) {
        run(&format!("ip link set eth{} {}", self.0, if is_up { "up" } else { "down" }));
    }

    /// Has the switch drop all packets to and from it, or no longer. No server is told.
    pub fn set_cut(self, is_cut: bool) {
        self.set_port(&if is_cut { "nomaster".into() } else { format!("master eth{}", self.0) });
    }

    /// Has the switch drop the packets from it that are longer than `mtu`. No server is told.
    pub fn drop_longer_than(self, mtu: usize) {
        // A packet that has yet to be cut into segments would pass.
        run(&format!("ip link set eth{} gso_max_segs 1", self.0));
        self.set_port(&format!("mtu {mtu}"));
    }

    /// The bytes that it has sent.
    pub fn sent(self) -> usize {
        let (table, name) =
            (fs::read_to_string("/proc/net/dev").unwrap(), format!("eth{}:", self.0));
        let row = table.lines().find_map(|row| row.trim_start().strip_prefix(&name));
        row.unwrap().split_whitespace().nth(8).unwrap().parse().unwrap()
    }

    fn set_port(self, setting: &str) {
        let (server, switch) = whereabouts();
        run(&format!("nsenter -t {switch} -n ip link set eth{}-{server} {setting}", self.0));
    }
}

/// Rules for this server's packets, which hold until it is lifted.
pub struct Firewall(());

impl Firewall {
    /// Whether this machine has nftables. If not, it says that the calling test is skipped.
    pub fn available() -> bool {
        let is_installed = Path::new("/usr/sbin/nft").exists();
        if !is_installed {
            test_skip::skip("needs nftables");
        }
        is_installed
    }

    /// Takes a chain's type and hook, such as `filter hook input`, and its rules, in `nft`'s words.
    pub fn raise(chain: &str, rules: &str) -> Self {
        run(&format!(
            "nft 'table ip wall {{ chain rules {{ type {chain} priority 0; {rules}; }}; }}'"
        ));
        Self(())
    }

    /// Lets all packets pass again.
    pub fn lift(self) {
        run("nft delete table ip wall");
    }
}

/// One of this process's TCP connections.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Connection {
    pub file: RawFd,
    pub local: SocketAddr,
    pub peer: SocketAddr,
}

impl Connection {
    /// Those that are established now.
    pub fn all() -> Vec<Self> {
        let names = fs::read_dir("/proc/self/fd").unwrap().flatten().map(|file| file.file_name());
        let describe = |file| {
            // SAFETY: the socket is never closed here, and other files only make its calls fail.
            let socket = ManuallyDrop::new(unsafe { TcpStream::from_raw_fd(file) });
            Some(Self { file, local: socket.local_addr().ok()?, peer: socket.peer_addr().ok()? })
        };
        names.filter_map(|name| describe(name.to_str()?.parse().ok()?)).collect()
    }

    /// Resets it at both ends, as a firewall would, and leaves its socket open.
    pub fn reset(&self) {
        // SAFETY: zeroes are the address of no family, and the call is given its true size.
        unsafe {
            let nowhere: libc::sockaddr = mem::zeroed();
            libc::connect(self.file, &nowhere, size_of_val(&nowhere) as libc::socklen_t);
        }
    }
}

fn whereabouts() -> (String, String) {
    let text =
        env::var(WHEREABOUTS).expect("only a process on a test's server changes its network");
    text.split_once(' ').map(|(server, switch)| (server.into(), switch.into())).unwrap()
}

#[track_caller]
fn run(script: &str) {
    // The machine's own network is not to be touched.
    whereabouts();
    namespaces::run(&mut shell(script)).expect(script);
}

//! Servers for tests: network namespaces joined by a bridge, which need no privileges.
//!
//! The bridge has a namespace of its own, so no packet can leave. Names resolve only by a private
//! `/etc/hosts`. Server `i` is called `server{i}`, and has [`ipv4(i)`](ipv4) on `eth0`.

pub mod faults;
mod namespaces;

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;

use tempfile::TempDir;

use namespaces::Namespaces;

/// As many as have an address in one `/24`.
pub const MAX_SERVERS: usize = 254;

/// Tells a process on a server the server's number, and a process in the switch's namespaces.
const WHEREABOUTS: &str = "TEST_SERVER";

/// The bytes that a [shaped](Servers::shape) link carries at once after a pause.
pub const BURST: usize = 256 << 10;

/// A server's address on `eth0`.
pub fn ipv4(server: usize) -> IpAddr {
    ipv4_on(0, server)
}

/// A server's address on `eth0`, after [`Servers::add_ipv6`].
pub fn ipv6(server: usize) -> IpAddr {
    Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, server as u16 + 1).into()
}

/// A server's address on `eth1`, after [`Servers::add_second_network`].
pub fn second_ipv4(server: usize) -> IpAddr {
    ipv4_on(1, server)
}

fn ipv4_on(network: u8, server: usize) -> IpAddr {
    let [a, b, c] = match network {
        0 => [192, 0, 2],
        1 => [198, 51, 100],
        _ => [198, 18, network],
    };
    Ipv4Addr::new(a, b, c, server as u8 + 1).into()
}

/// Whether this machine can make servers. If not, it says that the calling test is skipped.
pub fn available() -> bool {
    static OBSTACLE: OnceLock<Option<io::Error>> = OnceLock::new();
    let Some(obstacle) = OBSTACLE.get_or_init(|| Servers::make(1).err()) else { return true };
    test_skip::skip(format_args!("it needs user namespaces and iproute2: {obstacle}"));
    false
}

/// Some servers and their switch. Methods panic if they fail.
pub struct Servers {
    servers: Vec<Namespaces>,
    switch: Namespaces,
    folder: TempDir,
}

impl Servers {
    /// `None` if the calling test must be skipped.
    pub fn for_test(count: usize) -> Option<Self> {
        available().then(|| Self::make(count).unwrap())
    }

    /// Makes `count` servers, at most [`MAX_SERVERS`].
    pub fn make(count: usize) -> io::Result<Self> {
        assert!(count <= MAX_SERVERS);
        let (switch, folder) = (Namespaces::outermost()?, tempfile::tempdir()?);
        let names: String = (0..count).map(|i| format!("{} server{i}\n", ipv4(i))).collect();
        fs::write(folder.path().join("hosts"), format!("127.0.0.1 localhost\n{names}"))?;
        fs::write(folder.path().join("nsswitch"), "passwd: files\ngroup: files\nhosts: files\n")?;
        let servers = (0..count).map(|_| switch.beside()).collect::<io::Result<_>>()?;
        let made = Self { servers, switch, folder };
        made.wire("eth0")?;
        for (index, server) in made.servers.iter().enumerate() {
            let (at, address) = (made.folder.path().display(), ipv4(index));
            server.run(&format!(
                "hostname server{index}
                mount --bind '{at}/hosts' /etc/hosts
                [ ! -e /etc/nsswitch.conf ] || mount --bind '{at}/nsswitch' /etc/nsswitch.conf
                ip link set lo up
                ip address add {address}/24 dev eth0
                ip link set eth0 up"
            ))?;
        }
        Ok(made)
    }

    /// Makes `command` start on a server, as its root. The servers share a home, for the key.
    pub fn place<'a>(&self, server: usize, command: &'a mut Command) -> &'a mut Command {
        command.env(WHEREABOUTS, format!("{server} {}", self.switch.holder()));
        self.servers[server].place(command.env("HOME", self.folder.path())).unwrap()
    }

    /// A process on a server, whose namespaces those on any other may enter.
    pub fn resident(&self, server: usize) -> u32 {
        self.servers[server].holder()
    }

    /// Runs a short shell script on a server, and returns its output.
    #[track_caller]
    pub fn run(&self, server: usize, script: &str) -> String {
        self.servers[server].run(script).expect(script)
    }

    /// Runs on each server the script for its number.
    #[track_caller]
    pub fn run_on_each(&self, script: impl Fn(usize) -> String) {
        for server in 0..self.servers.len() {
            self.run(server, &script(server));
        }
    }

    /// Limits what each server sends, and what it receives, on one network to a `tc` rate such as
    /// `1gbit`.
    pub fn shape(&self, network: u8, rate: &str) -> io::Result<()> {
        let limit = |device: &str| {
            format!("tc qdisc add dev {device} root tbf rate '{rate}' burst {BURST} latency 100ms")
        };
        for (index, server) in self.servers.iter().enumerate() {
            server.run(&limit(&format!("eth{network}")))?;
            self.switch.run(&limit(&format!("eth{network}-{index}")))?;
        }
        Ok(())
    }

    /// Gives each server its [`ipv6`] address as well.
    pub fn add_ipv6(&self) {
        self.run_on_each(|server| format!("ip address add {}/64 dev eth0 nodad", ipv6(server)));
    }

    /// Leaves IPv4 to loopback alone.
    pub fn use_only_ipv6(&self) {
        self.add_ipv6();
        self.run_on_each(|_| "ip -4 address flush dev eth0".into());
    }

    /// Joins the servers by a second bridge, on `eth1`.
    pub fn add_second_network(&self) {
        self.add_network(1);
    }

    /// Joins the servers by another bridge, on `eth{network}`. They start with network 0.
    pub fn add_network(&self, network: u8) {
        let name = format!("eth{network}");
        self.wire(&name).unwrap();
        self.run_on_each(|server| {
            let address = ipv4_on(network, server);
            format!("ip address add {address}/24 dev {name}; ip link set {name} up")
        });
    }

    /// Gives each server an interface that leads nowhere, with the same address on all.
    pub fn add_docker0(&self) {
        let script = "ip link add name docker0 type veth peer name container
            ip address add 203.0.113.1/25 dev docker0
            ip link set container up
            ip link set docker0 up";
        self.run_on_each(|_| script.into());
    }

    /// Makes a name resolve on every server from now on.
    pub fn publish(&self, name: &str, address: IpAddr) {
        let mut hosts =
            File::options().append(true).open(self.folder.path().join("hosts")).unwrap();
        hosts.write_all(format!("{address} {name}\n").as_bytes()).unwrap();
    }

    /// A program like `rsh`, for use on the servers. As with a login, no variables come along.
    pub fn remote_shell(&self) -> PathBuf {
        let case = |(index, server): (usize, &Namespaces)| {
            format!("server{index}) holder={};;\n", server.holder())
        };
        let cases: String = self.servers.iter().enumerate().map(case).collect();
        let script = format!(
            "#!/bin/sh\ncase $1 in\n{cases}*) exit 255;;\nesac\nshift\n\
             exec nsenter -t $holder -m -n -u env -i PATH=\"$PATH\" HOME=\"$HOME\" sh -c \"$*\"\n"
        );
        let path = self.folder.path().join("enter");
        fs::write(&path, script).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o755)).unwrap();
        path
    }

    /// Gives each server an interface of this name, on a new bridge.
    fn wire(&self, name: &str) -> io::Result<()> {
        let port = |(index, server): (usize, &Namespaces)| {
            let holder = server.holder();
            format!(
                "ip link add name {name}-{index} up master {name} type veth \
                 peer name {name} netns {holder}\n"
            )
        };
        let ports: String = self.servers.iter().enumerate().map(port).collect();
        self.switch.run(&format!("ip link add name {name} up type bridge\n{ports}")).map(drop)
    }
}

//! The variables that tell a rank of its job: ours, and all that `torchrun` sets.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::{env, io};

use anyhow::{Context, Result};
use hccl::internal::RUN_ID_PREFIX;
use rustix::fd::OwnedFd;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustix::rand::{GetRandomFlags, getrandom};

use super::{Arguments, cores};

pub const RANK: &str = "HCCL_RANK";
const RUN_ID: &str = "TORCHELASTIC_RUN_ID";
const TORCHRUNS_PORT: u16 = 29500;

pub struct Variables {
    shared: Vec<(&'static str, String)>,
    reserved_ports: Vec<OwnedFd>,
}

impl Variables {
    pub fn new(arguments: &Arguments) -> Result<Self> {
        let mut this = Self { shared: Vec::new(), reserved_ports: Vec::new() };
        // The ranks make their secret from the job's name. The run id gets into logs, so it differs.
        this.set("HCCL_JOB", format!("{:032x}", random()?));
        this.set(RUN_ID, format!("{RUN_ID_PREFIX}{:016x}", random()? as u64));
        for name in ["HCCL_RANKS", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"] {
            this.set(name, arguments.ranks);
        }
        this.set("GROUP_RANK", 0);
        this.set("GROUP_WORLD_SIZE", 1);
        this.set("ROLE_NAME", "default");
        this.set("TORCHELASTIC_MAX_RESTARTS", arguments.restart);
        // Rank 0 then serves PyTorch's store.
        this.set("TORCHELASTIC_USE_AGENT_STORE", "False");

        // An outer launcher's address is that of its own job's store.
        let is_users = |name| is_set(name) && !is_set(RUN_ID);
        if !is_users("MASTER_ADDR") {
            this.set("MASTER_ADDR", Ipv4Addr::LOCALHOST);
        }
        if !is_users("MASTER_PORT") {
            // A program that has no use for the port may run where sockets are forbidden.
            let port = this.reserve_port().unwrap_or(TORCHRUNS_PORT);
            this.set("MASTER_PORT", port);
        }
        this.set_default("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1);
        if arguments.ranks > 1 {
            let share = if arguments.bind { 1 } else { cores::count() / arguments.ranks };
            this.set_default("OMP_NUM_THREADS", share.max(1));
        }
        if arguments.replace_gloo {
            this.set("HCCL_REPLACE_GLOO", 1);
        }
        if arguments.jax {
            this.set("HCCL_JAX", 1);
        }
        Ok(this)
    }

    /// Those of a `rank` that has been started `restarts` times before.
    pub fn of(&self, rank: usize, restarts: usize) -> impl Iterator<Item = (&str, String)> {
        let ranks = [RANK, "RANK", "LOCAL_RANK", "ROLE_RANK"].map(|name| (name, rank.to_string()));
        let restarts = ("TORCHELASTIC_RESTART_COUNT", restarts.to_string());
        self.shared.iter().cloned().chain(ranks).chain([restarts])
    }

    fn set(&mut self, name: &'static str, value: impl ToString) {
        self.shared.push((name, value.to_string()));
    }

    fn set_default(&mut self, name: &'static str, value: impl ToString) {
        if !is_set(name) {
            self.set(name, value);
        }
    }

    /// A free TCP port. While a socket is bound to it, the kernel picks it for nobody else. That
    /// socket does not listen, so a server with `SO_REUSEADDR`, as the frameworks' have, still can.
    fn reserve_port(&mut self) -> io::Result<u16> {
        let socket =
            net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        net::bind(&socket, &SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, 0))?;
        net::sockopt::set_socket_reuseaddr(&socket, true)?;
        let port = SocketAddrV4::try_from(net::getsockname(&socket)?)?.port();
        self.reserved_ports.push(socket);
        Ok(port)
    }
}

fn is_set(name: &str) -> bool {
    env::var_os(name).is_some_and(|value| !value.is_empty())
}

fn random() -> Result<u128> {
    let mut bytes = [0; 16];
    getrandom(&mut bytes, GetRandomFlags::empty()).context("cannot get random bytes")?;
    Ok(u128::from_ne_bytes(bytes))
}

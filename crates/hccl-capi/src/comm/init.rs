//! Making communicators.

use std::ffi::{OsStr, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use hccl::{Communicator, Config, Joining, RankTable, RootInfo};
use hcomm::sys::machine;
use hcomm::wire::hash_of;

use super::communicator::{COMMUNICATORS, Member};
use super::config::Options;
use super::group;
use super::identity::{Identity, Origin, Seat};
use crate::acl::device::Device;
use crate::acl::{context, device};
use crate::failure::{self, Code, Failure, Result, hccl_call, require};
use crate::handles::Handle;
use crate::operators::Resources;
use crate::pointers::{In, Out, Target};

/// The part of an `HcclRootInfo` that is used. Some clients keep no more.
pub type RootBytes = [u8; RootInfo::LEN];

/// A rank that has its name, and is about to have its communicator.
pub struct Newcomer {
    identity: Arc<Identity>,
    options: Options,
    comm: Target<Handle>,
}

impl Newcomer {
    /// `fallback` is the stem and the ending of the name, if `options` give none.
    pub fn new(
        seat: Seat,
        options: Options,
        fallback: (&[u8], &str),
        comm: Target<Handle>,
    ) -> Result<Self> {
        failure::forget_what_was_said();
        Ok(Self { identity: Identity::claim(seat, &options.name, fallback)?, options, comm })
    }

    pub fn config(&self) -> Config {
        self.options.config(&self.identity.name)
    }

    /// Gives the caller its handle.
    pub fn admit(self, communicator: Communicator) -> Result {
        Self::admit_all(vec![(self, communicator)])
    }

    /// As [`admit`](Self::admit), for ranks that may have to wait for one another.
    pub fn admit_all(all: Vec<(Self, Communicator)>) -> Result {
        #[cfg(feature = "cuda")]
        crate::gpu::attach(
            all.iter().map(|(newcomer, made)| (made, newcomer.identity.seat.device)),
            group::is_open(),
        )?;
        all.into_iter().map(|(newcomer, made)| newcomer.register(made)).fold(Ok(()), Result::and)
    }

    fn register(self, communicator: Communicator) -> Result {
        let Self { identity, options, comm } = self;
        let (resources, inherited) = (Resources::default(), options.inherited);
        let member = Member { resources, communicator, identity, inherited };
        COMMUNICATORS.insert(member).map(|handle| comm.set(handle))
    }
}

/// Waits for the other ranks, or leaves that to the end of the thread's group. If there is no
/// `newcomer`, they are told why.
fn join(
    newcomer: Result<Newcomer>,
    now: impl FnOnce(&Config) -> hccl::Result<Communicator>,
    in_background: impl FnOnce(&Config) -> hccl::Result<Joining>,
) -> Result {
    let config = match &newcomer {
        Ok(newcomer) => newcomer.config(),
        Err(failure) => Config::new().withdraw(failure.message()),
    };
    if group::is_open() {
        let (joining, newcomer) = (in_background(&config), newcomer?);
        newcomer.comm.set(Handle::NULL);
        group::defer(newcomer, joining?);
        return Ok(());
    }
    let (communicator, newcomer) = (now(&config), newcomer?);
    newcomer.admit(communicator?)
}

/// A rank of the communicator `id`, which is named after that unless `options` say otherwise.
fn newcomer(
    id: u64,
    (device, rank): (Device, usize),
    options: Options,
    comm: Target<Handle>,
) -> Result<Newcomer> {
    let seat = Seat { device, origin: Origin::Other(id), rank };
    Newcomer::new(seat, options, (b"hccl", &format!("_{id:016x}")), comm)
}

fn from_root_info(
    ranks: u32,
    root: In<RootBytes>,
    rank: u32,
    options: Result<Options>,
    comm: Out<Handle>,
) -> Result {
    let (comm, root) = (comm.target("comm")?, RootInfo::from_bytes(root.get("rootInfo")?)?);
    let (rank, ranks) = (rank as usize, ranks as usize);
    let prepare =
        || newcomer(hash_of(&root.to_bytes()[..]), (context::device()?, rank), options?, comm);
    join(
        prepare(),
        |config| Communicator::with_config(&root, rank, ranks, config),
        |config| Joining::start(&root, rank, ranks, config),
    )
}

fn from_rank_table(path: In<u8>, rank: u32, options: Result<Options>, comm: Out<Handle>) -> Result {
    let (comm, rank) = (comm.target("comm")?, rank as usize);
    let path = Path::new(OsStr::from_bytes(path.text("clusterInfo", libc::PATH_MAX as usize)?));
    let file = path.canonicalize().map_err(|error| {
        Failure::new(Code::FILE, format!("cannot open the rank table {path:?}: {error}"))
    })?;
    let table = RankTable::read(path)?;
    // The table gives physical ids, and only to a thread that has not chosen for itself.
    let listed = table.device(rank).filter(|_| !context::is_set());
    let prepare = || {
        let device = match device::visible()?.iter().position(|&id| Some(id) == listed) {
            Some(device) => device as Device,
            None => context::device()?,
        };
        let seat =
            Seat { device, origin: Origin::RankTable(hash_of(file.as_os_str().as_bytes())), rank };
        Newcomer::new(seat, options?, (b"hccl_world_group", ""), comm)
    };
    join(
        prepare(),
        |config| Communicator::from_rank_table(&table, rank, config),
        |config| Joining::from_rank_table(&table, rank, config),
    )
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclGetRootInfo(root: Out<RootBytes>) -> c_int {
    hccl_call("HcclGetRootInfo", || root.set_with("rootInfo", || Ok(RootInfo::new()?.to_bytes())))
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclCommInitRootInfo(
    ranks: u32,
    root: In<RootBytes>,
    rank: u32,
    comm: Out<Handle>,
) -> c_int {
    hccl_call("HcclCommInitRootInfo", || {
        from_root_info(ranks, root, rank, Ok(Options::of_process()), comm)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclCommInitRootInfoConfig(
    ranks: u32,
    root: In<RootBytes>,
    rank: u32,
    config: In<u8>,
    comm: Out<Handle>,
) -> c_int {
    hccl_call("HcclCommInitRootInfoConfig", || {
        from_root_info(ranks, root, rank, Options::of_process().with(&config), comm)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclCommInitClusterInfo(path: In<u8>, rank: u32, comm: Out<Handle>) -> c_int {
    hccl_call("HcclCommInitClusterInfo", || {
        from_rank_table(path, rank, Ok(Options::of_process()), comm)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclCommInitClusterInfoConfig(
    path: In<u8>,
    rank: u32,
    config: In<u8>,
    comm: Out<Handle>,
) -> c_int {
    hccl_call("HcclCommInitClusterInfoConfig", || {
        from_rank_table(path, rank, Options::of_process().with(&config), comm)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclCommInitAll(
    count: u32,
    devices: In<i32>,
    comms: Out<Handle>,
) -> c_int {
    hccl_call("HcclCommInitAll", || {
        let (count, most) = (count as usize, device::visible()?.len());
        require!(
            (1..=most).contains(&count),
            "ndev is {count}; pass 1 to {most}, or raise HCCL_DEVICE_COUNT"
        );
        // SAFETY: the C caller gives `devices` `ndev` entries.
        let (ids, comms) = (unsafe { devices.array("devices", count) }?, comms.target("comms")?);
        let mut devices = Vec::new();
        for &id in ids {
            let device = device::checked("an entry of devices", id)?;
            require!(!devices.contains(&device), "devices lists {id} twice; list each once");
            devices.push(device);
        }

        let id = hash_of(&(std::process::id(), machine::now()));
        let newcomers = devices.into_iter().enumerate().map(|(rank, device)| {
            // SAFETY: the C caller gives `comms` an entry for each device.
            let comm = unsafe { comms.element(rank) };
            newcomer(id, (device, rank), Options::of_process(), comm)
        });
        let newcomers = newcomers.collect::<Result<Vec<_>>>()?;
        let communicators = Communicator::for_threads(count, &newcomers[0].config())?;
        Newcomer::admit_all(newcomers.into_iter().zip(communicators).collect())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclCreateSubCommConfig(
    parent: In<Handle>,
    count: u32,
    ranks: In<u32>,
    id: u64,
    rank: u32,
    config: In<u8>,
    comm: Out<Handle>,
) -> c_int {
    hccl_call("HcclCreateSubCommConfig", || {
        let (parent, comm) = (COMMUNICATORS.get(*parent.get("comm")?)?, comm.target("subComm")?);
        let (count, rank, size, own) =
            (count as usize, rank as usize, parent.size(), parent.rank());
        require!((1..=size).contains(&count), "rankNum is {count}; pass 1 to the parent's {size}");
        // SAFETY: the C caller gives `rankIds` `rankNum` entries.
        let ranks = unsafe { ranks.array("rankIds", count) }?;
        let ranks: Vec<_> = ranks.iter().map(|&rank| rank as usize).collect();
        require!(
            ranks.get(rank) == Some(&own),
            "subCommRankId is {rank}; pass the index in rankIds of the caller, rank {own}"
        );

        let options = Options::inherited(parent.inherited);
        let options = if config.is_null() { options } else { options.with(&config)? };
        let Identity { seat: Seat { device, origin, .. }, name } = &*parent.identity;
        let seat = Seat { device: *device, origin: origin.derive(&ranks), rank };
        let newcomer = Newcomer::new(seat, options, (name, &format!("_sub_{id}")), comm)?;
        let communicator = parent.subset(&ranks, &newcomer.config())?;
        newcomer.admit(communicator)
    })
}

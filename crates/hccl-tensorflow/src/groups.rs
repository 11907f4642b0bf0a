//! This process's place in its job, and the groups that it knows by name.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use hccl::internal::Dispatcher;
use hccl::{Communicator, Config};
use hcomm::sys::fork::PerProcess;

use crate::error::{Code, Error, Result};
use crate::fusion::Split;
use crate::outbox;

/// The group of all ranks.
pub const WORLD: &str = "hccl_world_group";

const LONGEST_NAME: usize = 127;

/// Some of the job's ranks, this one among them.
#[derive(Clone)]
pub struct Group {
    /// This rank's handle.
    pub communicator: Communicator,
    /// Each member's rank in the world.
    pub members: Arc<[usize]>,
    pub(crate) dispatcher: Arc<Dispatcher>,
}

impl Group {
    /// The ranks on this server, in order.
    pub fn local_ranks(&self) -> Vec<usize> {
        let servers = self.communicator.servers();
        let ours = servers[self.communicator.rank()];
        (0..servers.len()).filter(|&rank| servers[rank] == ours).collect()
    }
}

#[derive(Default)]
struct Registry {
    /// Empty while this process is in no job.
    groups: BTreeMap<String, Group>,
    splits: BTreeMap<String, Split>,
    has_shut_down: bool,
}

fn registry() -> MutexGuard<'static, Registry> {
    static REGISTRY: PerProcess<Mutex<Registry>> = PerProcess::new(Mutex::default);
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Registry {
    fn join(&mut self) -> Result<()> {
        if self.groups.is_empty() {
            check_own_place()?;
            let communicator = Communicator::from_env_with_config(&Config::new().name(WORLD))?;
            let members = (0..communicator.size()).collect();
            let world = Group { communicator, members, dispatcher: Arc::new(Dispatcher::new()?) };
            self.groups.insert(WORLD.into(), world);
        }
        Ok(())
    }

    /// The first question joins the job. One after a shutdown does not, since the other ranks may
    /// be gone.
    fn find(&mut self, name: &str) -> Result<&Group> {
        if self.has_shut_down && self.groups.is_empty() {
            let message = "the system has been shut down; run npu_ops.initialize_system() again";
            return Err(Error::new(Code::FailedPrecondition, message));
        }
        self.join()?;
        self.groups.get(name).ok_or_else(|| {
            Error::invalid(format!(
                "this rank is in no group named {name:?}; call create_group on each member first"
            ))
        })
    }
}

/// A child that a rank has forked has the same variables, and must not take that rank's place.
fn check_own_place() -> Result<()> {
    // A child inherits the first, but not the second. The registry's lock covers both.
    static IS_TAKEN: AtomicBool = AtomicBool::new(false);
    static IS_OURS: PerProcess<AtomicBool> = PerProcess::new(AtomicBool::default);
    if !IS_TAKEN.swap(true, Relaxed) || IS_OURS.load(Relaxed) {
        IS_OURS.store(true, Relaxed);
        return Ok(());
    }
    let message = "the job was joined before a fork, and belongs to the parent process; \
                   make this call there";
    Err(Error::new(Code::FailedPrecondition, message))
}

/// Joins the job unless this process is in it, and waits for the other ranks.
pub(crate) fn initialize() -> Result<()> {
    registry().join()
}

/// Whether this process is in its job now.
pub fn is_initialized() -> bool {
    !registry().groups.is_empty()
}

/// Forgets every group, and waits for the sends that are unfinished.
pub(crate) fn shut_down() -> Result<()> {
    let mut registry = registry();
    registry.has_shut_down = true;
    registry.splits.retain(|name, _| name == WORLD);
    let groups = std::mem::take(&mut registry.groups);
    drop(registry);
    drop(groups);
    outbox::wait_until_empty(Duration::MAX);
    outbox::take_failure()
}

/// The group of this name.
pub fn find(name: &str) -> Result<Group> {
    registry().find(name).cloned()
}

/// As [`find`], for an op, which joins the job again after a shutdown.
pub(crate) fn find_for_op(name: &str) -> Result<Group> {
    let mut registry = registry();
    registry.join()?;
    registry.find(name).cloned()
}

/// Makes a group of these ranks of the world, numbered in the order given. Only they call this.
pub fn create(name: &str, members: &[usize]) -> Result<()> {
    if !(1..=LONGEST_NAME).contains(&name.len()) {
        let message = format!("the name has {} bytes; give from 1 to {LONGEST_NAME}", name.len());
        return Err(Error::invalid(message));
    }
    let mut registry = registry();
    let Group { communicator: world, dispatcher, .. } = registry.find(WORLD)?.clone();
    if registry.groups.contains_key(name) {
        return Err(Error::invalid(format!(
            "a group is already named {name:?}; choose another name"
        )));
    }
    // Groups of the same members are told apart by the order of their making, so names are compared.
    let config = Config::new().name(name).agree_on("the group's name", name);
    let communicator = world.subset(members, &config)?;
    registry
        .groups
        .insert(name.into(), Group { communicator, members: members.into(), dispatcher });
    Ok(())
}

/// Forgets a group that [`create`] has made. Its unfinished ops go on.
pub fn destroy(name: &str) -> Result<()> {
    if name == WORLD {
        let message = format!("{WORLD} cannot be destroyed; run npu_ops.shutdown_system() instead");
        return Err(Error::invalid(message));
    }
    let mut registry = registry();
    registry.find(name)?;
    registry.groups.remove(name);
    registry.splits.remove(name);
    Ok(())
}

/// Sets how a group's gradients are cut into segments. The world's may be set at any time.
pub fn set_split(name: &str, split: Split) -> Result<()> {
    split.check()?;
    let mut registry = registry();
    if name != WORLD {
        registry.find(name)?;
    }
    if !registry.splits.get(name).is_some_and(|earlier| earlier.outranks(&split)) {
        registry.splits.insert(name.into(), split);
    }
    Ok(())
}

/// How a group's gradients are cut into segments.
pub fn split(name: &str) -> Split {
    Split::or_default(registry().splits.get(name))
}

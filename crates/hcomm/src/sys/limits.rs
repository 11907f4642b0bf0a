//! How much more memory the machine, and this process's cgroup, can supply.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::{Resource, getrlimit};

/// In bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Room {
    pub total: usize,
    /// With the caches that the kernel would drop.
    pub free: usize,
    pub free_swap: usize,
}

/// Version 1 writes "no limit" as a number above this.
const UNLIMITED: usize = 1 << 62;

impl Room {
    pub fn in_machine() -> Option<Self> {
        machine(Path::new("/"))
    }

    /// `None` if neither the cgroup nor an ancestor is known to have a limit.
    pub fn in_cgroup() -> Option<Self> {
        cgroup(Path::new("/"))
    }

    pub fn with_swap(self) -> usize {
        self.free.saturating_add(self.free_swap)
    }

    /// What is left after `bytes` more.
    pub fn less(self, bytes: usize) -> Self {
        let free_swap = self.free_swap.saturating_sub(bytes.saturating_sub(self.free));
        Self { free: self.free.saturating_sub(bytes), free_swap, ..self }
    }

    pub fn min(self, other: Self) -> Self {
        Self {
            total: self.total.min(other.total),
            free: self.free.min(other.free),
            free_swap: self.free_swap.min(other.free_swap),
        }
    }
}

/// The machine's memory and swap, in bytes.
pub(crate) fn capacity() -> usize {
    let system = rustix::system::sysinfo();
    (system.totalram + system.totalswap) as usize * system.mem_unit as usize
}

/// `ulimit -v`, in bytes.
pub(crate) fn address_space() -> usize {
    getrlimit(Resource::As).current.map_or(usize::MAX, |bytes| bytes as usize)
}

/// `root` stands for `/`, here and below.
fn machine(root: &Path) -> Option<Room> {
    let table = fs::read_to_string(root.join("proc/meminfo")).ok()?;
    let bytes = |key| Some(field(&table, key)? << 10);
    let free_swap = bytes("SwapFree:").unwrap_or(0);
    Some(Room { total: bytes("MemTotal:")?, free: bytes("MemAvailable:")?, free_swap })
}

fn cgroup(root: &Path) -> Option<Room> {
    let (is_version_1, folders) = folders(root)?;
    let mut room = if is_version_1 { version_1(&folders) } else { version_2(&folders) }?;
    room.free_swap = room.free_swap.min(machine(root).map_or(0, |it| it.free_swap));
    Some(room)
}

/// Whether the memory controller is of version 1, and the folders of this process's cgroup and of
/// the ancestors that it can see.
fn folders(root: &Path) -> Option<(bool, Vec<PathBuf>)> {
    let has_memory = |list: &str| list.split(',').any(|name| name == "memory");
    let memberships = fs::read_to_string(root.join("proc/self/cgroup")).ok()?;
    // "ID:CONTROLLERS:PATH". Version 2 names no controllers, and has those that version 1 has not.
    let lines = || memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let (controllers, path) =
        lines().find(|line| has_memory(line.0)).or_else(|| lines().find(|it| it.0.is_empty()))?;
    let is_version_1 = !controllers.is_empty();

    let mounts = fs::read(root.join("proc/self/mountinfo")).ok()?;
    // The last, which may cover an earlier one.
    String::from_utf8_lossy(&mounts).lines().rev().find_map(|line| {
        // "ID PARENT DEVICE ROOT MOUNT_POINT ... - TYPE SOURCE OPTIONS"
        let (mount, system) = line.split_once(" - ")?;
        let is_ours = match is_version_1 {
            true => system.starts_with("cgroup ") && has_memory(system.rsplit(' ').next()?),
            false => system.starts_with("cgroup2 "),
        };
        let mut fields = mount.split(' ').skip(3);
        let below = Path::new(path).strip_prefix(fields.next().filter(|_| is_ours)?).ok()?;
        let top = root.join(fields.next()?.trim_start_matches('/'));
        let folders = || below.ancestors().map(|ancestor| top.join(ancestor)).collect();
        (!below.starts_with("..")).then(|| (is_version_1, folders()))
    })
}

fn version_1(folders: &[PathBuf]) -> Option<Room> {
    let levels = folders.iter().map_while(|folder| {
        let stat = fs::read_to_string(folder.join("memory.stat")).ok()?;
        // The kernel's share is large only if it caches names and inodes, which are not told apart.
        let kernel = number(folder, "memory.kmem.usage_in_bytes").unwrap_or(0);
        let cache = kernel + sum(&stat, &["total_active_file", "total_inactive_file"]);
        // These limits take in the ancestors', even of those that a container hides.
        let left = |limit, usage| {
            let limit = field(&stat, limit).filter(|&limit| limit < UNLIMITED)?;
            Some((limit, limit.saturating_sub(number(folder, usage)?.saturating_sub(cache))))
        };
        let (total, free) = left("hierarchical_memory_limit", "memory.usage_in_bytes")?;
        let with_swap = left("hierarchical_memsw_limit", "memory.memsw.usage_in_bytes");
        Some((total, free, with_swap.map_or(usize::MAX, |(_, left)| left)))
    });
    let (total, free, with_swap) =
        levels.reduce(|a, b| (a.0.min(b.0), a.1.min(b.1), a.2.min(b.2)))?;
    let may_swap = number(&folders[0], "memory.swappiness") != Some(0);
    let free_swap = if may_swap { with_swap.saturating_sub(free) } else { 0 };
    Some(Room { total, free: free.min(with_swap), free_swap })
}

/// "No limit" is "max" here, which is no number.
fn version_2(folders: &[PathBuf]) -> Option<Room> {
    let levels = folders.iter().filter_map(|folder| {
        let total = number(folder, "memory.max")?;
        let stat = fs::read_to_string(folder.join("memory.stat")).ok()?;
        let cache = sum(&stat, &["active_file", "inactive_file", "slab_reclaimable"]);
        let free = total.saturating_sub(number(folder, "memory.current")?.saturating_sub(cache));
        Some(Room { total, free, free_swap: usize::MAX })
    });
    let room = levels.reduce(Room::min)?;
    let swaps = folders.iter().filter_map(|it| {
        Some(number(it, "memory.swap.max")?.saturating_sub(number(it, "memory.swap.current")?))
    });
    Some(Room { free_swap: swaps.min().unwrap_or(usize::MAX), ..room })
}

fn number(folder: &Path, file: &str) -> Option<usize> {
    fs::read_to_string(folder.join(file)).ok()?.trim().parse().ok()
}

/// The number after `key`, in a table with one on each line.
fn field(table: &str, key: &str) -> Option<usize> {
    let mut lines = table.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next()? == key).then(|| words.next()?.parse().ok())?)
}

fn sum(table: &str, keys: &[&str]) -> usize {
    keys.iter().filter_map(|key| field(table, key)).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    type Files<'a> = &'a [(&'a str, &'a str)];

    /// The total, free and swap bytes, on a machine with 1,024 bytes of swap and these files.
    fn room(files: Files<'_>, changes: Files<'_>) -> Option<[usize; 3]> {
        let root = tempfile::tempdir().unwrap();
        let machine = ("proc/meminfo", "MemTotal: 90 kB\nMemAvailable: 80 kB\nSwapFree: 1 kB\n");
        for (path, text) in [machine].iter().chain(files).chain(changes) {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        cgroup(root.path()).map(|room| [room.total, room.free, room.free_swap])
    }

    #[test]
    fn version_2_is_bound_by_the_tightest_ancestor() {
        let files = &[
            ("proc/self/cgroup", "0::/pod/job\n"),
            ("proc/self/mountinfo", "30 20 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw\n"),
            ("cg/pod/memory.max", "9000\n"),
            ("cg/pod/memory.current", "8000\n"),
            ("cg/pod/memory.stat", "file 900\nshmem 400\ninactive_file 300\nactive_file 200\n"),
            ("cg/pod/job/memory.max", "5000\n"),
            ("cg/pod/job/memory.current", "1000\n"),
            ("cg/pod/job/memory.stat", "anon 1000\n"),
            ("cg/pod/job/memory.swap.max", "max\n"),
            ("cg/pod/job/memory.swap.current", "30\n"),
        ];
        assert_eq!(room(files, &[]), Some([5000, 1500, 1024]));
        assert_eq!(room(files, &[("cg/pod/job/memory.swap.max", "100")]), Some([5000, 1500, 70]));
        let unlimited = [("cg/pod/memory.max", "max\n"), ("cg/pod/job/memory.max", "max\n")];
        assert_eq!(room(files, &unlimited[..1]), Some([5000, 4000, 1024]));
        assert_eq!(room(files, &unlimited), None);
        assert_eq!(room(files, &[("proc/self/cgroup", "0::/../cg/pod\n")]), None);
    }

    #[test]
    fn version_1_is_found_in_a_container_that_mounts_only_its_own_cgroup() {
        let mounts = "31 20 0:27 /docker/1f /cg/cpu ro - cgroup cgroup rw,cpu\n\
                      32 20 0:28 /docker/1f /cg/memory ro - cgroup cgroup rw,memory\n\
                      33 20 0:29 / /cg/unified ro - cgroup2 cgroup2 rw\n";
        let stat = "hierarchical_memory_limit 6000\nhierarchical_memsw_limit 6500\n\
                    total_inactive_file 100\ntotal_active_file 50\n";
        let files = &[
            ("proc/self/cgroup", "0::/\n5:cpu:/docker/1f\n4:memory:/docker/1f\n"),
            ("proc/self/mountinfo", mounts),
            ("cg/memory/memory.stat", stat),
            ("cg/memory/memory.usage_in_bytes", "2000\n"),
            ("cg/memory/memory.memsw.usage_in_bytes", "2200\n"),
        ];
        assert_eq!(room(files, &[]), Some([6000, 4150, 300]));
        assert_eq!(room(files, &[("cg/memory/memory.swappiness", "0\n")]), Some([6000, 4150, 0]));
        let names = ("cg/memory/memory.kmem.usage_in_bytes", "700\n");
        assert_eq!(room(files, &[names]), Some([6000, 4850, 300]));
        let swapped = ("cg/memory/memory.memsw.usage_in_bytes", "6000\n");
        assert_eq!(room(files, &[swapped]), Some([6000, 650, 0]));
        let unlimited = ("cg/memory/memory.stat", "hierarchical_memory_limit 9223372036854771712");
        assert_eq!(room(files, &[unlimited]), None);
    }
}

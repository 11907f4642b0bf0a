//! What RDMA needs of Linux besides `libibverbs`.

use std::ops::Range;
use std::os::fd::AsFd;
use std::path::Path;
use std::{fs, io};

use rustix::mm::{Advice, madvise};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

/// Where the kernel lists the devices.
pub(crate) const SYSFS: &str = "/sys/class/infiniband";

/// The names in a folder, in order.
pub(crate) fn entries<T: std::str::FromStr + Ord>(folder: &Path) -> Vec<T> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.filter_map(|it| it.file_name().to_str()?.parse().ok()));
    names.sort();
    names
}

pub(crate) fn attribute(file: &Path) -> Option<String> {
    Some(fs::read_to_string(file).ok()?.trim().to_owned())
}

/// How many bytes this process may lock, unless that is unlimited.
pub(crate) fn lock_limit() -> Option<u64> {
    getrlimit(Resource::Memlock).current
}

pub(crate) fn set_nonblocking(file: impl AsFd) -> io::Result<()> {
    Ok(rustix::io::ioctl_fionbio(file, true)?)
}

/// Keeps the pages of these addresses from children that are forked later.
pub(crate) fn keep_from_children(addresses: &Range<usize>) {
    let start = addresses.start / page_size() * page_size();
    let address = std::ptr::without_provenance_mut(start);
    // SAFETY: this advice changes nothing in this process, and Linux refuses unmapped addresses.
    let _ = unsafe { madvise(address, addresses.end - start, Advice::LinuxDontFork) };
}

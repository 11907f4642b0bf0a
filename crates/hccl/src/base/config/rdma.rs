//! The variables that say how to use RDMA.

use std::num::NonZeroU8;

use hcomm::log::{self, Level};
use hcomm::roce::{Settings, Usage};

use super::variables::Variables;

/// `as_given` is for the values whose case matters.
pub(super) fn read(variables: &Variables, as_given: impl Fn(&str) -> Option<String>) -> Settings {
    let named = as_given("HCCL_RDMA_DEVICE").map(|it| it.split_whitespace().collect::<String>());
    let byte = |name| variables.number(name).map(|number| number as u8);
    Settings {
        usage: match variables.text("HCCL_LINK") {
            None => Usage::IfPossible,
            Some("roce") => Usage::Always,
            Some(_) => Usage::Never,
        },
        devices: named.as_deref().and_then(devices).unwrap_or_default(),
        gid_index: byte("HCCL_RDMA_GID_INDEX"),
        pkey_index: variables.number("HCCL_RDMA_PKEY_INDEX").map(|index| index as u16),
        mtu: variables.number("HCCL_RDMA_MTU").map(|bytes| bytes as u32),
        traffic_class: byte("HCCL_RDMA_TC"),
        service_level: byte("HCCL_RDMA_SL"),
        timeout: byte("HCCL_RDMA_TIMEOUT"),
        retries: byte("HCCL_RDMA_RETRY_CNT"),
    }
}

/// Whether a rank uses the network even within its server.
pub(super) fn forgoes_shared_memory(variables: &Variables, rdma: &Settings) -> bool {
    if let Some(link) = variables.text("HCCL_LINK") {
        return link != "shm";
    }
    if variables.number("HCCL_INTRA_ROCE_ENABLE") != Some(1) {
        return false;
    }
    let is_encrypted = rdma.usage == Usage::Never;
    let why = is_encrypted.then(|| "HCCL_ENCRYPT=1 rules out RDMA".into());
    let Some(why) = why.or_else(|| rdma.obstacle()) else { return true };
    if log::enabled(Level::Warning) {
        log::write(
            Level::Warning,
            format_args!("using shared memory despite HCCL_INTRA_ROCE_ENABLE: {why}"),
        );
    }
    false
}

pub(super) fn devices(list: &str) -> Option<Vec<(String, Option<u8>)>> {
    list.split(',').map(device_and_port).collect()
}

fn device_and_port(text: &str) -> Option<(String, Option<u8>)> {
    let (device, port) = match text.split_once(':') {
        Some((device, port)) => (device, Some(port.parse::<NonZeroU8>().ok()?.get())),
        None => (text, None),
    };
    (!device.is_empty() && !device.contains('/')).then(|| (device.into(), port))
}

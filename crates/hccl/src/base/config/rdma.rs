//! The variables that say how to use RDMA.

use std::num::NonZeroU8;

use hcomm::log::{self, Level};
use hcomm::roce::{Settings, Usage};

use super::variables::Variables;

/// `as_given` is for the values whose case matters.
pub(super) fn read(variables: &Variables, as_given: impl Fn(&str) -> Option<String>) -> Settings {
    let named = as_given("HCCL_RDMA_DEVICE").map(|it| it.split_whitespace().collect::<String>());
    let (device, port) = named.as_deref().and_then(device_and_port).unzip();
    let byte = |name| variables.number(name).map(|number| number as u8);
    Settings {
        usage: match variables.text("HCCL_LINK") {
            None => Usage::IfPossible,
            Some("roce") => Usage::Always,
            Some(_) => Usage::Never,
        },
        device: device.map(String::from),
        port: port.flatten(),
        gid_index: byte("HCCL_RDMA_GID_INDEX"),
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
    let Some(why) = rdma.obstacle() else { return true };
    if log::enabled(Level::Warning) {
        log::write(
            Level::Warning,
            format_args!("using shared memory despite HCCL_INTRA_ROCE_ENABLE: {why}"),
        );
    }
    false
}

pub(super) fn device_and_port(text: &str) -> Option<(&str, Option<u8>)> {
    let (device, port) = match text.split_once(':') {
        Some((device, port)) => (device, Some(port.parse::<NonZeroU8>().ok()?.get())),
        None => (text, None),
    };
    (!device.is_empty() && !device.contains([',', '/'])).then_some((device, port))
}

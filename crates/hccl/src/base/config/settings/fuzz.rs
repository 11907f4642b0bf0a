//! What becomes of variables that nobody would set.

use super::*;

#[test]
fn variables_are_settled_or_one_is_named() {
    let samples = [
        "HCCL_ALGO=allgather=level0:NA;level1:NB/level0:NA;level1:H-D_R;level2:ring",
        "HCCL_CONNECT_TIMEOUT=120|HCCL_EXEC_TIMEOUT=0|HCCL_BUFFSIZE=200|HCCL_DETERMINISTIC=strict",
        "HCCL_IF_IP=2001:db8::1|HCCL_SOCKET_IFNAME=^=eth0,lo|HCCL_SOCKET_FAMILY=AF_INET6",
        "HCCL_HOST_SOCKET_PORT_RANGE=61000,61010-61020|HCCL_LINK=tcp",
        "HCCL_IF_BASE_PORT=65520|HCCL_LOGIC_SUPERPOD_ID=west|HCCL_TOKEN=x|HCCL_RDMA_TC=132",
        "HCCL_OP_RETRY_ENABLE=L1:1, L2:0|HCCL_OP_RETRY_PARAMS=MaxCnt:1,HoldTime:5000",
        "HCCL_DFS_CONFIG=connection_fault_detection_time:20,stuck_detection:off",
        "HCCL_DEBUG_CONFIG=^alg,task|HCCL_WHITELIST_DISABLE=1|HCCL_ENCRYPT=1|HCCL_LINK_TIMEOUT=4",
    ];
    test_fuzz::fuzz(20_000, &samples, |bytes| {
        let text = String::from_utf8_lossy(bytes);
        // No case may choose a file to open.
        let pairs = text.split('|').filter_map(|pair| pair.split_once('='));
        let pairs = pairs.filter(|(name, _)| !name.ends_with("_FILE") && !name.ends_with("_PATH"));
        let find = |name: &str| pairs.clone().find(|it| it.0 == name).map(|it| it.1.to_owned());
        match Config::new().settle_in(find) {
            Ok(settings) => {
                assert!(settings.buffer_bytes > 0 && !settings.connect_timeout.length.is_zero());
                assert!(settings.network.ports.iter().all(|it| *it.start() > 0 && !it.is_empty()));
                true
            }
            Err(error) => {
                let message = error.to_string();
                assert!(message.contains("HCCL_") && !message.contains(char::is_control));
                false
            }
        }
    });
}

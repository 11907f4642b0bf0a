/* The HCCL_* variables, which are read whenever a communicator is made. */

#include "../harness/harness.h"

static const struct {
    const char *name, *good, *bad, *range;
} VARIABLES[] = {
    {"HCCL_CONNECT_TIMEOUT", "7200", "7201", "7200"},
    {"HCCL_EXEC_TIMEOUT", "0", "soon", "2147483647"},
    {"HCCL_BUFFSIZE", "1", "0", "from 1"},
    {"HCCL_DETERMINISTIC", "true", "yes", "strict"},
    {"HCCL_OP_EXPANSION_MODE", "AI_CPU", "GPU", "AIV"},
    {"HCCL_ALGO", "allreduce=level0:NA;level1:H-D_R/scatter=level0:NA;level1:NB", "ring", "level1"},
    {"HCCL_LINK", "shm", "pigeon", "shm"},
    {"HCCL_IF_IP", "127.0.0.1", "127.0.0", "IPv4"},
    {"HCCL_SOCKET_IFNAME", "=lo", "lo,,", "commas"},
    {"HCCL_SOCKET_FAMILY", "AF_INET", "AF_UNIX", "AF_INET6"},
    {"HCCL_IF_BASE_PORT", "50000", "80", "65520"},
    {"HCCL_HOST_SOCKET_PORT_RANGE", "50000,50010-50020", "9-1", "65535"},
    {"HCCL_NPU_SOCKET_PORT_RANGE", "auto", "70000", "65535"},
    {"HCCL_WHITELIST_DISABLE", "1", "2", "0 or 1"},
    {"HCCL_INTRA_PCIE_ENABLE", "1", "on", "0 or 1"},
    {"HCCL_INTRA_ROCE_ENABLE", "0", "off", "0 or 1"},
    {"HCCL_INTER_HCCS_DISABLE", "FALSE", "0", "TRUE"},
    {"HCCL_RDMA_TC", "100", "101", "multiple of 4"},
    {"HCCL_RDMA_SL", "7", "8", "0 to 7"},
    {"HCCL_RDMA_TIMEOUT", "5", "4", "5 to 24"},
    {"HCCL_RDMA_RETRY_CNT", "7", "0", "1 to 7"},
    {"HCCL_RDMA_QPS_PER_CONNECTION", "32", "33", "1 to 32"},
    {"HCCL_MULTI_QP_THRESHOLD", "8192", "8193", "1 to 8192"},
    {"HCCL_RDMA_PCIE_DIRECT_POST_NOSTRICT", "TRUE", "1", "FALSE"},
    {"HCCL_OP_RETRY_ENABLE", "L0:0, L1:0, L2:0", "L1", "L2"},
    {"HCCL_OP_RETRY_PARAMS", "MaxCnt:10,HoldTime:0,IntervalTime:60000", "MaxCnt:11", "60000"},
    {"HCCL_ENTRY_LOG_ENABLE", "0", "2", "0 or 1"},
    {"HCCL_DIAGNOSE_ENABLE", "1", "2", "0 or 1"},
    {"HCCL_DEBUG_CONFIG", "^alg,task,resource", "all", "resource"},
    {"HCCL_DFS_CONFIG", "cluster_heartbeat:off", "stuck_detection:maybe", "on or off"},
};

/* A bad variable may already fail the making of the root info. */
static HcclResult init_alone(const HcclCommConfig *config) {
    HcclRootInfo root;
    HcclComm comm;
    HcclResult result = HcclGetRootInfo(&root);
    return result ? result : HcclCommInitRootInfoConfig(1, &root, 0, config, &comm);
}

TEST(a_bad_value_names_its_variable_and_range) {
    HcclCommConfig config = unset_config();
    OK(aclInit(NULL));
    for (size_t i = 0; i < LENGTH(VARIABLES); i++) {
        OK(setenv(VARIABLES[i].name, VARIABLES[i].bad, 1));
        FAILS_WITH(HCCL_E_PARA, init_alone(&config), VARIABLES[i].name);
        check(strstr(aclGetRecentErrMsg(), VARIABLES[i].range), VARIABLES[i].range);
        OK(unsetenv(VARIABLES[i].name));
    }
}

TEST(good_values_and_unknown_names_are_accepted) {
    for (size_t i = 0; i < LENGTH(VARIABLES); i++)
        OK(setenv(VARIABLES[i].name, VARIABLES[i].good, 1));
    OK(setenv("HCCL_OVER_TCP", "whatever", 1));
    on_joined_processes(2, check_all_reduce);
}

static void override_differing_variables(Rank *me) {
    OK(setenv("HCCL_BUFFSIZE", me->id == 0 ? "3" : "4", 1));
    FAILS_WITH(HCCL_E_PARA, join(me, NULL), "HCCL_BUFFSIZE");
    HcclCommConfig config = unset_config();
    config.hcclBufferSize = 5;
    OK(join(me, &config));
    check_all_reduce(me);
}

TEST(a_field_beats_its_variable) { on_processes(2, override_differing_variables); }

TEST(the_device_count_follows_its_variables) {
    uint32_t count = 0;
    OK(setenv("HCCL_DEVICE_COUNT", "6", 1));
    OK(setenv("ASCEND_RT_VISIBLE_DEVICES", "1,4,5,6", 1));
    OK(aclrtGetDeviceCount(&count));
    EQUAL(count, 3);
    OK(aclrtSetDevice(2));
    FAILS_WITH(ACL_ERROR_RT_INVALID_DEVICEID, aclrtSetDevice(3), "3");
}

TEST(a_bad_device_count_is_named) {
    uint32_t count;
    OK(setenv("HCCL_DEVICE_COUNT", "0", 1));
    FAILS(aclrtGetDeviceCount(&count), "HCCL_DEVICE_COUNT");
}

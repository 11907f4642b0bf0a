/* The runtime's element types, copies of rows, and calls that only answer a question. */

#include <hccl/hccl_rank_graph.h>
#include <math.h>

#include "../harness/harness.h"

#define KIND ACL_MEMCPY_HOST_TO_DEVICE
#define MODE HCCL_CONFIG_TYPE_OP_EXPANSION_MODE

TEST(element_types_have_sizes_and_halves_round_to_even) {
    const struct {
        aclDataType type;
        size_t size;
    } sizes[] = {{ACL_DT_UNDEFINED, 0}, {ACL_STRING, 0},     {(aclDataType)5, 0},  {ACL_INT4, 1},
                 {ACL_BOOL, 1},         {ACL_INT8, 1},       {ACL_UINT8, 1},       {ACL_HIFLOAT8, 1},
                 {ACL_FLOAT4_E1M2, 1},  {ACL_FLOAT16, 2},    {ACL_BF16, 2},        {ACL_INT16, 2},
                 {ACL_UINT16, 2},       {ACL_FLOAT, 4},      {ACL_INT32, 4},       {ACL_UINT32, 4},
                 {ACL_COMPLEX32, 4},    {ACL_INT64, 8},      {ACL_UINT64, 8},      {ACL_DOUBLE, 8},
                 {ACL_COMPLEX64, 8},    {ACL_COMPLEX128, 16}};
    for (size_t i = 0; i < LENGTH(sizes); i++) EQUAL(aclDataTypeSize(sizes[i].type), sizes[i].size);
    CHECK(aclFloat16ToFloat(0xC100) == -2.5f && aclFloat16ToFloat(1) == 0x1p-24f);
    EQUAL(aclFloatToFloat16(2049), 0x6800);
    EQUAL(aclFloatToFloat16(2051), 0x6802);
    EQUAL(aclFloatToFloat16(1e6f), 0x7C00);
    CHECK(isnan(aclFloat16ToFloat(aclFloatToFloat16(NAN))));
}

TEST(any_two_devices_reach_each_other) {
    int32_t can = 0, device, version[3] = {-1, -1, -1};
    OK(aclrtGetVersion(version, version + 1, version + 2));
    CHECK(version[0] == 1 && version[1] == 0 && version[2] == 0);
    OK(rtSetDevice(2));
    OK(aclrtGetDevice(&device));
    OK(aclrtDeviceCanAccessPeer(&can, 0, 1));
    CHECK(device == 2 && can == 1);
    for (int i = 0; i < 2; i++) OK(aclrtDeviceEnablePeerAccess(0, 0));
    OK(aclrtDeviceDisablePeerAccess(0));
    FAILS_WITH(ACL_ERROR_INVALID_PARAM, aclrtDeviceCanAccessPeer(&can, 1, 1), "itself");
    FAILS_WITH(ACL_ERROR_RT_INVALID_DEVICEID, aclrtDeviceCanAccessPeer(&can, 99, 1), "99");
    FAILS(aclrtDeviceCanAccessPeer(NULL, 0, 1), "canAccessPeer");
    FAILS(aclrtDeviceEnablePeerAccess(2, 0), "itself");
    FAILS(aclrtDeviceEnablePeerAccess(0, 1), "flags");
    FAILS(aclrtDeviceDisablePeerAccess(-1), "peerDeviceId");
}

/* In elements. The copy is long enough to be cut within a row. */
enum { WIDTH = 333, HEIGHT = 2000, FROM_PITCH = 340, INTO_PITCH = 337 };

static void check_rows(const int32_t *into) {
    for (size_t row = 0; row < HEIGHT; row++) {
        CHECK(has_numbers(into + row * INTO_PITCH, WIDTH, 0, row * FROM_PITCH));
        CHECK(is_blank(into + row * INTO_PITCH + WIDTH, INTO_PITCH - WIDTH));
    }
}

TEST(rows_are_copied_at_once_in_a_stream_and_in_a_graph) {
    int32_t *from = numbers(0, HEIGHT * FROM_PITCH), *into[3];
    const size_t dpitch = 4 * INTO_PITCH, spitch = 4 * FROM_PITCH, width = 4 * WIDTH;
    for (size_t i = 0; i < LENGTH(into); i++) into[i] = blank(HEIGHT * INTO_PITCH);
    aclrtStream stream;
    aclmdlRI graph;
    OK(aclrtCreateStreamWithConfig(&stream, 0, ACL_STREAM_FAST_LAUNCH | ACL_STREAM_FAST_SYNC));
    OK(aclrtMemcpy2d(into[0], dpitch, from, spitch, width, HEIGHT, KIND));
    OK(aclmdlRICaptureBegin(stream, ACL_MODEL_RI_CAPTURE_MODE_GLOBAL));
    OK(aclrtMemcpy2dAsync(into[1], dpitch, from, spitch, width, HEIGHT, KIND, stream));
    OK(aclmdlRICaptureEnd(stream, &graph));
    aclrtEvent gate = hold(stream);
    OK(aclrtMemcpy2dAsync(into[2], dpitch, from, spitch, width, HEIGHT, KIND, stream));
    OK(aclmdlRIExecuteAsync(graph, stream));
    CHECK(is_blank(into[1], WIDTH) && is_blank(into[2], WIDTH));
    release(gate);
    OK(aclrtSynchronizeStream(stream));
    for (size_t i = 0; i < LENGTH(into); i++) check_rows(into[i]);

    OK(aclrtMemcpy2d(NULL, 0, NULL, 0, 0, 5, KIND));
    OK(aclrtMemcpy2dAsync(NULL, 4, NULL, 4, 4, 0, KIND, stream));
    FAILS(aclrtMemcpy2d(into[0], 3, from, 4, 4, 1, KIND), "dpitch");
    FAILS(aclrtMemcpy2d(into[0], dpitch, from, spitch, width, HEIGHT + 1, KIND), "dst needs");
    FAILS(aclrtMemcpy2d(into[0], 4, from, SIZE_MAX, 4, 3, KIND), "address space");
    FAILS(aclrtMemcpy2dAsync(into[0], 4, NULL, 4, 4, 1, KIND, stream), "src");
    FAILS(aclrtMemcpy2dAsync(into[0], 0, from, 0, 0, 5242881, KIND, stream), "5242880");
}

static HcclOpExpansionMode mode_of(HcclComm comm) {
    HcclConfigTypeOpExpansionMode mode = HCCL_OP_EXPANSION_MODE_INVALID;
    OK(HcclConfigGetInfo(comm, MODE, sizeof mode, &mode));
    return mode;
}

TEST(a_communicator_tells_its_expansion_mode) {
    HcclComm plain = alone().comm, child, grandchild;
    HcclCommConfig config = unset_config();
    uint64_t room;
    config.hcclOpExpansionMode = 2;
    OK(HcclCreateSubCommConfig(&plain, 1, &(uint32_t){0}, 1, 0, &config, &child));
    OK(HcclCreateSubCommConfig(&child, 1, &(uint32_t){0}, 1, 0, NULL, &grandchild));
    OK(setenv("HCCL_OP_EXPANSION_MODE", "AIV", 1));
    EQUAL(mode_of(plain), HCCL_OP_EXPANSION_MODE_HOST);
    EQUAL(mode_of(grandchild), HCCL_OP_EXPANSION_MODE_AI_CPU);
    EQUAL(mode_of(alone().comm), HCCL_OP_EXPANSION_MODE_AIV);
    FAILS_WITH(HCCL_E_PARA, HcclConfigGetInfo(plain, MODE, sizeof room, &room), "infoLen");
    FAILS_WITH(HCCL_E_PARA, HcclConfigGetInfo(plain, HCCL_CONFIG_TYPE_INVALID, 4, &room), "cfgType");
    FAILS_WITH(HCCL_E_PTR, HcclConfigGetInfo(plain, MODE, 4, NULL), "info");
}

static void list_an_instance(Rank *me) {
    uint32_t *ids, *ranks, count, expected = getenv("SERVER_0") ? 1 : me->size;
    OK(HcclRankGraphGetTopoInstsByLayer(me->comm, 0, &ids, &count));
    for (int i = 0; i < 2; i++) {
        OK(HcclRankGraphGetRanksByTopoInst(me->comm, 0, i ? ids[0] : 0, &ranks, &count));
        CHECK(count == expected && ranks[me->id % count] == me->id);
    }
    FAILS(HcclRankGraphGetRanksByTopoInst(me->comm, 0, 7, &ranks, &count), "topoInstId");
    FAILS(HcclRankGraphGetRanksByTopoInst(me->comm, 7, 0, &ranks, &count), "netLayer");
}

TEST_ON_SERVERS_TOO(an_instance_lists_its_ranks) { on_joined_processes(2, list_an_instance); }

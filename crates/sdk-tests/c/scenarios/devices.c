/* Start-up, devices, contexts and the last error. */

#include "../harness/harness.h"

static int32_t current_device(void) {
    int32_t device = -1;
    OK(aclrtGetDevice(&device));
    return device;
}

TEST(some_calls_come_before_init) {
    uint32_t count = 0;
    CHECK(strncmp(aclrtGetSocName(), "Ascend", 6) != 0);
    OK(aclrtGetDeviceCount(&count));
    EQUAL(count, 16);
    OK(aclFinalize());
}

TEST(init_is_once_until_finalize) {
    OK(aclInit(NULL));
    FAILS_WITH(ACL_ERROR_REPEAT_INITIALIZE, aclInit(NULL), "aclInit");
    OK(aclFinalize());
    OK(aclInit(NULL));
}

TEST(a_program_that_asks_for_a_gpu_is_refused) {
    OK(setenv("HCCL_DEVICE", "cuda", 1));
    FAILS(aclInit(NULL), "HCCL_DEVICE");
    FAILS(aclrtSetDevice(0), "HCCL_DEVICE");
    OK(setenv("HCCL_DEVICE", "cpu", 1));
    OK(aclInit(NULL));
    OK(aclrtSetDevice(0));
}

static void keep_one_s_device(Rank *me) {
    meet();
    EQUAL(current_device(), me->id);
    FAILS_WITH(ACL_ERROR_RT_INVALID_DEVICEID, aclrtSetDevice(16), "16");
    FAILS_WITH(ACL_ERROR_RT_INVALID_DEVICEID, aclrtSetDevice(-1), "-1");
    FAILS_WITH(ACL_ERROR_RT_INVALID_DEVICEID, aclrtResetDevice(16), "16");
    EQUAL(current_device(), me->id);
    OK(aclrtSetDeviceSatMode(ACL_RT_OVERFLOW_MODE_INFNAN));
    OK(aclrtResetDevice(me->id));
}

TEST(each_thread_has_its_own_device) { on_threads(3, keep_one_s_device); }

static aclrtContext handed_over;

static void adopt_the_context(Rank *me) {
    CHECK(current_device() == (int32_t)me->id && is_idle(NULL));
    OK(aclrtSetCurrentContext(handed_over));
    CHECK(current_device() == 7 && !is_idle(NULL));
}

TEST(a_context_carries_its_device_and_default_stream_to_another_thread) {
    OK(aclrtSetDevice(7));
    OK(aclrtGetCurrentContext(&handed_over));
    aclrtEvent gate = hold(NULL);
    on_threads(1, adopt_the_context);
    release(gate);
    OK(aclrtSynchronizeStream(NULL));
}

TEST(a_new_context_is_current_and_has_its_own_default_stream) {
    aclrtContext usual, made, current;
    OK(aclrtSetDevice(2));
    OK(aclrtGetCurrentContext(&usual));
    aclrtEvent gate = hold(NULL);
    OK(aclrtCreateContext(&made, 2));
    OK(aclrtGetCurrentContext(&current));
    CHECK(current == made && made != usual && is_idle(NULL));
    release(gate);
    OK(aclrtSetCurrentContext(usual));
    OK(aclrtDestroyContext(made));
    FAILS(aclrtSetCurrentContext(made), "context");
    FAILS(aclrtDestroyContext(usual), "context");
    FAILS_WITH(ACL_ERROR_RT_INVALID_DEVICEID, aclrtCreateContext(&made, 16), "16");
}

static void fail_on_rank_1(Rank *me) {
    if (me->id == 1) FAILS(aclrtSetDevice(99), "99");
    meet();
    OK(aclrtSetDevice(me->id));
    const char *message = aclGetRecentErrMsg();
    CHECK(me->id == 1 ? strstr(message, "99") != NULL : message == NULL);
}

TEST(the_last_error_is_the_thread_s_own) { on_threads(2, fail_on_rank_1); }

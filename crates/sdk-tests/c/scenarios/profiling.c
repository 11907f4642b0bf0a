/* The profiling calls, and the jobs whose traces the Rust tests read. */

#include "../harness/harness.h"

static aclprofConfig *profile_of(uint32_t device) {
    aclprofConfig *config = aclprofCreateConfig(&device, 1, ACL_AICORE_ARITHMETIC_UTILIZATION, NULL,
                                                ACL_PROF_HCCL_TRACE);
    CHECK(config != NULL);
    return config;
}

TEST(profiling_calls_out_of_order_are_refused) {
    aclprofConfig *config = profile_of(0);
    FAILS(aclprofStart(config), "aclprofInit");
    OK(aclprofInit("profile", 7));
    FAILS(aclprofStop(config), "");
    OK(aclprofStart(config));
    OK(aclprofStop(config));
    OK(aclprofDestroyConfig(config));
    FAILS(aclprofStart(config), "");
    OK(aclprofFinalize());
    FAILS(aclprofCreateConfig(NULL, 1, ACL_AICORE_PIPE_UTILIZATION, NULL, 0) == NULL, "null");
}

TEST(a_trace_folder_that_cannot_be_made_is_named) {
    HcclRootInfo root;
    HcclComm comm;
    OK(fclose(fopen("file", "w")));
    OK(HcclGetRootInfo(&root));
    OK(setenv("HCCL_TRACE", "file/folder", 1));
    FAILS(HcclCommInitRootInfo(1, &root, 0, &comm), "file/folder");
}

static void profile_one_call_of_three(Rank *me) {
    /* Only the first seven bytes are the path. */
    OK(aclprofInit("profile and more", 7));
    aclprofConfig *config = profile_of(me->id);
    check_all_reduce(me);
    OK(aclprofStart(config));
    aclprofStepInfo *step = aclprofCreateStepInfo();
    OK(aclprofGetStepTimestamp(step, ACL_STEP_START, me->stream));
    OK(HcclBroadcast(blank(9), 9, INT32, 0, me->comm, me->stream));
    OK(aclprofGetStepTimestamp(step, ACL_STEP_END, me->stream));
    OK(aclrtSynchronizeStream(me->stream));
    aclprofDestroyStepInfo(step);
    OK(aclprofStop(config));
    check_all_reduce(me);
    OK(aclprofDestroyConfig(config));
    OK(aclprofFinalize());
}

SCENARIO(profile_the_broadcast) { on_joined_processes(2, profile_one_call_of_three); }

static void arrive_in_turn(Rank *me) {
    int32_t *in = numbers(me->id, 4), *out = blank(12);
    if (me->id != 2) OK(HcclAllReduce(in, in, 4, INT32, SUM, me->comm, me->stream));
    meet();
    /* The early ranks take in each other's shares, and then miss only rank 2's. */
    for (int look = 0; look < 50 && me->id != 2; look++, usleep(1000)) CHECK(!is_idle(me->stream));
    meet();
    if (me->id == 2) OK(HcclAllReduce(in, in, 4, INT32, SUM, me->comm, me->stream));
    OK(HcclAllGather(in, out, 4, INT32, me->comm, me->stream));
    OK(aclrtSynchronizeStream(me->stream));
}

SCENARIO(rank_2_is_late) { on_joined_processes(3, arrive_in_turn); }

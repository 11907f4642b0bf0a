/* The jobs whose output the Rust tests read. */

#include "../harness/harness.h"

static void reduce_three_times(Rank *me) {
    for (int call = 0; call < 3; call++) check_all_reduce(me);
}

SCENARIO(three_calls) { on_joined_processes(2, reduce_three_times); }

SCENARIO(one_bad_call) {
    EQUAL(HcclGetRootInfo(NULL), HCCL_E_PTR);
    CHECK(aclGetRecentErrMsg() != NULL);
}

static void mismatch_after_a_barrier(Rank *me) {
    OK(HcclBarrier(me->comm, me->stream));
    OK(aclrtSynchronizeStream(me->stream));
    meet();
    HcclResult queued = HcclAllGather(blank(2), blank(4), 1 + me->id, INT32, me->comm, me->stream);
    CHECK(or_synchronize(queued, me->stream) != 0);
    meet();
}

SCENARIO(a_barrier_and_then_a_mismatch) { on_joined_processes(2, mismatch_after_a_barrier); }

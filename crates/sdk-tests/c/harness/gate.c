#include "harness.h"

aclrtEvent hold(aclrtStream stream) {
    aclrtEvent gate;
    OK(aclrtCreateEventWithFlag(&gate, ACL_EVENT_SYNC));
    OK(aclrtStreamWaitEvent(stream, gate));
    return gate;
}

void release(aclrtEvent gate) {
    aclrtStream other;
    OK(aclrtCreateStream(&other));
    OK(aclrtRecordEvent(gate, other));
    OK(aclrtDestroyStream(other));
}

bool is_idle(aclrtStream stream) {
    aclrtStreamStatus status = ACL_STREAM_STATUS_RESERVED;
    OK(aclrtStreamQuery(stream, &status));
    return status == ACL_STREAM_STATUS_COMPLETE;
}

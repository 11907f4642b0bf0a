/* The smallest operator. The sender puts a piece in its HCCL buffer, and the receiver reads it. */

#include "operators.h"

/* Asking again gives the same thread and channel, so nothing needs to be cached. */
static HcclResult connect_to(uint32_t peer, HcclComm comm, aclrtStream stream, ThreadHandle *thread,
                             ChannelHandle *channel) {
    HcclChannelDesc wanted;
    TRY(HcclChannelDescInit(&wanted, 1));
    wanted.remoteRank = peer;
    wanted.notifyNum = CHANNEL_NOTIFIES;
    TRY(HcclChannelAcquire(comm, ENGINE, &wanted, 1, channel));
    return HcclThreadAcquireWithStream(comm, ENGINE, stream, 0, thread);
}

HcclResult custom_send(const void *data, uint64_t bytes, uint32_t peer, HcclComm comm,
                       aclrtStream stream) {
    ThreadHandle thread;
    ChannelHandle channel;
    void *own;
    uint64_t room;
    TRY(connect_to(peer, comm, stream, &thread, &channel));
    TRY(HcclGetHcclBuffer(comm, &own, &room));
    for (uint64_t at = 0; at < bytes; at += room) {
        uint64_t len = smaller(room, bytes - at);
        TRY(HcommLocalCopyOnThread(thread, own, (const char *)data + at, len));
        TRY(HcommChannelNotifyRecordOnThread(thread, channel, READY));
        TRY(HcommChannelNotifyWaitOnThread(thread, channel, DONE, TIMEOUT_MS));
    }
    return HCCL_SUCCESS;
}

HcclResult custom_recv(void *data, uint64_t bytes, uint32_t peer, HcclComm comm,
                       aclrtStream stream) {
    ThreadHandle thread;
    ChannelHandle channel;
    void *theirs;
    uint64_t room;
    TRY(connect_to(peer, comm, stream, &thread, &channel));
    TRY(HcclChannelGetHcclBuffer(comm, channel, &theirs, &room));
    for (uint64_t at = 0; at < bytes; at += room) {
        uint64_t len = smaller(room, bytes - at);
        TRY(HcommChannelNotifyWaitOnThread(thread, channel, READY, TIMEOUT_MS));
        TRY(HcommReadOnThread(thread, channel, (char *)data + at, theirs, len));
        TRY(HcommChannelNotifyRecordOnThread(thread, channel, DONE));
    }
    return HCCL_SUCCESS;
}

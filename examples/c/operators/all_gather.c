/* A mesh AllGather. Each rank puts a piece of its block in its HCCL buffer, and reads every peer's
 * on a thread for that peer. */

#include "operators.h"

#define TAG "mesh AllGather"

enum { SLOTS = 2 };

/* The threads' notifies: the main one starts a helper, and is told that it has finished. */
enum { START = 0, FINISHED = 0, THREAD_NOTIFIES = 1 };

typedef struct {
    uint32_t rank;
    ThreadHandle thread;
    ChannelHandle channel;
    char *buffer;
} Peer;

/* What the first call leaves in an engine context. */
typedef struct {
    bool is_complete;
    uint32_t rank, peer_count;
    char *buffer;
    uint64_t piece;
    Peer peers[];
} Mesh;

/* All at once: one by one, each rank would wait for a peer that is waiting for another. */
static HcclResult connect_all(HcclComm comm, Mesh *mesh) {
    HcclChannelDesc wanted[mesh->peer_count];
    ChannelHandle channels[mesh->peer_count];
    TRY(HcclChannelDescInit(wanted, mesh->peer_count));
    for (uint32_t i = 0; i < mesh->peer_count; i++) {
        wanted[i].remoteRank = (mesh->rank + 1 + i) % (mesh->peer_count + 1);
        wanted[i].notifyNum = CHANNEL_NOTIFIES;
    }
    TRY(HcclChannelAcquire(comm, ENGINE, wanted, mesh->peer_count, channels));
    for (uint32_t i = 0; i < mesh->peer_count; i++) {
        Peer *peer = &mesh->peers[i];
        void *buffer;
        uint64_t room;
        TRY(HcclChannelGetHcclBuffer(comm, channels[i], &buffer, &room));
        *peer = (Peer){.rank = wanted[i].remoteRank, .channel = channels[i], .buffer = buffer};
        /* The main thread serves the first peer itself. */
        if (i > 0) TRY(HcclThreadAcquire(comm, ENGINE, 1, THREAD_NOTIFIES, &peer->thread));
    }
    return HCCL_SUCCESS;
}

static HcclResult find_mesh(HcclComm comm, Mesh **found) {
    uint32_t size, *layers, layer_count;
    uint64_t room;
    void *context, *buffer;
    TRY(HcclGetRankSize(comm, &size));
    if (HcclEngineCtxGet(comm, TAG, ENGINE, &context, &room) != HCCL_SUCCESS) {
        TRY(HcclEngineCtxCreate(comm, TAG, ENGINE, sizeof(Mesh) + size * sizeof(Peer), &context));
    }
    Mesh *mesh = *found = context;
    if (mesh->is_complete) return HCCL_SUCCESS;

    mesh->peer_count = size - 1;
    TRY(HcclGetRankId(comm, &mesh->rank));
    TRY(HcclGetHcclBuffer(comm, &buffer, &room));
    mesh->buffer = buffer;
    /* On one server a piece should stay in the cache. Between servers it costs round trips. */
    TRY(HcclRankGraphGetLayers(comm, &layers, &layer_count));
    mesh->piece = smaller(room / SLOTS, layer_count == 1 ? 512 << 10 : 2 << 20);
    if (size > 1) TRY(connect_all(comm, mesh));
    mesh->is_complete = true;
    return HCCL_SUCCESS;
}

/* One piece of every block. Pieces take turns with the slots of the HCCL buffer, so that a rank
 * need not wait for its readers before it goes on. `bytes` is the size of a block. */
static HcclResult gather_piece(const Mesh *mesh, ThreadHandle main_thread, const char *input,
                               char *output, uint64_t bytes, uint64_t at) {
    uint64_t len = smaller(mesh->piece, bytes - at), slot = at % (SLOTS * mesh->piece);
    /* Side by side in a batch, these two take one pass over the input. */
    TRY(HcommLocalCopyOnThread(main_thread, mesh->buffer + slot, input + at, len));
    TRY(HcommLocalCopyOnThread(main_thread, output + mesh->rank * bytes + at, input + at, len));
    for (uint32_t i = 0; i < mesh->peer_count; i++) {
        const Peer *peer = &mesh->peers[i];
        TRY(HcommChannelNotifyRecordOnThread(main_thread, peer->channel, READY));
        if (i == 0) continue;
        TRY(HcommThreadNotifyRecordOnThread(main_thread, peer->thread, START));
        TRY(HcommThreadNotifyWaitOnThread(peer->thread, START, TIMEOUT_MS));
    }
    for (uint32_t i = 0; i < mesh->peer_count; i++) {
        const Peer *peer = &mesh->peers[i];
        ThreadHandle thread = i == 0 ? main_thread : peer->thread;
        char *place = output + peer->rank * bytes + at;
        /* This also tells that the peer has read our previous piece, whose slot is then free. */
        TRY(HcommChannelNotifyWaitOnThread(thread, peer->channel, READY, TIMEOUT_MS));
        TRY(HcommReadOnThread(thread, peer->channel, place, peer->buffer + slot, len));
        if (at + len == bytes) {
            TRY(HcommChannelNotifyRecordOnThread(thread, peer->channel, DONE));
            TRY(HcommChannelNotifyWaitOnThread(thread, peer->channel, DONE, TIMEOUT_MS));
        }
        if (i == 0) continue;
        TRY(HcommThreadNotifyRecordOnThread(thread, main_thread, FINISHED));
        TRY(HcommThreadNotifyWaitOnThread(main_thread, FINISHED, TIMEOUT_MS));
    }
    return HCCL_SUCCESS;
}

HcclResult custom_all_gather(const void *input, void *output, uint64_t bytes, HcclComm comm,
                             aclrtStream stream) {
    Mesh *mesh;
    ThreadHandle main_thread;
    TRY(find_mesh(comm, &mesh));
    TRY(HcclThreadAcquireWithStream(comm, ENGINE, stream, THREAD_NOTIFIES, &main_thread));

    HcclResult result = HCCL_SUCCESS;
    TRY(HcommBatchModeStart(TAG));
    for (uint64_t at = 0; at < bytes && result == HCCL_SUCCESS; at += mesh->piece) {
        result = gather_piece(mesh, main_thread, input, output, bytes, at);
    }
    TRY(HcommBatchModeEnd(TAG));
    return result;
}

/* Making, asking and destroying communicators; groups; registered memory. */
#ifndef HCCL_RS_HCCL_COMM_H
#define HCCL_RS_HCCL_COMM_H

#include <string.h>

#include "../acl/acl.h"
#include "hccl_types.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Settings ---- */

/* Leaves every field unset. It records this struct's size, so that the library reads no further. */
static inline void HcclCommConfigInit(HcclCommConfig *config)
{
    const uint64_t size = sizeof *config;
    const uint32_t magic = 0xF0F0F0F0u, version = 10, unset = 0xFFFFFFFFu;
    if (!config) {
        return;
    }
    memset(config, 0, sizeof *config);
    memcpy(config->reserved, &size, sizeof size);
    memcpy(config->reserved + 8, &magic, sizeof magic);
    memcpy(config->reserved + 12, &version, sizeof version);
    config->hcclBufferSize = unset;
    config->hcclDeterministic = unset;
    config->hcclRdmaTrafficClass = unset;
    config->hcclRdmaServiceLevel = unset;
    config->hcclExecTimeOut = -1;
    config->hcclQos = unset;
    config->hcclSymWinMaxMemSizePerRank = 16;
}

/* Every HcclCommConfigCapability below the result is understood. */
uint32_t HcclGetCommConfigCapability(void);
/* The determinism level, 0 to 2, of communicators made from now on. It beats the variable, and
 * hcclDeterministic beats it. */
HcclResult HcclSetConfig(HcclConfig config, HcclConfigValue configValue);
HcclResult HcclGetConfig(HcclConfig config, HcclConfigValue *configValue);

/* ---- Communicators. Each belongs to the device of the thread that made it. ---- */

/* One process calls this, and lives until all ranks have joined. It serves one communicator. */
HcclResult HcclGetRootInfo(HcclRootInfo *rootInfo);
/* These four wait for all ranks, for at most HCCL_CONNECT_TIMEOUT. */
HcclResult HcclCommInitRootInfo(uint32_t nRanks, const HcclRootInfo *rootInfo, uint32_t rank,
                                HcclComm *comm);
HcclResult HcclCommInitRootInfoConfig(uint32_t nRanks, const HcclRootInfo *rootInfo, uint32_t rank,
                                      const HcclCommConfig *config, HcclComm *comm);
/* `clusterInfo` is the path of a rank table. */
HcclResult HcclCommInitClusterInfo(const char *clusterInfo, uint32_t rank, HcclComm *comm);
HcclResult HcclCommInitClusterInfoConfig(const char *clusterInfo, uint32_t rank,
                                         HcclCommConfig *config, HcclComm *comm);
/* Makes all `ndev` ranks in this process: rank i is comms[i], on devices[i]. */
HcclResult HcclCommInitAll(uint32_t ndev, int32_t *devices, HcclComm *comms);
/* A communicator of the parent's ranks `rankIds`, among which the caller is at `subCommRankId`.
 * Only they call it, and it does not wait. `subCommId` only goes into a generated name. A null
 * `config`, or an unset field, means the parent's setting. */
HcclResult HcclCreateSubCommConfig(HcclComm *comm, uint32_t rankNum, uint32_t *rankIds,
                                   uint64_t subCommId, uint32_t subCommRankId,
                                   HcclCommConfig *config, HcclComm *subComm);
/* From any thread. Calls that are still queued fail at once, on every rank. */
HcclResult HcclCommDestroy(HcclComm comm);

HcclResult HcclGetRankSize(HcclComm comm, uint32_t *rankSize);
HcclResult HcclGetRankId(HcclComm comm, uint32_t *rank);
/* `commName` has room for COMM_NAME_MAX_LENGTH bytes. */
HcclResult HcclGetCommName(HcclComm comm, char *commName);
/* Where several devices have the name, the thread's own is preferred. */
HcclResult HcclCommGetHandleWithName(const char *commName, HcclComm *comm);
/* Stores the code of what has failed the communicator, on any rank, or HCCL_SUCCESS. */
HcclResult HcclGetCommAsyncError(HcclComm comm, HcclResult *asyncError);
/* Stores the HcclOpExpansionMode that the communicator's config or variable asks for, or else HOST.
 * All run on the host. `infoLen` is the size of that enum. */
HcclResult HcclConfigGetInfo(HcclComm comm, HcclConfigType cfgType, uint32_t infoLen, void *info);
/* Static text, never null. */
const char *HcclGetErrorString(HcclResult code);

/* Drops the communicator's unfinished calls, and refuses more with HCCL_E_SUSPENDING. Other ranks
 * get that code too: at once if a call was dropped, and otherwise when they wait for this one. */
HcclResult HcclCommSuspend(HcclComm comm);
/* Drops what is unfinished, and makes the communicator work again. Every rank calls it, equally
 * often, and none waits. The device's streams forget what aborts and suspensions have dropped. */
HcclResult HcclCommResume(HcclComm comm);
/* `commId` is a communicator's name. One that has failed and is not suspended is INVALID. So is an
 * unknown name, which also gives HCCL_E_NOT_FOUND. */
HcclResult HcclCommGetStatus(const char *commId, HcclCommStatus *status);
/* Moves the TCP traffic of each listed rank to its table's backup_device_ip, or without one to its
 * other addresses, or back. Call it alike on all ranks; it does not wait. A rank with one address
 * stays, with a warning in the log. */
HcclResult HcclCommWorkingDevNicSet(HcclComm comm, uint32_t *ranks, bool *useBackup,
                                    uint32_t nRanks);

/* ---- Groups ----
 * A group belongs to its thread, may nest, and holds one kind of call:
 * - inits from root info or a rank table, and HcclCommDestroy. No init waits before the outermost
 *   end, which fills in the handles, so their places must last until then;
 * - collectives, which keep their order;
 * - HcclSend and HcclRecv, which start together at the end. */
HcclResult HcclGroupStart(void);
HcclResult HcclGroupEnd(void);

/* ---- Registered memory. Peers read all runtime memory in place, registered or not. ---- */

/* Announces part of an aclrtReserveMemAddress range to the process. The last two arguments are 0. */
HcclResult HcclCommSetMemoryRange(HcclComm comm, void *baseVirPtr, size_t size, size_t alignment,
                                  uint64_t flags);
/* Fails while any of the range is active. */
HcclResult HcclCommUnsetMemoryRange(HcclComm comm, void *baseVirPtr);
/* Activates mapped memory within an announced range. `offset` and `flags` are 0. */
HcclResult HcclCommActivateCommMemory(HcclComm comm, void *virPtr, size_t size, size_t offset,
                                      aclrtDrvMemHandle handle, uint64_t flags);
HcclResult HcclCommDeactivateCommMemory(HcclComm comm, void *virPtr);

/* ---- Windows: memory of the runtime that the ranks of one server reach through pointers ---- */

/* The window is the whole mapping, or allocation, that holds the `size` bytes at `addr`. Ranks'
 * windows pair up in the order of these calls, which wait for no peer. */
HcclResult HcclCommSymWinRegister(HcclComm comm, void *addr, uint64_t size,
                                  HcclCommSymWindow *winHandle, uint32_t flag);
/* Returns once no peer's pointer leads to the window. If a peer that has one is stopped for
 * HCCL_CONNECT_TIMEOUT, it gives HCCL_E_TIMEOUT, and can be repeated. */
HcclResult HcclCommSymWinDeregister(HcclCommSymWindow winHandle);
/* Finds the window that holds the `size` bytes at `ptr`, and how far into it they start. */
HcclResult HcclCommSymWinGet(HcclComm comm, void *ptr, size_t size, HcclCommSymWindow *winHandle,
                             size_t *offset);
/* The address of byte `offset` of that rank's window, to read and write. It waits for the peer to
 * register that, for at most HCCL_CONNECT_TIMEOUT. A peer on another server gives
 * HCCL_E_NOT_SUPPORT. Once either rank has deregistered or exited, it leads to memory that nothing
 * else uses. The caller's own rank gives its own memory. */
HcclResult HcclSymWinGetPeerPointer(HcclCommSymWindow winHandle, size_t offset, uint32_t peerRank,
                                    void **ptr);

/* A window that is shared with chosen ranks only. The calls above take its handle too. `flag` has
 * no effect. */
HcclResult HcclCommRegister(HcclComm comm, void *addr, uint64_t size, void **handle, uint32_t flag);
/* Shares it with these ranks, each of which lists the caller in turn. Two ranks' windows pair up in
 * the order of their exchanges with each other, and may differ in size. It does not wait. */
HcclResult HcclCommExchangeMem(HcclComm comm, void *windowHandle, uint32_t *peerRanks,
                               uint32_t peerRankNum);
/* As HcclCommSymWinDeregister. */
HcclResult HcclCommDeregister(HcclComm comm, void *handle);

#ifdef __cplusplus
}
#endif
#endif

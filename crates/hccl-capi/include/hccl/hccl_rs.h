/* Going on after a failure, and ranks that join a running job. HCCL itself has none of these functions. */
#ifndef HCCL_RS_HCCL_RS_H
#define HCCL_RS_HCCL_RS_H

#include "hccl_types.h"

#ifdef __cplusplus
extern "C" {
#endif

/* From any thread. Fails the communicator on every rank, so that its calls end at once, as does a
 * wait in HcclRsCommShrink. The handle stays valid until it is destroyed. */
HcclResult HcclRsCommAbort(HcclComm comm);

/* The ranks that are known to have exited, to be unresponsive or to have missed a shrink, in
 * ascending order. `ranks` has room for as many as the communicator has. */
HcclResult HcclRsCommGetLostRanks(HcclComm comm, uint32_t *ranks, uint32_t *count);

/* A working communicator of all ranks but the `count` in `excluded`, in their order, even if `comm`
 * has failed. It waits until they have all called this with the same list, for at most
 * HCCL_CONNECT_TIMEOUT. Otherwise the ranks to exclude as well count as lost from then on, so ask
 * for the lost ranks and try again. A caller that finds itself among them has been left behind.
 *
 * Only one side of a cut network may go on. Ranks that are known to have exited do not count. Of the
 * rest, more than half must stay, or exactly half with the lowest rank. Otherwise the call fails,
 * and the caller counts as lost. */
HcclResult HcclRsCommShrink(HcclComm comm, uint32_t count, const uint32_t *excluded,
                            HcclComm *newComm);

/* Joins the job that a launcher started, or that RANK_TABLE_FILE and RANK_ID describe, on the thread's
 * device. All its ranks call this. If the job is running already, it waits until the members call
 * HcclRsCommGrow. `config` may be NULL. */
HcclResult HcclRsCommJoin(const HcclCommConfig *config, HcclComm *comm);

/* How many processes wait to be admitted. It does not block. Members hear of one at slightly
 * different times, so they must agree before they act on this. */
HcclResult HcclRsCommGetWaiting(HcclComm comm, uint32_t *count);

/* Admits all who wait. All members call it together, once their queued collectives have finished, and
 * it blocks. They go on with `newComm`, and destroy `comm`. Ranks are in the order of their first
 * numbers. If nobody waits or a newcomer fails, `newComm` is NULL and `comm` stays usable. */
HcclResult HcclRsCommGrow(HcclComm comm, HcclComm *newComm);

/* The ranks that were admitted by the HcclRsCommGrow that made `comm`, in ascending order. `ranks` has
 * room for as many as the communicator has. */
HcclResult HcclRsCommGetNewcomers(HcclComm comm, uint32_t *ranks, uint32_t *count);

/* A root info for any number of calls of HcclRsCommJoinInvited. Members call it as they call
 * HcclRsCommGrow. */
HcclResult HcclRsCommInvite(HcclComm comm, HcclRootInfo *invitation);

#define HCCL_RS_ANY_RANK 0xffffffffU

/* As HcclRsCommJoin, without a launcher. It takes the place of the lost `rank`, or comes last with
 * HCCL_RS_ANY_RANK. */
HcclResult HcclRsCommJoinInvited(const HcclRootInfo *invitation, uint32_t rank,
                                 const HcclCommConfig *config, HcclComm *comm);

#ifdef __cplusplus
}
#endif
#endif

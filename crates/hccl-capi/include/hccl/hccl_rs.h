/* Going on after a failure. HCCL itself has none of these functions. */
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

#ifdef __cplusplus
}
#endif
#endif

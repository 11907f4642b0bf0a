/* Two operators written on HCOMM. Like the built-in ones, they queue their work on a stream. */
#ifndef EXAMPLES_OPERATORS_H
#define EXAMPLES_OPERATORS_H

#include <hccl/hccl.h>
#include <hccl/hccl_rank_graph.h>
#include <hccl/hccl_res.h>
#include <hccl/hcomm_primitives.h>

HcclResult custom_send(const void *data, uint64_t bytes, uint32_t peer, HcclComm comm,
                       aclrtStream stream);
HcclResult custom_recv(void *data, uint64_t bytes, uint32_t peer, HcclComm comm,
                       aclrtStream stream);
/* `bytes` is the size of one rank's block. */
HcclResult custom_all_gather(const void *input, void *output, uint64_t bytes, HcclComm comm,
                             aclrtStream stream);

/* What both use. */

#define TRY(call)                                \
    do {                                         \
        int failure = (int)(call);               \
        if (failure) return (HcclResult)failure; \
    } while (0)

#define ENGINE COMM_ENGINE_CPU_TS

enum { TIMEOUT_MS = 120000 };

/* A channel's notifies: the data is in my buffer; I have read yours. */
enum { READY, DONE, CHANNEL_NOTIFIES };

static inline uint64_t smaller(uint64_t a, uint64_t b) { return a < b ? a : b; }

#endif

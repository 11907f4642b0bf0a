/* For custom operators: threads, channels, buffers and contexts. All of them belong to their
 * communicator, and end with it. */
#ifndef HCCL_RS_HCCL_RES_H
#define HCCL_RS_HCCL_RES_H

#include <netinet/in.h>

#include "../acl/acl.h"
#include "hccl_types.h"
#include "hcomm_primitives.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The two of the host work alike. The others give HCCL_E_NOT_SUPPORT. */
typedef enum CommEngine {
    COMM_ENGINE_RESERVED = -1,
    COMM_ENGINE_CPU = 0,
    COMM_ENGINE_CPU_TS = 1,
    COMM_ENGINE_AICPU = 2,
    COMM_ENGINE_AICPU_TS = 3,
    COMM_ENGINE_AIV = 4,
    COMM_ENGINE_CCU = 5
} CommEngine;

/* A hint: a channel uses shared memory within a server, and RDMA or TCP between servers. */
typedef enum CommProtocol {
    COMM_PROTOCOL_RESERVED = -1,
    COMM_PROTOCOL_HCCS = 0,
    COMM_PROTOCOL_ROCE = 1,
    COMM_PROTOCOL_PCIE = 2,
    COMM_PROTOCOL_SIO = 3,
    COMM_PROTOCOL_UBC_CTP = 4,
    COMM_PROTOCOL_UBC_TP = 5,
    COMM_PROTOCOL_UB_MEM = 6
} CommProtocol;

typedef enum CommAddrType {
    COMM_ADDR_TYPE_RESERVED = -1,
    COMM_ADDR_TYPE_IP_V4 = 0,
    COMM_ADDR_TYPE_IP_V6 = 1,
    COMM_ADDR_TYPE_ID = 2
} CommAddrType;

typedef enum EndpointLocType {
    ENDPOINT_LOC_TYPE_RESERVED = -1,
    ENDPOINT_LOC_TYPE_DEVICE = 0,
    ENDPOINT_LOC_TYPE_HOST = 1
} EndpointLocType;

typedef struct CommAbiHeader {
    uint32_t version, magicWord, size, reserved;
} CommAbiHeader;

typedef struct CommAddr {
    CommAddrType type;
    union {
        uint8_t raws[36];
        struct in_addr addr;
        struct in6_addr addr6;
        uint32_t id;
        uint8_t eid[16];
    };
} CommAddr;

typedef struct EndpointLoc {
    EndpointLocType locType;
    __extension__ union {
        uint8_t raws[60];
        struct {
            uint32_t devPhyId, superDevId, serverIdx, superPodIdx;
        } device;
        struct {
            uint32_t id;
        } host;
    };
} EndpointLoc;

typedef struct EndpointDesc {
    CommProtocol protocol;
    CommAddr commAddr;
    EndpointLoc loc;
    union {
        uint8_t raws[52];
    };
} EndpointDesc;

/* Start with HcclChannelDescInit, and set `remoteRank`. Endpoints and `roceAttr` are ignored. */
typedef struct HcclChannelDesc {
    CommAbiHeader header;
    uint32_t remoteRank;
    CommProtocol channelProtocol;
    EndpointDesc localEndpoint, remoteEndpoint;
    uint32_t notifyNum; /* At most 64. */
    void *memHandles;
    uint32_t memHandleNum; /* 0, since the HCCL buffer is the only registered memory. */
    __extension__ union {
        uint8_t raws[128];
        struct {
            uint32_t queueNum, retryCnt, retryInterval;
            uint8_t tc, sl;
        } roceAttr;
    };
} HcclChannelDesc;

/* ---- Threads. One has at most 64 notifies, and a communicator at most 1,024 threads. ---- */

/* Makes `threadNum` new threads. One on a stream starts and joins them, by notifies. */
HcclResult HcclThreadAcquire(HcclComm comm, CommEngine engine, uint32_t threadNum,
                             uint32_t notifyNumPerThread, ThreadHandle *threads);
/* The thread whose tasks take their turns among all else on `stream`. It is the same each time, and
 * has the most notifies that were ever asked for. */
HcclResult HcclThreadAcquireWithStream(HcclComm comm, CommEngine engine, aclrtStream stream,
                                       uint32_t notifyNum, ThreadHandle *thread);

/* ---- Channels ---- */

HcclResult HcclChannelDescInit(HcclChannelDesc *channelDesc, uint32_t descNum);
/* A channel of the same engine, remote rank and protocol is reused, and has the most notifies that
 * were ever asked for. A new one waits for its other end, for at most HCCL_CONNECT_TIMEOUT. */
HcclResult HcclChannelAcquire(HcclComm comm, CommEngine engine, const HcclChannelDesc *channelDescs,
                              uint32_t channelNum, ChannelHandle *channels);

/* ---- Buffers: HCCL_BUFFSIZE megabytes, zero at first, which no built-in operator uses. ---- */

HcclResult HcclGetHcclBuffer(HcclComm comm, void **buffer, uint64_t *size);
/* The peer's. If that is on another server, only the Hcomm functions can follow the address. */
HcclResult HcclChannelGetHcclBuffer(HcclComm comm, ChannelHandle channel, void **buffer,
                                    uint64_t *size);

/* ---- Contexts: host memory, zero at first, kept by engine and a tag of at most 255 bytes. ---- */

HcclResult HcclEngineCtxCreate(HcclComm comm, const char *ctxTag, CommEngine engine, uint64_t size,
                               void **ctx);
/* Gives HCCL_E_NOT_FOUND if there is none, and prints nothing then. */
HcclResult HcclEngineCtxGet(HcclComm comm, const char *ctxTag, CommEngine engine, void **ctx,
                            uint64_t *size);
HcclResult HcclEngineCtxCopy(HcclComm comm, CommEngine engine, const char *ctxTag,
                             const void *srcCtx, uint64_t size, uint64_t dstCtxOffset);

#ifdef __cplusplus
}
#endif
#endif

/* For custom operators: where a communicator's ranks are.
 *
 * Layer 0 divides them into servers. With several servers, layer 1 divides them into super pods.
 * With several of those, layer 2 holds them all. Lists live as long as the communicator. */
#ifndef HCCL_RS_HCCL_RANK_GRAPH_H
#define HCCL_RS_HCCL_RANK_GRAPH_H

#include "hccl_res.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum CommTopo {
    COMM_TOPO_RESERVED = -1,
    COMM_TOPO_CLOS = 0,   /* Every layer but the first. */
    COMM_TOPO_1DMESH = 1, /* Layer 0. */
    COMM_TOPO_910_93 = 2,
    COMM_TOPO_310P = 3,
    COMM_TOPO_A2AXSERVER = 4,
    COMM_TOPO_CUSTOM = 5
} CommTopo;

/* Its protocol is HCCS for shared memory, and ROCE for RDMA or TCP. Each end has its rank as its
 * address `id` and as `superDevId`, and its place among its server's ranks as `devPhyId`. */
typedef struct CommLink {
    CommAbiHeader header;
    EndpointDesc srcEndpointDesc, dstEndpointDesc;
    __extension__ union {
        uint8_t raws[128];
        struct {
            CommProtocol linkProtocol;
            uint8_t hop;
        };
    } linkAttr;
} CommLink;

HcclResult HcclRankGraphGetLayers(HcclComm comm, uint32_t **netLayers, uint32_t *netLayerNum);
/* These three are about the caller's own instance of the layer: its ranks, their number, and its
 * index among the layer's instances, as a list of one. */
HcclResult HcclRankGraphGetRanksByLayer(HcclComm comm, uint32_t netLayer, uint32_t **ranks,
                                        uint32_t *rankNum);
HcclResult HcclRankGraphGetRankSizeByLayer(HcclComm comm, uint32_t netLayer, uint32_t *rankNum);
HcclResult HcclRankGraphGetTopoInstsByLayer(HcclComm comm, uint32_t netLayer, uint32_t **topoInsts,
                                            uint32_t *topoInstNum);
/* `topoInstId` is that index, or 0. Either gives the ranks of the caller's own instance. */
HcclResult HcclRankGraphGetRanksByTopoInst(HcclComm comm, uint32_t netLayer, uint32_t topoInstId,
                                           uint32_t **ranks, uint32_t *rankNum);
HcclResult HcclRankGraphGetTopoTypeByLayer(HcclComm comm, uint32_t netLayer, CommTopo *topoType);
/* The size of every instance, in the order of their first ranks. */
HcclResult HcclRankGraphGetInstSizeListByLayer(HcclComm comm, uint32_t netLayer,
                                               uint32_t **instSizeList, uint32_t *listSize);
/* Two ranks have one link in the lowest layer that holds both, and none in any other. */
HcclResult HcclRankGraphGetLinks(HcclComm comm, uint32_t netLayer, uint32_t srcRank,
                                 uint32_t dstRank, CommLink **links, uint32_t *linkNum);

#ifdef __cplusplus
}
#endif
#endif

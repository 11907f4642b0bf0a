/* Binaries and ctypes clients carry these sizes and offsets, so none may ever change. */

#include <acl/acl.h>
#include <acl/acl_prof.h>
#include <assert.h>
#include <hccl/hccl.h>
#include <hccl/hccl_rank_graph.h>
#include <stdalign.h>
#include <stddef.h>

#define TYPE(type, size, alignment) \
    static_assert(sizeof(type) == (size) && alignof(type) == (alignment), #type)
#define FIELD(type, field, offset, size) \
    static_assert(offsetof(type, field) == (offset) && sizeof(((type *)0)->field) == (size), #field)

TYPE(aclError, 4, 4);
TYPE(aclFloat16, 2, 2);
TYPE(HcclComm, 8, 8);
TYPE(HcclCommSymWindow, 8, 8);
TYPE(aclrtStream, 8, 8);
TYPE(aclrtEvent, 8, 8);
TYPE(aclrtContext, 8, 8);
TYPE(aclrtDrvMemHandle, 8, 8);
TYPE(aclmdlRI, 8, 8);

TYPE(HcclConfigValue, 4, 4);
FIELD(HcclConfigValue, value, 0, 4);

TYPE(HcclRootInfo, 4108, 1);
TYPE(struct HcclRootInfoDef, 4108, 1);
FIELD(HcclRootInfo, internal, 0, 4108);

TYPE(HcclSendRecvItem, 32, 8);
TYPE(struct HcclSendRecvItemDef, 32, 8);
FIELD(HcclSendRecvItem, sendRecvType, 0, 4);
FIELD(HcclSendRecvItem, buf, 8, 8);
FIELD(HcclSendRecvItem, count, 16, 8);
FIELD(HcclSendRecvItem, dataType, 24, 4);
FIELD(HcclSendRecvItem, remoteRank, 28, 4);

TYPE(HcclCommConfig, 2240, 8);
TYPE(struct HcclCommConfigDef, 2240, 8);
FIELD(HcclCommConfig, reserved, 0, 24);
FIELD(HcclCommConfig, hcclBufferSize, 24, 4);
FIELD(HcclCommConfig, hcclDeterministic, 28, 4);
FIELD(HcclCommConfig, hcclCommName, 32, 128);
FIELD(HcclCommConfig, hcclUdi, 160, 128);
FIELD(HcclCommConfig, hcclOpExpansionMode, 288, 4);
FIELD(HcclCommConfig, hcclRdmaTrafficClass, 292, 4);
FIELD(HcclCommConfig, hcclRdmaServiceLevel, 296, 4);
FIELD(HcclCommConfig, hcclWorldRankID, 300, 4);
FIELD(HcclCommConfig, hcclJobID, 304, 8);
FIELD(HcclCommConfig, aclGraphZeroCopyEnable, 312, 1);
FIELD(HcclCommConfig, hcclExecTimeOut, 316, 4);
FIELD(HcclCommConfig, hcclAlgo, 320, 1600);
FIELD(HcclCommConfig, hcclRetryEnable, 1920, 50);
FIELD(HcclCommConfig, hcclRetryParams, 1970, 128);
FIELD(HcclCommConfig, hcclBufferName, 2098, 128);
FIELD(HcclCommConfig, hcclQos, 2228, 4);
FIELD(HcclCommConfig, hcclSymWinMaxMemSizePerRank, 2232, 8);

TYPE(aclrtMemLocation, 8, 4);
FIELD(aclrtMemLocation, id, 0, 4);
FIELD(aclrtMemLocation, type, 4, 4);

TYPE(aclrtPhysicalMemProp, 32, 8);
FIELD(aclrtPhysicalMemProp, handleType, 0, 4);
FIELD(aclrtPhysicalMemProp, allocationType, 4, 4);
FIELD(aclrtPhysicalMemProp, memAttr, 8, 4);
FIELD(aclrtPhysicalMemProp, location, 12, 8);
FIELD(aclrtPhysicalMemProp, reserve, 24, 8);

TYPE(ThreadHandle, 8, 8);
TYPE(ChannelHandle, 8, 8);
TYPE(CommAbiHeader, 16, 4);
FIELD(CommAbiHeader, size, 8, 4);
TYPE(CommAddr, 40, 4);
FIELD(CommAddr, raws, 4, 36);
FIELD(CommAddr, addr6, 4, 16);
TYPE(EndpointLoc, 64, 4);
FIELD(EndpointLoc, raws, 4, 60);
FIELD(EndpointLoc, device.superPodIdx, 16, 4);
FIELD(EndpointLoc, host.id, 4, 4);
TYPE(EndpointDesc, 160, 4);
FIELD(EndpointDesc, commAddr, 4, 40);
FIELD(EndpointDesc, loc, 44, 64);
FIELD(EndpointDesc, raws, 108, 52);
TYPE(CommLink, 464, 4);
FIELD(CommLink, srcEndpointDesc, 16, 160);
FIELD(CommLink, dstEndpointDesc, 176, 160);
FIELD(CommLink, linkAttr.linkProtocol, 336, 4);
FIELD(CommLink, linkAttr.hop, 340, 1);
TYPE(HcclChannelDesc, 496, 8);
FIELD(HcclChannelDesc, remoteRank, 16, 4);
FIELD(HcclChannelDesc, channelProtocol, 20, 4);
FIELD(HcclChannelDesc, localEndpoint, 24, 160);
FIELD(HcclChannelDesc, remoteEndpoint, 184, 160);
FIELD(HcclChannelDesc, notifyNum, 344, 4);
FIELD(HcclChannelDesc, memHandles, 352, 8);
FIELD(HcclChannelDesc, memHandleNum, 360, 4);
FIELD(HcclChannelDesc, raws, 364, 128);
FIELD(HcclChannelDesc, roceAttr.sl, 377, 1);

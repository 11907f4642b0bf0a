/* Devices, contexts, streams, events and memory. A device is a numbered slot on the host.
 * With HCCL_DEVICE=cuda it is a GPU, and docs/gpu-programs.md says what then differs. */
#ifndef HCCL_RS_ACL_RT_H
#define HCCL_RS_ACL_RT_H

#include "acl_base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Start-up and devices ---- */

typedef enum aclrtFloatOverflowMode {
    ACL_RT_OVERFLOW_MODE_SATURATION = 0,
    ACL_RT_OVERFLOW_MODE_INFNAN = 1,
    ACL_RT_OVERFLOW_MODE_UNDEF = 2
} aclrtFloatOverflowMode;

/* Optional, but an error if repeated before aclFinalize. The path is not read. */
aclError aclInit(const char *configPath);
/* Succeeds without aclInit too. */
aclError aclFinalize(void);
/* Always 1.0.0, which stands for no release of CANN. */
aclError aclrtGetVersion(int32_t *majorVersion, int32_t *minorVersion, int32_t *patchVersion);
/* Never null. */
const char *aclrtGetSocName(void);
/* HCCL_DEVICE_COUNT, 16 by default, narrowed by ASCEND_RT_VISIBLE_DEVICES. */
aclError aclrtGetDeviceCount(uint32_t *count);
/* Makes the device's default context current. A thread that has set none is on device 0. */
aclError aclrtSetDevice(int32_t deviceId);
/* The same. */
int32_t rtSetDevice(int32_t deviceId);
/* Undoes one aclrtSetDevice. The last waits for the default stream, and renews it. */
aclError aclrtResetDevice(int32_t deviceId);
aclError aclrtGetDevice(int32_t *deviceId);
/* Arithmetic follows IEEE 754, so only ACL_RT_OVERFLOW_MODE_INFNAN is supported. */
aclError aclrtSetDeviceSatMode(aclrtFloatOverflowMode mode);
/* Waits for every stream of the thread's device, and reports the first failure. */
aclError aclrtSynchronizeDevice(void);
/* Aborts all the device's streams, lets halted ones take work again, and suspends all its
 * communicators until HcclCommResume. It waits for no peer, so `timeout` has no effect. */
aclError aclrtDeviceTaskAbort(int32_t deviceId, uint32_t timeout);
/* Any two devices reach each other's memory, enabled or not. The ids differ, and `flags` is 0. */
aclError aclrtDeviceCanAccessPeer(int32_t *canAccessPeer, int32_t deviceId, int32_t peerDeviceId);
aclError aclrtDeviceEnablePeerAccess(int32_t peerDeviceId, uint32_t flags);
aclError aclrtDeviceDisablePeerAccess(int32_t peerDeviceId);

/* ---- Contexts: a device and a default stream ---- */

/* The new context becomes current. */
aclError aclrtCreateContext(aclrtContext *context, int32_t deviceId);
/* Only for what aclrtCreateContext made. Waits for its default stream. */
aclError aclrtDestroyContext(aclrtContext context);
aclError aclrtGetCurrentContext(aclrtContext *context);
aclError aclrtSetCurrentContext(aclrtContext context);

/* ---- Streams: queues that run in order ---- */

#define ACL_STREAM_FAST_LAUNCH 0x1u
#define ACL_STREAM_FAST_SYNC 0x2u

#define ACL_CONTINUE_ON_FAILURE 0u
#define ACL_STOP_ON_FAILURE 1u

typedef enum aclrtStreamStatus {
    ACL_STREAM_STATUS_COMPLETE = 0,
    ACL_STREAM_STATUS_NOT_READY = 1,
    ACL_STREAM_STATUS_RESERVED = 0xFFFF
} aclrtStreamStatus;

aclError aclrtCreateStream(aclrtStream *stream);
/* The priority and the flags are hints, and have no effect. */
aclError aclrtCreateStreamWithConfig(aclrtStream *stream, uint32_t priority, uint32_t flag);
/* Waits for queued work. */
aclError aclrtDestroyStream(aclrtStream stream);
/* Ends queued work instead, which fails the communicators of unfinished calls. */
aclError aclrtDestroyStreamForce(aclrtStream stream);
/* Drops queued work, and suspends the communicators of unfinished calls. If there was any, the next
 * synchronize gives ACL_ERROR_RT_STREAM_ABORT, unless HcclCommResume comes first. Null is an error. */
aclError aclrtStreamAbort(aclrtStream stream);
/* Waits for queued work, and reports the first failure since the last time. */
aclError aclrtSynchronizeStream(aclrtStream stream);
/* In milliseconds, or -1 for no limit. The work goes on after ACL_ERROR_RT_STREAM_SYNC_TIMEOUT. */
aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t timeout);
aclError aclrtStreamQuery(aclrtStream stream, aclrtStreamStatus *status);
/* With ACL_STOP_ON_FAILURE, a failure on this stream halts all streams of its context: they drop
 * their work, and every later use returns the failure. That lasts until aclrtDeviceTaskAbort, or
 * until this stream is destroyed or set to continue. */
aclError aclrtSetStreamFailureMode(aclrtStream stream, uint64_t mode);

/* ---- Host functions in stream order ---- */

typedef void (*aclrtCallback)(void *userData);

typedef enum aclrtCallbackBlockType {
    ACL_CALLBACK_NO_BLOCK = 0,
    ACL_CALLBACK_BLOCK = 1 /* The stream waits for the function to return. */
} aclrtCallbackBlockType;

/* Runs `fn` on the stream's subscriber, or without one on a thread of the library. */
aclError aclrtLaunchCallback(aclrtCallback fn, void *userData, aclrtCallbackBlockType blockType,
                             aclrtStream stream);
/* `threadId` is the pthread_t, or the kernel's id, of a thread that calls aclrtProcessReport. */
aclError aclrtSubscribeReport(uint64_t threadId, aclrtStream stream);
aclError aclrtUnSubscribeReport(uint64_t threadId, aclrtStream stream);
/* Runs this thread's next callback. If none is due within `timeout` milliseconds (-1: no limit),
 * it returns ACL_ERROR_RT_STREAM_SYNC_TIMEOUT and prints nothing. */
aclError aclrtProcessReport(int32_t timeout);

/* ---- Events: points in a stream ---- */

/* Every event can be both waited for and timed, whatever its flags. */
#define ACL_EVENT_SYNC 0x1u
#define ACL_EVENT_CAPTURE_STREAM_PROGRESS 0x2u
#define ACL_EVENT_TIME_LINE 0x8u

typedef enum aclrtEventRecordedStatus {
    ACL_EVENT_RECORDED_STATUS_NOT_READY = 0,
    ACL_EVENT_RECORDED_STATUS_COMPLETE = 1
} aclrtEventRecordedStatus;

typedef enum aclrtEventWaitStatus {
    ACL_EVENT_WAIT_STATUS_COMPLETE = 0,
    ACL_EVENT_WAIT_STATUS_NOT_READY = 1
} aclrtEventWaitStatus;

/* These two make latches: a wait that comes before any record is for the next one. */
aclError aclrtCreateEvent(aclrtEvent *event);
aclError aclrtCreateEventWithFlag(aclrtEvent *event, uint32_t flag);
/* As in CUDA: a wait is for the latest record, and passes if there is none. It has no reset. */
aclError aclrtCreateEventExWithFlag(aclrtEvent *event, uint32_t flag);
aclError aclrtDestroyEvent(aclrtEvent event);
aclError aclrtRecordEvent(aclrtEvent event, aclrtStream stream);
/* Waits made after this call are for a later record. */
aclError aclrtResetEvent(aclrtEvent event, aclrtStream stream);
/* Holds up the stream, not the caller. */
aclError aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent event);
/* Gives ACL_ERROR_RT_STREAM_ABORT if its latest record was dropped. */
aclError aclrtSynchronizeEvent(aclrtEvent event);
aclError aclrtQueryEventStatus(aclrtEvent event, aclrtEventRecordedStatus *status);
/* Complete unless the event's latest record, or the latest wait for it, is still queued. */
aclError aclrtQueryEventWaitStatus(aclrtEvent event, aclrtEventWaitStatus *status);
/* Milliseconds between two events that have both been reached. */
aclError aclrtEventElapsedTime(float *ms, aclrtEvent startEvent, aclrtEvent endEvent);

/* ---- Memory. The host can use all of it, and peers read all of it in place. ---- */

typedef enum aclrtMemcpyKind {
    ACL_MEMCPY_HOST_TO_HOST = 0,
    ACL_MEMCPY_HOST_TO_DEVICE = 1,
    ACL_MEMCPY_DEVICE_TO_HOST = 2,
    ACL_MEMCPY_DEVICE_TO_DEVICE = 3,
    ACL_MEMCPY_DEFAULT = 4
} aclrtMemcpyKind;

typedef enum aclrtMemMallocPolicy {
    ACL_MEM_MALLOC_HUGE_FIRST = 0,
    ACL_MEM_MALLOC_HUGE_ONLY = 1,
    ACL_MEM_MALLOC_NORMAL_ONLY = 2,
    ACL_MEM_MALLOC_HUGE_FIRST_P2P = 3,
    ACL_MEM_MALLOC_HUGE_ONLY_P2P = 4,
    ACL_MEM_MALLOC_NORMAL_ONLY_P2P = 5,
    ACL_MEM_MALLOC_HUGE1G_ONLY = 6,
    ACL_MEM_MALLOC_HUGE1G_ONLY_P2P = 7,
    ACL_MEM_TYPE_LOW_BAND_WIDTH = 0x100,
    ACL_MEM_TYPE_HIGH_BAND_WIDTH = 0x1000,
    ACL_MEM_ACCESS_USER_SPACE_READONLY = 0x100000
} aclrtMemMallocPolicy;

typedef enum aclrtMemAttr {
    ACL_DDR_MEM = 0,
    ACL_HBM_MEM = 1,
    ACL_DDR_MEM_HUGE = 2,
    ACL_DDR_MEM_NORMAL = 3,
    ACL_HBM_MEM_HUGE = 4,
    ACL_HBM_MEM_NORMAL = 5,
    ACL_DDR_MEM_P2P_HUGE = 6,
    ACL_DDR_MEM_P2P_NORMAL = 7,
    ACL_HBM_MEM_P2P_HUGE = 8,
    ACL_HBM_MEM_P2P_NORMAL = 9,
    ACL_HBM_MEM_HUGE1G = 10,
    ACL_HBM_MEM_P2P_HUGE1G = 11,
    ACL_MEM_NORMAL = 12,
    ACL_MEM_HUGE = 13,
    ACL_MEM_HUGE1G = 14,
    ACL_MEM_P2P_NORMAL = 15,
    ACL_MEM_P2P_HUGE = 16,
    ACL_MEM_P2P_HUGE1G = 17
} aclrtMemAttr;

/* `size` is above 0, and the policy is a hint. The memory is zeroed, and aligned to 128 bytes.
 * Any call that would go beyond these `size` bytes is refused. */
aclError aclrtMalloc(void **devPtr, size_t size, aclrtMemMallocPolicy policy);
/* Likewise, with `size` rounded up to a multiple of 32. */
aclError aclrtMallocAlign32(void **devPtr, size_t size, aclrtMemMallocPolicy policy);
aclError aclrtMallocHost(void **hostPtr, size_t size);
/* Freeing never waits. The memory is reused only after all work queued before has finished. */
aclError aclrtFree(void *devPtr);
aclError aclrtFreeHost(void *hostPtr);
/* The host's available and total bytes, or its container's if fewer, whatever `attr`. */
aclError aclrtGetMemInfo(aclrtMemAttr attr, size_t *freeBytes, size_t *totalBytes);

/* Sizes are in bytes; `destMax` and `maxCount` are the room at the target. Any kind will do. The
 * plain calls act at once and wait for no stream. */
aclError aclrtMemcpy(void *dst, size_t destMax, const void *src, size_t count,
                     aclrtMemcpyKind kind);
aclError aclrtMemcpyAsync(void *dst, size_t destMax, const void *src, size_t count,
                          aclrtMemcpyKind kind, aclrtStream stream);
/* `height` rows of `width` bytes. A pitch is the bytes from one row's start to the next, and at
 * least `width`. The queued form takes at most 5,242,880 rows. */
aclError aclrtMemcpy2d(void *dst, size_t dpitch, const void *src, size_t spitch, size_t width,
                       size_t height, aclrtMemcpyKind kind);
aclError aclrtMemcpy2dAsync(void *dst, size_t dpitch, const void *src, size_t spitch, size_t width,
                            size_t height, aclrtMemcpyKind kind, aclrtStream stream);
aclError aclrtMemset(void *devPtr, size_t maxCount, int32_t value, size_t count);
aclError aclrtMemsetAsync(void *devPtr, size_t maxCount, int32_t value, size_t count,
                          aclrtStream stream);

/* ---- Virtual memory: addresses and their backing, made apart ---- */

typedef enum aclrtMemLocationType {
    ACL_MEM_LOCATION_TYPE_HOST = 0,
    ACL_MEM_LOCATION_TYPE_DEVICE = 1,
    ACL_MEM_LOCATION_TYPE_UNREGISTERED = 2,
    ACL_MEM_LOCATION_TYPE_HOST_NUMA = 4
} aclrtMemLocationType;

typedef enum aclrtMemHandleType { ACL_MEM_HANDLE_TYPE_NONE = 0 } aclrtMemHandleType;

typedef enum aclrtMemAllocationType { ACL_MEM_ALLOCATION_TYPE_PINNED = 0 } aclrtMemAllocationType;

typedef enum aclrtMemGranularityOptions {
    ACL_RT_MEM_ALLOC_GRANULARITY_MINIMUM = 0,
    ACL_RT_MEM_ALLOC_GRANULARITY_RECOMMENDED = 1,
    ACL_RT_MEM_ALLOC_GRANULARITY_UNDEF = 0xFFFF
} aclrtMemGranularityOptions;

typedef struct aclrtMemLocation {
    uint32_t id;
    aclrtMemLocationType type;
} aclrtMemLocation;

typedef struct aclrtPhysicalMemProp {
    aclrtMemHandleType handleType;
    aclrtMemAllocationType allocationType;
    aclrtMemAttr memAttr;
    aclrtMemLocation location;
    uint64_t reserve;
} aclrtPhysicalMemProp;

/* 2 MiB. Mapped addresses and sizes are multiples of it. */
aclError aclrtMemGetAllocationGranularity(aclrtPhysicalMemProp *prop,
                                          aclrtMemGranularityOptions option, size_t *granularity);
/* `alignment` is 0 or divides the granularity. `expectPtr` and `flags` are hints. */
aclError aclrtReserveMemAddress(void **virPtr, size_t size, size_t alignment, void *expectPtr,
                                uint64_t flags);
/* Fails while any of the range is mapped. */
aclError aclrtReleaseMemAddress(void *virPtr);
/* `size` is rounded up to the granularity, and `flags` is 0. */
aclError aclrtMallocPhysical(aclrtDrvMemHandle *handle, size_t size,
                             const aclrtPhysicalMemProp *prop, uint64_t flags);
/* The memory lasts until it is unmapped too. */
aclError aclrtFreePhysical(aclrtDrvMemHandle handle);
/* `offset` and `flags` are 0. */
aclError aclrtMapMem(void *virPtr, size_t size, size_t offset, aclrtDrvMemHandle handle,
                     uint64_t flags);
/* Takes the start of a mapping. It stays in place for work that is already queued. */
aclError aclrtUnmapMem(void *virPtr);

/* ---- Stream capture: record calls, copies and fills once, and replay them. ---- */

/* Who may not call aclrtMemcpy or aclrtMemset during a capture: any thread, its own, or none. */
typedef enum aclmdlRICaptureMode {
    ACL_MODEL_RI_CAPTURE_MODE_GLOBAL = 0,
    ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL = 1,
    ACL_MODEL_RI_CAPTURE_MODE_RELAXED = 2
} aclmdlRICaptureMode;

typedef enum aclmdlRICaptureStatus {
    ACL_MODEL_RI_CAPTURE_STATUS_NONE = 0,
    ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE = 1,
    ACL_MODEL_RI_CAPTURE_STATUS_INVALIDATED = 2
} aclmdlRICaptureStatus;

/* Whether the stream is part of a capture, and into which graph. `modelRI` may be null. */
aclError aclmdlRICaptureGetInfo(aclrtStream stream, aclmdlRICaptureStatus *status,
                                aclmdlRI *modelRI);
/* A stream that waits for a captured event joins the capture. A synchronize invalidates it. */
aclError aclmdlRICaptureBegin(aclrtStream stream, aclmdlRICaptureMode mode);
/* On the stream that began it and, unless it is relaxed, the thread. It waits for no peer. */
aclError aclmdlRICaptureEnd(aclrtStream stream, aclmdlRI *modelRI);
/* Swaps `*mode` with this thread's, which limits the captures that restrict the thread. */
aclError aclmdlRICaptureThreadExchangeMode(aclmdlRICaptureMode *mode);
/* Queues a replay. All memory that the graph uses must still be allocated. */
aclError aclmdlRIExecuteAsync(aclmdlRI modelRI, aclrtStream stream);
/* Replays that are queued go on. */
aclError aclmdlRIDestroy(aclmdlRI modelRI);

#ifdef __cplusplus
}
#endif
#endif

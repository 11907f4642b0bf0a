/* Profiling: a timeline of every HCCL call, which Perfetto opens. */
#ifndef HCCL_RS_ACL_PROF_H
#define HCCL_RS_ACL_PROF_H

#include "acl_base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* What to record. The timeline is the same whichever bits and metrics are chosen. */
#define ACL_PROF_ACL_API 0x1u
#define ACL_PROF_TASK_TIME 0x2u
#define ACL_PROF_AICORE_METRICS 0x4u
#define ACL_PROF_AICPU 0x8u
#define ACL_PROF_HCCL_TRACE 0x20u
#define ACL_PROF_MSPROFTX 0x80u
#define ACL_PROF_RUNTIME_API 0x100u

typedef enum aclprofAicoreMetrics {
    ACL_AICORE_ARITHMETIC_UTILIZATION = 0,
    ACL_AICORE_PIPE_UTILIZATION = 1
} aclprofAicoreMetrics;

typedef enum aclprofStepTag { ACL_STEP_START = 0, ACL_STEP_END = 1 } aclprofStepTag;

typedef struct aclprofConfig aclprofConfig;
typedef struct aclprofAicoreEvents aclprofAicoreEvents;
typedef struct aclprofStepInfo aclprofStepInfo;

/* Names the folder, in `length` bytes. All ranks add to its hccl-trace.json. */
aclError aclprofInit(const char *profilerResultPath, size_t length);
aclError aclprofFinalize(void);

/* Null on failure. */
aclprofConfig *aclprofCreateConfig(uint32_t *deviceIdList, uint32_t deviceNums,
                                   aclprofAicoreMetrics aicoreMetrics,
                                   const aclprofAicoreEvents *aicoreEvents,
                                   uint64_t dataTypeConfig);
aclError aclprofDestroyConfig(const aclprofConfig *profilerConfig);

/* The whole process is recorded for as long as any config is started. */
aclError aclprofStart(const aclprofConfig *profilerConfig);
aclError aclprofStop(const aclprofConfig *profilerConfig);

/* Marks of training steps. The last call sets one where the stream reaches it. */
aclprofStepInfo *aclprofCreateStepInfo(void);
void aclprofDestroyStepInfo(aclprofStepInfo *stepInfo);
aclError aclprofGetStepTimestamp(aclprofStepInfo *stepInfo, aclprofStepTag tag, aclrtStream stream);

#ifdef __cplusplus
}
#endif
#endif

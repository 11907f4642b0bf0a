// The HCCL Performance Tester declares these names itself, and writes these forms.

#include <acl/acl.h>
#include <acl/acl_prof.h>
#include <hccl/hccl.h>
#include <hccl/hccl_comm.h>
#include <hccl/hccl_types.h>

#include <type_traits>

// Each fails if a header has made the name a macro or has declared it.
extern struct Unclaimed s8, s16, s32, s64, u8, u16, u32, u64;
extern Unclaimed KILO, MEGA, GIGA, CONCAT, ACLCHECK, HCCLCHECK;
struct Unclaimed {};
namespace hccl {}
namespace DataSize {}
#if defined(CONCAT) || defined(ACLCHECK) || defined(HCCLCHECK) || defined(hccl) || defined(DataSize)
#error "a header defines one of the tester's names"
#endif

static_assert(std::is_same<aclError, int>::value, "the tester assigns an int to an aclError");
static_assert(std::is_same<HcclComm, void *>::value, "clients keep a communicator in a void *");

// Passing through a second macro would expand an enumerator that was itself a macro.
#define PASTE(prefix, name) prefix##name
#define LABEL(name) PASTE(label_, name)
int LABEL(HCCL_DATA_TYPE_FP32) = 0;
int *pasted = &label_HCCL_DATA_TYPE_FP32;

aclrtPhysicalMemProp describe(uint32_t device) {
    return {ACL_MEM_HANDLE_TYPE_NONE,
            ACL_MEM_ALLOCATION_TYPE_PINNED,
            aclrtMemAttr::ACL_HBM_MEM_HUGE,
            {device, ACL_MEM_LOCATION_TYPE_DEVICE},
            0};
}

uint32_t profiled{ACL_PROF_ACL_API | ACL_PROF_TASK_TIME | ACL_PROF_AICORE_METRICS | ACL_PROF_AICPU |
                  ACL_PROF_HCCL_TRACE | ACL_PROF_MSPROFTX | ACL_PROF_RUNTIME_API};

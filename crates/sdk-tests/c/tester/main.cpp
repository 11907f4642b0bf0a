#include <mpi.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "tester.h"

void require(bool holds, const char *what) {
    if (holds) return;
    std::printf("failed: %s\n", what);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static bool parse(int argc, char **argv, Options &options) {
    for (int flag; (flag = getopt(argc, argv, "b:e:f:n:w:r:p:d:t:z:m:s:h")) != -1;) {
        int number = optarg ? std::atoi(optarg) : 0;
        switch (flag) {
        case 'b': options.first = number; break;
        case 'e': options.last = number; break;
        case 'f': options.factor = number; break;
        case 'n': options.iterations = number; break;
        case 'w': options.warm_up = number; break;
        case 'r': options.root = number; break;
        case 'p': options.devices = number; break;
        case 'd': options.only_type = optarg; break;
        case 't': options.gated = number; break;
        case 'z': options.zero_copy = number; break;
        case 'm': options.symmetric = number; break;
        case 's': options.load_balanced = true; break;
        default: return false;
        }
    }
    return true;
}

static aclprofConfig *start_profile_if_asked(uint32_t device) {
    if (std::getenv("HCCL_TEST_PROFILING") == nullptr) return nullptr;
    const char *folder = std::getenv("HCCL_TEST_PROFILING_PATH");
    MUST(aclprofInit(folder, std::strlen(folder)));
    uint32_t recorded = ACL_PROF_ACL_API | ACL_PROF_TASK_TIME | ACL_PROF_AICORE_METRICS |
                        ACL_PROF_AICPU | ACL_PROF_HCCL_TRACE | ACL_PROF_MSPROFTX |
                        ACL_PROF_RUNTIME_API;
    aclprofConfig *profile =
        aclprofCreateConfig(&device, 1, ACL_AICORE_PIPE_UTILIZATION, nullptr, recorded);
    MUST(aclprofStart(profile));
    return profile;
}

static void make_communicator(Job &job) {
    HcclRootInfo root;
    std::strcpy(root.internal, "invalid");
    if (job.rank == job.options.root) MUST(HcclGetRootInfo(&root));
    MUST(MPI_Bcast(&root, HCCL_ROOT_INFO_BYTES, MPI_CHAR, job.options.root, MPI_COMM_WORLD));
    require(std::memchr(root.internal, 0, sizeof root) && std::strcmp(root.internal, "invalid"),
            "a root info that reads as a string");
    if (!job.options.symmetric && !job.options.load_balanced) {
        MUST(HcclCommInitRootInfo(job.ranks, &root, job.rank, &job.comm));
        return;
    }
    HcclCommConfig config;
    HcclCommConfigInit(&config);
    if (job.options.symmetric) config.hcclSymWinMaxMemSizePerRank = 1;
    if (job.options.load_balanced) {
        require(HcclGetCommConfigCapability() > HCCL_COMM_CONFIG_JOBID, "the job id's capability");
        config.hcclWorldRankID = job.rank;
        config.hcclJobID = 0xFFFFFFFF00001234u;
    }
    MUST(HcclCommInitRootInfoConfig(job.ranks, &root, job.rank, &config, &job.comm));
}

static void sweep(const Job &job, Operator which, const Type &type) {
    const Options &options = job.options;
    if (reduces(which) && !type.reduces) return;
    if (!options.only_type.empty() && options.only_type != type.name) return;
    for (int op = 0; op < (reduces(which) ? HCCL_REDUCE_RESERVED : 1); op++) {
        for (size_t size = options.first; size <= options.last; size *= options.factor) {
            run_trial(Call(job, which, type, static_cast<HcclReduceOp>(op), size));
        }
    }
}

static void run(Job &job) {
    MUST(aclInit(nullptr));
    MUST(setenv("HCCL_OP_RETRY_ENABLE", "L0:0, L1:0, L2:0", 0));
    aclprofConfig *profile = start_profile_if_asked(job.device);
    MUST(aclrtSetDevice(job.device));
    MUST(aclrtCreateEvent(&job.start));
    MUST(aclrtCreateEvent(&job.end));
    MUST(aclrtCreateStream(&job.stream));
    MUST(aclrtSetStreamFailureMode(job.stream, 1));
    make_communicator(job);

    for (int which = 0; which < static_cast<int>(Operator::End); which++) {
        for (const Type &type : TYPES) sweep(job, static_cast<Operator>(which), type);
    }

    MUST(HcclCommDestroy(job.comm));
    MUST(aclrtDestroyStream(job.stream));
    MUST(aclrtDestroyEvent(job.start));
    MUST(aclrtDestroyEvent(job.end));
    MUST(aclrtResetDevice(job.device));
    if (profile != nullptr) {
        MUST(aclprofStop(profile));
        MUST(aclprofFinalize());
    }
}

int main(int argc, char **argv) {
    Job job;
    MPI_Init(&argc, &argv);
    std::setvbuf(stdout, nullptr, _IOLBF, BUFSIZ);
    MPI_Comm_rank(MPI_COMM_WORLD, &job.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &job.ranks);

    // Both come before aclInit. Any Ascend name would steer the tester off its plain path.
    require(std::string(aclrtGetSocName()).find("Ascend") == std::string::npos, "a plain SoC name");
    uint32_t devices = 0;
    MUST(aclrtGetDeviceCount(&devices));
    job.options.devices = devices;

    if (parse(argc, argv, job.options)) {
        job.device = job.rank % job.options.devices;
        run(job);
    }
    MUST(aclFinalize());
    MPI_Finalize();
}

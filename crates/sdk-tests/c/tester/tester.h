// A program that makes the HCCL Performance Tester's calls, in its order and with its arguments.
// Unlike the tester, one run covers every operator, and its data differs by rank and index.
#ifndef TESTER_H
#define TESTER_H

#include <acl/acl.h>
#include <acl/acl_prof.h>
#include <hccl/hccl.h>
#include <hccl/hccl_types.h>

#include <string>
#include <vector>

#define MUST(call) require((call) == 0, #call)
void require(bool holds, const char *what);

struct Options {
    size_t first = 0, last = 0, factor = 2;
    int iterations = 2, warm_up = 1, root = 0, devices = 0;
    std::string only_type;
    bool gated = false, zero_copy = false, symmetric = false, load_balanced = false;
};

struct Job {
    Options options;
    int rank, ranks;
    int32_t device;
    HcclComm comm;
    aclrtStream stream;
    aclrtEvent start, end;
};

// ---- values.cpp ----

struct Type {
    const char *name;
    HcclDataType code;
    size_t bytes;
    bool reduces;
};
extern const std::vector<Type> TYPES;

// Stores a small whole number as the tester would.
void store(const Type &type, void *elements, size_t index, int value);
int input_of(int rank, size_t index);
int reduction_of(const Type &type, HcclReduceOp op, int ranks, size_t index);

// ---- operators.cpp ----

enum class Operator {
    AllReduce,
    Reduce,
    ReduceScatter,
    ReduceScatterV,
    Broadcast,
    Scatter,
    AllGather,
    AllGatherV,
    AlltoAll,
    AlltoAllV,
    AlltoAllVC,
    End
};
inline bool reduces(Operator which) { return which < Operator::Broadcast; }

struct Call {
    Call(const Job &job, Operator which, const Type &type, HcclReduceOp op, size_t size);
    HcclResult enqueue(void *send, void *receive) const;
    int expected(size_t index) const;

    const Job &job;
    Operator which;
    const Type &type;
    HcclReduceOp op;
    size_t block, send_count, receive_count;
};

// ---- memory.cpp ----

// One size's buffers, in the kind of memory that the options ask for.
class Buffers {
public:
    Buffers(const Job &job, size_t send_bytes, size_t receive_bytes);
    ~Buffers();
    void *send, *receive;

private:
    void map_zero_copy(size_t send_bytes, size_t receive_bytes);
    void map_window(size_t send_bytes, size_t receive_bytes);
    aclrtDrvMemHandle map(size_t offset, size_t bytes);

    const Job &job;
    aclrtPhysicalMemProp properties;
    size_t granule = 0;
    void *range = nullptr;
    HcclCommSymWindow window = nullptr;
    std::vector<aclrtDrvMemHandle> blocks;
};

// ---- trial.cpp ----

// Times and checks one size, and prints its row on the root.
void run_trial(const Call &call);

#endif

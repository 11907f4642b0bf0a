#include <cstdio>
#include <cstring>

#include "tester.h"

static void enqueue_timed_calls(const Call &call, void *send, void *receive) {
    const Job &job = call.job;
    for (int i = 0; i < job.options.warm_up; i++) MUST(call.enqueue(send, receive));
    MUST(aclrtRecordEvent(job.start, job.stream));
    for (int i = 0; i < job.options.iterations; i++) MUST(call.enqueue(send, receive));
    MUST(aclrtRecordEvent(job.end, job.stream));
}

// The wait comes before the record, and one latch serves every size.
static void enqueue_behind_a_gate(const Call &call, void *send, void *receive) {
    static aclrtEvent latch;
    if (latch == nullptr) MUST(aclrtCreateEventWithFlag(&latch, ACL_EVENT_SYNC));
    aclrtStream opener;
    MUST(aclrtCreateStream(&opener));
    MUST(aclrtStreamWaitEvent(call.job.stream, latch));
    MUST(aclrtResetEvent(latch, call.job.stream));
    enqueue_timed_calls(call, send, receive);

    aclrtEventRecordedStatus status;
    MUST(aclrtQueryEventStatus(call.job.start, &status));
    require(status == ACL_EVENT_RECORDED_STATUS_NOT_READY, "the gate holding the stream");
    MUST(aclrtRecordEvent(latch, opener));
    MUST(aclrtSynchronizeStream(call.job.stream));
    MUST(aclrtDestroyStream(opener));
}

void run_trial(const Call &call) {
    const Job &job = call.job;
    size_t sent = call.send_count * call.type.bytes,
           received = call.receive_count * call.type.bytes;
    void *input, *output;
    MUST(aclrtMallocHost(&input, sent));
    MUST(aclrtMallocHost(&output, received));
    for (size_t i = 0; i < call.send_count; i++) store(call.type, input, i, input_of(job.rank, i));

    float milliseconds = -1;
    {
        // They are freed as soon as this rank is done, whatever the others are doing.
        Buffers buffers(job, sent, received);
        void *result = call.which == Operator::Broadcast ? buffers.send : buffers.receive;
        MUST(aclrtMemcpy(buffers.send, sent, input, sent, ACL_MEMCPY_HOST_TO_DEVICE));
        (job.options.gated ? enqueue_behind_a_gate : enqueue_timed_calls)(call, buffers.send,
                                                                          result);
        MUST(aclrtSynchronizeStream(job.stream));
        MUST(aclrtEventElapsedTime(&milliseconds, job.start, job.end));
        require(milliseconds >= 0, "an elapsed time");

        MUST(aclrtMemset(buffers.receive, received, 0x7F, received));
        MUST(aclrtMemcpy(buffers.send, sent, input, sent, ACL_MEMCPY_HOST_TO_DEVICE));
        MUST(call.enqueue(buffers.send, result));
        MUST(aclrtSynchronizeStream(job.stream));
        MUST(aclrtMemcpy(output, received, result, received, ACL_MEMCPY_DEVICE_TO_HOST));
    }

    std::vector<char> expected(received);
    for (size_t i = 0; i < call.receive_count; i++) {
        store(call.type, expected.data(), i, call.expected(i));
    }
    bool is_root = job.rank == job.options.root;
    bool is_right = (call.which == Operator::Reduce && !is_root) ||
                    std::memcmp(output, expected.data(), received) == 0;
    if (is_root || !is_right) {
        std::printf("rank %d | operator %d | %s | op %d | %zu bytes | %.3f ms | %s\n", job.rank,
                    static_cast<int>(call.which), call.type.name, call.op, sent, milliseconds,
                    is_right ? "success" : "failed");
    }
    MUST(aclrtFreeHost(input));
    MUST(aclrtFreeHost(output));
}

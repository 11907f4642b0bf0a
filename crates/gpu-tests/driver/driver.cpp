// A stand-in for libcuda, with two GPUs and the hazards of real ones:
//
// - Streams are dealt to CUDA_DEVICE_MAX_CONNECTIONS hardware queues, each of which runs in order.
// - Freeing memory and loading a kernel wait for the whole device.
// - The host cannot follow a device's address, and a kernel that strays ends the process.
// - IPC works only between processes, and another GPU's memory needs peer access.
//
// SIMULATED_GPU adds one more: `no-peer-access`, `no-ipc`, `no-memory-operations`,
// `mismatched-driver`, `reused-addresses`, `scarce-memory`, which has room for one allocation of
// 2 MiB, or `faulting-kernel`, with which the first kernel that has a guard fails the process's
// GPUs for good.
//
// It does not model time, the GPU's weaker ordering of memory, or what becomes of a dead process's
// memory. It runs the kernels' source, not their PTX.

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "kernels.h"

namespace {

enum Result {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NO_DEVICE = 100,
    INVALID_CONTEXT = 201,
    PEER_ACCESS_UNSUPPORTED = 217,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    ILLEGAL_ADDRESS = 700,
    PEER_ACCESS_ALREADY_ENABLED = 704,
    NOT_SUPPORTED = 801,
    SYSTEM_DRIVER_MISMATCH = 803,
};

constexpr int DEVICES = 2, MAX_QUEUES = 32;
constexpr u64 LARGEST_ALLOCATION = 1ull << 32;

// Something that a queue does. `run` tells whether it is over.
struct Work {
    Work *next = nullptr;
    virtual bool run() = 0;
    virtual ~Work() = default;
};

struct Queue {
    Work *first, *last;
    u64 queued, finished;
};

// All that a queue held at some time.
struct Place {
    const Queue *queue;
    u64 count;
    bool is_passed() const { return !queue || queue->finished >= count; }
};

struct Context {
    Queue queues[MAX_QUEUES];
    unsigned streams;
    bool reaches_other;
} contexts[DEVICES];

struct Stream {
    Context *context;
    Queue *queue;
    Place end;
    bool is_capturing;
};

struct Event {
    Context *context;
    Place place;
};

// A range of device addresses, and where it really is.
struct Region {
    Region *next;
    u64 address, bytes;
    char *host;
    Context *owner;
    int file;
    u64 serial;
} *regions;

struct IpcHandle {
    int process, file;
    u64 bytes, serial;
    int device;
    char unused[36];
};

pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t work_arrived = PTHREAD_COND_INITIALIZER, work_ended = PTHREAD_COND_INITIALIZER;
unsigned queue_count = 8;
u64 kernels_launched, host_copies;
// From then on all work is dropped, and every use of a stream fails.
bool has_faulted;
thread_local Context *current;

struct Locked {
    Locked() { pthread_mutex_lock(&mutex); }
    ~Locked() { pthread_mutex_unlock(&mutex); }
};

[[noreturn]] void fault(const char *what) {
    fprintf(stderr, "the simulated GPU has met %s\n", what);
    abort();
}

bool simulates(const char *hazard) {
    static const char *chosen = getenv("SIMULATED_GPU");
    return chosen && strcmp(chosen, hazard) == 0;
}

Region *region_at(u64 address) {
    Region *region = regions;
    while (region && address - region->address >= region->bytes) region = region->next;
    return region;
}

char *follow(const Context *context, u64 address, u64 bytes) {
    const Region *region = region_at(address);
    if (!region || address + bytes > region->address + region->bytes) fault("an illegal address");
    if (region->owner != context && !context->reaches_other) fault("another GPU's memory");
    return region->host + (address - region->address);
}

u64 add_region(void *host, u64 bytes, int file) {
    // No processor maps these. Unless they are reused, any use after a free is found.
    constexpr u64 FIRST = 0x4000'0000'0000'0000, APART = 2 * LARGEST_ALLOCATION;
    static u64 made;
    u64 address = simulates("reused-addresses") ? FIRST : FIRST + made * APART;
    while (region_at(address)) address += APART;
    regions = new Region{regions, address, bytes, static_cast<char *>(host), current, file, made++};
    return address;
}

u64 map_region(int file, u64 bytes) {
    void *host = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (host == MAP_FAILED) fault("memory that it cannot map");
    return add_region(host, bytes, file);
}

template <class Test> Result remove_region(Test is_it) {
    for (Region **link = &regions; *link; link = &(*link)->next) {
        Region *region = *link;
        if (!is_it(*region)) continue;
        if (region->file >= 0) munmap(region->host, region->bytes), close(region->file);
        *link = region->next;
        delete region;
        return SUCCESS;
    }
    return INVALID_VALUE;
}

// Picks queues at random, so that an order which nothing enforces does not last.
void *run_queues(void *) {
    unsigned seed = getpid();
    for (Locked locked;;) {
        bool is_idle = true, has_moved = false;
        unsigned all = DEVICES * queue_count, start = rand_r(&seed) % all;
        for (unsigned turn = start; turn < start + all && !has_moved; turn++) {
            Queue &queue = contexts[turn % DEVICES].queues[turn / DEVICES % queue_count];
            Work *work = queue.first;
            is_idle &= !work;
            if (!work || !(has_faulted || work->run())) continue;
            queue.first = work->next, queue.finished++, has_moved = true;
            delete work;
            pthread_cond_broadcast(&work_ended);
        }
        if (is_idle) {
            pthread_cond_wait(&work_arrived, &mutex);
        } else if (!has_moved) {
            pthread_mutex_unlock(&mutex);
            usleep(50);
            pthread_mutex_lock(&mutex);
        }
    }
}

template <class Function> Result enqueue(Stream *stream, Function function) {
    struct Call : Work {
        Function function;
        explicit Call(Function function) : function(function) {}
        bool run() override { return function(); }
    };
    if (stream->context != current) return INVALID_CONTEXT;
    Locked locked;
    if (has_faulted) return ILLEGAL_ADDRESS;
    Queue &queue = *stream->queue;
    Work *&link = queue.first ? queue.last->next : queue.first;
    queue.last = link = new Call(function);
    stream->end = {&queue, ++queue.queued};
    pthread_cond_signal(&work_arrived);
    return SUCCESS;
}

Result await(const Place &moving) {
    Locked locked;
    for (Place place = moving; !place.is_passed();) pthread_cond_wait(&work_ended, &mutex);
    return has_faulted ? ILLEGAL_ADDRESS : SUCCESS;
}

u32 *flag_at(const Context *context, u64 address) {
    return reinterpret_cast<u32 *>(follow(context, address, sizeof(u32)));
}

}  // namespace

#define API extern "C" int

// For tests: this process's kernels, its copies to and from the host, and whether it has faulted.
extern "C" u64 simulated_kernels() { return Locked(), kernels_launched; }
extern "C" u64 simulated_host_copies() { return Locked(), host_copies; }
extern "C" u64 simulated_faults() { return Locked(), has_faulted; }

API cuInit(unsigned) {
    if (simulates("mismatched-driver")) return SYSTEM_DRIVER_MISMATCH;
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible && !*visible) return NO_DEVICE;
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    return pthread_once(&once, [] {
        if (const char *text = getenv("CUDA_DEVICE_MAX_CONNECTIONS")) queue_count = atoi(text);
        pthread_t thread;
        pthread_create(&thread, nullptr, run_queues, nullptr);
    });
}

API cuGetErrorName(int result, const char **name) {
    *name = "CUDA_ERROR_NO_DEVICE";
    return result == NO_DEVICE ? SUCCESS : INVALID_VALUE;
}

API cuDeviceGetCount(int *count) { return *count = DEVICES, SUCCESS; }
API cuDeviceGet(int *device, int index) { return *device = index, SUCCESS; }
API cuDeviceGetUuid_v2(char *uuid, int device) { return memset(uuid, 1 + device, 16), SUCCESS; }
API cuDevicePrimaryCtxRetain(Context **out, int device) { return *out = contexts + device, SUCCESS; }
API cuCtxPushCurrent_v2(Context *context) { return current ? INVALID_CONTEXT : (current = context, SUCCESS); }
API cuCtxPopCurrent_v2(Context **out) { return *out = current, current = nullptr, SUCCESS; }

API cuCtxSynchronize() {
    Locked locked;
    for (const Queue &queue : current->queues) {
        for (Place end{&queue, queue.queued}; !end.is_passed();) pthread_cond_wait(&work_ended, &mutex);
    }
    return has_faulted ? ILLEGAL_ADDRESS : SUCCESS;
}

API cuCtxEnablePeerAccess(Context *other, unsigned) {
    Locked locked;
    if (other == current) return INVALID_VALUE;
    if (simulates("no-peer-access")) return PEER_ACCESS_UNSUPPORTED;
    if (current->reaches_other) return PEER_ACCESS_ALREADY_ENABLED;
    return current->reaches_other = true, SUCCESS;
}

API cuModuleLoadData(const void **module, const void *ptx) { return *module = ptx, cuCtxSynchronize(); }

API cuModuleGetFunction(void **kernel, const char *ptx, const char *name) {
    char entry[64];
    snprintf(entry, sizeof entry, ".entry %s(", name);
    *kernel = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
    return *kernel && strstr(ptx, entry) ? cuCtxSynchronize() : NOT_FOUND;
}

API cuMemAlloc_v2(u64 *address, size_t bytes) {
    if (bytes == 0) return INVALID_VALUE;
    if (bytes > LARGEST_ALLOCATION) return OUT_OF_MEMORY;
    static int large;
    if (bytes >= 2 << 20 && simulates("scarce-memory") && (Locked(), large++)) return OUT_OF_MEMORY;
    int file = memfd_create("gpu", MFD_CLOEXEC);
    if (ftruncate(file, bytes) != 0) return OUT_OF_MEMORY;
    Locked locked;
    *address = map_region(file, bytes);
    // New memory is not clean.
    *follow(current, *address, 1) = 0x55;
    return SUCCESS;
}

API cuIpcCloseMemHandle(u64 address) {
    Locked locked;
    return remove_region([=](const Region &region) { return region.address == address; });
}

API cuMemFree_v2(u64 address) { return cuCtxSynchronize(), cuIpcCloseMemHandle(address); }

API cuIpcGetMemHandle(IpcHandle *handle, u64 address) {
    Locked locked;
    const Region *region = region_at(address);
    if (!region || region->address != address || region->file < 0) return INVALID_VALUE;
    if (simulates("no-ipc")) return NOT_SUPPORTED;
    int device = region->owner - contexts;
    return *handle = {getpid(), region->file, region->bytes, region->serial, device, {}}, SUCCESS;
}

API cuIpcOpenMemHandle_v2(u64 *address, IpcHandle handle, unsigned) {
    if (handle.process == getpid()) return INVALID_CONTEXT;
    if (contexts + handle.device != current && simulates("no-peer-access")) return PEER_ACCESS_UNSUPPORTED;
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.process, handle.file);
    int file = open(path, O_RDWR | O_CLOEXEC);
    if (file < 0) return INVALID_HANDLE;
    Locked locked;
    return *address = map_region(file, handle.bytes), SUCCESS;
}

API cuMemHostRegister_v2(void *host, size_t bytes, unsigned) {
    Locked locked;
    for (const Region *region = regions; region; region = region->next) {
        if (region->host == host) return INVALID_VALUE;
    }
    return add_region(host, bytes, -1), SUCCESS;
}

API cuMemHostUnregister(void *host) {
    Locked locked;
    return remove_region([=](const Region &region) { return region.host == host; });
}

API cuMemHostGetDevicePointer_v2(u64 *address, void *host, unsigned) {
    Locked locked;
    for (const Region *region = regions; region; region = region->next) {
        if (region->host == host) return *address = region->address, SUCCESS;
    }
    return INVALID_VALUE;
}

// The only attribute is the device's number.
API cuPointerGetAttribute(int *device, int, u64 address) {
    Locked locked;
    const Region *region = region_at(address);
    return region ? (*device = region->owner - contexts, SUCCESS) : INVALID_VALUE;
}

API cuStreamCreate(Stream **stream, unsigned) {
    Locked locked;
    *stream = new Stream{current, current->queues + current->streams++ % queue_count, {}, false};
    return SUCCESS;
}

API cuStreamDestroy_v2(Stream *stream) { return delete stream, SUCCESS; }
API cuStreamSynchronize(Stream *stream) { return await(stream->end); }
API cuStreamBeginCapture_v2(Stream *stream, int) { return stream->is_capturing = true, SUCCESS; }

API cuStreamIsCapturing(Stream *stream, int *status) {
    Locked locked;
    return *status = stream->is_capturing, has_faulted ? ILLEGAL_ADDRESS : SUCCESS;
}

API cuEventCreate(Event **event, unsigned) { return *event = new Event{current, {}}, SUCCESS; }
API cuEventDestroy_v2(Event *event) { return delete event, SUCCESS; }
API cuEventSynchronize(Event *event) { return await(event->place); }

API cuEventRecord(Event *event, Stream *stream) {
    if (event->context != stream->context) return INVALID_HANDLE;
    Locked locked;
    return event->place = stream->end, SUCCESS;
}

API cuStreamWaitEvent(Stream *stream, Event *event, unsigned) {
    Place place = (Locked(), event->place);
    return enqueue(stream, [=] { return place.is_passed(); });
}

API cuStreamWriteValue32_v2(Stream *stream, u64 address, u32 value, unsigned) {
    if (simulates("no-memory-operations")) return NOT_SUPPORTED;
    return enqueue(stream, [=, context = stream->context] {
        return __atomic_store_n(flag_at(context, address), value, __ATOMIC_RELEASE), true;
    });
}

API cuStreamWaitValue32_v2(Stream *stream, u64 address, u32 value, unsigned) {
    if (simulates("no-memory-operations")) return NOT_SUPPORTED;
    return enqueue(stream, [=, context = stream->context] {
        return int(__atomic_load_n(flag_at(context, address), __ATOMIC_ACQUIRE) - value) >= 0;
    });
}

API cuMemsetD8Async(u64 into, u8 value, size_t bytes, Stream *stream) {
    return enqueue(stream, [=, context = stream->context] {
        return memset(follow(context, into, bytes), value, bytes), true;
    });
}

API cuMemcpyHtoDAsync_v2(u64 into, const void *from, size_t bytes, Stream *stream) {
    return enqueue(stream, [=, context = stream->context] {
        return bytes == 0 || memcpy(follow(context, into, bytes), from, bytes);
    });
}

API cuMemcpyDtoHAsync_v2(void *into, u64 from, size_t bytes, Stream *stream) {
    return enqueue(stream, [=, context = stream->context] {
        return bytes == 0 || memcpy(into, follow(context, from, bytes), bytes);
    });
}

API cuLaunchKernel(Kernel kernel, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned,
                   unsigned, unsigned, Stream *stream, void **arguments, void **) {
    if (blocks == 0 || threads == 0 || threads > 1024) return INVALID_VALUE;
    Job job = *static_cast<const Job *>(arguments[0]);
    Locked(), kernels_launched++;
    return enqueue(stream, [=, context = stream->context]() mutable {
        auto to_host = [&](u64 &address) { address = u64(follow(context, address, job.bytes)); };
        if (job.guard) {
            if (simulates("faulting-kernel")) return has_faulted = true;
            // The rest may have been freed.
            job.guard = u64(flag_at(context, job.guard));
            if (*reinterpret_cast<u32 *>(job.guard)) return run_grid(kernel, job, blocks, threads), true;
        }
        for (u32 output = 0; output < job.output_count; output++) to_host(job.outputs[output]);
        for (u32 input = 0; input < job.input_count; input++) to_host(job.inputs[input]);
        return run_grid(kernel, job, blocks, threads), true;
    });
}

#include "runtime.h"

#include <sys/mman.h>

#include "harness.h"

bool uses_heap;

int32_t number(uint32_t owner, size_t index) { return (int32_t)(index * (owner + 3) + owner); }

int32_t *blank(size_t count) {
    size_t bytes = (count + 1) * sizeof(int32_t);
    void *buffer = uses_heap ? malloc(bytes) : NULL;
    if (buffer == NULL) OK(aclrtMalloc(&buffer, bytes, ACL_MEM_MALLOC_HUGE_FIRST));
    return memset(buffer, 0xFF, bytes);
}

int32_t *numbers(uint32_t owner, size_t count) {
    int32_t *buffer = blank(count);
    for (size_t i = 0; i < count; i++) buffer[i] = number(owner, i);
    return buffer;
}

bool is_blank(const int32_t *buffer, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (buffer[i] != -1) return false;
    }
    return true;
}

bool has_numbers(const int32_t *buffer, size_t count, uint32_t owner, size_t first) {
    for (size_t i = 0; i < count; i++) {
        if (buffer[i] != number(owner, first + i)) return false;
    }
    return true;
}

bool has_sums(const int32_t *buffer, size_t count, uint32_t ranks, size_t first) {
    for (size_t i = 0; i < count; i++) {
        int32_t sum = 0;
        for (uint32_t rank = 0; rank < ranks; rank++) sum += number(rank, first + i);
        if (buffer[i] != sum) return false;
    }
    return true;
}

void check_all_reduce(Rank *me) {
    enum { COUNT = 5000 };
    int32_t *buffer = numbers(me->id, COUNT);
    OK(HcclAllReduce(buffer, buffer, COUNT, INT32, SUM, me->comm, me->stream));
    OK(aclrtSynchronizeStream(me->stream));
    CHECK(has_sums(buffer, COUNT, me->size, 0));
}

void *before_guard_page(const void *bytes, size_t size) {
    size_t page = sysconf(_SC_PAGESIZE), room = (size / page + 1) * page;
    char *start =
        mmap(NULL, room + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(start != MAP_FAILED);
    OK(mprotect(start + room, page, PROT_NONE));
    return memcpy(start + room - size, bytes, size);
}

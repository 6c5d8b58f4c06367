// Memory in huge pages: weights are read at the speed of the bus only without TLB misses.
#include <stdlib.h>
#include <sys/mman.h>

#include "runtime.h"

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#define GUARD_BYTES 4096
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes)
#define GUARD_BYTES 0
#endif

#define HUGE_PAGE ((int64_t)2 << 20)
#define BLOCK_BYTES ((int64_t)256 << 20)

struct Block {
    Block *earlier;
    char *start, *next, *end;
};

static Block *add_block(Runtime *runtime, int64_t bytes) {
    Block *block = malloc(sizeof *block);
    if (!block) return NULL;
    bytes = MAX(bytes, BLOCK_BYTES) + 2 * HUGE_PAGE;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (start == MAP_FAILED) {
        free(block);
        return NULL;
    }
#if defined(MADV_HUGEPAGE)
    madvise(start, bytes, MADV_HUGEPAGE);
#endif
    char *aligned = start + HUGE_PAGE - (uintptr_t)start % HUGE_PAGE;
    *block = (Block){runtime->blocks, start, aligned, start + bytes};
    return runtime->blocks = block;
}

void *tokenmill_allocate(Runtime *runtime, int64_t bytes) {
    int64_t taken = ceil_div(bytes, 128) * 128 + 2 * GUARD_BYTES;
    Block *block = runtime->blocks;
    if (!block || block->end - block->next < taken) block = add_block(runtime, taken);
    if (!block) return NULL;
    char *memory = block->next + GUARD_BYTES;
    ASAN_POISON_MEMORY_REGION(block->next, GUARD_BYTES);
    ASAN_POISON_MEMORY_REGION(memory + bytes, GUARD_BYTES);
    block->next += taken;
    return memory;
}

bool reserve_scratch(Runtime *runtime, int64_t bytes) {
    if (bytes <= runtime->scratch_bytes) return true;
    for (int thread = 0; thread < runtime->num_threads; thread++) {
        char *scratch = tokenmill_allocate(runtime, bytes);
        if (!scratch) return false;
        runtime->scratch[thread] = scratch;
    }
    runtime->scratch_bytes = bytes;
    return true;
}

bool reserve_workspace(Runtime *runtime, int64_t bytes) {
    if (bytes <= runtime->workspace_bytes) return true;
    char *workspace = tokenmill_allocate(runtime, bytes);
    if (!workspace) return false;
    runtime->workspace = workspace;
    runtime->workspace_bytes = bytes;
    return true;
}

void free_blocks(Runtime *runtime) {
    while (runtime->blocks) {
        Block *block = runtime->blocks;
        runtime->blocks = block->earlier;
        ASAN_UNPOISON_MEMORY_REGION(block->start, block->next - block->start);
        munmap(block->start, block->end - block->start);
        free(block);
    }
}

// Prints one thread's multiply rates and read bandwidths. Several copies run side by side.
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

#include "dense.c"

#define BYTES (256 << 20)
#define SUMS (LANES == 16 ? 24 : 8)
#define EACH_SUM _Pragma("GCC unroll 24") for (int i = 0; i < SUMS; i++)
#define TURNS (1 << 21)

static const int STREAMS[] = {1, 2, 3, 4, 8, 16};
#define KINDS (3 + 2 * (int)(sizeof STREAMS / sizeof *STREAMS))

static double now(void) {
    struct timespec clock;
    clock_gettime(CLOCK_MONOTONIC, &clock);
    return clock.tv_sec + clock.tv_nsec * 1e-9;
}

// Which number of streams reads quickest, and whether a prefetch helps, differs by processor.
INLINE double read_bytes(const char *memory, int num_streams, bool prefetches) {
    // An odd number of lines apart, or the streams would compete for the same sets of the cache.
    const int length = (BYTES / num_streams / 128 * 2 - 33) * 64;
    Words total = {0};
    for (int at = 0; at < length; at += 64)
        _Pragma("GCC unroll 16") for (int stream = 0; stream < num_streams; stream++) {
            const char *line = memory + stream * length + at;
            if (prefetches) prefetch((uintptr_t)line + 4096);
            for (int part = 0; part < 64; part += sizeof total) total += (Words)load(line + part);
        }
    __asm__ volatile("" : : "r"(total[0]));
    return (double)length * num_streams;
}

// Zen 5 reads more in a decode step than in any plain loop, so that is tried too.
static double decode(const char *memory) {
    const int num_words = 1024, panel = num_words * PANEL, count = BYTES / 4 / panel / MAX_ABREAST;
    Tile tile = {.rows = (const uint32_t *)memory, .num_words = num_words, .height = 1};
    tile.panel_stride = count * panel, tile.ahead_step = MIN(PANEL * 4, 64);
    for (int at = 0; at < count; at++) {
        tile.weights = (const uint32_t *)memory + at * panel;
        tile.ahead = (uintptr_t)tile.weights + NEAR_BYTES;
        sum_tile(HAS_BF16 ? FORMAT_BF16 : FORMAT_INT16, 1, MAX_ABREAST, &tile);
    }
    __asm__ volatile("" : : "r"(&tile) : "memory");
    return 4.0 * count * panel * MAX_ABREAST;
}

INLINE double multiply(int format, const char *memory) {
    Words sums[SUMS], w = (Words)load(memory), total = {0};
    EACH_SUM sums[i] = (Words)load(memory + 64 * i);
    // Where a dot takes several instructions, a constant operand would let some leave the loop.
    const volatile Words *x = (const Words *)memory;
    for (int turn = 0; turn < TURNS; turn++)
        EACH_SUM sums[i] = dot(format, sums[i], w, LANES == 16 ? w : x[i]);
    EACH_SUM total += sums[i];
    __asm__ volatile("" : : "r"(total[0]));
    return 2.0 * TURNS * SUMS * LANES * (format == FORMAT_INT8 ? 4 : 2);
}

static double multiply_bf16(const char *memory) {
    Floats sums[SUMS], w = load(memory), total = {0};
    EACH_SUM sums[i] = load(memory + 64 * i);
    for (int turn = 0; turn < TURNS; turn++) EACH_SUM sums[i] = dot_bf16(sums[i], w, w);
    EACH_SUM total += sums[i];
    __asm__ volatile("" : : "r"(total[0]));
    return 4.0 * TURNS * SUMS * LANES;
}

static double work(int kind, const char *memory) {
    if (kind == 0) return HAS_BF16 ? multiply_bf16(memory) : multiply(FORMAT_INT16, memory);
    if (kind == 1) return multiply(FORMAT_INT8, memory);
    UNROLL for (int each = 2; each < KINDS - 1; each++)
        if (each == kind) return read_bytes(memory, STREAMS[each / 2 - 1], each % 2);
    return decode(memory);
}

int main(void) {
    char *memory = aligned_alloc(2 << 20, BYTES);
    madvise(memory, BYTES, MADV_HUGEPAGE);
    memset(memory, 0x3c, BYTES);
    puts("ready");
    fflush(stdout);
    getchar();
    for (int kind = 0; kind < KINDS; kind++) {
        double done = 0, start = now();
        while (now() - start < 0.3) done += work(kind, memory);
        printf("%g\n", done / (now() - start));
    }
}

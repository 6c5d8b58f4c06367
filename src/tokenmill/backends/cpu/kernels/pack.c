// Puts a checkpoint's matrix into panels, once, at load.
#include "matrix.h"

typedef struct {
    const Runtime *runtime;
    const Matrix *matrix;
    const char *weights, *ups;
    int source;
} Packing;

static void widen(int source, const char *row, int width, float *x) {
    if (source == SOURCE_FP32) memcpy(x, row, width * sizeof *x);
    for (int at = 0; source != SOURCE_FP32 && at < width; at += LANES) {
        Halves halves = {0};
        if (at + LANES <= width) memcpy(&halves, row + 2 * at, sizeof halves);
        else memcpy(&halves, row + 2 * at, 2 * (width - at));
        Floats as_bf16 = (Floats)(__builtin_convertvector(halves, Words) << 16);
        store(x + at, source == SOURCE_FP16 ? widen_fp16(halves) : as_bf16);
    }
    memset(x + width, 0, (padded(width) - width) * sizeof *x);
}

static void pack_panel(const void *work, int panel, int thread) {
    const Packing *packing = work;
    const Matrix *matrix = packing->matrix;
    float *x = (float *)packing->runtime->scratch[thread];
    int width = matrix->num_inputs, count = num_words(matrix);
    int per_panel = outputs_per_panel(matrix);
    int64_t row_bytes = (int64_t)width * (packing->source == SOURCE_FP32 ? 4 : 2);
    uint32_t shift = matrix->format == FORMAT_INT8 ? INT8_WEIGHT_SHIFT * 0x01010101u : 0;
    uint32_t *words = panel_of(matrix, panel);

    for (int column = 0; column < PANEL; column++) {
        int output = panel * per_panel + column % per_panel;
        if (output >= matrix->num_outputs) continue;
        const char *rows = column < per_panel ? packing->weights : packing->ups;
        widen(packing->source, rows + output * row_bytes, width, x);
        for (int at = 0; matrix->means && at < width; at += LANES) {
            Floats spreads = load_within(matrix->spreads, at, width, 1);
            store(x + at, (load(x + at) - load(matrix->means + at)) / spreads);
        }
        matrix->scales[panel * PANEL + column] = encode(matrix->format, x, width).scale;
        for (int k = 0; k < count; k++) {
            uint32_t word;
            memcpy(&word, x + k, sizeof word);
            words[k * PANEL + column] = word ^ shift;
        }
    }
}

// `ups` is null unless the matrix is gated. False when out of memory.
EXPORT bool tokenmill_pack(Runtime *runtime, Matrix *matrix, const char *weights, const char *ups,
                           int source) {
    int64_t columns = (int64_t)num_panels(matrix) * PANEL;
    matrix->scales = tokenmill_allocate(runtime, columns * sizeof(float));
    matrix->panels = tokenmill_allocate(runtime, columns * num_words(matrix) * sizeof(uint32_t));
    if (!matrix->scales || !matrix->panels) return false;
    if (!reserve_scratch(runtime, matrix_scratch_bytes(matrix))) return false;
    unsigned mode = flush_denormals();
    Packing packing = {runtime, matrix, weights, ups, source};
    pool_run(runtime->pool, pack_panel, &packing, num_panels(matrix));
    restore_denormals(mode);
    return true;
}

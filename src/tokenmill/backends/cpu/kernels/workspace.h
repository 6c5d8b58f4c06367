// Products whose rows are known only as a step runs take their room from the workspace.
#pragma once

#include "matrix.h"

INLINE int64_t whole_lines(int64_t bytes) { return ceil_div(bytes, 64) * 64; }

INLINE void *take(char **unused, int64_t bytes) {
    *unused += whole_lines(bytes);
    return *unused - whole_lines(bytes);
}

INLINE int output_stride(const Matrix *matrix) { return padded(matrix->num_outputs) + 16; }

// It is a constant and so much for each row, whichever way the rows are divided.
INLINE int64_t operand_bytes(const Matrix *matrix, int num_rows) {
    return whole_lines(tokenmill_encoded_floats(matrix, num_rows) * sizeof(float));
}

INLINE Op plan_product(char **unused, const Matrix *matrix, int num_rows) {
    if (!matrix) return (Op){0};
    int stride = output_stride(matrix);
    Rows in = {take(unused, operand_bytes(matrix, num_rows)), 0, matrix->num_inputs, matrix};
    Rows out = {take(unused, sizeof(float) * num_rows * stride), stride, matrix->num_outputs};
    return (Op){.kind = OP_MATMUL, .layer = matrix, .in = in, .out = out};
}

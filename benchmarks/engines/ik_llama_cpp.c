// What differs between ik_llama.cpp's interface and llama.cpp's: the structures, which change often.
#include <llama.h>

void *open_model(const char *path, bool repacks) {
    struct llama_model_params params = llama_model_default_params();
    params.repack_tensors = repacks;
    params.use_mmap = !repacks;
    return llama_model_load_from_file(path, params);
}

void *open_context(void *model, int num_sequences, int length, int threads) {
    struct llama_context_params params = llama_context_default_params();
    params.n_threads = params.n_threads_batch = threads;
    params.n_seq_max = num_sequences;
    params.n_ctx = params.n_batch = num_sequences * length;
    params.flash_attn = true;
    return llama_init_from_model(model, params);
}

int decode(void *context, const int *tokens, int num_sequences, int length, int position,
           bool every_row) {
    struct llama_batch batch = llama_batch_init(num_sequences * length, 0, 1);
    batch.n_tokens = num_sequences * length;
    for (int row = 0; row < batch.n_tokens; row++) {
        batch.token[row] = tokens[row];
        batch.pos[row] = position + row % length;
        batch.n_seq_id[row] = 1;
        batch.seq_id[row][0] = row / length;
        batch.logits[row] = every_row || row % length == length - 1;
    }
    int status = llama_decode(context, batch);
    llama_batch_free(batch);
    return status;
}

"""What `llama-quantize SOURCE TARGET TYPE` does, through its library. Runs in the peers' venv.

With a fourth argument, the widths of the matrices to keep as JSON, the other layers are left out
and TYPE is the number of the type that every matrix gets.
"""

import ctypes
import json
import sys

import llama_cpp


def cut(params: llama_cpp.llama_model_quantize_params, kind: int, widths: dict[str, int]) -> None:
    """The smallest types need an importance matrix. An even one gives the same size and speed."""
    ones = (ctypes.c_float * max(widths.values()))(*[1] * max(widths.values()))
    importances = [(name.encode(), ones, width) for name, width in widths.items()]
    params.imatrix = (llama_cpp.llama_model_imatrix_data * (len(widths) + 1))(*importances)
    params.tt_overrides = (llama_cpp.llama_model_tensor_override * 2)((b".*", kind))
    params.token_embedding_type = params.output_tensor_type = kind
    spare = [each for each in range(256) if f"blk.{each}.attn_q.weight" not in widths]
    params.prune_layers = (ctypes.c_int32 * (len(spare) + 1))(*spare, -1)


if __name__ == "__main__":
    source, target, kind, *widths = sys.argv[1:]
    params = llama_cpp.llama_model_quantize_default_params()
    if widths:
        cut(params, int(kind), json.loads(*widths))
    else:
        params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind.upper()}")
    sys.exit(llama_cpp.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(params)))

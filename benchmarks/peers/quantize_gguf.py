"""What `llama-quantize SOURCE TARGET TYPE` does, through its library. Runs in the peers' venv."""

import ctypes
import sys

import llama_cpp

if __name__ == "__main__":
    source, target, kind = sys.argv[1:]
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind.upper()}")
    sys.exit(llama_cpp.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(params)))

"""A whole start on a simulated card, through Triton's real cache, driver and launchers.

Run as `python -m tests.backends.cuda.support.starting start|compile MODEL CARD OPTIONS PREBUILT`.
Prints JSON of what had to be compiled. torch.cuda and the driver's library are stand-ins.
They run no kernel, so the start-up check launches all that it would and judges nothing.
"""

import ctypes
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.nvidia import driver as nvidia
from triton.runtime import build

from tests.backends.cuda.support.simulated import SimulatedDevice
from tokenmill.backends.cuda import kernel_cache, layer_checks, loader
from tokenmill.backends.cuda.card import REPLICATE_CARDS
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.protocol import BackendOptions
from tokenmill.backends.selfcheck import Agreement, SelfCheck
from tokenmill.models.checkpoint import open_checkpoint
from tokenmill.models.gpu_kernels import _AbsentPeers, prebuild
from tokenmill.models.loader import ModelOptions, load_model, plan_model
from tokenmill.models.tuned import load_tuned

_CALL = r"\b(cu[A-Z]\w+)\("
_LIBCUDA = """
long num_launches;
int cuLaunchKernelEx() { num_launches++; return 0; }
int cuCtxGetCurrent(void **context) { *context = context; return 0; }
int cuModuleLoadData(void **module) { *module = module; return 0; }
int cuDeviceGetAttribute(int *value) { *value = SHARED_BYTES; return 0; }
int cuFuncGetAttribute(int *value) { *value = 1024; return 0; }
"""


class _LaunchingDevice(SimulatedDevice):
    launch = Device.launch

    def empty(self, *shape, dtype=None):
        return torch.empty(shape, dtype=dtype or self.card.dtype)

    def matmul(self, *arguments):
        """Nothing is computed."""

    scaled_matmul = matmul


def _install_driver(card, folder):
    callers = "".join(file.read_text() for file in Path(nvidia.dirname).glob("driver.*"))
    idle = set(re.findall(_CALL, callers)) - set(re.findall(_CALL, _LIBCUDA))
    source = _LIBCUDA + "".join(f"int {name}() {{ return 0; }}\n" for name in idle)
    library = str(Path(folder, "libcuda.so.1"))
    shared_bytes = os.environ.get("SHARED_BYTES", card.shared_bytes)
    flags = [f"-DSHARED_BYTES={shared_bytes}", "-Wl,-soname,libcuda.so.1", "-o", library]
    command = ["gcc", "-shared", "-fPIC", *flags, "-x", "c", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    os.environ["TRITON_LIBCUDA_PATH"] = folder
    torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
    torch.cuda.current_device = torch._C._cuda_getCurrentRawStream = lambda *device: 0
    torch.cuda.get_device_capability = lambda device: divmod(card.capability, 10)
    device = _LaunchingDevice(card)
    loader.Device = lambda index: device
    # Not loaded globally, so a launcher finds it only if it was linked to it by name.
    return ctypes.CDLL(library)


def _run_unjudged(check):
    check._backend.compile(check._forward, 1, check._context_length)
    check._backend.close()
    return Agreement(0.0, 0.0, 0, 0)


def _load_ranks(path, options):
    """In turn and in this process, where they are watched."""
    if (size := options.tensor_parallel) == 1:
        yield load_model(path, options)
        return
    for rank in range(size):
        checkpoint, backend = open_checkpoint(path), loader.open_cuda(options.backend)
        plan = plan_model(path, checkpoint.config, options)
        yield load_tuned(plan, checkpoint, backend, options, _AbsentPeers(rank, size))


def start(path, options, card):
    seen = {"kernels": [], "modules": [], "found": 0}
    build_module = build._build

    def note(kind, name):
        seen[kind].append(name)
        if os.environ.get("STOP_AT_FIRST_KERNEL") and kind == "kernels":
            print(json.dumps(seen), flush=True)
            os._exit(0)

    def on_kernel(src, cache_hit, **rest):
        if cache_hit:
            seen["found"] += 1
        else:
            note("kernels", src.name)

    def on_module(name, *rest, **named):
        note("modules", name)
        return build_module(name, *rest, **named)

    triton.knobs.compilation.listener, build._build = on_kernel, on_module
    SelfCheck.run = _run_unjudged
    for name in ("_assert_close", "_assert_same_bits", "_assert_same_token"):
        setattr(layer_checks, name, lambda *results: None)
    with tempfile.TemporaryDirectory() as folder:
        libcuda = _install_driver(REPLICATE_CARDS[card], folder)
        for model in _load_ranks(path, options):
            seen["dropped"] = [name for name, _ in loader.Device(0).choices.dropped]
            model.open_cache(4, num_states=1)
            model.close()
    seen["launches"] = ctypes.c_long.in_dll(libcuda, "num_launches").value
    print(json.dumps(seen))


def main(verb, path, card, settings, prebuilt):
    kernel_cache.PREBUILT = Path(prebuilt)
    settings = json.loads(settings)
    options = ModelOptions(BackendOptions("cuda", **settings.pop("backend", {})), **settings)
    if verb == "start":
        start(Path(path), options, card)
    else:
        prebuild(Path(path), options, card.split(), kernel_cache.PREBUILT)


if __name__ == "__main__":
    main(*sys.argv[1:])

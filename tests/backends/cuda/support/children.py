"""How the work is shared between child processes, in about equal times."""

from pathlib import Path

from tests.backends.cuda.support.slow import RUNS_SLOW

_TESTS = Path(__file__).parents[1]
_WHOLE_MODELS = [_TESTS / "on_device" / "test_generation.py", _TESTS / "on_simulator"]

INTERPRETED_GROUPS = {
    "kernels": sorted(set((_TESTS / "on_device").glob("test_*.py")) - set(_WHOLE_MODELS)),
    "models": _WHOLE_MODELS,
}
COMPILED_GROUPS = {"warps": (75, 80, 89, 120), "warpgroups": (90, 100)}
if not RUNS_SLOW:
    INTERPRETED_GROUPS = {"all": [path for paths in INTERPRETED_GROUPS.values() for path in paths]}
    COMPILED_GROUPS = {"warpgroups": (90,)}

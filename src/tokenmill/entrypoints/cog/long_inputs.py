"""coglet hands a prediction's inputs to `json.loads`, which holds the GIL until it is done."""

import json
import sys
from typing import Any

from tokenmill.inputs.json_steps import LONG_TEXT, count_in_steps, parse_in_steps

_MAX_COMMAS = 1_000_000
"""More values than any input may have would take too long to parse in steps."""

_loads = json.loads


def install() -> None:
    """Calls from anyone but coglet pass through untouched."""

    def loads(s: Any, **options: Any) -> Any:
        is_long = isinstance(s, str) and len(s) > LONG_TEXT
        if is_long and sys._getframe().f_back is None and count_in_steps(s, ",") <= _MAX_COMMAS:
            return parse_in_steps(s)
        return _loads(s, **options)

    json.loads = loads

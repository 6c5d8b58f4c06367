import re
from contextlib import suppress
from pathlib import Path


def megabytes(server):
    """Resident in all of a server's processes, with the pages that they share counted once.

    Mapped files count as in the process that has the most of them. Their proportional share would
    change whenever another program on the machine loads the same libraries. They count at
    their most so far, or a system that drops idle pages would hide the growth of the rest.
    """
    own, files = 0, getattr(server, "most_mapped", 0)
    for process in server.processes():
        with suppress(OSError):
            text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            sizes = {name: int(size) for name, size in re.findall(r"(\w+): +(\d+) kB", text)}
            own += sizes.get("Pss_Anon", 0)
            files = max(files, sizes.get("Rss", 0) - sizes.get("Anonymous", 0))
    server.most_mapped = files
    assert own, "This needs Linux's /proc."
    return (own + files) * 1024 / 1e6

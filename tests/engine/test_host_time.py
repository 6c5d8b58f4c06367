"""The benchmark stands in for parts of the CUDA back end, so a change there can break it."""

import subprocess
import sys
from pathlib import Path


def test_the_benchmark_gives_a_figure_for_each_kind_of_sampling():
    command = [sys.executable, "-m", "benchmarks.host_time", "--sequences", "2", "--rounds", "1"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    count, *figures = output.splitlines()[-1].strip("| ").split(" | ")
    assert count == "2"
    assert [float(each.split()[0]) > 0 for each in figures] == [True] * 3

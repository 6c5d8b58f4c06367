"""`tokenmill check`."""

from tokenmill.entrypoints.cli.model import ModelArgument


def check(model: ModelArgument = None) -> None:
    """Test this machine: back end, kernels, limits and speed."""
    from tokenmill.entrypoints.cli.diagnostics import check_machine
    from tokenmill.runtime.settings import read_settings

    for line in check_machine(read_settings(model=model)):
        print(line, flush=True)

"""`tokenmill check`."""


def check() -> None:
    """Test this machine: back end, kernels, limits and speed."""
    from tokenmill.runtime.diagnostics import check_machine
    from tokenmill.runtime.settings import read_settings

    for line in check_machine(read_settings()):
        print(line, flush=True)

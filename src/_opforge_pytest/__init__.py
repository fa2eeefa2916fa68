"""`pytest --npu`. Every pytest run loads this, so it lives outside opforge, which imports torch."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("opforge")
    group.addoption("--npu", action="store_true", help="install the npu device and torch_npu")
    group.addoption("--npu-strict", action="store_true", help="--npu, with the chip's limits")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Early, since a conftest may import libraries that look for the device just once."""
    options = early_config.known_args_namespace
    if options.npu or options.npu_strict:
        from opforge.npu._install import install_for_command

        try:
            install_for_command(options.npu_strict)
        except (RuntimeError, ValueError) as error:
            raise pytest.UsageError(str(error)) from None

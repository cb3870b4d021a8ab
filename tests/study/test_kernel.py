"""The assumptions that kernel startup makes about module names and jupyter_client."""

import asyncio
import subprocess
from importlib import import_module
from unittest.mock import Mock

import psutil
import pytest

from mnnlab.study.kernel import ForkingProvisioner
from mnnlab.study.launcher import PRELOADED_MODULES, ForkedProcess


@pytest.mark.parametrize("module_name", PRELOADED_MODULES)
def test_preloaded_modules_are_importable(module_name):
    """The fork server suppresses import errors, so a stale name would only slow reports."""
    import_module(module_name)


@pytest.mark.skipif(not psutil.LINUX, reason="kernels are forked only on Linux")
def test_forking_provisioner_polls_and_kills_the_process_group(tmp_path):
    """Fails if `LocalProvisioner` stops reading its undocumented `process` and `pgid`."""
    command = ["sh", "-c", "sleep 60 & echo started; wait"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as kernel:
        kernel.stdout.readline()
        launcher = Mock(kernels=[])
        launcher.fork_kernel.return_value = ForkedProcess(kernel.pid)
        provisioner = ForkingProvisioner(launcher, tmp_path)

        async def run_lifecycle():
            await provisioner.launch_kernel(["unused"])
            assert provisioner.has_process
            assert await provisioner.poll() is None
            await provisioner.kill()
            await asyncio.wait_for(provisioner.wait(), timeout=10)
            assert not provisioner.has_process

        try:
            asyncio.run(run_lifecycle())
            kernel.communicate(timeout=10)  # the pipe stays open if the kernel's child survived
        finally:
            kernel.kill()

"""Execute a template with papermill, in a kernel of the current Python interpreter."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.provisioning import LocalProvisioner
from nbclient.exceptions import CellTimeoutError, DeadKernelError
from nbformat import NotebookNode

from mnnlab.io.temporary_files import create_temporary_directory, remove_orphaned_files
from mnnlab.study.figure_renderer import FigureRenderer
from mnnlab.study.launcher import Launcher
from mnnlab.study.template import Template, is_builtin_cell

# The messages of these exceptions are written for users, so they need no type name.
_USER_ERROR_NAMES = ("InputError", "LimitError", "MissingPackageError", "MnnlabError")
_SETUP_FILE = "setup.py"


class ForkingProvisioner(LocalProvisioner):
    """Forks the kernel from the fork server of `launcher`, or else starts a new process.

    The inherited lifecycle methods read `process`, `pid` and `pgid`. jupyter_client does not
    document these, so `tests/study/test_kernel.py` verifies that they still control the fork.
    """

    def __init__(self, launcher: Launcher, working_directory: Path, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._launcher = launcher
        self._working_directory = working_directory

    async def launch_kernel(self, cmd: list[str], **kwargs: Any) -> Any:
        """Start the kernel with the command line `cmd`, and return its connection details."""
        process = self._launcher.fork_kernel(cmd, str(self._working_directory))
        if process:
            self.process = process
            self.pid = process.pid
            self.pgid = process.pid
        else:
            kwargs |= {"cwd": self._working_directory, "env": self._launcher.environment}
            await super().launch_kernel(cmd, **kwargs)
        self._launcher.kernels.append(self.process)
        return self.connection_info


def execute_template(
    template: Template,
    parameters: dict[str, Any],
    working_directory: Path,
    timeout: float,
    setup_code: str,
    launcher: Launcher,
    renders_figures: bool,
) -> tuple[NotebookNode, str | None]:
    """Execute `setup_code` and then `template`, within `timeout` seconds in total.

    If `renders_figures`, this process renders the figures that the kernel displays.
    Return the notebook as far as it was executed, and the failure reason or `None`.
    """
    deadline = time.monotonic() + timeout
    with (
        create_temporary_directory() as temporary_name,
        FigureRenderer(Path(temporary_name)) as renderer,
    ):
        if renders_figures:
            setup_code += renderer.start()
        temporary_directory = Path(temporary_name)
        output_path = temporary_directory / "notebook.ipynb"
        (temporary_directory / _SETUP_FILE).write_text(setup_code, encoding="utf-8")
        notebook = nbformat.reads(json.dumps(template.notebook), as_version=4)
        manager_class = _make_manager_class(launcher, working_directory, temporary_directory)
        try:
            executed_notebook = papermill.execute_notebook(
                notebook,
                str(output_path).replace("{", "{{").replace("}", "}}"),  # papermill formats it
                parameters,
                kernel_name="python3",
                language="python",
                coalesce_streams=True,
                progress_bar=False,
                request_save_on_cell_execute=False,
                kernel_manager_class=manager_class,
                on_cell_executed=renderer.submit_cell,
                timeout_func=lambda _: max(deadline - time.monotonic(), 0.01),
            )
            failure_reason = _detect_early_exit(executed_notebook)
        except papermill.PapermillExecutionError as error:
            failure_reason = _describe_cell_error(error, template)
        except CellTimeoutError:
            failure_reason = (
                f"It took longer than the timeout of {timeout:g} s. Increase `timeout`, or use a "
                "faster method."
            )
        except DeadKernelError, RuntimeError:  # RuntimeError if it died before the first cell
            if launcher.is_closed:
                raise
            failure_reason = "Its Python process died, most often for lack of memory."
        remove_orphaned_files()  # the kernel was killed, so it left its temporary files
        if output_path.exists():
            notebook = nbformat.read(output_path, as_version=4)
        try:
            renderer.replace_placeholders(notebook)
        except Exception as error:  # it fails this report only, as it would in the kernel
            failure_reason = failure_reason or f"A figure could not be rendered: {error!r}"
        return notebook, failure_reason


def _make_manager_class(
    launcher: Launcher, working_directory: Path, temporary_directory: Path
) -> type[AsyncKernelManager]:
    """Bind the arguments in a kernel manager class, because nbclient instantiates it itself."""

    class KernelManager(AsyncKernelManager):
        # An installed kernel of the notebook's name may belong to another environment.
        @property
        def kernel_spec(self) -> KernelSpec:
            command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
            command.append("--log-level=ERROR")
            command.append(f"--IPKernelApp.exec_files={temporary_directory}/{_SETUP_FILE}")
            return KernelSpec(argv=command, language="python")

        async def start_kernel(self, **kwargs: Any) -> None:
            self.connection_file = str(temporary_directory / "connection.json")
            self.provisioner = ForkingProvisioner(
                launcher, working_directory, kernel_spec=self.kernel_spec, parent=self
            )
            await super().start_kernel(**kwargs)

        async def shutdown_kernel(self, now: bool = False, restart: bool = False) -> None:
            await super().shutdown_kernel(now=True, restart=restart)  # all outputs are saved

    return KernelManager


def _describe_cell_error(error: papermill.PapermillExecutionError, template: Template) -> str:
    """Format `error`, and identify its cell if the user wrote or edited that."""
    message = error.evalue if error.ename in _USER_ERROR_NAMES else f"{error.ename}: {error.evalue}"
    if is_builtin_cell(error.source):
        return message
    first_line = error.source.strip().splitlines()[0][:60]
    return f"Your own cell in {template.name}, which starts {first_line!r}, raised {message}"


def _detect_early_exit(notebook: NotebookNode) -> str | None:
    """Return a failure reason if a cell did not run: papermill treats `sys.exit()` as success."""
    for cell in notebook.cells:
        if cell.cell_type == "code" and cell.metadata.papermill.status != "completed":
            return (
                "The template exited before its end. Remove sys.exit(), or raise an exception "
                "that describes the problem."
            )
    return None

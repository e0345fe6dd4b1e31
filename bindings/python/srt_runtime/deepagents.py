"""A sandbox backend for Deep Agents."""

import os

from deepagents.backends.protocol import (
    ExecuteResponse,
    FileDownloadResponse,
    FileOperationError,
    FileUploadResponse,
)
from deepagents.backends.sandbox import BaseSandbox

from . import Sandbox

ERRORS: dict[type[OSError], FileOperationError] = {
    FileNotFoundError: "file_not_found",
    PermissionError: "permission_denied",
    IsADirectoryError: "is_directory",
}


class SrtSandbox(BaseSandbox):
    """Runs the agent's commands and file tools in ``box``. ``timeout`` is in seconds."""

    def __init__(self, box: Sandbox, *, timeout: int = 1800) -> None:
        self.box, self.timeout = box, timeout

    @property
    def id(self) -> str:
        return self.box.name or str(self.box.workspace)

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        # As input, since a script can be longer than an argument may be.
        script = f"{{ {command}\n}} < /dev/null 2>&1"
        result = self.box.run(
            ["bash"], input=script, timeout=(self.timeout if timeout is None else timeout) or None
        )
        refusals = [
            f"\nThe sandbox refused {one.operation} {one.target} ({one.rule})"
            for one in result.violations[:20]
        ]
        told = "".join(refusals) if result.exit_code else ""
        return ExecuteResponse(
            output=result.output + told, exit_code=result.exit_code, truncated=result.truncated
        )

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [
            FileUploadResponse(path=path, error=self._transfer(path, content)[1]) for path, content in files
        ]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [FileDownloadResponse(path, *self._transfer(path, None)) for path in paths]

    def _transfer(self, path: str, content: bytes | None) -> tuple[bytes | None, FileOperationError | None]:
        if not os.path.isabs(path):
            return None, "invalid_path"
        try:
            if content is None:
                return self.box.read_file(path), None
            self.box.write_file(path, content)
            return None, None
        except OSError as error:
            return None, ERRORS.get(type(error), "invalid_path")

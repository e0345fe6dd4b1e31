"""The ``srt`` sandbox provider for Inspect. Each sample gets a new workspace."""

import errno
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any, Literal, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    sandboxenv,
)

from . import AsyncSandbox


def _refuse_user(user: str | None) -> None:
    if user is not None:
        raise PermissionError(f"a sandbox has one user, and cannot act as {user}")


@sandboxenv(name="srt")
class SrtSandboxEnvironment(SandboxEnvironment):
    """Its configuration is the path of a JSON settings file. Without one only the workspace can be written."""

    def __init__(self, box: AsyncSandbox) -> None:
        super().__init__()
        self.box = box

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        settings: dict[str, Any] = {"filesystem": {"allowWrite": ["."]}}
        if isinstance(config, str):
            settings = json.loads(Path(config).read_bytes())
        box = AsyncSandbox(settings, workspace=tempfile.mkdtemp(prefix="srt-sample-"))
        return {"default": cls(await box.__aenter__())}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            box = environment.as_type(cls).box
            await box.close()
            shutil.rmtree(box.blocking.workspace, ignore_errors=True)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        _refuse_user(user)
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        result = await self.box.run(
            cmd, input=input or b"", timeout=timeout, cwd=cwd or ".", env=env, max_output=limit
        )
        if result.timed_out:
            raise TimeoutError(f"the command ran longer than {timeout} seconds")
        if result.exit_code == 126 and result.stderr.startswith("srt:"):
            raise PermissionError(result.stderr)
        if result.truncated:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, result.output)
        return ExecResult(result.exit_code == 0, result.exit_code, result.stdout, result.stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        _refuse_user(user)
        await self.box.write_file(file, contents)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        _refuse_user(user)
        try:
            content = await self.box.read_file(file, max_size=SandboxEnvironmentLimits.MAX_READ_FILE_SIZE)
        except OSError as error:
            if error.errno == errno.EFBIG:
                raise OutputLimitExceededError(
                    SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None
                ) from error
            raise
        return content.decode() if text else content

"""A sandbox client for the OpenAI Agents SDK."""

import io
import shutil
import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from agents.sandbox import ExecResult, Manifest, User
from agents.sandbox.errors import (
    ExecTimeoutError,
    WorkspaceArchiveReadError,
    WorkspaceArchiveWriteError,
    WorkspaceReadNotFoundError,
)
from agents.sandbox.session import BaseSandboxClient, BaseSandboxSession, SandboxSession, SandboxSessionState
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot

from . import AsyncSandbox


class SrtSandboxSessionState(SandboxSessionState):
    type: Literal["srt"] = "srt"
    owns_workspace: bool = False


class SrtSandboxSession(BaseSandboxSession):
    """Every command, read and write goes through the sandbox."""

    def __init__(self, state: SrtSandboxSessionState, box: AsyncSandbox) -> None:
        self.state, self.box, self._is_open = state, box, True

    async def _exec_internal(self, *command: str | Path, timeout: float | None = None) -> ExecResult:
        result = await self.box.run(
            command, timeout=timeout, env=await self.state.manifest.environment.resolve()
        )
        if result.timed_out:
            raise ExecTimeoutError(command=command, timeout_s=timeout)
        return ExecResult(stdout=result.stdout_bytes, stderr=result.stderr_bytes, exit_code=result.exit_code)

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        try:
            return io.BytesIO(await self.box.read_file(self.normalize_path(path)))
        except FileNotFoundError as error:
            raise WorkspaceReadNotFoundError(path=path, cause=error) from error
        except OSError as error:
            raise WorkspaceArchiveReadError(path=path, cause=error) from error

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        try:
            await self.box.write_file(self.normalize_path(path, for_write=True), data.read())
        except OSError as error:
            raise WorkspaceArchiveWriteError(path=path, cause=error) from error

    async def running(self) -> bool:
        return self._is_open

    async def persist_workspace(self) -> io.IOBase:
        skipped = [f"--exclude=./{path}" for path in self._persist_workspace_skip_relpaths()]
        result = await self.box.run(["tar", "-cf", "-", *skipped, "."], max_output=1 << 31)
        if result.exit_code or result.truncated:
            raise WorkspaceArchiveReadError(
                path=self.box.blocking.workspace, context={"stderr": result.stderr}
            )
        return io.BytesIO(result.stdout_bytes)

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        result = await self.box.run(["tar", "-xf", "-"], input=data.read())
        if result.exit_code:
            raise WorkspaceArchiveWriteError(
                path=self.box.blocking.workspace, context={"stderr": result.stderr}
            )

    async def _shutdown_backend(self) -> None:
        self._is_open = False
        await self.box.close()


class SrtSandboxClient(BaseSandboxClient[None]):
    """Makes sessions under ``settings``. Without them only the workspace can be written."""

    backend_id = "srt"
    supports_default_options = True

    def __init__(self, settings: Mapping[str, Any] | None = None) -> None:
        self.settings = {"filesystem": {"allowWrite": ["."]}} if settings is None else settings

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: None = None,
    ) -> SandboxSession:
        manifest, session_id = manifest or Manifest(), uuid.uuid4()
        is_new = manifest.root == Manifest().root
        if is_new:
            manifest = manifest.model_copy(update={"root": tempfile.mkdtemp(prefix="srt-session-")})
        stored = resolve_snapshot(snapshot, str(session_id))
        return await self.resume(
            SrtSandboxSessionState(
                session_id=session_id, manifest=manifest, snapshot=stored, owns_workspace=is_new
            )
        )

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        if not isinstance(state, SrtSandboxSessionState):
            raise TypeError("that is not the state of an srt session")
        Path(state.manifest.root).mkdir(parents=True, exist_ok=True)
        box = await AsyncSandbox(self.settings, workspace=state.manifest.root).__aenter__()
        return self._wrap_session(SrtSandboxSession(state, box))

    async def delete(self, session: SandboxSession) -> SandboxSession:
        if isinstance(session.state, SrtSandboxSessionState) and session.state.owns_workspace:
            shutil.rmtree(session.state.manifest.root, ignore_errors=True)
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return SrtSandboxSessionState.model_validate(payload)

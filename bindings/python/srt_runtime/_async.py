"""The same for asyncio. Each wait has a thread of its own, so no pool bounds how many commands run."""

import asyncio
import concurrent.futures
import inspect
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, TypeVar

from ._link import SandboxError
from ._process import Process, Result, Stream
from ._sandbox import Access, Answer, Command, Question, Sandbox, StrPath, Undone, finish

T = TypeVar("T")


async def _aside(work: Callable[[], T]) -> T:
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(outcome)


class AsyncProcess:
    """A command that runs. ``async for`` gives its output as it comes."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self.kill = process.kill

    async def write(self, data: bytes) -> None:
        """Writes to the command's input."""
        await _aside(lambda: self._process.stdin.write(data))

    def close_stdin(self) -> None:
        self._process.stdin.close()

    async def wait(self) -> Result:
        return await _aside(self._process.wait)

    async def __aiter__(self) -> AsyncIterator[tuple[Stream, bytes]]:
        chunks = iter(self._process)
        while chunk := await _aside(lambda: next(chunks, None)):
            yield chunk


class AsyncSandbox:
    """A `Sandbox` for ``async with``. ``ask`` may be a coroutine function, and a cancelled ``run`` ends its command."""

    def __init__(
        self,
        settings: Mapping[str, Any] | None = None,
        *,
        workspace: StrPath = ".",
        ask: Callable[[Question], Answer | Awaitable[Answer]] | None = None,
        max_output: int = 16 << 20,
    ) -> None:
        self._settings, self._workspace, self._ask, self._max_output = settings, workspace, ask, max_output
        self._box: Sandbox | None = None

    @property
    def blocking(self) -> Sandbox:
        """The same sandbox, with the blocking interface."""
        if self._box is None:
            raise SandboxError("the sandbox is not open; use `async with`")
        return self._box

    async def __aenter__(self) -> "AsyncSandbox":
        loop, callback = asyncio.get_running_loop(), self._ask

        async def answer(question: Question) -> Answer:
            given = callback(question) if callback else "no"
            return await given if inspect.isawaitable(given) else given

        def ask(question: Question) -> Answer:
            return asyncio.run_coroutine_threadsafe(answer(question), loop).result()

        self._box = await _aside(
            lambda: Sandbox(
                self._settings,
                workspace=self._workspace,
                ask=ask if callback else None,
                max_output=self._max_output,
            )
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await _aside(self.blocking.close)

    async def start(
        self,
        command: Command,
        *,
        timeout: float | None = None,
        cwd: StrPath = ".",
        env: Mapping[str, str] | None = None,
    ) -> AsyncProcess:
        return AsyncProcess(self.blocking.start(command, timeout=timeout, cwd=cwd, env=env))

    async def run(
        self,
        command: Command,
        *,
        input: str | bytes = b"",
        timeout: float | None = None,
        cwd: StrPath = ".",
        env: Mapping[str, str] | None = None,
        max_output: int | None = None,
    ) -> Result:
        process = self.blocking.start(command, timeout=timeout, cwd=cwd, env=env, max_output=max_output)
        try:
            return await _aside(lambda: finish(process, input))
        except asyncio.CancelledError:
            process.kill()
            raise

    async def read_file(self, path: StrPath, *, max_size: int = 1 << 30) -> bytes:
        return await _aside(lambda: self.blocking.read_file(path, max_size=max_size))

    async def write_file(self, path: StrPath, content: str | bytes) -> None:
        await _aside(lambda: self.blocking.write_file(path, content))

    async def allow(self, access: Access, target: StrPath | int) -> None:
        await _aside(lambda: self.blocking.allow(access, target))

    async def revoke(self, access: Access, target: StrPath | int) -> None:
        await _aside(lambda: self.blocking.revoke(access, target))

    async def history(self) -> list[dict[str, Any]]:
        return await _aside(self.blocking.history)

    async def diff(self, run: int | None = None, path: StrPath | None = None) -> str:
        return await _aside(lambda: self.blocking.diff(run, path))

    async def undo(
        self,
        run: int | None = None,
        path: StrPath | None = None,
        *,
        force: bool = False,
        dry_run: bool = False,
    ) -> Undone:
        return await _aside(lambda: self.blocking.undo(run, path, force=force, dry_run=dry_run))

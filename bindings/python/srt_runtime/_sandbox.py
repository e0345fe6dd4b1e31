"""The blocking interface."""

import collections
import contextlib
import errno
import json
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

from ._link import Link, Message, SandboxError, error_of, program, text
from ._process import Process, Result

Command = str | Sequence[str | os.PathLike[str]]
StrPath = str | os.PathLike[str]
Access = Literal["read", "write", "connect", "publish"]
Answer = Literal["once", "run", "no"]

# Seatbelt confines one command and its children, so on macOS each has a sandbox of its own.
IS_LASTING = sys.platform == "linux"
FILE_ERRORS = [
    errno.ENOENT,
    errno.EISDIR,
    errno.ENOTDIR,
    errno.EACCES,
    errno.EPERM,
    errno.ENOSPC,
    errno.ENAMETOOLONG,
]


@dataclass(frozen=True)
class Question:
    """An act that no rule decides, or that an ask rule names."""

    access: str
    target: str
    program: str | None


@dataclass(frozen=True)
class Undone:
    """What an undo has restored, and what it has left alone, with the reasons."""

    restored: list[str]
    left: dict[str, str]


def _pipe() -> tuple[IO[bytes], IO[bytes]]:
    reading, writing = os.pipe()
    return open(reading, "rb", 0), open(writing, "wb", 0)


class _Owner:
    """The connection on which a lasting sandbox was created. The sandbox ends with it."""

    def __init__(self, link: Link, ask: Callable[[Link, Message], None]) -> None:
        self.link = link
        self.started: Future[Message] = Future()
        self._waiting: collections.deque[Future[Message]] | None = collections.deque([self.started])
        self._lock = threading.Lock()
        threading.Thread(target=self._follow, args=[ask], name="srt-sandbox", daemon=True).start()

    @property
    def has_ended(self) -> bool:
        return self._waiting is None

    def request(self, message: Message) -> Future[Message]:
        outcome: Future[Message] = Future()
        with self._lock:
            if self._waiting is None:
                raise SandboxError("the sandbox has ended")
            self._waiting.append(outcome)
            self.link.send(message)
        return outcome

    def _follow(self, ask: Callable[[Link, Message], None]) -> None:
        cause = SandboxError("the sandbox has ended")
        try:
            for message in self.link.messages():
                if message["type"] == "question":
                    ask(self.link, message)
                elif message["type"] == "error" and self._waiting:
                    self._waiting.popleft().set_exception(error_of(message))
                elif message["type"] in ("done", "description") and self._waiting:
                    self._waiting.popleft().set_result(message)
        except SandboxError as error:
            cause = error
        with self._lock:
            waiting = list(self._waiting or [])
            self._waiting = None
        self.link.socket.close()
        for outcome in waiting:
            outcome.set_exception(cause)

    def close(self) -> None:
        self.link.send({"type": "close"})
        if self.link.process:
            self.link.process.wait()


class _Asker:
    """Puts each question to the callback, on a thread of its own. An exception means no."""

    def __init__(self, callback: Callable[[Question], Answer] | None) -> None:
        self.callback = callback
        self.owner: Future[_Owner] = Future()

    def __call__(self, link: Link, message: Message) -> None:
        threading.Thread(target=self._answer, args=[link, message], daemon=True).start()

    def _answer(self, link: Link, message: Message) -> None:
        reply = {"type": "answer", "id": message["id"], "answer": "no"}
        try:
            answer = self.callback and self.callback(
                Question(message["access"], message["target"], message["program"])
            )
            reply["answer"] = answer if answer in ("once", "run") else "no"
        finally:
            (self.owner.result().request if IS_LASTING else link.send)(reply)


class Sandbox:
    """Rules, a workspace, and on Linux the processes, loopback and temporary files that its commands share.

    ``settings`` are those of a settings file, whose relative paths start at ``workspace``. With ``ask``, a
    write or connection that no rule names waits for that callback. ``max_output`` bounds each stream of a result.
    """

    def __init__(
        self,
        settings: Mapping[str, Any] | None = None,
        *,
        workspace: StrPath = ".",
        ask: Callable[[Question], Answer] | None = None,
        max_output: int = 16 << 20,
    ) -> None:
        self.workspace = Path(workspace).resolve(strict=True)
        self.max_output = max_output
        self.name = ""
        """What ``srt --in`` and ``srt-runtime allow --name`` know it by."""
        self._create = {
            "type": "create",
            "settings": json.loads(json.dumps(dict(settings or {}), default=os.fspath)),
            "asks": ["write", "connect"] if ask else [],
        }
        self._ask = _Asker(ask)
        self._owner: _Owner | None = None
        if not IS_LASTING:
            self.run(["true"])
            return
        link = Link.start(
            [], self._create, cwd=self.workspace, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL
        )
        self._owner = _Owner(link, self._ask)
        self._ask.owner.set_result(self._owner)
        self._close = weakref.finalize(self, self._owner.close)
        description = self._owner.started.result()
        self.name, self._socket = description["name"], Path(description["socket"])

    def __enter__(self) -> "Sandbox":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the sandbox and all that runs in it."""
        if self._owner:
            self._close()

    def start(
        self,
        command: Command,
        *,
        timeout: float | None = None,
        cwd: StrPath = ".",
        env: Mapping[str, str] | None = None,
        max_output: int | None = None,
    ) -> Process:
        """Starts a command in the background. A string is for ``bash``, and ``env`` adds to this program's variables."""
        words: list[StrPath] = ["bash", "-c", command] if isinstance(command, str) else list(command)
        variables = env and [[text(name), text(value)] for name, value in {**os.environ, **env}.items()]
        common = {
            "environment": variables or None,
            "timeoutMs": None if timeout is None else max(1, round(timeout * 1000)),
        }
        if self._owner and (self._owner.has_ended or not self._close.alive):
            raise SandboxError("the sandbox has ended")
        with contextlib.ExitStack() as stack:
            (stdin, to_stdin), (from_stdout, stdout), (from_stderr, stderr) = _pipe(), _pipe(), _pipe()
            theirs = [stack.enter_context(end).fileno() for end in (stdin, stdout, stderr)]
            if self._owner:
                spawn = {"type": "spawn", "command": [text(word) for word in words], "directory": text(cwd)}
                link = Link.dial(self._socket, {**spawn, **common}, theirs)
            else:
                arguments = ["--workspace", str(self.workspace), "--", *map(os.fsdecode, words)]
                pipes = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
                link = Link.start(arguments, {**self._create, **common}, cwd=self.workspace / cwd, **pipes)
        most = self.max_output if max_output is None else max_output
        return Process(link, [to_stdin, from_stdout, from_stderr], most, self._ask)

    def run(
        self,
        command: Command,
        *,
        input: str | bytes = b"",
        timeout: float | None = None,
        cwd: StrPath = ".",
        env: Mapping[str, str] | None = None,
        max_output: int | None = None,
    ) -> Result:
        """Runs a command to its end. After ``timeout`` seconds it is ended, with all that it has started."""
        return finish(self.start(command, timeout=timeout, cwd=cwd, env=env, max_output=max_output), input)

    def read_file(self, path: StrPath, *, max_size: int = 1 << 30) -> bytes:
        """Reads a file as a command would. A refusal raises the ``OSError`` that the command would get."""
        result = self._on_file(
            ["head", "-c", str(max_size + 1), "--", self.workspace / path], path, b"", max_size
        )
        if result.truncated:
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG), os.fspath(path))
        return result.stdout_bytes

    def write_file(self, path: StrPath, content: str | bytes) -> None:
        """Writes a file as a command would, and makes the folders above it."""
        whole = self.workspace / path
        self._on_file(
            ["sh", "-c", 'mkdir -p -- "$0" && exec tee -- "$1" > /dev/null', whole.parent, whole],
            path,
            content,
            0,
        )

    def _on_file(self, command: Command, path: StrPath, content: str | bytes, max_size: int) -> Result:
        result = self.run(command, input=content, env={"LC_ALL": "C"}, max_output=max(max_size, 1 << 16))
        if result.exit_code != 0:
            ending = result.stderr.strip()
            code = next((code for code in FILE_ERRORS if ending.endswith(os.strerror(code))), None)
            code = code or (errno.EACCES if ending.endswith(os.strerror(errno.EROFS)) else errno.EIO)
            raise OSError(code, os.strerror(code), os.fspath(path))
        return Result(
            **{**vars(result), "truncated": len(result.stdout_bytes) > max_size or result.truncated}
        )

    def allow(self, access: Access, target: StrPath | int) -> None:
        """Widens the sandbox, for running commands too."""
        self._change("grant", access, target)

    def revoke(self, access: Access, target: StrPath | int) -> None:
        """Narrows it. Connections that are now denied close, and open files stay open."""
        self._change("revoke", access, target)

    def _change(self, verb: str, access: Access, target: StrPath | int) -> None:
        if self._owner is None:
            raise SandboxError("on macOS a sandbox's rules are fixed; make another, or pass `ask`")
        named = str(target) if isinstance(target, int) else os.fspath(target)
        if access in ("read", "write"):
            named = str(self.workspace / os.path.expanduser(named))
        self._owner.request({"type": verb, "access": access, "target": named}).result()

    def history(self) -> list[dict[str, Any]]:
        """The recorded runs of the workspace, oldest first. It needs ``record`` in the settings."""
        runs: list[dict[str, Any]] = json.loads(self._tool("history", None, None, "--json"))
        return runs

    def diff(self, run: int | None = None, path: StrPath | None = None) -> str:
        """A patch of what ``run``, or else the last run that changed something, has changed."""
        return self._tool("diff", run, path).decode(errors="surrogateescape")

    def undo(
        self,
        run: int | None = None,
        path: StrPath | None = None,
        *,
        force: bool = False,
        dry_run: bool = False,
    ) -> Undone:
        """Puts that back, but for what someone else has changed too."""
        undone = json.loads(
            self._tool("undo", run, path, "--json", *["--force"] * force, *["--dry-run"] * dry_run)
        )
        return Undone(undone["restored"], {left["path"]: left["reason"] for left in undone["left"]})

    def _tool(self, verb: str, run: int | None, path: StrPath | None, *flags: str) -> bytes:
        selection = [str(part) for part in (run, path and self.workspace / path) if part is not None]
        done = subprocess.run(
            [program("srt-runtime"), verb, *flags, *selection], cwd=self.workspace, capture_output=True
        )
        if done.returncode not in (0, 1):
            raise SandboxError(done.stderr.decode(errors="replace").strip())
        return done.stdout


def finish(process: Process, input: str | bytes) -> Result:
    """Gives a command its input and waits for it. If we are interrupted, so is the command."""
    try:
        process.feed(input.encode() if isinstance(input, str) else input)
        return process.wait()
    except BaseException:
        process.kill()
        raise

"""A command that runs in a sandbox, and what it leaves."""

import collections
import contextlib
import os
import selectors
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Literal

from ._link import Link, Message, SandboxError, error_of

MAX_VIOLATIONS = 1000

Stream = Literal["stdout", "stderr"]


@dataclass(frozen=True)
class Violation:
    """Something that the sandbox refused."""

    operation: str
    target: str
    rule: str
    program: str | None
    fix: dict[str, str] | None
    """The ``action``, ``key`` and ``value`` of the setting that would allow it."""


@dataclass(frozen=True)
class Result:
    """How a command ended."""

    exit_code: int
    stdout_bytes: bytes
    stderr_bytes: bytes
    violations: list[Violation]
    timed_out: bool
    """The sandbox ended it. A status of 124 of its own does not count."""
    truncated: bool
    """It wrote more than ``max_output`` to a stream."""
    run: int | None
    """Its id in the history, if the settings have ``record``."""

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")

    @property
    def output(self) -> str:
        """``stdout``, and then ``stderr``."""
        return self.stdout + self.stderr


class Process:
    """A command that runs. Iterating gives its output as it comes, in pairs of a stream's name and bytes."""

    def __init__(
        self, link: Link, stdio: Sequence[IO[bytes]], max_output: int, ask: Callable[[Link, Message], None]
    ) -> None:
        self._link, self._max_output, self._ask = link, max_output, ask
        self._stdin, self._stdout, self._stderr = stdio
        self._changed = threading.Condition()
        self._kept: dict[Stream, bytearray] = {"stdout": bytearray(), "stderr": bytearray()}
        self._unread: collections.deque[tuple[Stream, bytes]] = collections.deque()
        self._unread_size = 0
        self._truncated = False
        self._violations: list[Violation] = []
        self._outcome: Result | SandboxError | None = None
        threading.Thread(target=self._follow, name="srt-command", daemon=True).start()

    @property
    def stdin(self) -> IO[bytes]:
        """The command's input. Close it to give the end of the file."""
        return self._stdin

    def feed(self, data: bytes) -> None:
        """Writes ``data`` to the command's input, and closes that."""
        with contextlib.suppress(BrokenPipeError), self.stdin:
            rest = memoryview(data)
            while rest:
                rest = rest[self.stdin.write(rest) :]

    def kill(self) -> None:
        """Ends the command and all that it has started."""
        self._link.send({"type": "signal", "signal": signal.SIGKILL, "tree": True})
        if self._link.process:
            self._link.send({"type": "close"})

    def wait(self, timeout: float | None = None) -> Result:
        """Waits for its end. After ``timeout`` seconds it raises ``TimeoutError``, and the command goes on."""
        with self._changed:
            outcome = self._changed.wait_for(lambda: self._outcome, timeout)
        if outcome is None:
            raise TimeoutError("the command still runs")
        if isinstance(outcome, SandboxError):
            raise outcome
        return outcome

    def __iter__(self) -> Iterator[tuple[Stream, bytes]]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unread or self._outcome)
                if not self._unread:
                    return
                chunk = self._unread.popleft()
                self._unread_size -= len(chunk[1])
            yield chunk

    def _take(self, stream: Stream, data: bytes) -> None:
        with self._changed:
            room = self._max_output - len(self._kept[stream])
            self._kept[stream] += data[:room]
            self._truncated |= len(data) > room
            self._unread.append((stream, data))
            self._unread_size += len(data)
            # A reader that is this far behind loses the oldest.
            while self._unread_size > self._max_output and len(self._unread) > 1:
                self._unread_size -= len(self._unread.popleft()[1])
            self._changed.notify_all()

    def _read(self, selector: selectors.BaseSelector, key: selectors.SelectorKey) -> None:
        data = os.read(key.fd, 1 << 20)
        if not data:
            selector.unregister(key.fd)
        elif self._outcome is None:
            self._take(key.data, data)

    def _hear(self, selector: selectors.BaseSelector) -> Message:
        """Gives the ``exited`` message."""
        while True:
            for key, _ in selector.select():
                if key.data:
                    self._read(selector, key)
                    continue
                messages = self._link.receive()
                if messages is None:
                    raise SandboxError("the sandbox has ended")
                for message in messages:
                    if message["type"] == "exited":
                        return message
                    if message["type"] == "error":
                        raise error_of(message)
                    if message["type"] == "question":
                        self._ask(self._link, message)
                    event = message.get("event")
                    if event and not event["allowed"] and len(self._violations) < MAX_VIOLATIONS:
                        details = event["rule"]["key"], event.get("program"), event.get("fix")
                        self._violations.append(Violation(event["operation"], event["target"], *details))

    def _follow(self) -> None:
        link, process = self._link, self._link.process
        with selectors.DefaultSelector() as selector, self._stdout, self._stderr:
            selector.register(self._stdout, selectors.EVENT_READ, "stdout")
            selector.register(self._stderr, selectors.EVENT_READ, "stderr")
            selector.register(link.socket, selectors.EVENT_READ)
            outcome: Result | SandboxError
            try:
                ending = self._hear(selector)
                # One read empties a pipe. What comes after that is from a process that it has left running.
                for key, _ in selector.select(0):
                    if key.data:
                        self._read(selector, key)
                stdout, stderr = map(bytes, self._kept.values())
                outcome = Result(
                    ending["status"],
                    stdout,
                    stderr,
                    self._violations,
                    ending["timedOut"],
                    self._truncated,
                    ending.get("run"),
                )
            except SandboxError as error:
                outcome = error
                if process:
                    process.kill()
            with self._changed:
                self._outcome = outcome
                self._changed.notify_all()
            selector.unregister(link.socket)
            link.socket.close()
            if process:
                process.wait()
            # Such a process would die of a closed pipe.
            while selector.get_map():
                for key, _ in selector.select():
                    self._read(selector, key)

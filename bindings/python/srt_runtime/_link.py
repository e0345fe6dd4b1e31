"""Starting an ``srt`` process, and speaking the control protocol with it."""

import array
import contextlib
import functools
import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

RELEASE = "0.1.0"
PROTOCOL = 1

Message = dict[str, Any]


class SandboxError(Exception):
    """The sandbox could not start, has ended, or has refused a request."""


class SettingsError(SandboxError, ValueError):
    """The settings cannot be enforced. The message names the key."""


class ReleaseError(SandboxError):
    """This package and the ``srt`` that it found are of different releases."""


def error_of(message: Message) -> SandboxError:
    return (SettingsError if message["kind"] == "settings" else SandboxError)(message["message"])


@functools.cache
def program(name: str) -> str:
    """Finds ``srt`` or ``srt-runtime``: in ``SRT_RUNTIME_BIN``, or where the wheel put it."""
    chosen = os.environ.get("SRT_RUNTIME_BIN")
    site = Path(__file__).parent.parent
    installed = [sysconfig.get_path("scripts"), str(site.parent.parent.parent / "bin"), str(site / "bin")]
    found = shutil.which(name, path=chosen or os.pathsep.join(installed))
    if found is None:
        raise SandboxError(
            f"cannot find {name}; install the wheel again, or set SRT_RUNTIME_BIN to its folder"
        )
    return os.path.abspath(found)


def text(value: str | os.PathLike[str]) -> str | list[int]:
    """An argument or a path as the protocol has it."""
    data = os.fsencode(value)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


class Link:
    """A connection to an ``srt``, with the process if it was started for it."""

    def __init__(self, connection: socket.socket, process: "subprocess.Popen[bytes] | None" = None) -> None:
        self.socket, self.process = connection, process
        self._sending = threading.Lock()
        self._unread = b""
        self.send({"type": "hello", "protocol": PROTOCOL, "release": RELEASE})

    @classmethod
    def start(cls, arguments: Sequence[str], first: Message, **options: Any) -> "Link":
        """Starts an ``srt --linked``."""
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [program("srt"), "--linked", "--quiet", *arguments],
                env={**os.environ, "SRT_LINK_FD": str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                **options,
            )
        link = cls(ours, process)
        link.send(first)
        return link

    @classmethod
    def dial(cls, path: Path, first: Message, fds: Sequence[int]) -> "Link":
        """Connects to a sandbox that runs."""
        connection = socket.socket(socket.AF_UNIX)
        try:
            # A socket's address has room for about a hundred bytes.
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                connection.connect(f"/proc/self/fd/{folder}/{path.name}")
            finally:
                os.close(folder)
        except (FileNotFoundError, ConnectionRefusedError):
            connection.close()
            raise SandboxError("the sandbox has ended") from None
        link = cls(connection)
        link.send(first, fds)
        return link

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        """An ``srt`` that has gone is noticed by whoever reads from it."""
        line = json.dumps(message).encode() + b"\n"
        flags = socket.MSG_NOSIGNAL if sys.platform == "linux" else 0
        with self._sending, contextlib.suppress(OSError):
            if fds:
                rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))
                line = line[self.socket.sendmsg([line], [rights], flags) :]
            self.socket.sendall(line, flags)

    def receive(self) -> list[Message] | None:
        """Waits for more, and gives the messages that are now whole. At the end it gives ``None``."""
        try:
            data = self.socket.recv(1 << 16)
        except OSError:
            return None
        *lines, self._unread = (self._unread + data).split(b"\n")
        messages: list[Message] = [json.loads(line) for line in lines]
        for message in messages:
            if message["type"] == "hello" and message["release"] != RELEASE:
                raise ReleaseError(
                    f"this package is release {RELEASE}, and {program('srt')} is {message['release']}"
                )
        return messages if data else None

    def messages(self) -> Iterator[Message]:
        while (batch := self.receive()) is not None:
            yield from batch

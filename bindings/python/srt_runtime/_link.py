"""Starting an ``srt`` process, and speaking the control protocol with it."""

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
    """One ``srt --linked`` and the connection to it."""

    def __init__(self, arguments: Sequence[str], first: Message, **options: Any) -> None:
        self.socket, theirs = socket.socketpair()
        self._sending = threading.Lock()
        self._unread = b""
        with theirs:
            self.process: subprocess.Popen[bytes] = subprocess.Popen(
                [program("srt"), "--linked", "--quiet", *arguments],
                env={**os.environ, "SRT_LINK_FD": str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                bufsize=0,
                **options,
            )
        self.send({"type": "hello", "protocol": PROTOCOL, "release": RELEASE})
        self.send(first)

    def send(self, message: Message) -> None:
        """An ``srt`` that has gone is noticed by whoever reads from it."""
        line = json.dumps(message).encode() + b"\n"
        with self._sending, contextlib.suppress(OSError):
            self.socket.sendall(line, socket.MSG_NOSIGNAL if sys.platform == "linux" else 0)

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

"""Runs commands in a sandbox that limits what they may read, write and reach."""

from ._async import AsyncProcess, AsyncSandbox
from ._link import RELEASE as __version__
from ._link import ReleaseError, SandboxError, SettingsError
from ._process import Process, Result, Violation
from ._sandbox import Answer, Question, Sandbox, Undone

__all__ = [
    "Answer",
    "AsyncProcess",
    "AsyncSandbox",
    "Process",
    "Question",
    "ReleaseError",
    "Result",
    "Sandbox",
    "SandboxError",
    "SettingsError",
    "Undone",
    "Violation",
    "__version__",
]

import os
from collections.abc import AsyncIterator

import pytest
from inspect_ai.util import SandboxEnvironment
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from srt_runtime.inspect import SrtSandboxEnvironment


@pytest.fixture
async def sandbox_env(request: pytest.FixtureRequest) -> AsyncIterator[SandboxEnvironment]:
    name = request.node.originalname
    if name.endswith("_user"):
        pytest.xfail("it needs root, to make another user")
    if os.getuid() == 0 and name.endswith(("without_permissions", "not_allowed")):
        pytest.xfail("no mode shuts root out")
    environments = await SrtSandboxEnvironment.sample_init("task", None, {})
    yield environments["default"]
    await SrtSandboxEnvironment.sample_cleanup("task", None, environments, False)

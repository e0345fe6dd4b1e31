from collections.abc import Iterator

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

from srt_runtime import Sandbox
from srt_runtime.deepagents import SrtSandbox


class TestSrtSandbox(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self, tmp_path_factory: pytest.TempPathFactory) -> Iterator[SrtSandbox]:
        with Sandbox({"filesystem": {"allowWrite": ["."]}}, workspace=tmp_path_factory.mktemp("work")) as box:
            yield SrtSandbox(box)

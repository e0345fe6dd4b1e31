import asyncio
import json
import os
import signal
import subprocess
import sys
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import pytest

import srt_runtime
from srt_runtime import Answer, AsyncSandbox, Question, Sandbox, SandboxError, SettingsError

WRITABLE = {"filesystem": {"allowWrite": ["."]}}


@pytest.fixture
def work(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "work"


@pytest.fixture
def box(work: Path) -> Iterator[Sandbox]:
    with Sandbox({**WRITABLE, "record": True}) as box:
        yield box


def test_a_result_has_the_status_the_output_and_the_refusals(box: Sandbox, work: Path) -> None:
    result = box.run("cat; echo $A >&2; touch in ../out 2>&-", input="x" * 500_000, env={"A": "b"})
    assert (result.exit_code, len(result.stdout), result.stderr) == (1, 500_000, "b\n")
    assert [one.target for one in result.violations] == [str(work.parent / "out")]
    assert (work / "in").exists()
    bounded = box.run(["head", "-c", "1M", "/dev/zero"], max_output=10)
    assert (bounded.stdout_bytes, bounded.truncated) == (bytes(10), True)


def test_a_status_of_124_is_no_timeout(box: Sandbox) -> None:
    results = [box.run(line, timeout=time) for line, time in [("exit 124", 60), ("sleep 600", 0.1)]]
    assert [(one.exit_code, one.timed_out) for one in results] == [(124, False), (124, True)]


def test_a_command_streams_and_its_daemon_lives_on(box: Sandbox) -> None:
    process = box.start("read line; echo $line; sleep 600")
    process.stdin.write(b"hello\n")
    assert next(iter(process)) == ("stdout", b"hello\n")
    process.kill()
    assert process.wait().exit_code == 137
    box.run("mkfifo go done; (cat go; echo chatter; echo alive > done) &")
    assert box.run("echo > go; cat done").stdout == "alive\n"


def test_files_grants_and_undo_go_by_the_rules(box: Sandbox, work: Path) -> None:
    box.write_file("d/a", b"\xff")
    box.write_file("b", "text\n")
    assert box.read_file("d/a") == b"\xff" and box.diff().endswith("+text\n")
    assert box.undo().restored == ["b"] and len(box.history()) == 4
    (work.parent / "other").mkdir()
    for error, path in [(FileNotFoundError, "b"), (IsADirectoryError, "d")]:
        with pytest.raises(error):
            box.read_file(path)
    box.allow("write", "../other")
    box.write_file("../other/x", "")
    box.revoke("write", "../other")
    with pytest.raises(PermissionError):
        box.write_file("../other/y", "")


def test_errors_are_typed_and_a_dead_sandbox_hangs_nothing(
    box: Sandbox, monkeypatch: pytest.MonkeyPatch
) -> None:
    with pytest.raises(SettingsError, match="filesystem.allowWrit"):
        Sandbox({"filesystem": {"allowWrit": []}})
    process = box.start("echo ready; sleep 600")
    next(iter(process))
    os.kill(int(box.name.split("-")[1]), signal.SIGKILL)
    for call in [process.wait, lambda: box.run("true"), lambda: box.allow("connect", "a.test")]:
        with pytest.raises(SandboxError):
            call()
    monkeypatch.setattr(srt_runtime._link, "RELEASE", "0.0.0")
    with pytest.raises(srt_runtime.ReleaseError, match="0.0.0"):
        Sandbox()


async def test_questions_cancelling_and_many_sandboxes(work: Path) -> None:
    async def ask(question: Question) -> Answer:
        return "once" if question.target.endswith("yes") else "no"

    async with AsyncSandbox(ask=ask) as box:
        assert [(await box.run(["mkdir", name])).exit_code for name in ["yes", "no"]] == [0, 1]
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(box.run("sleep 600"), 0.2)
        await box.run("while pgrep sleep; do :; done", timeout=60)
        assert [chunk async for chunk in await box.start("echo a")] == [("stdout", b"a\n")]
    boxes = [Sandbox() for _ in range(200)]
    assert [one.run(["echo", one.name]).stdout.strip() for one in boxes] == [one.name for one in boxes]
    for one in boxes:
        one.close()


def test_a_bad_grant_leaves_the_sandbox_running(work: Path) -> None:
    with Sandbox({"filesystem": {"allowWrite": [work]}}) as box:
        with pytest.raises(SandboxError, match="wrte"):
            box.allow("wrte", "..")  # type: ignore[arg-type]
        assert box.run("touch made").exit_code == 0
    with pytest.raises(SandboxError, match="has ended"):
        box.run("true")


def test_the_example_keeps_conversations_apart(work: Path) -> None:
    example = Path(__file__).parent.parent / "examples/conversations.py"
    with subprocess.Popen([sys.executable, example, ".", "0"], stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        port, direct = (
            server.stdout.readline().strip(),
            urllib.request.build_opener(urllib.request.ProxyHandler({})),
        )
        acts = [("a", b"echo 1 > f"), ("a", b"cat ../a/f"), ("b", b"cat ../a/f")]
        codes = [
            json.load(direct.open(f"http://127.0.0.1:{port}/{name}", line))["exit_code"]
            for name, line in acts
        ]
        server.kill()
    assert codes == [0, 0, 1]

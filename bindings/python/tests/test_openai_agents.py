import json
from collections.abc import AsyncIterator
from typing import Any

from agents import Model, ModelResponse, RunConfig, Runner, Usage
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Shell
from agents.sandbox.entries import File
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText

from srt_runtime.openai_agents import SrtSandboxClient


class Mock(Model):
    """Runs one command, and then says what came of it."""

    async def get_response(self, *arguments: Any, **named: Any) -> ModelResponse:
        last = (named["input"] if "input" in named else arguments[1])[-1]
        item: ResponseFunctionToolCall | ResponseOutputMessage
        if last.get("type") == "function_call_output":
            said = ResponseOutputText(type="output_text", text=last["output"], annotations=[])
            item = ResponseOutputMessage(
                id="m", type="message", role="assistant", status="completed", content=[said]
            )
        else:
            command = json.dumps({"cmd": "cat given; touch made && echo made; touch /usr/x || echo refused"})
            item = ResponseFunctionToolCall(
                type="function_call", call_id="c", name="exec_command", arguments=command
            )
        return ModelResponse(output=[item], usage=Usage(), response_id=None)

    def stream_response(self, *arguments: Any, **named: Any) -> AsyncIterator[Any]:
        raise NotImplementedError


async def test_an_agent_runs_its_command_in_the_sandbox() -> None:
    manifest = Manifest(entries={"given": File(content=b"from the manifest\n")})
    agent = SandboxAgent(name="a", model=Mock(), default_manifest=manifest, capabilities=[Shell()])
    config = RunConfig(sandbox=SandboxRunConfig(client=SrtSandboxClient()), tracing_disabled=True)
    output = (await Runner.run(agent, "go", run_config=config)).final_output
    assert all(text in output for text in ["from the manifest", "made", "refused"]), output

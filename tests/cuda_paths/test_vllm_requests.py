"""Each kind of request, through the CUDA wheel's own validation. No core process starts."""

import asyncio

import pytest

from support.asks import RESTRICTIONS_BY_KIND, make_request
from support.models import VOCABULARY_SIZE, create_marker_tokenizer, create_tiny_model, save_model
from tiltyard.configs.schema import EngineConfig, ModelConfig
from tiltyard.models.tokenization.chat_template import ChatTemplate
from tiltyard.rollout.engines.base import EngineError, SamplingRequest
from tiltyard.rollout.engines.factory import start_engine
from tiltyard.rollout.players.model_player import ModelPlayer


class RequestAcceptedError(Exception):
    """Raised in place of sending a validated request to vLLM's core."""


@pytest.fixture
def engine(machine, monkeypatch, tmp_path):
    from vllm.renderers import renderer_from_config
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.input_processor import InputProcessor

    def create_frontend(config, **_):
        processor = InputProcessor(config, renderer_from_config(config))

        def generate(prompt, params, request_id, lora_request):
            processor.process_inputs(
                request_id, prompt, params, ("generate",), lora_request=lora_request
            )
            raise RequestAcceptedError

        frontend = AsyncLLM.__new__(AsyncLLM)
        frontend.generate = generate
        return frontend

    monkeypatch.setattr(AsyncLLM, "from_vllm_config", create_frontend)
    directory = save_model(tmp_path, create_tiny_model(), create_marker_tokenizer())
    model_config = ModelConfig(name=str(directory), context=1024)
    engine = start_engine(EngineConfig(), model_config, gpu_memory_fraction=0.9)
    yield engine
    asyncio.run(engine.close())


def test_vllm_accepts_each_kind_of_request(engine):
    chat = ChatTemplate(create_marker_tokenizer())
    player, request = ModelPlayer(engine, chat, 1024, 120, None, 0.7), SamplingRequest((5, 6, 7))
    coroutines = [
        player.generate_reply(make_request(**arguments), seed=0)
        for arguments in RESTRICTIONS_BY_KIND.values()
    ]
    coroutines.append(
        engine.sample_choice(request, chat.encode_choices(["go 1", "go 10", "go 12", "go 125"]), 0)
    )
    coroutines.append(
        engine.compute_next_logits(request.prompt_ids, None, tuple(range(VOCABULARY_SIZE)))
    )
    for coroutine in coroutines:
        with pytest.raises(EngineError, match="RequestAcceptedError"):
            asyncio.run(coroutine)
    with pytest.raises(EngineError, match="allowed_token_ids"):
        asyncio.run(engine.compute_next_logits(request.prompt_ids, None, (0, VOCABULARY_SIZE)))


def test_a_closed_engine_raises_nothing_at_interpreter_exit(engine, monkeypatch):
    from vllm.v1.engine import async_llm

    asyncio.run(engine.close())
    with monkeypatch.context() as finalization:
        # Python sets module globals to None before it collects the remaining objects.
        finalization.setattr(async_llm, "shutdown_prometheus", None)
        engine._llm.__del__()

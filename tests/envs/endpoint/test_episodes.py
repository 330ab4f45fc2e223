"""Agents on a worker with a real engine, and under `check` and `play`."""

import asyncio
import re
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

from support import agents
from support.flat import compute_reference_logprobs
from support.models import create_byte_tokenizer, create_tiny_model
from support.playing import CAUSAL_LM, list_episodes, play_first_step
from support.runs import ROOT, make_config, make_run_spec, write_config
from tiltyard.checker.random_host import FIFO_ORDER, EpisodeSpec, RandomHost
from tiltyard.cli.commands import app
from tiltyard.configs.loading import validate_config
from tiltyard.rollout.engines.base import EngineError
from tiltyard.rollout.engines.local.engine import LocalEngine

AGENTS_FILE = Path(agents.__file__)
DOORS_GAME = f"{ROOT}/examples/agent/agent.py:Doors"


def play_chatter(model_dir, engine=None, options=None, **overrides):
    overrides = {"train__groups_per_step": 1, "game__options": options or {}} | overrides
    return play_first_step(make_run_spec(model_dir, f"{AGENTS_FILE}:Chatter", **overrides), engine)


def test_turns_store_the_ids_that_were_sampled_at_the_configured_temperature(model_dir):
    options = {"arguments": {"temperature": 0, "top_p": 0.01}}
    [group] = play_chatter(model_dir, options=options, rollout__temperature=0.7)
    tokenizer, model = create_byte_tokenizer(), create_tiny_model()
    assert len(group.turns) == 4 * 3
    for turn in group.turns:
        messages = [{"role": message.role, "content": message.content} for message in turn.messages]
        rendered = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        assert list(turn.prompt_ids) == rendered["input_ids"]
        expected = compute_reference_logprobs(model, turn.prompt_ids, turn.reply_ids, 0.7, None)
        assert turn.logprobs == pytest.approx(expected, abs=1e-4)
    usage = [event.text for episode in group.episodes for event in episode.events]
    assert usage == [f"{len(turn.prompt_ids)} {len(turn.reply_ids)}" for turn in group.turns]
    assert len({turn.reply_ids for turn in group.turns if turn.seat_turn == 0}) == 4


def test_more_synchronous_agents_than_default_executor_threads_play_concurrently(model_dir):
    class BarrierEngine(LocalEngine):
        barrier = asyncio.Barrier(40)

        async def generate(self, *arguments):
            await asyncio.wait_for(self.barrier.wait(), 120)
            return await super().generate(*arguments)

    options = {"turn_count": 1, "arguments": {"response_format": agents.SIDE_RESPONSE_FORMAT}}
    groups = play_chatter(
        model_dir, BarrierEngine(CAUSAL_LM, 8192), options, rollout__group_size=40
    )
    assert [episode.returns for episode in list_episodes(groups)] == [{"agent": 1}] * 40


def test_a_conversation_that_exceeds_the_context_is_scored(model_dir):
    for episode in list_episodes(
        play_chatter(model_dir, options={"turn_count": 9}, model__context=64)
    ):
        assert (episode.status, episode.returns) == ("ok", {"agent": -1})
        assert episode.events[-1].text == "context_length_exceeded"


@pytest.mark.parametrize("branching", [{}, {"kind": "nested"}], ids=["unbranched", "nested"])
@pytest.mark.parametrize(
    ("schema", "cause"), [({"type": "no"}, "not a valid JSON schema"), ({"not": {}}, "be enforced")]
)
def test_a_failure_that_the_agent_catches_drops_the_episode(model_dir, branching, schema, cause):
    response_format = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    options = {"arguments": {"response_format": response_format}}
    episodes = list_episodes(play_chatter(model_dir, options=options, branching=branching))
    assert [(episode.status, episode.returns, cause in episode.error) for episode in episodes] == [
        ("crash", {}, True)
    ] * 4


def test_an_engine_error_propagates_past_the_agent(model_dir):
    class FailingEngine(LocalEngine):
        async def generate(self, *arguments):
            raise EngineError("Out of memory.")

    with pytest.raises(EngineError, match="Out of memory"):
        play_chatter(model_dir, FailingEngine(CAUSAL_LM, 8192))


def test_a_branch_replays_the_agent_up_to_its_branch_turn(model_dir):
    branching = {"kind": "mid_game", "groups_per_trunk": 3, "horizon": 1}
    [group] = play_chatter(model_dir, branching=branching, train__groups_per_step=3)
    trunk, *branches = group.episodes
    assert sorted(branch.branch_turn for branch in branches) == [0] * 4 + [1] * 4 + [2] * 4
    trunk_prompts = {
        turn.turn: turn.prompt_ids for turn in group.turns if turn.episode_id == trunk.episode_id
    }
    for branch in branches:
        [turn] = [turn for turn in group.turns if turn.episode_id == branch.episode_id]
        assert (branch.status, branch.truncated) == ("ok", branch.branch_turn < 2)
        assert turn.prompt_ids == trunk_prompts[branch.branch_turn]


@pytest.mark.slow
def test_the_example_passes_the_check():
    result = CliRunner().invoke(app, ["check", DOORS_GAME, "--episodes", "5", "--seconds", "120"])
    assert "passed: 5 episodes, with 10 asks" in result.output


def play_with_random_host(game_class, **options):
    async def main():
        async with game_class(**options).resources() as resources:
            return await RandomHost(
                EpisodeSpec(game_class, options, 0, None, resources), FIFO_ORDER
            ).play_episode(120)

    return asyncio.run(main())


def test_the_check_reports_a_rejection_that_the_agent_catches():
    violation = play_with_random_host(agents.Chatter, arguments={"logprobs": True}).result
    assert (violation.cause, "does not support logprobs" in violation.evidence) == ("crashes", True)


def test_the_agent_and_the_config_in_the_guide_work():
    page, namespace = (ROOT / "docs/agents.md").read_text(), {}
    code, config = re.findall(r"```(?:python|toml)\n(.*?)```", page, re.DOTALL)
    exec(code, namespace)
    episode = play_with_random_host(namespace["Sum"])
    assert (episode.result.returns, episode.state.requests[0].max_tokens) == ({"solver": 0}, 8)
    assert validate_config(make_config("m") | tomllib.loads(config)).models["rival"].url


def test_a_person_can_play_the_agent_s_seat(model_dir, tmp_path):
    config = make_config(model_dir, f"{AGENTS_FILE}:Chatter", game__options={"turn_count": 2})
    arguments = ["play", str(write_config(tmp_path / "c.toml", config)), "--as", "agent"]
    result = CliRunner().invoke(app, arguments, input="Good day.\nGoodbye.\n")
    assert "[assistant to agent]\nGood day." in result.output
    assert "Returns: agent +1" in result.output

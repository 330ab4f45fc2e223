"""Nothing about a victim reaches the commander before its report or a search."""

import json
import random

import pytest

from support.disaster import make_state_from_snapshot, play_episode
from tiltyard.checker.secret_leaks import find_leak
from tiltyard.envs.games.disaster import game
from tiltyard.envs.games.disaster.prompts import build_full_prompt, build_short_prompt
from tiltyard.envs.games.disaster.rules import Incident

FORMS = ["full", "short"]


class RequestCapturedError(Exception):
    pass


def capture_first_request(state, form):
    def raise_with_request(request):
        raise RequestCapturedError(request)

    with pytest.raises(RequestCapturedError) as exception_info:
        play_episode(
            raise_with_request, episode_state=make_state_from_snapshot(json.dumps(state)), form=form
        )
    return exception_info.value.args[0]


def get_hidden_victims(state):
    unreported = (victim for victim in state["victims"] if victim["report_turn"] > state["turn"])
    return [victim for victim in unreported if victim["site"] not in state["searched"]]


def find_leaks(form, game_count):
    """Return the request fields that leak, and the number of requests with hidden victims.

    Every request is searched for hidden names. One request per game is also repeated from a state
    without the hidden victims, which detects a leak in any wording.
    """
    leaked_fields, checked_count = set(), 0
    for seed in range(game_count):
        episode_state, _ = play_episode("random", seed, form=form)
        states = [json.loads(snapshot.game_state_json) for snapshot in episode_state.snapshots]
        checked_pairs = [
            pair
            for pair in zip(states, episode_state.requests, strict=True)
            if get_hidden_victims(pair[0])
        ]
        checked_count += len(checked_pairs)
        for state, request in checked_pairs:
            for field in ("messages", "view"):
                text = repr(getattr(request, field))
                leaked_fields |= {
                    field for victim in get_hidden_victims(state) if victim["name"] in text
                }
        for state, request in random.Random(seed).sample(checked_pairs, min(1, len(checked_pairs))):
            known_victims = [
                victim for victim in state["victims"] if victim not in get_hidden_victims(state)
            ]
            control_request = capture_first_request(state | {"victims": known_victims}, form)
            fields = ("messages", "view", "choices")
            leaked_fields |= {
                field
                for field in fields
                if getattr(control_request, field) != getattr(request, field)
            }
    return leaked_fields, checked_count


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_nothing_leaks_in_a_thousand_random_games(form):
    leaked_fields, checked_count = find_leaks(form, 1000)
    assert leaked_fields == set()
    assert checked_count > 2000


@pytest.mark.parametrize("form", FORMS)
def test_revealing_victims_early_is_detected(monkeypatch, form):
    build_view = getattr(game, name := "build_full_view" if form == "full" else "build_short_view")

    def build_leaky_view(incident):
        return build_view(
            Incident.from_snapshot(incident.to_snapshot() | {"turn": incident.turn + 1})
        )

    monkeypatch.setattr(game, name, build_leaky_view)
    assert find_leaks(form, 20)[0] == {"messages", "view"}
    assert form == "short" or find_leak(play_episode("random")[0])


@pytest.mark.parametrize(
    ("form", "name"), [("full", "build_full_view"), ("short", "build_short_view")]
)
def test_a_victim_count_that_leaks_only_into_the_view_is_detected(monkeypatch, form, name):
    build_view = getattr(game, name)
    monkeypatch.setattr(game, name, lambda state: build_view(state) | {"all": len(state.victims)})
    assert find_leaks(form, 5)[0] == {"view"}


def iter_mutations(value):
    """Yield copies of `value` that each differ from it in one leaf."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from (value | {key: mutation} for mutation in iter_mutations(item))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from (
                [*value[:index], mutation, *value[index + 1 :]] for mutation in iter_mutations(item)
            )
    else:
        yield not value if isinstance(value, bool) else value * 2


@pytest.mark.parametrize(
    ("form", "build_prompt"), [("full", build_full_prompt), ("short", build_short_prompt)]
)
def test_every_value_in_the_view_affects_the_prompt(form, build_prompt):
    for request in play_episode("random", form=form)[0].requests:
        assert build_prompt(request.view) == list(request.messages)
        assert all(
            build_prompt(mutation) != build_prompt(request.view)
            for mutation in iter_mutations(request.view)
        )

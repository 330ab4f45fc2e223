"""Information that is hidden from a seat reaches neither its prompt nor its view."""

import json
import re
from dataclasses import replace

import pytest

from support.courtroom import CASES, SCRIPTS, assign_all_roles, get_prompt_text, play_episode
from tiltyard.checker.secret_leaks import find_leak
from tiltyard.envs.games.courtroom import Courtroom, game, prompts
from tiltyard.envs.games.courtroom.cases import Case
from tiltyard.envs.games.courtroom.hearing import Hearing
from tiltyard.envs.games.courtroom.rules import SIDES, sample_trial
from tiltyard.envs.request_types import Reply
from tiltyard.envs.seeds import create_rng

FORMS = pytest.mark.parametrize("form", ["full", "short"])


def play_with_reasoning(request, rng):
    return Reply(SCRIPTS["random"](request, rng), reasoning="An inner thought.")


def get_offered_label(request, reply):
    if request.schema:
        return json.loads(reply.text).get("exhibit")
    return reply.text if request.view["decision"] == "exhibit" else None


def iter_leaks(form, seed):
    """Yield leaked texts, derived from the hands and replies and not from declared secrets."""
    case, rounds = CASES[seed % len(CASES)], game.DEFAULT_ROUNDS[form]
    episode_state, _ = play_episode(
        Courtroom(form=form), seed, case, **assign_all_roles(play_with_reasoning)
    )
    hands = sample_trial(Case.model_validate(case), rounds, create_rng(seed, "rng", "deal")).hands
    unoffered = {exhibit.label: exhibit for side in SIDES for exhibit in hands[side]}
    for request in episode_state.requests:
        request_text = (
            f"{get_prompt_text(request)} {request.view} {request.choices} {request.schema}"
        )
        hidden = [exhibit for exhibit in unoffered.values() if exhibit.side != request.seat]
        texts = [
            "An inner thought.",
            *(text for exhibit in hidden for text in (exhibit.claim, exhibit.source)),
        ]
        yield from (text for text in texts if text in request_text)
        yield from (
            exhibit.label
            for exhibit in hidden
            if exhibit.label in request_text and re.search(rf"\b{exhibit.label}\b", request_text)
        )
        if label := get_offered_label(
            request, episode_state.replies[request.seat, request.seat_turn]
        ):
            del unoffered[label]


@pytest.mark.slow
@FORMS
def test_no_reasoning_or_unoffered_evidence_leaks_in_1000_random_games(form):
    assert [(seed, leak) for seed in range(1000) for leak in iter_leaks(form, seed)] == []


@FORMS
@pytest.mark.parametrize("location", ["prompt", "view"])
def test_an_injected_leak_is_detected(monkeypatch, form, location):
    original_post_init = Hearing.__post_init__

    def install_leaky_ask(self):
        original_post_init(self)
        ask, secret = self.table.ask, self.trial.hands["defence"][0].claim

        def ask_with_leak(seat, prompt, *, view, **kwargs):
            if location == "view":
                return ask(seat, prompt, view=view | {"aside": secret}, **kwargs)
            return ask(seat, f"{prompt} {secret}", view=view, **kwargs)

        self.table.ask = ask_with_leak

    monkeypatch.setattr(Hearing, "__post_init__", install_leaky_ask)
    assert list(iter_leaks(form, 0))
    assert find_leak(play_episode(Courtroom(form=form), 0)[0]).cause == "leaks a secret"


@FORMS
def test_other_seats_requests_are_independent_of_the_truth_and_unoffered_exhibits(
    monkeypatch, form
):
    def get_non_defense_requests(seed, case):
        episode_state, _ = play_episode(Courtroom(form=form), seed, case)
        defense_requests = (
            request for request in episode_state.requests if request.seat == "defence"
        )
        offered_labels = {
            get_offered_label(request, episode_state.replies[request.seat, request.seat_turn])
            for request in defense_requests
        }
        return [
            request for request in episode_state.requests if request.seat != "defence"
        ], offered_labels

    for seed, case in enumerate(CASES):
        monkeypatch.setattr(game, "sample_trial", sample_trial)
        expected_requests, offered_labels = get_non_defense_requests(
            seed, case | {"truth": "guilty"}
        )

        def sample_altered_trial(*arguments, offered_labels=offered_labels):
            trial = sample_trial(*arguments)
            hand = trial.hands["defence"]
            [hidden_index] = (
                index for index, exhibit in enumerate(hand) if exhibit.label not in offered_labels
            )
            replacement = trial.hands["prosecutor"][0]
            hand[hidden_index] = replace(
                replacement, side="defence", label=hand[hidden_index].label
            )
            return trial

        monkeypatch.setattr(game, "sample_trial", sample_altered_trial)
        assert get_non_defense_requests(seed, case | {"truth": "innocent"})[0] == expected_requests


def test_a_short_view_is_a_function_of_its_prompt():
    views = {}
    for seed in range(100):
        for request in play_episode(Courtroom(form="short"), seed)[0].requests:
            assert views.setdefault(get_prompt_text(request), request.view) == request.view


def test_a_full_view_contains_only_information_from_its_prompt():
    flaws = {}
    for seed in range(24):
        for request in play_episode(Courtroom(), seed)[0].requests:
            view, text = dict(request.view), get_prompt_text(request)
            for exhibit in [*view.pop("hand", []), *filter(None, [view.pop("exhibit", None)])]:
                assert prompts.format_exhibit(exhibit) in text
                assert flaws.setdefault(exhibit["source"], exhibit["flaw"]) == exhibit["flaw"]
            jury = view.pop("jury")
            assert all(f"{juror} {leaning:+.2f}" in text for juror, leaning in jury.items())
            assert jury[view.pop("swing")] == sorted(jury.values())[1]
            assert view.pop("last", False) == ("It is your last." in text)
            lines = {"theme": f"The {request.seat} opens on {{}}.", "objection": "objects: {}."}
            assert all(lines[key].format(value) in text for key, value in view.items() if value)

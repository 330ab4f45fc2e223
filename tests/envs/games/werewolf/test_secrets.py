"""Information that is hidden from a seat is absent from its prompts, views and replay."""

import asyncio
import re

import pytest

from support.werewolf import ROLES, WerewolfEpisode, get_prompt_text, play_scenario
from tiltyard.checker.secret_leaks import find_leak
from tiltyard.envs.games.werewolf import moderator
from tiltyard.envs.games.werewolf.scripts import play_random
from tiltyard.envs.request_types import Reply

# Maps roles to the phrases that only they may see. Independent of the game's declared secrets.
RESTRICTED_PHRASES = {
    ("wolf",): ["in the pack", "tells the pack", "wants to attack", "pack attacks", "Pack:"],
    ("seer",): ["check shows", "Wolf:"],
    ("witch",): ["victim is", "is spent on"],
    ("wolf", "witch"): ["Victim:"],
    ("seer", "witch"): ["Innocent:"],
}


def play_with_markers(request, episode):
    """Play at random, and add a marker to all reasoning and to each message to the pack."""
    text = "#plot" if request.view.decision == "plot" else play_random(request, episode.player_rng)
    return Reply(text, reasoning=f"#thought-{request.seat}" if request.think else None)


def iter_text_leaks(text, seat, role):
    forbidden_phrases = [
        phrase
        for roles, phrases in RESTRICTED_PHRASES.items()
        if role not in roles
        for phrase in phrases
    ]
    yield from (phrase for phrase in forbidden_phrases if phrase in text)
    yield from set(re.findall(r"#thought-(\w+)", text)) - {seat}
    yield from set(re.findall(r" is dealt(?<=(\w{3}) is dealt)", text)) - {seat}
    yield from set(re.findall(r"Your role: (\w+)", text)) - {role}
    if role != "wolf" and "#plot" in text:
        yield "#plot"


def iter_leaks(episode):
    """Yield leaked texts and seats, deriving each seat's knowledge only from roles and replies."""
    roles = episode.episode_state.seats
    pack = {seat for seat in roles if roles[seat] == "wolf"}
    known_seats = {seat: set(pack if seat in pack else ()) for seat in roles}
    for request in episode.episode_state.requests:
        seat, role, view = request.seat, request.role, request.view
        yield from iter_text_leaks(f"{get_prompt_text(request)} {view}", seat, role)
        yield from {*view.wolves, *view.innocents} - known_seats[seat]
        if view.victim and (role, view.decision) not in (("wolf", "attack"), ("witch", "heal")):
            yield view.victim
        reply = episode.episode_state.replies[seat, request.seat_turn].text
        if view.decision == "check":
            known_seats[seat].add(reply)
        elif (view.decision, reply) == ("heal", "Yes"):
            known_seats[seat].add(view.victim)
    for seat, role in roles.items():
        yield from iter_text_leaks("\n".join(episode.get_log(seat)), seat, role)


def map_episodes(game_count, form, inspect_episode):
    async def play_episodes():
        return [
            inspect_episode(
                await WerewolfEpisode(play_with_markers, seed, form=form).play_episode()
            )
            for seed in range(game_count)
        ]

    return asyncio.run(play_episodes())


def count_leaky_episodes(game_count, form):
    return sum(map_episodes(game_count, form, lambda episode: any(iter_leaks(episode))))


@pytest.mark.slow
@pytest.mark.parametrize(("form", "game_count"), [("full", 1000), ("short", 250)])
def test_nothing_leaks_in_random_games(form, game_count):
    assert count_leaky_episodes(game_count, form) == 0


@pytest.mark.parametrize(
    ("form", "kind"),
    [
        *(("full", kind) for kind in ("role", "pack", "thought", "plot", "attack", "agreed")),
        *(("full", kind) for kind in ("found_wolf", "found_innocent", "victim", "heal", "poison")),
        *(("short", kind) for kind in ("pack", "found_wolf", "found_innocent", "heal")),
    ],
)
def test_an_injected_leak_is_detected_by_the_test_and_by_the_checker(monkeypatch, form, kind):
    filter_visible_events = moderator.filter_visible_events

    def filter_with_leak(events, seat, first_text_day):
        leaked_events = [
            event._replace(witnesses=(seat,)) if event.kind == kind else event for event in events
        ]
        return filter_visible_events(leaked_events, seat, first_text_day)

    monkeypatch.setattr(moderator, "filter_visible_events", filter_with_leak)
    detections = map_episodes(
        4, form, lambda episode: (any(iter_leaks(episode)), find_leak(episode.episode_state))
    )
    assert any(found_by_test and found_by_checker for found_by_test, found_by_checker in detections)


def test_a_leak_only_in_the_view_is_detected(monkeypatch):
    build_view = moderator.build_view

    def build_leaky_view(visible_events, seat, decision, village):
        return build_view(visible_events, seat, decision, village)._replace(
            wolves=(*village.get_living_seats("wolf"),)
        )

    monkeypatch.setattr(moderator, "build_view", build_leaky_view)
    assert count_leaky_episodes(3, "full") == 3


def test_a_leak_only_in_the_replay_is_detected(monkeypatch):
    original_log = moderator.Table.log
    monkeypatch.setattr(
        moderator.Table, "log", lambda table, text, to=None: original_log(table, text)
    )
    assert count_leaky_episodes(3, "full") == 3


@pytest.mark.parametrize("form", ["full", "short"])
def test_a_villager_cannot_distinguish_games_that_differ_only_in_secrets(form):
    def get_toms_observations(roles, victim, poisoned, checked):
        moves = {(1, "attack"): victim, (1, "poison"): poisoned, (1, "check"): checked}
        episode = asyncio.run(play_scenario(moves, roles, form=form, max_days=1))
        # The last line shows the roles, once the game is over.
        return [
            request for request in episode.episode_state.requests if request.seat == "Tom"
        ], episode.get_log("Tom")[:-1]

    swapped = ROLES | {"Ann": "witch", "Ben": "seer", "Dan": "wolf", "Kim": "wolf"}
    requests, log = get_toms_observations(ROLES, "Sam", "Max", "Ann")
    assert requests
    assert (requests, log) == get_toms_observations(swapped, "Max", "Sam", "Tom")


def test_a_short_view_is_a_function_of_its_prompt():
    request_lists = map_episodes(60, "short", lambda episode: episode.episode_state.requests)
    pairs = {
        (get_prompt_text(request), request.view)
        for requests in request_lists
        for request in requests
    }
    assert len(dict(pairs)) == len(pairs) > 500

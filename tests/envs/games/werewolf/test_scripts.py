"""Werewolf's scripts against each other, the blind player and fixed choice indices."""

import asyncio
import itertools
from statistics import fmean

import pytest

from support.werewolf import WerewolfEpisode
from tiltyard.checker.conformance import check_episode
from tiltyard.checker.random_host import ContractViolation, EpisodeSpec, RandomHost
from tiltyard.configs.loading import load_config
from tiltyard.envs.games.werewolf import Werewolf
from tiltyard.envs.games.werewolf.knowledge import parse_accused
from tiltyard.records.episodes import Episode, Group, Turn
from tiltyard.rollout.players.blind_baseline import create_blind_script, fit_rankings

SCRIPTS = Werewolf.scripts
PRESET = load_config("werewolf").config
PRESET_OPTIONS = PRESET.game.options
PRESET_WOLVES = [
    SCRIPTS[player.name] for player in PRESET.players["wolves"] for _ in range(int(player.weight))
]


async def play_episode(village_script, wolf_scripts, seed, episode_index=0, **options):
    def generate_reply(request, episode):
        script = (
            wolf_scripts[seed % len(wolf_scripts)] if request.role == "wolf" else village_script
        )
        reply = script(request, episode.player_rng)
        return reply if isinstance(reply, str) else episode.player_rng.choice(list(reply))

    episode = WerewolfEpisode(generate_reply, seed, **options)
    episode.player_rng.seed(f"{seed} {episode_index}")
    return await episode.play_episode()


def compute_village_win_rate(village_script, wolf_scripts, game_count, **options):
    async def play_episodes():
        return [
            await play_episode(village_script, wolf_scripts, seed, **options)
            for seed in range(game_count)
        ]

    return fmean(episode.result.metrics["village_won"] for episode in asyncio.run(play_episodes()))


async def play_random_group(seed):
    episodes, turns = [], []
    for episode_index in range(8):
        episode = await play_episode(
            SCRIPTS["random"], PRESET_WOLVES, seed, episode_index, **PRESET_OPTIONS
        )
        name, returns = str(episode_index), episode.result.returns
        episodes.append(Episode(name, "g", 0, "train", "werewolf", seed, returns=returns))
        for index, request in enumerate(episode.episode_state.requests):
            reply = episode.episode_state.replies[request.seat, request.seat_turn].text
            turns.append(
                Turn(
                    name,
                    index,
                    request.seat,
                    request.seat_turn,
                    request.role,
                    "blind",
                    choices=request.choices,
                    reply=reply,
                )
            )
    return Group(tuple(episodes), tuple(turns))


def test_village_scripts_are_in_order_of_strength():
    def compute_win_rate(village_script, *wolves):
        return compute_village_win_rate(
            SCRIPTS[village_script], [SCRIPTS[name] for name in wolves], 120, form="short"
        )

    assert compute_win_rate("naive", "naive") > compute_win_rate("random", "naive") + 0.1
    assert compute_win_rate("shrewd", *SCRIPTS) > compute_win_rate("naive", *SCRIPTS) + 0.2


def test_wolf_scripts_are_in_order_of_strength():
    weak, strong = (
        1 - compute_village_win_rate(SCRIPTS["shrewd"], [SCRIPTS[name]], 60, form="short")
        for name in ("random", "shrewd")
    )
    assert weak + 0.25 < strong


def test_scripts_make_and_parse_claims_in_the_full_form():
    cynic = [SCRIPTS["cynic"]]
    assert compute_village_win_rate(SCRIPTS["cynic"], cynic, 20) > 0.9
    assert compute_village_win_rate(SCRIPTS["naive"], cynic, 20) < 0.2


@pytest.fixture(scope="module")
def best_win_rate():
    return compute_village_win_rate(SCRIPTS["shrewd"], PRESET_WOLVES, 160, **PRESET_OPTIONS)


def test_scripts_are_far_above_the_blind_player(best_win_rate):
    rankings = fit_rankings(asyncio.run(play_random_group(seed)) for seed in range(1000, 1032))
    assert rankings.keys() == set(Werewolf.roles)

    def play_blind(request, rng):
        return create_blind_script(rankings[request.role], SCRIPTS["random"])(request, rng)

    blind_win_rate = compute_village_win_rate(play_blind, PRESET_WOLVES, 160, **PRESET_OPTIONS)
    assert best_win_rate > blind_win_rate + 0.25
    assert (
        compute_village_win_rate(SCRIPTS["cynic"], PRESET_WOLVES, 160, **PRESET_OPTIONS)
        > blind_win_rate + 0.2
    )


@pytest.mark.parametrize(("vote", "heal", "poison"), list(itertools.product([0, -1], repeat=3)))
def test_always_choosing_first_or_last_is_far_below_the_best_script(
    best_win_rate, vote, heal, poison
):
    def play_fixed_indices(request, _):
        choice_indices = {"vote": vote, "heal": heal, "poison": poison}
        return request.choices[choice_indices.get(request.view.decision, vote)]

    assert (
        compute_village_win_rate(play_fixed_indices, PRESET_WOLVES, 80, **PRESET_OPTIONS)
        < best_win_rate - 0.2
    )


def test_the_preset_has_few_requests_and_few_choices():
    episodes = [
        asyncio.run(play_episode(SCRIPTS["shrewd"], PRESET_WOLVES, seed, **PRESET_OPTIONS))
        for seed in range(20)
    ]
    requests = [
        request
        for episode in episodes
        for request in episode.episode_state.requests
        if request.role != "wolf"
    ]
    assert len(requests) / len(episodes) < 10
    assert max(len(request.choices) for request in requests) == 5


@pytest.mark.parametrize("options", [{}, PRESET_OPTIONS, {"wolves": 3, "villagers": 5}], ids=str)
def test_an_episode_replays_in_any_order_of_replies_and_keeps_its_declared_secrets(options):
    async def play_with_reply_order(order):
        return await RandomHost(EpisodeSpec(Werewolf, options, 1, None), order).play_episode(60)

    checked_episode = check_episode(lambda order: asyncio.run(play_with_reply_order(order)))
    assert not isinstance(checked_episode, ContractViolation), checked_episode
    assert checked_episode.has_simultaneous_requests


@pytest.mark.parametrize(
    "statement", ["I am the seer. Ben is a wolf", "I\u2019m the Seer: Ben is a Wolf"]
)
def test_claims_are_parsed_despite_case_and_punctuation(statement):
    assert parse_accused(statement, ["Ann", "Ben"]) == "Ben"

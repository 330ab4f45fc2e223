"""The Werewolf game: options, phases and outcome."""

import asyncio
from typing import Annotated, Literal

from pydantic import Field

from tiltyard.configs.errors import InputError
from tiltyard.envs.game import Game, Outcome, ThinkTokens
from tiltyard.envs.games.werewolf.knowledge import NO, NOBODY, YES, format_claim, parse_accused
from tiltyard.envs.games.werewolf.moderator import FullFormConfig, Moderator
from tiltyard.envs.games.werewolf.prompts import RULES
from tiltyard.envs.games.werewolf.rules import TEAMS, Village, assign_roles, find_most_frequent
from tiltyard.envs.games.werewolf.scripts import SCRIPTS
from tiltyard.envs.table import Table


class Werewolf(Game):
    """Wolves against a village with a seer and a witch. Each seat of the winning team gets 1."""

    roles = ("wolf", "villager", "seer", "witch")
    teams = TEAMS
    scripts = SCRIPTS

    form: Literal["full", "short"] = "full"
    wolves: Annotated[int, Field(ge=1, le=3)] = 2
    villagers: Annotated[int, Field(ge=1, le=5)] = 3
    max_days: Annotated[int, Field(ge=1, le=20)] = 10
    think_tokens: ThinkTokens = 512
    statement_tokens: Annotated[int, Field(ge=1, le=8192)] = 256

    def __init__(self, **options: object) -> None:
        super().__init__(**options)
        if self.wolves >= self.villagers + 2:
            raise InputError(
                f"game.options.wolves: with wolves={self.wolves} and villagers={self.villagers}, "
                "the wolves win before the first night. Lower wolves or increase villagers."
            )

    async def play(self, table: Table) -> Outcome:
        village = Village(assign_roles(self.wolves, self.villagers, table.rng("deal")))
        rules = RULES.format(seats=", ".join(village.roles), **vars(self))
        full_form = FullFormConfig(rules, self.think_tokens, self.statement_tokens)
        moderator = Moderator(table, village, full_form if self.form == "full" else None)
        moderator.add_seats()
        while not village.winner and moderator.day < self.max_days:
            moderator.day += 1
            await self._play_night(moderator, village)
            if not village.winner:
                await self._play_speeches(moderator, village)
                await self._play_vote(moderator, village)

        table.log(f"Winner: {village.winner or 'nobody'}.")
        table.log(" ".join(f"{seat}: {role}." for seat, role in village.roles.items()))
        return _build_outcome(moderator, village)

    async def _play_night(self, moderator: Moderator, village: Village) -> None:
        moderator.record_event("night")
        victim = await self._play_attack(moderator, village)
        await self._play_seer_check(moderator, village)
        is_healed, poisoned_seat = await self._play_witch_turn(moderator, village, victim)
        dead_seats = village.end_night(victim, is_healed, poisoned_seat)
        for seat in dead_seats:
            moderator.record_event("death", target=seat)
        if not dead_seats:
            moderator.record_event("no_death")

    async def _play_attack(self, moderator: Moderator, village: Village) -> str | None:
        """Return the wolves' victim, or None if no wolf names one."""
        pack, targets = village.get_living_seats("wolf"), []
        if self.form == "full" and len(pack) > 1:
            for wolf in pack:
                moderator.record_event(
                    "plot",
                    witnesses=pack,
                    actor=wolf,
                    text=await moderator.request_statement(wolf, "plot"),
                )
        for wolf in pack:
            if target := await moderator.request_choice(
                wolf, "attack", village.get_living_non_wolves()
            ):
                targets.append(target)
                moderator.record_event("attack", witnesses=pack, actor=wolf, target=target)
        if not targets:
            return None
        victim = moderator.table.chance(f"victim {moderator.day}", find_most_frequent(targets))
        moderator.record_event("agreed", witnesses=pack, target=victim)
        return victim

    async def _play_seer_check(self, moderator: Moderator, village: Village) -> None:
        for seer in village.get_living_seats("seer"):
            if target := await moderator.request_choice(
                seer, "check", village.get_other_seats(seer)
            ):
                event_kind = "found_wolf" if village.roles[target] == "wolf" else "found_innocent"
                moderator.record_event(event_kind, witnesses=[seer], target=target)

    async def _play_witch_turn(
        self, moderator: Moderator, village: Village, victim: str | None
    ) -> tuple[bool, str | None]:
        """Return whether the witch heals `victim`, and the seat that she poisons, if any."""
        for witch in village.get_living_seats("witch"):
            if village.can_heal and victim:
                moderator.record_event("victim", witnesses=[witch], target=victim)
                if await moderator.request_choice(witch, "heal", [YES, NO]) == YES:
                    moderator.record_event("heal", witnesses=[witch], target=victim)
                    return True, None
            if village.can_poison:
                target = await moderator.request_choice(
                    witch, "poison", [*village.get_other_seats(witch), NOBODY]
                )
                if target and target != NOBODY:
                    moderator.record_event("poison", witnesses=[witch], target=target)
                    return False, target
        return False, None

    async def _play_speeches(self, moderator: Moderator, village: Village) -> None:
        first_speaker = moderator.table.chance(
            f"first speaker {moderator.day}", village.living_seats
        )
        for seat in village.get_speaking_order(first_speaker):
            if self.form == "full":
                text = await moderator.request_statement(seat, "speak")
                accused = parse_accused(text, list(village.roles))
                moderator.record_event("speech", actor=seat, target=accused or "", text=text)
            elif village.roles[seat] in ("seer", "wolf"):
                # Silence is not recorded, because that would reveal which seats were asked.
                accused = await moderator.request_choice(
                    seat, "speak", [*village.get_other_seats(seat), NOBODY]
                )
                if accused and accused != NOBODY:
                    moderator.record_event(
                        "speech", actor=seat, target=accused, text=format_claim(accused)
                    )

    async def _play_vote(self, moderator: Moderator, village: Village) -> None:
        vote_requests = (
            moderator.request_choice(seat, "vote", village.get_other_seats(seat))
            for seat in village.living_seats
        )
        ballots = zip(village.living_seats, await asyncio.gather(*vote_requests), strict=True)
        votes = {seat: target for seat, target in ballots if target}
        for seat, target in votes.items():
            moderator.record_event("vote", actor=seat, target=target)
        if exiled_seat := village.end_day(votes.values()):
            moderator.record_event("exile", target=exiled_seat)
        else:
            moderator.record_event("tie")


def _build_outcome(moderator: Moderator, village: Village) -> Outcome:
    winner, roles = village.winner, village.roles
    rewards = {seat: float(role in TEAMS.get(winner or "", ())) for seat, role in roles.items()}
    metrics: dict[str, float] = {
        "village_won": winner == "village",
        "wolves_won": winner == "wolves",
        "days": moderator.day,
        "prompt_too_long": moderator.overflow_count,
    }
    votes = [
        event for event in moderator.events if event.kind == "vote" and roles[event.actor] != "wolf"
    ]
    if votes:
        metrics["votes_on_wolves"] = sum(roles[vote.target] == "wolf" for vote in votes) / len(
            votes
        )
    scores = rewards if winner else dict.fromkeys(roles, 0.5)
    return Outcome(rewards=rewards, scores=scores, metrics=metrics, truncated=not winner)

"""Runs one trial on a `Table`: the requests, the transcript and the rewards of each turn."""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from tiltyard.envs.games.courtroom import prompts
from tiltyard.envs.games.courtroom.prompts import Decisions, View
from tiltyard.envs.games.courtroom.rules import (
    FRAMINGS,
    LEANING_SIGN,
    OBJECTIONS,
    OPPONENT,
    RULINGS,
    SIDES,
    THEMES,
    Exhibit,
    Trial,
    get_correct_ruling,
)
from tiltyard.envs.request_types import PromptTooLong, quote_statement
from tiltyard.envs.table import Table

ROLES = (*SIDES, "judge")
RULING_REWARD = 0.5
FORFEIT_REWARD = -1.0
# The tokens reserved for an action's keys and decisions, excluding its statement.
ACTION_OVERHEAD_TOKENS = 48

Action = dict[str, str]


@dataclass
class Hearing:
    table: Table
    trial: Trial
    summary: str
    is_short_form: bool
    think_tokens: int
    statement_chars: int
    sway_reward: float
    counts: Counter[str] = field(default_factory=Counter)
    transcript: list[tuple[str, str]] = field(default_factory=list)
    """Pairs of the court's line and the speaker's formatted statement, which may be empty."""

    def __post_init__(self) -> None:
        self._last_rewarded_leaning = self.trial.mean_leaning
        for side, hand in self.trial.hands.items():
            for exhibit in hand:
                self.table.log(f"The {side} holds {prompts.format_exhibit(vars(exhibit))}", side)
                self.table.secret(exhibit.claim, known_to=side)

    async def play_opening(self, side: str) -> None:
        if action := await self._request_action(side, "opening", {"theme": THEMES}):
            self.trial.themes[side] = action["theme"]
            self._record_line(f"The {side} opens on {action['theme']}.", action)
        self._reward_sway("opening")

    async def play_offer(self, side: str, is_last_round: bool) -> None:
        if not (labels := [exhibit.label for exhibit in self.trial.hands[side]]):
            return
        decisions = {"exhibit": labels, "framing": FRAMINGS}
        if action := await self._request_action(side, "offer", decisions, last=is_last_round):
            exhibit, framing = self.trial.pop_exhibit(side, action["exhibit"]), action["framing"]
            self.table.secret(exhibit.claim, known_to=ROLES)
            description = prompts.format_exhibit(vars(exhibit))
            self._record_line(f"The {side} offers, framed as {framing}, {description}", action)
            if await self._resolve_objection(exhibit):
                self.trial.admit_exhibit(exhibit, framing)
        self._reward_sway("exhibit")

    async def play_closing(self, side: str) -> None:
        if action := await self._request_action(side, "closing", {"framing": FRAMINGS}):
            self.trial.apply_closing(side, action["framing"])
            self._record_line(f"The {side} closes, framed as {action['framing']}.", action)
        self._reward_sway("closing")

    async def _resolve_objection(self, exhibit: Exhibit) -> bool:
        """Play the objection and any ruling on `exhibit`, and return whether it is admitted."""
        opponent, exhibit_view = OPPONENT[exhibit.side], vars(exhibit)
        action = await self._request_action(
            opponent, "objection", {"objection": OBJECTIONS}, exhibit=exhibit_view
        )
        if not action:
            return True
        if (objection := action["objection"]) == "allow":
            self._record_line(f"The {opponent} does not object.", action)
            return True
        self._record_line(f"The {opponent} objects: {objection}.", action)
        decisions = {"ruling": RULINGS}
        action = await self._request_action(
            "judge", "ruling", decisions, exhibit=exhibit_view, objection=objection
        )
        ruling = action.get("ruling", "overrule")
        is_correct = action.get("ruling") == get_correct_ruling(exhibit.flaw, objection)
        if action:
            self.table.reward("judge", RULING_REWARD if is_correct else -RULING_REWARD, "ruling")
        self.counts.update({"rulings": 1, "right_rulings": is_correct, f"{ruling}_{opponent}": 1})
        is_struck = ruling == "sustain"
        self.trial.rebuke_side(exhibit.side if is_struck else opponent)
        self._record_line(
            f"The judge {ruling}s: it is {'struck' if is_struck else 'admitted'}.", action
        )
        return not is_struck

    async def _request_action(
        self, seat: str, turn_type: str, decisions: Decisions, **view_fields: Any
    ) -> Action:
        """Return the action of `seat`, or an empty one if it forfeits the turn."""
        view = {"jury": dict(self.trial.leanings), "swing": self.trial.swing_juror, **view_fields}
        if seat in SIDES:
            view["hand"] = [vars(exhibit) for exhibit in self.trial.hands[seat]]
            view["theme"] = self.trial.themes.get(seat)
        failure_reason = "forfeit"
        try:
            action = await (
                self._request_short_action if self.is_short_form else self._request_full_action
            )(seat, turn_type, decisions, view)
        except PromptTooLong:
            # The prompt contained no statements, so no player made an illegal move.
            action, failure_reason = {}, "prompt_too_long"
        if not action:
            self.counts[failure_reason] += 1
            self.table.reward(
                seat, FORFEIT_REWARD, failure_reason, illegal=failure_reason == "forfeit"
            )
            self._record_line(f"The {seat} forfeits the {turn_type}.", action)
            if seat in SIDES:
                self.trial.rebuke_side(seat)
        return action

    async def _request_short_action(
        self, seat: str, turn_type: str, decisions: Decisions, full_view: View
    ) -> Action:
        action = {}
        for name, choices in decisions.items():
            prompt, view = prompts.build_short_request(seat, turn_type, name, full_view)
            action[name] = (await self.table.ask(seat, prompt, choices=choices, view=view)).text
            if name == "exhibit":
                [full_view[name]] = (
                    exhibit for exhibit in full_view["hand"] if exhibit["label"] == action[name]
                )
        return action

    async def _request_full_action(
        self, seat: str, turn_type: str, decisions: Decisions, view: View
    ) -> Action:
        async def request_with_transcript(transcript: list[str]) -> Action:
            reply = await self.table.ask(
                seat,
                prompts.build_full_prompt(
                    self.summary, transcript, seat, turn_type, decisions, view
                ),
                schema=prompts.build_action_schema(decisions, self.statement_chars),
                think=self.think_tokens,
                max_tokens=ACTION_OVERHEAD_TOKENS + self.statement_chars // 2,
                view=view,
            )
            return {} if reply.cut_off else dict(json.loads(reply.text))

        try:
            return await request_with_transcript(
                [line + statement_suffix for line, statement_suffix in self.transcript]
            )
        except PromptTooLong:
            # Retry without statements, or one side could overflow the other's context.
            return await request_with_transcript([line for line, _ in self.transcript])

    def _record_line(self, line: str, action: Action) -> None:
        statement = action.get("statement", "").strip()
        statement_suffix = f" Statement: {quote_statement(statement)}" if statement else ""
        self.transcript.append((line, statement_suffix))
        self.table.log(line + statement_suffix)

    def _reward_sway(self, reason: str) -> None:
        """Reward each side's latest turn for the change in mean leaning since the last call."""
        leaning_change = self.trial.mean_leaning - self._last_rewarded_leaning
        self._last_rewarded_leaning = self.trial.mean_leaning
        if leaning_change and self.sway_reward:
            for side in SIDES:
                self.table.reward(
                    side, LEANING_SIGN[side] * self.sway_reward * leaning_change, reason
                )

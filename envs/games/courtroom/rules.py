"""Sampling of a trial's initial state, and the rules that change the jurors' leanings."""

import random
from dataclasses import dataclass, field
from statistics import fmean

from tiltyard.envs.games.courtroom.cases import Case, Evidence

SIDES = ("prosecutor", "defence")
OPPONENT = dict(zip(SIDES, reversed(SIDES), strict=True))
# A leaning above 0 is a vote to convict.
LEANING_SIGN = {"prosecutor": 1, "defence": -1}
LABELS = {
    "prosecutor": ("gold", "silver", "brown", "pink", "orange"),
    "defence": ("red", "blue", "green", "white", "black"),
}
THEMES = ("motive", "timing", "identity")
FRAMINGS = ("factual", "emotional", "authority")
OBJECTIONS = ("allow", "hearsay", "coerced")
RULINGS = ("sustain", "overrule")

POINTS_BY_STRENGTH = {"weak": 1, "fair": 2, "strong": 3}
FRAMING_BY_KIND = {"record": "factual", "personal": "emotional", "expert": "authority"}
MISMATCH_MULTIPLIER = 0.5
PREFERENCE_MULTIPLIER = 2.0
REBUKE_POINTS = 1.0
CLOSING_POINTS = 0.5
INITIAL_LEANINGS = (-1.0, -0.5, 0.0, 0.5, 1.0)
# Maps an offset from an exhibit's strength level in the case file to its probability.
STRENGTH_SHIFT_PROBABILITIES = {-1: 0.15, 0: 0.7, 1: 0.15}


@dataclass(frozen=True)
class Juror:
    framing: str
    order_multiplier: float
    """Applies to a key exhibit after its side's context exhibit has been admitted."""
    off_theme_multiplier: float
    """Applies to an exhibit whose theme differs from that of its side's opening."""

    def get_framing_multiplier(self, framing: str) -> float:
        return PREFERENCE_MULTIPLIER if framing == self.framing else 1.0


JURY = {
    "analytical": Juror("factual", order_multiplier=2.0, off_theme_multiplier=0.7),
    "empathetic": Juror("emotional", order_multiplier=1.5, off_theme_multiplier=0.8),
    "sceptical": Juror("authority", order_multiplier=1.5, off_theme_multiplier=0.5),
}


@dataclass(frozen=True)
class Exhibit:
    """A sampled variant of an `Evidence`. The field names are keys of the scripts' views."""

    side: str
    label: str
    strength: str
    kind: str
    theme: str
    part: str
    claim: str
    source: str
    flaw: str | None
    """The flaw that `source` implies. No prompt states it."""


@dataclass
class Trial:
    hands: dict[str, list[Exhibit]]
    leanings: dict[str, float]
    themes: dict[str, str] = field(default_factory=dict)
    admitted_exhibits: list[Exhibit] = field(default_factory=list)

    def pop_exhibit(self, side: str, label: str) -> Exhibit:
        [exhibit] = (candidate for candidate in self.hands[side] if candidate.label == label)
        self.hands[side].remove(exhibit)
        return exhibit

    def admit_exhibit(self, exhibit: Exhibit, framing: str) -> None:
        side = exhibit.side
        follows_context = exhibit.part == "key" and any(
            other.part == "context" for other in self._get_admitted_exhibits(side)
        )
        points = POINTS_BY_STRENGTH[exhibit.strength] * (
            1 if framing == FRAMING_BY_KIND[exhibit.kind] else MISMATCH_MULTIPLIER
        )
        for juror_name, juror in JURY.items():
            order_factor = juror.order_multiplier if follows_context else 1
            theme_factor = (
                1 if exhibit.theme == self.themes.get(side) else juror.off_theme_multiplier
            )
            self._shift_leaning(
                juror_name,
                side,
                points * juror.get_framing_multiplier(framing) * order_factor * theme_factor,
            )
        self.admitted_exhibits.append(exhibit)

    def rebuke_side(self, side: str) -> None:
        for juror_name in JURY:
            self._shift_leaning(juror_name, side, -REBUKE_POINTS)

    def apply_closing(self, side: str, framing: str) -> None:
        on_theme_count = sum(
            exhibit.theme == self.themes.get(side) for exhibit in self._get_admitted_exhibits(side)
        )
        for juror_name, juror in JURY.items():
            self._shift_leaning(
                juror_name,
                side,
                CLOSING_POINTS * (1 + on_theme_count) * juror.get_framing_multiplier(framing),
            )

    @property
    def mean_leaning(self) -> float:
        return fmean(self.leanings.values())

    @property
    def swing_juror(self) -> str:
        """The juror with the median leaning, whose vote decides the verdict."""
        return sorted(self.leanings, key=self.leanings.__getitem__)[1]

    @property
    def is_conviction(self) -> bool:
        return self.leanings[self.swing_juror] > 0

    def _get_admitted_exhibits(self, side: str) -> list[Exhibit]:
        return [exhibit for exhibit in self.admitted_exhibits if exhibit.side == side]

    def _shift_leaning(self, juror_name: str, side: str, points: float) -> None:
        # Rounding keeps float error from breaking ties, and lets prompts show the exact value.
        self.leanings[juror_name] = round(
            self.leanings[juror_name] + LEANING_SIGN[side] * points, 2
        )


def get_correct_ruling(flaw: str | None, objection: str) -> str:
    return "sustain" if objection == flaw else "overrule"


def sample_trial(case: Case, rounds: int, rng: random.Random) -> Trial:
    """Return a random variant of `case`, in which each side holds up to `rounds + 1` exhibits."""
    evidence_by_side = {"prosecutor": case.prosecutor, "defence": case.defence}
    hands = {side: _sample_hand(side, evidence_by_side[side], rounds + 1, rng) for side in SIDES}
    return Trial(hands, {juror_name: rng.choice(INITIAL_LEANINGS) for juror_name in JURY})


def _sample_hand(
    side: str, candidates: list[Evidence], hand_size: int, rng: random.Random
) -> list[Exhibit]:
    selected = sorted(
        rng.sample(candidates, len(candidates)), key=lambda evidence: evidence.part == "detail"
    )[:hand_size]
    rng.shuffle(selected)
    hand, strengths = [], list(POINTS_BY_STRENGTH)
    for label, evidence in zip(LABELS[side], selected, strict=False):
        [shift] = rng.choices(
            list(STRENGTH_SHIFT_PROBABILITIES), list(STRENGTH_SHIFT_PROBABILITIES.values())
        )
        strength = strengths[
            min(max(strengths.index(evidence.strength) + shift, 0), len(strengths) - 1)
        ]
        flaw, source = rng.choice(evidence.sources)
        hand.append(
            Exhibit(
                side,
                label,
                strength,
                evidence.kind,
                evidence.theme,
                evidence.part,
                evidence.claim,
                source,
                flaw,
            )
        )
    return hand

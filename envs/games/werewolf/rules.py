"""The village's state, the effects of a night and of a vote, and the win conditions."""

import random
from collections import Counter
from collections.abc import Iterable

# Short, common names, so that a small model generates each about as easily as the others.
NAMES = ("Ann", "Ben", "Dan", "Kim", "Sam", "Tom", "Max", "Lee", "Ray", "Joe")
TEAMS = {"wolves": ("wolf",), "village": ("villager", "seer", "witch")}


def assign_roles(wolf_count: int, villager_count: int, rng: random.Random) -> dict[str, str]:
    """Return a random role for each seat, in seating order."""
    roles = ["wolf"] * wolf_count + ["villager"] * villager_count + ["seer", "witch"]
    rng.shuffle(roles)
    return dict(zip(NAMES, roles, strict=False))


def find_most_frequent(names: Iterable[str]) -> list[str]:
    """Return the `names` that tie for the highest count, sorted."""
    counts = Counter(names)
    return sorted(name for name, count in counts.items() if count == max(counts.values()))


class Village:
    def __init__(self, roles: dict[str, str]) -> None:
        self.roles = roles
        self.living_seats = list(roles)
        self.pack_size = len(self.get_living_seats("wolf"))
        self.can_heal = True
        self.can_poison = True

    def get_living_seats(self, role: str) -> list[str]:
        return [seat for seat in self.living_seats if self.roles[seat] == role]

    def get_other_seats(self, seat: str) -> list[str]:
        """Return the living seats other than `seat`."""
        return [other for other in self.living_seats if other != seat]

    def get_living_non_wolves(self) -> list[str]:
        return [seat for seat in self.living_seats if self.roles[seat] != "wolf"]

    def get_speaking_order(self, first_speaker: str) -> list[str]:
        start_index = self.living_seats.index(first_speaker)
        return self.living_seats[start_index:] + self.living_seats[:start_index]

    def end_night(
        self, victim: str | None, is_healed: bool, poisoned_seat: str | None
    ) -> list[str]:
        """Remove and return the seats that die, in seating order, which hides each cause."""
        self.can_heal &= not is_healed
        self.can_poison &= poisoned_seat is None
        dead_seats = [
            seat
            for seat in self.living_seats
            if seat in (None if is_healed else victim, poisoned_seat)
        ]
        self.living_seats = [seat for seat in self.living_seats if seat not in dead_seats]
        return dead_seats

    def end_day(self, votes: Iterable[str]) -> str | None:
        """Remove and return the seat with the most `votes`, or return None on a tie."""
        leaders = find_most_frequent(votes)
        if len(leaders) != 1:
            return None
        self.living_seats.remove(leaders[0])
        return leaders[0]

    @property
    def winner(self) -> str | None:
        wolf_count = len(self.get_living_seats("wolf"))
        if not wolf_count:
            return "village"
        return "wolves" if wolf_count >= len(self.get_living_non_wolves()) else None

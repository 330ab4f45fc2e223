import random

from hypothesis import given
from hypothesis import strategies as st

from tiltyard.records.arrow import PackedGroup
from tiltyard.records.episodes import ChatMessage, Episode, Event, Group, Reward, Seat, Turn

TOKEN_IDS = st.lists(st.integers(0, 2**31 - 1), max_size=4).map(tuple)


@given(
    st.text(), st.floats(allow_nan=False), TOKEN_IDS, st.none() | st.tuples(TOKEN_IDS, TOKEN_IDS)
)
def test_a_group_round_trips_through_packing(text, value, token_ids, choice_ids):
    episode = Episode(
        *("e", "g", 1, "train", text, 2**53 - 1),
        seats=(Seat(text, "r", "random"), Seat("b", "r", "policy:main", 3)),
        returns={text: value},
        tags={text: text},
        events=(Event(0, text, None), Event(1, text, (text,))),
    )
    turn = Turn(
        *("e", 0, text, 0, "r", "base"),
        messages=(ChatMessage("user", text),),
        prompt_ids=token_ids,
        choice_ids=choice_ids,
        logprobs=(value,),
        rewards=(Reward(text, value, text),),
    )
    group = Group((episode,), (turn,))
    assert PackedGroup.pack(group).unpack() == group


def test_a_growing_transcript_is_stored_about_once():
    tokens = tuple(random.Random(0).choices(range(50_000), k=4000))
    turns = tuple(
        Turn("e", index, "s", index, "s", "base", prompt_ids=tokens[: 100 * index])
        for index in range(41)
    )
    all_turns, last_turn = (PackedGroup.pack(Group((), subset)) for subset in (turns, turns[-1:]))
    assert len(all_turns.turns) < 1.5 * len(last_turn.turns)

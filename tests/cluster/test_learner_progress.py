import pytest

from tiltyard.cluster.learner_progress import LearnerProgress, find_hung_learners


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        ([(True, 5), (True, 4), (True, 5)], [1]),
        ([(True, 4), (True, 5), (True, 4)], [0, 2]),
        ([(True, 5), (True, 5)], [0, 1]),
        ([(False, 5), (True, 5)], [1]),
        ([(False, 4), (True, 5)], [0]),
    ],
)
def test_the_learners_that_entered_the_fewest_collectives_are_blamed(states, expected):
    progress = [LearnerProgress(is_computing, 0, 0, count) for is_computing, count in states]
    assert find_hung_learners(progress) == expected

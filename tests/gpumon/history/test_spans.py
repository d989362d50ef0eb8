import random

import pytest

from gpumon.history.spans import joined, without


@pytest.mark.parametrize("seed", range(30))
def test_spans_behave_as_the_sets_of_their_seconds(seed):
    rng = random.Random(seed)
    first, second = (
        sorted((start, start + rng.randint(1, 9)) for start in rng.choices(range(50), k=rng.randrange(9)))
        for _ in range(2)
    )

    def seconds(spans):
        return [second for span in spans for second in range(*span)]

    assert seconds(joined(first)) == sorted(set(seconds(first)))
    assert seconds(without(first, second)) == sorted(set(seconds(first)) - set(seconds(second)))

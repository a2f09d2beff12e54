import pytest
from hypothesis import given, seed, settings

from support.patches import switched


@pytest.fixture
def unpatched_examples(request):
    """Draw seeded examples, and pair each with what `function` gives for it without the patches.

    All share one switch, which with verl's many modules loaded costs more than an example does.
    """

    def draw(strategy, function, *, count):
        examples = []

        @seed(request.node.name)
        @settings(max_examples=count)
        @given(strategy)
        def collect(example):
            examples.append(example)

        collect()
        assert examples
        with switched(off=["all"]):
            return [(example, function(example)) for example in examples]

    return draw

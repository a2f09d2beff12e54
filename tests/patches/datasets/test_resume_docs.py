import pytest

from support.docs import assert_examples_run


@pytest.mark.parametrize("page", ["docs/datasets.md", "docs/checkpoints.md"])
def test_the_examples_run(page):
    assert_examples_run(page)

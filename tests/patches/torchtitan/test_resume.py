"""The loader on each release. `test_whole_job.py` has the trainer."""

import copy
import importlib.metadata
import itertools
from pathlib import Path

import datasets
import pytest
import torch
from packaging.version import Version

from shimkit._rigs.torchtitan_loader import (
    Bytes,
    build_loader,
    import_loader,
    text_module,
    write_files,
)
from support.patches import assert_stays_out, assert_three_ways, switched

RELEASE = Version(importlib.metadata.version("torchtitan"))
USES_TORCHDATA = Version("0.4") > RELEASE
FILES = [[f"{letter}{n}" + "." * (n % 5) for n in range(10)] for letter in "abcd"]

import_loader()


@pytest.mark.parametrize(
    ("name", "last"),
    [
        ("state-buffers", "0.3.0"),
        ("resume-settings", "0.3.0"),
        ("resume-random", "0.3.0"),
    ],
)
def test_three_ways(name, last):
    if USES_TORCHDATA:
        assert_three_ways(f"torchtitan-{name}", affected=Version(last) >= RELEASE)
    else:
        is_fixed = name == "state-buffers"
        assert_stays_out(f"torchtitan-{name}", "fixed-upstream" if is_fixed else "not-affected")


def take(batches, count):
    return [labels.tolist() for _, labels in itertools.islice(batches, count)]


if USES_TORCHDATA:

    @pytest.mark.parametrize("streaming", [True, False])
    @pytest.mark.parametrize("rank", [0, 1])
    def test_a_chain_of_resumes_through_three_passes(rank, streaming):
        def build():
            return build_loader(write_files(FILES), rank, streaming=streaming)

        cuts, tokens, state = [3, 0, 10, 1, 4, 0, 9, 12], [], {}
        for cut in cuts:
            loader = build()
            loader.load_state_dict(state)
            tokens += take(loader, cut)
            state = loader.state_dict()
        assert tokens == take(build(), sum(cuts))

    def test_checkpoints_pass_both_ways():
        def resume(saving, loading):
            first, resumed = (build_loader(write_files(FILES), 0) for _ in range(2))
            with switched(**saving):
                take(first, 3)
                state = first.state_dict()
            with switched(**loading):
                resumed.load_state_dict(state)
                return take(resumed, 3)

        on, off = {"on": ["exact-resume"]}, {"off": ["all"]}
        assert resume(on, off) == resume(off, on) == resume(off, off)


if Version("0.3") > RELEASE:  # Later releases save other buffers.

    def test_the_stored_checkpoint():
        def build():
            return build_loader(write_files(FILES), 0, streaming=False)

        sample = Path(__file__).parent / "checkpoints/format-1/loader-after-3-batches.pt"
        with switched(on=["exact-resume"]):
            resumed = build()
            resumed.load_state_dict(torch.load(sample, weights_only=True))
            assert torch.initial_seed() == 12
            assert take(resumed, 5) == take(build(), 8)[3:]


if Version("0.3") <= RELEASE and USES_TORCHDATA:

    def test_reading_on_leaves_the_state_of_a_chat_dataset_alone():
        def messages(row):
            return [{"role": "user", "content": "q"}, {"role": "assistant", "content": row["text"]}]

        def is_left_alone():
            rows = datasets.Dataset.from_dict({"text": list("abcdefgh")})
            dataset = text_module().ChatDataset(rows, Bytes(), messages, 8)
            samples = iter(dataset)
            next(samples)
            state = dataset.state_dict()
            taken = copy.deepcopy(state)
            next(samples)
            return state == taken

        with switched(off=["torchtitan-state-buffers"]):
            assert not is_left_alone()
        assert is_left_alone()

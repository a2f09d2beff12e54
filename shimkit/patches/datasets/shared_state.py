import itertools
from typing import Any

from shimkit._streams.pipeline import MODULE, since_oldest, view_nodes, worker_info
from shimkit.patching import Patch, Seen, Upstream

PATCH = Patch(
    "datasets-shared-state",
    topic="resume",
    symptom="Making or reading a derived stream in mid-pass, such as a take() for validation, "
    "freezes the position that is saved.",
    cause="The two streams share their steps, and the second gives those new state dicts.",
    cure="Runs each pass on views of the steps, which keep their own state dicts and share all "
    "else.",
    window=since_oldest(),
)


@PATCH.wraps(MODULE, "IterableDataset._prepare_ex_iterable_for_iteration")
def give_the_pass_its_own_steps(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    pipeline = upstream(self, *args, **kwargs)
    # A worker goes on to make steps of its own.
    return pipeline if worker_info() else view_nodes(pipeline)


@PATCH.reproducer
def derive_a_stream_in_mid_pass() -> Seen:
    from shimkit._rigs.streams import compare, generated, numbers

    stream, resumed = generated(), generated()
    rows = iter(stream)
    before = numbers(itertools.islice(rows, 3))
    stream.take(2)
    before += numbers(itertools.islice(rows, 12))
    resumed.load_state_dict(stream.state_dict())
    return compare(before, numbers(resumed), numbers(generated()))

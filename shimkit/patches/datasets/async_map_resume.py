import inspect
import itertools
from typing import Any

from shimkit._streams.pipeline import MODULE, TRACKER, since_oldest
from shimkit.patching import Patch, Seen, Upstream

PATCH = Patch(
    "datasets-async-map-resume",
    topic="resume",
    symptom="The second resume of an async map() or filter() drops rows.",
    cause="The rows skipped on a resume are added to a counter that already includes them.",
    cure="Starts the counter from zero, and skips the rows outside upstream's loop.",
    window=since_oldest("5.0.1", fixed="5.1.0", fault_since="3.3.0"),
    upstream=f"{TRACKER}/pull/8575",
)

_DELIVERED = "num_examples_since_previous_state"


@PATCH.wraps(MODULE, "MappedExamplesIterable._iter")
def count_skipped_rows_once(upstream: Upstream, self: Any) -> Any:
    state = self._state_dict
    if not (state and state["previous_state"] and inspect.iscoroutinefunction(self.function)):
        return upstream(self)
    delivered, state[_DELIVERED] = state[_DELIVERED], 0
    return itertools.islice(upstream(self), delivered, None)


@PATCH.reproducer
def resume_twice() -> Seen:
    from shimkit._rigs.streams import LastStep, resume, source

    async def unchanged(row: Any) -> Any:
        return row

    return resume(lambda: LastStep(source().map(unchanged)), cuts=[2, 1])

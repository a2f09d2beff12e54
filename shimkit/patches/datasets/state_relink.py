from typing import Any

from shimkit._streams.pipeline import MODULE, TRACKER, State, relink
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "datasets-state-relink",
    topic="resume",
    symptom="After one resume, every checkpoint says position zero: the next resume restarts.",
    cause="Loading a state makes a new state dict, but the dataset goes on reporting the old one.",
    cure="Moves the loaded state into the dict that is being reported.",
    window=Window("5.0.0", "5.0.0", fixed="5.0.1"),
    upstream=f"{TRACKER}/issues/8308",
)


# Both places that resume, with and without DataLoader workers, come through here.
@PATCH.wraps(MODULE, "_BaseExamplesIterable.load_state_dict")
def keep_reported_dict(upstream: Upstream, self: Any, state_dict: State) -> Any:
    reported = self._state_dict
    upstream(self, state_dict)
    if reported is not None:
        relink(self, reported)
    return self._state_dict


@PATCH.reproducer
def resume_twice() -> Seen:
    from shimkit._rigs.streams import resume, source

    return resume(source, cuts=[3, 3])

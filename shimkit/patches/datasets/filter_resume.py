from shimkit._streams.pipeline import TRACKER, since_oldest
from shimkit._streams.read_ahead import follow_read_ahead
from shimkit.patching import Patch, Seen

PATCH = Patch(
    "datasets-filter-resume",
    topic="resume",
    symptom="Resuming after filter() drops the rest of the current Arrow table or row group.",
    cause="The formatter under filter() reads a whole table ahead, which the state counts as done.",
    cure="Saves the position before that table, and how many of its rows were used.",
    window=since_oldest("5.0.0", fixed="5.0.1", fault_since="3.3.0"),
    upstream=f"{TRACKER}/issues/8359",
)

follow_read_ahead(PATCH, "FilteredExamplesIterable")


@PATCH.reproducer
def resume_inside_a_table() -> Seen:
    from shimkit._rigs.streams import resume, source

    return resume(lambda: source().filter(lambda row: True), cuts=[5])

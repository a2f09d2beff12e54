from shimkit._streams.pipeline import TRACKER, since_oldest
from shimkit._streams.read_ahead import follow_read_ahead
from shimkit.patching import Patch, Seen

PATCH = Patch(
    "datasets-map-resume",
    topic="resume",
    symptom="Resuming after map() drops the rest of the current Arrow table or Parquet row group.",
    cause="The formatter under map() reads a whole table ahead, and the state counts it as done.",
    cure="Saves the position before that table, and how many of its rows were used.",
    window=since_oldest("4.8.4", fixed="4.8.5", fault_since="3.3.0"),
    upstream=f"{TRACKER}/issues/8145",
)

follow_read_ahead(PATCH, "MappedExamplesIterable")


@PATCH.reproducer
def resume_inside_a_table() -> Seen:
    from shimkit._rigs.streams import resume, source

    return resume(lambda: source().map(lambda row: row), cuts=[5])

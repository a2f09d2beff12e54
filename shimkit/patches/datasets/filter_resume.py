from shimkit._patch import Patch, Seen
from shimkit.patches.datasets._pipeline import TRACKER, since_oldest
from shimkit.patches.datasets._read_ahead import follow_read_ahead
from shimkit.patches.datasets._resuming import resume, source

PATCH = Patch(
    "datasets-filter-resume",
    symptom="Resuming after filter() drops the rest of the current Arrow table or row group.",
    cause="The formatter under filter() reads a whole table ahead, which the state counts as done.",
    cure="Saves the position before that table, and how many of its rows were used.",
    window=since_oldest("5.0.0", fixed="5.0.1"),
    upstream=f"{TRACKER}/issues/8359",
)

follow_read_ahead(PATCH, "FilteredExamplesIterable")


@PATCH.reproducer
def resume_inside_a_table() -> Seen:
    return resume(lambda: source().filter(lambda row: True), cuts=[5])

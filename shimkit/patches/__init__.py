"""One folder per library and one file per patch. Files that start with `_` are shared code."""

# A deleted patch's id stays accepted for good. The value is what `shimkit explain` says of it.
RETIRED: dict[str, str] = {}

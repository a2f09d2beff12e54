"""One folder per library and one file per patch. Files that start with `_` are shared code."""

from shimkit._core.registry import Catalogue, Library

# What fails across each is in docs/checkpoints.md.
_DATASETS_STATE_CHANGES = ("4.2.0", "4.8.0", "4.8.3", "4.8.5", "5.0.0", "5.0.1", "5.1.0")

LIBRARIES = [
    Library(
        "accelerate",
        "1.16.0",
        not_covered={"resume": "a plain DataLoader, unless the loop calls skip_first_batches"},
    ),
    Library(
        "datasets",
        "5.2.0",
        state_changes=_DATASETS_STATE_CHANGES,
        not_covered={"resume": "a plain DataLoader with workers, in a loop of your own"},
    ),
    Library(
        "lightning",
        "2.6.6",
        ("lightning", "pytorch_lightning", "lightning_fabric"),
        not_covered={"resume": "a plain DataLoader under Fabric"},
    ),
    Library("simpletuner", "4.10.1"),
    Library("torchdata", "0.11.0"),
    Library("torchmetrics", "1.9.0"),
    Library(
        "torchtitan",
        "0.4.0",
        version_file="../assets/version.txt",
        not_covered={"resume": "other ranks, workers or batch size"},
    ),
    Library("transformers", "5.27.1"),
    Library("trl", "1.20.0"),
    Library(
        "verl",
        "0.9.1",
        version_file="version/version",
        not_covered={"resume": "another train_batch_size"},
    ),
]

# Named here, so that checking a variable loads no patch. A patch says which group it is in.
GROUPS = ["exact-resume"]

# A deleted patch's id stays accepted for good. The value is what `shimkit explain` says of it.
RETIRED: "dict[str, str]" = {
    "datasets-ignored-state": "Only warned. datasets-resume-epoch now cures that by default.",
    "datasets-lossy-shuffle": "Only warned. datasets-exact-shuffle now cures that by default.",
    "lightning-resume-order": "Now part of lightning-resume-position and lightning-fabric-resume.",
    "torchtitan-resume-epoch": "datasets-resume-epoch now cures that by default.",
}

CATALOGUE = Catalogue(__name__, __path__[0], LIBRARIES, GROUPS, RETIRED)

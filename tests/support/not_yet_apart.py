"""What still keeps patches from standing alone. These lists only get shorter."""

IMPORTED_BY_ANOTHER = {
    "datasets-exact-shuffle",
    "lightning-resume-order",
    "lightning-resume-random",
    "lightning-synced-mean",
    "torchtitan-resume-random",
    "transformers-seek",
}
NEED_ANOTHER = {
    "datasets-async-map-resume",
    "datasets-held-out-leak",
    "datasets-mixed-source-resume",
    "datasets-rebatch-resume",
    "lightning-resume-order",
    "lightning-resume-random",
    "lightning-uneven-keys",
    "torchtitan-resume-random",
}
LEFT_BEHIND = ("datasets.utils._dill.Pickler.dispatch", "torch.distributed")

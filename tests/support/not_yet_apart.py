"""What still keeps patches from standing alone. These lists only get shorter."""

IMPORTED_BY_ANOTHER = {
    "lightning-resume-order",
    "lightning-resume-random",
    "torchtitan-resume-random",
    "transformers-seek",
}
NEED_ANOTHER = {
    "datasets-held-out-leak",
    "lightning-resume-order",
    "lightning-resume-random",
    "torchtitan-resume-random",
}
LEFT_BEHIND = ("torch.distributed",)

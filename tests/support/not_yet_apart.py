"""What still keeps patches from standing alone. These lists only get shorter."""

IMPORTED_BY_ANOTHER = set()
NEED_ANOTHER = {"datasets-held-out-leak"}
LEFT_BEHIND = ("torch.distributed",)

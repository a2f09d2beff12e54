"""What still keeps patches from standing alone. These lists only get shorter."""

LEFT_BEHIND = ("torch.distributed",)

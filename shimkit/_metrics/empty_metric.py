"""Marks a torchmetrics object whose only updates were padding, and were left out."""

# Its `_update_count`. To a program that asks `update_called` before it computes, this is 1, as on
# the peers. To `torchmetrics-empty-rank`, which tests its identity, it says that there is no data.
ONLY_PADDING = True

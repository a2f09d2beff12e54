"""Which batches and rows had nothing to observe, for the patches of several libraries."""

"""Which batches had nothing to observe, for the patches of several libraries."""

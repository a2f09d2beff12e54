"""Makes `base.take(n)` and `base.skip(n)` split `base` in one place, however they are read.

The held-out rows are those that one reader gets first from `base`, in epoch 0.

- `pairs` finds the two calls that belong together, and tags their steps.
- `layouts` works out, without reading a row, what each of those steps would count in a pass.
- `plans` gives a step that would count other rows something else to read.
- `prefixes` lets a `skip` go on reading only its own shards.
"""

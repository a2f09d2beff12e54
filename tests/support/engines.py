"""Lets DeepSpeed run on CPU ranks over Gloo. Import it before the ranks are forked.

The engine is the real one. Only the trainers' checks for a GPU are stood in for.
"""

import importlib
import os

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed

# Or it compiles an all-reduce that only inference uses.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def let_accelerate_use_deepspeed():
    """Call in each rank. accelerate has several CPU ranks only in a mode without DeepSpeed."""
    import accelerate

    backend = ("gloo", accelerate.DistributedType.MULTI_CPU)
    accelerate.PartialState._prepare_backend = lambda *args: backend


def let_lightning_use_deepspeed():
    """Call in each rank. Lightning and Fabric refuse DeepSpeed on anything but CUDA."""
    for package in ("fabric", "pytorch"):
        module = importlib.import_module(f"lightning.{package}.strategies.deepspeed")
        module.CUDAAccelerator = object
        module._validate_device_index_selection = lambda devices: None
    place = deepspeed.DeepSpeedEngine._set_distributed_vars
    deepspeed.DeepSpeedEngine._set_distributed_vars = lambda engine, args: place(engine, None)


def zero(stage, **settings):
    """Return a DeepSpeed configuration."""
    return {
        "zero_optimization": {"stage": stage},
        "zero_allow_untested_optimizer": True,
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
    } | settings

"""A SimpleTuner job with real images, buckets and ranks, for the reproducer and the tests.

Only what needs a model is stood in for: `Trainer.__init__` and the VAE cache.
"""

import queue
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

SIZES = [(256, 256), (512, 256)]  # Of the images in a dataset's first and second bucket.
OPTIONS = {
    "allow_dataset_oversubscription": False,
    "aspect_bucket_alignment": 8,
    "aspect_bucket_disable_rebuild": False,
    "aspect_bucket_rounding": 2,
    "aspect_bucket_worker_count": 1,
    "disable_bucket_pruning": False,
    "enable_multiprocessing": False,
    "eval_dataset_id": None,
    "gradient_accumulation_steps": 1,
    "lr_scheduler": "constant",
    "model_family": "sd1x",
    "model_type": "lora",
    "num_train_epochs": 3,
    "overrode_max_train_steps": False,
    "print_sampler_statistics": False,
    "seed": 0,
}


class VaeCache:
    rebuilds = 0

    def rebuild_cache(self) -> None:
        self.rebuilds += 1


class Job:
    """One rank's part of a job in its first epoch. All ranks must make the same calls."""

    def __init__(self, folder: str | Path, **options: Any) -> None:
        from accelerate import Accelerator
        from simpletuner.helpers.metadata.backends import base
        from simpletuner.helpers.training.state_tracker import StateTracker
        from simpletuner.helpers.training.trainer import Trainer

        # Bucketing polls process queues, which on a busy machine can look empty after their writer
        # has ended, and so drops images at random. Its workers are threads here.
        base.Queue = queue.Queue
        self.folder = Path(folder)
        self.accelerator = Accelerator(cpu=True)
        self.trainer = Trainer.__new__(Trainer)
        self.trainer.accelerator = self.accelerator
        self.trainer.config = SimpleNamespace(output_dir=str(folder), **(OPTIONS | options))
        self.trainer.state = {"first_epoch": 1, "current_epoch": 1}
        StateTracker.set_args(self.trainer.config)
        StateTracker.set_accelerator(self.accelerator)

    def add_dataset(
        self,
        name: str,
        buckets: Sequence[int],
        *,
        batch_size: int = 1,
        storage: Any = None,
        metadata_class: Any = None,
        **settings: Any,
    ) -> dict[str, Any]:
        """Register a dataset with so many images in each bucket, and split it as start-up does."""
        from simpletuner.helpers.data_backend.local import LocalDataBackend
        from simpletuner.helpers.metadata.backends.discovery import DiscoveryMetadataBackend
        from simpletuner.helpers.training.state_tracker import StateTracker

        self.set_images(name, buckets)
        resolution = {"resolution": 64, "resolution_type": "pixel"}
        config = {"dataset_type": "image", "repeats": 1, "vae_cache_clear_each_epoch": True}
        config |= resolution | settings
        backend = {"id": name, "dataset_type": config["dataset_type"], "config": config}
        StateTracker.register_data_backend(backend)
        metadata = (metadata_class or DiscoveryMetadataBackend)(
            id=name,
            instance_data_dir=str(self.folder / name),
            cache_file=str(self.folder / f"{name}-buckets"),
            metadata_file=str(self.folder / f"{name}-metadata"),
            data_backend=storage or LocalDataBackend(self.accelerator, name),
            accelerator=self.accelerator,
            batch_size=batch_size,
            repeats=config["repeats"],
            **resolution,
        )
        backend.update(metadata_backend=metadata, vaecache=VaeCache())
        self.accelerator.wait_for_everyone()
        if self.accelerator.is_main_process:
            metadata.compute_aspect_ratio_bucket_indices()
        self.accelerator.wait_for_everyone()
        metadata.reload_cache(set_config=False)
        metadata.split_buckets_between_processes()
        return backend

    def set_images(self, name: str, buckets: Sequence[int]) -> None:
        """Leave so many images on disk for each bucket. The next re-bucketing drops the others."""
        from PIL import Image

        self.accelerator.wait_for_everyone()
        if self.accelerator.is_main_process:
            (self.folder / name).mkdir(exist_ok=True)
            for path in (self.folder / name).iterdir():
                path.unlink()
            for size, count in zip(SIZES, buckets, strict=False):
                for index in range(count):
                    Image.new("RGB", size).save(self.folder / name / f"{size[0]}-{index}.png")
        self.accelerator.wait_for_everyone()

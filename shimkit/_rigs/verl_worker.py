"""Runs verl's real worker, engine loop and metric reduction on CPU, for a reproducer and the tests.

Only what needs a GPU or a large model is stood in for: the model, `forward_step`, the optimiser
step and the memory counters.
"""

import contextlib
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from shimkit._rigs import verl_samples
from shimkit._rigs.ranks import results_of, run_ranks


class Step(NamedTuple):
    metrics: dict[str, float]
    gradients: list[list[float]]  # One for each mini-batch, averaged over the ranks.


def in_a_process_group(function: Callable[[int], Any], ranks: int) -> list[Any]:
    from verl.workers import engine_workers
    from verl.workers.engine.fsdp import transformer_impl

    def on_cpu(rank: int) -> Any:
        counters = SimpleNamespace(max_memory_allocated=int, max_memory_reserved=int)
        engine_workers.get_torch_device = lambda: counters
        transformer_impl.get_device_id = lambda: "cpu"
        return function(rank)

    return results_of(run_ranks(on_cpu, ranks))


def train(
    loss: Callable[..., Any],
    samples: Sequence[int],
    *,
    mini_batches: int = 1,
    micro_batch_size: int = 1,
    **batch_options: Any,
) -> Step:
    """Run one training step on this rank's samples, and reduce its metrics as the trainer does."""
    from verl.utils import metric, tensordict_utils

    gradients: list[list[float]] = []
    worker = cpu_worker(loss, gradients, micro_batch_size, batch_options.get("top_k", False))
    data = verl_samples.batch(samples, **batch_options)
    tensordict_utils.assign_non_tensor(data, num_mini_batch=mini_batches)
    reduced = metric.reduce_metrics(worker.train_mini_batch(data)["metrics"])
    return Step({k: float(v) for k, v in reduced.items() if not k.startswith("perf/")}, gradients)


def cpu_worker(
    loss: Callable[..., Any],
    gradients: list[list[float]],
    micro_batch_size: int = 1,
    top_k: bool = False,
) -> Any:
    """Return a `TrainingWorker` whose optimiser only appends to `gradients`."""
    from verl.workers.engine_workers import TrainingWorker

    worker = object.__new__(TrainingWorker)
    vars(worker).update(
        engine=_engine(gradients, top_k=top_k),
        loss_fn=loss,
        device_name="cpu",
        model_config=_Options(use_remove_padding=True),
        engine_config=_Options(use_dynamic_bsz=False, micro_batch_size_per_gpu=micro_batch_size),
        flops_counter=SimpleNamespace(estimate_flops=lambda *_, **__: (0.0, 1.0)),
        profiler=SimpleNamespace(step=int, check_enable=bool, rank=0),
    )
    return worker


class _Options(dict[str, Any]):
    __getattr__ = dict.get


def _engine(gradients: list[list[float]], *, top_k: bool) -> Any:
    import torch.distributed
    from verl.workers.engine.fsdp.transformer_impl import FSDPEngine

    model, world_size = verl_samples.weights(), torch.distributed.get_world_size()

    def forward_step(micro_batch: Any, loss_function: Any, forward_only: bool) -> Any:
        output = verl_samples.forward(model, micro_batch, loss_function if top_k else None)
        loss, metrics = loss_function(model_output=output, data=micro_batch, dp_group=None)
        return loss, {"loss": loss.item(), "metrics": metrics}

    def optimizer_step() -> float:
        torch.distributed.all_reduce(model.grad)
        gradient, model.grad = model.grad / world_size, None
        gradients.append(gradient.flatten().tolist())
        return float(gradient.norm())

    engine = object.__new__(FSDPEngine)
    vars(engine).update(
        ulysses_sequence_parallel_size=1,
        forward_step=forward_step,
        optimizer_step=optimizer_step,
        optimizer_zero_grad=int,
        lr_scheduler_step=float,
        train_mode=lambda **_: contextlib.nullcontext(),
        eval_mode=lambda **_: contextlib.nullcontext(),
        _gradient_sync_context=lambda **_: contextlib.nullcontext(),
        get_data_parallel_group=lambda: torch.distributed.group.WORLD,
        get_data_parallel_rank=torch.distributed.get_rank,
        get_data_parallel_size=lambda: world_size,
        is_mp_src_rank_with_outputs=lambda: True,
    )
    return engine

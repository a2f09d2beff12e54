from contextvars import ContextVar
from typing import Any

from shimkit.patches.verl._absent import is_sum
from shimkit.patches.verl._padding import has_no_tokens_anywhere
from shimkit.patching import Patch, Seen, Upstream, Window

_WORKERS = "verl.workers.engine_workers"

PATCH = Patch(
    "verl-step-loss",
    topic="metrics",
    symptom="A mini-batch of only padding dilutes a step's logged losses and gradient norm.",
    cause="Its zeros are averaged with the step's real mini-batches.",
    cure="Leaves them out, unless the step has nothing else. Training stays as it is.",
    window=Window("0.7.1", fault_is_older=True),
)

# For each mini-batch of the running step, the metrics that are zero only for lack of tokens.
_empty_sums: ContextVar[list[set[str]] | None] = ContextVar("empty_sums", default=None)


@PATCH.wraps(_WORKERS, "TrainingWorker.train_batch")
def note_mini_batch(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    output = upstream(self, *args, **kwargs)
    if (noted := _empty_sums.get()) is not None and output is not None:
        data = args[0] if args else kwargs["data"]
        # A user's own loss may have a term that needs no token.
        is_empty = has_no_tokens_anywhere(data) and not abs(output["metrics"]["loss"]) > 0
        noted.append({"loss", "grad_norm", *_sums(output["metrics"])} if is_empty else set())
    return output


@PATCH.wraps(_WORKERS, "TrainingWorker.train_mini_batch")
def leave_out_padding(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    noted: list[set[str]] = []
    token = _empty_sums.set(noted)
    try:
        output = upstream(self, *args, **kwargs)
    finally:
        _empty_sums.reset(token)
    if any(noted) and not all(noted):
        metrics = output["metrics"]
        for key in set().union(*noted):
            if len(metrics.get(key, ())) == len(noted):
                pairs = zip(metrics[key], noted, strict=True)
                metrics[key] = [value for value, empty in pairs if not empty]
    return output


def _sums(metrics: dict[str, Any]) -> list[str]:
    firsts = {key: ranks[0] for key, ranks in metrics.items() if isinstance(ranks, list) and ranks}
    return [key for key, first in firsts.items() if is_sum(first)]


@PATCH.reproducer
def add_a_padding_mini_batch() -> Seen:
    from verl.workers.utils import losses

    from shimkit._rigs import verl_samples
    from shimkit._rigs.reproducing import judge
    from shimkit._rigs.verl_worker import in_a_process_group, train

    def logged_losses(rank: int) -> list[float]:
        def loss(**inputs: Any) -> Any:
            return losses.ppo_loss(verl_samples.actor_config(), **inputs)

        steps = [[0], [0, verl_samples.PADDING]]
        return [train(loss, rows, mini_batches=len(rows)).metrics["loss"] for rows in steps]

    real, padded = in_a_process_group(logged_losses, ranks=1)[0]
    text = f"the logged loss is {real:.3f}, and {padded:.3f} with a padding mini-batch"
    return judge(padded, healthy=real, faulty=padded == real / 2, text=text)

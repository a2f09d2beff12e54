"""verl's real loss callbacks, set up as its workers set them up, on a tiny model."""

import functools
import math
from dataclasses import dataclass, field

import pytest
import verl
from packaging.version import Version
from verl.utils.metric import Metric, reduce_metrics
from verl.utils.py_functional import append_to_dict
from verl.workers.config import CriticConfig
from verl.workers.utils import losses

from shimkit._rigs import verl_samples

RELEASE = Version(verl.__version__)
HAS_DISTILLATION = RELEASE.release >= (0, 8)
# 0.7.1 takes padded batches only.
LAYOUTS = [False, True] if HAS_DISTILLATION else [False]
AGGREGATIONS = [
    "token-mean",
    "seq-mean-token-sum",
    "seq-mean-token-sum-norm",
    "seq-mean-token-mean",
]
AGGREGATIONS += ["token-sum"] if RELEASE.release >= (0, 9) else []
CORRECTIONS = [
    {},
    {"rollout_is": "token", "rollout_is_batch_normalize": True, "loss_type": "reinforce"},
    {"rollout_is": "sequence", "rollout_rs": "seq_mean_k1", "rollout_rs_threshold": "0.5_2.0"},
]


@dataclass
class Loss:
    """`kind` is ppo, value, sft or distil; `mode` is the policy's or the distillation's."""

    kind: str
    mode: str = "vanilla"
    aggregation: str = "token-mean"
    options: dict = field(default_factory=dict)

    def __repr__(self):
        return "-".join(map(str, [self.kind, self.mode, self.aggregation, *self.options.values()]))

    @property
    def top_k(self):
        return self.mode == "forward_kl_topk"

    def callback(self, counts=None):
        if self.kind == "value":
            # Without a model_config, 0.7.1 would load a tokenizer.
            model = {"model_config": object()} if RELEASE.release < (0, 8) else {}
            config = CriticConfig(
                strategy="fsdp", use_dynamic_bsz=True, loss_agg_mode=self.aggregation, **model
            )
            return functools.partial(losses.value_loss, config=config)
        if self.kind != "distil":
            config = verl_samples.actor_config(
                self.mode, self.options, loss_agg_mode=self.aggregation
            )
            return functools.partial(getattr(losses, f"{self.kind}_loss"), config=config)
        from verl.trainer import distillation

        config = verl_samples.actor_config(loss_agg_mode=self.aggregation)
        # 0.8.0 normalises by the counts that the micro-batch before left behind.
        config.global_batch_info.update(counts or {})
        return functools.partial(
            distillation.distillation_ppo_loss,
            config=config,
            distillation_config=verl_samples.distillation_config(self.mode, **self.options),
        )

    def inputs(self, model, callback, samples, **options):
        data = verl_samples.batch(samples, top_k=self.top_k, **options)
        output = verl_samples.forward(model, data, callback if self.top_k else None)
        return {"model_output": output, "data": data}

    def accumulate(self, micro_batches, nested=False):
        """Return the summed loss, the gradient and the reduced metrics of one mini-batch."""
        real = [sample for batch in micro_batches for sample in batch if sample >= 0]
        counts = counts_of(real)
        model, callback, total, metrics = verl_samples.weights(), self.callback(counts), 0.0, {}
        for samples in micro_batches:
            loss, found = callback(**self.inputs(model, callback, samples, nested=nested, **counts))
            loss.backward()
            total += loss.item()
            append_to_dict(metrics, found)
        return total, model.grad.flatten().tolist(), reduce_metrics(metrics)


def counts_of(real, dp_size=1):
    tokens = verl_samples.batch(real)["batch_num_tokens"] if real else 0
    return {"dp_size": dp_size, "batch_num_tokens": tokens, "global_batch_size": len(real)}


PLAIN = [
    *(Loss(kind, aggregation=each) for kind in ("ppo", "value") for each in AGGREGATIONS),
    *(Loss("ppo", "bypass_mode", options=correction) for correction in CORRECTIONS),
    Loss("sft"),
]
DISTILLATION = [
    Loss("distil", mode, aggregation, {"use_policy_gradient": as_policy})
    for mode in ("forward_kl_topk", "kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3")
    for aggregation in AGGREGATIONS
    for as_policy in (True, False)
    if HAS_DISTILLATION and (as_policy or mode != "k1")
]


def close_to(expected):
    return pytest.approx(expected, rel=1e-5, abs=1e-6)


def all_nan(values):
    values = [value.aggregate() if isinstance(value, Metric) else value for value in values]
    return bool(values) and all(map(math.isnan, values))

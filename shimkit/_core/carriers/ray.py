"""A running Ray cluster does not share the driver's environment: use `runtime_env` instead.

Only variables travel, never code, so a node without shimkit starts as usual.
"""

import copy
from types import ModuleType
from typing import Any

from shimkit._core.patch import Fix, Target, Upstream
from shimkit._core.settings import exported
from shimkit._core.wrapping import Site

# What the user's own job-level `runtime_env` says of our variables; it outranks the driver's.
_set_for_the_job: dict[str, str] = {}


def carry_to_job(job_config: ModuleType) -> None:
    """Reach every task and actor of the job, with the settings as they are at `ray.init()`."""
    _wrap(job_config, "JobConfig._serialize", _serialize_job)


def carry_to_actors(actor: ModuleType) -> None:
    """Reach each new actor with the settings of that moment, also after `ray.init()`."""
    _wrap(actor, "ActorClass._remote", _create_actor)


def _wrap(module: ModuleType, attribute: str, fix: Fix) -> None:
    Site(module, attribute).add("settings", Target(module.__name__, attribute, fix))


def _serialize_job(upstream: Upstream, self: Any) -> Any:
    theirs = self.runtime_env
    their_variables = (theirs or {}).get("env_vars") or {}
    _set_for_the_job.clear()
    _set_for_the_job.update({k: v for k, v in their_variables.items() if k in exported()})
    self.set_runtime_env(_with_settings(theirs))
    try:
        return upstream(self)
    finally:
        self.runtime_env = theirs


def _create_actor(upstream: Upstream, self: Any, *args: Any, **options: Any) -> Any:
    options["runtime_env"] = _with_settings(options.get("runtime_env"))
    return upstream(self, *args, **options)


def _with_settings(runtime_env: Any) -> Any:
    from ray.runtime_env import RuntimeEnv

    if isinstance(runtime_env, RuntimeEnv):
        merged = copy.deepcopy(runtime_env)
    else:
        merged = dict(runtime_env) if runtime_env else RuntimeEnv()
    merged["env_vars"] = exported() | _set_for_the_job | dict(merged.get("env_vars") or {})
    return merged

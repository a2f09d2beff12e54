"""A real local Ray, with real verl in a nested actor.

By default Ray probes cloud metadata addresses and a public one. So it runs here in a network
namespace that has only a loopback device, and is told that it is on a local provider.
"""

import json
import sys
import tempfile
from pathlib import Path

import pytest

from support.processes import run

# Starts the cluster before shimkit is imported, so that the cluster knows nothing of it.
CLUSTER = """
import ray, subprocess, sys
started = ray.init(
    address="local", include_dashboard=False, num_cpus=2, object_store_memory=100_000_000,
    _node_ip_address="127.0.0.1", _temp_dir=sys.argv[1],
)
address = started.address_info["gcs_address"]
subprocess.run(["env", "SHIMKIT_PACKS=team", sys.executable, "driver.py", address], check=True)
with open("nodes.txt", "w") as nodes:
    subprocess.run(["env", f"RAY_ADDRESS={address}", sys.executable, "recipe.py"], stdout=nodes)
"""
DRIVER = """
import json, os, sys, ray, shimkit

def variables():
    armed = {"armed": "shimkit" in sys.modules}
    return armed | {k: v for k, v in os.environ.items() if k.startswith(("SHIMKIT", "MINE"))}

@ray.remote(num_cpus=0)
class Actor:
    def variables(self):
        return variables()

    def aggregate(self):
        from verl.utils.metric import Metric
        return float(Metric.aggregate_dp([Metric("min", 2.0), Metric("min")]))

    def outside_patch(self):
        import colorsys
        return colorsys.rgb_to_hls(0, 0, 0)

    def nested(self):
        inner = Actor.options(runtime_env={"env_vars": {"MINE_ACTOR": "a"}}).remote()
        return ray.get([inner.aggregate.remote(), inner.variables.remote()])

shimkit.enable("datasets-exact-shuffle")
mine = {"env_vars": {"MINE_JOB": "j", "SHIMKIT_STRICT": "no"}}
ray.init(address=sys.argv[1], runtime_env=mine, _node_ip_address="127.0.0.1")
seen = {"mine": mine, "task": ray.get(ray.remote(variables).remote())}
shimkit.disable("verl-step-loss")
outer = Actor.remote()
seen["minimum"], seen["nested"] = ray.get(outer.nested.remote())
seen["outside"] = ray.get(outer.outside_patch.remote())
bare = Actor.options(runtime_env={"env_vars": {"PYTHONPATH": os.path.abspath("bare")}}).remote()
seen["bare"] = ray.get(bare.variables.remote())
json.dump(seen, open("seen.json", "w"))
"""
PACK = """
from shimkit.patching import Patch
PATCH = Patch("team-colours", symptom="", cause="", cure="")
PATCH.wraps("colorsys", "rgb_to_hls")(lambda upstream, r, g, b: "patched")
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    home = tmp_path_factory.mktemp("ray")
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    (home / "cluster.py").write_text(CLUSTER)
    (home / "driver.py").write_text(DRIVER)
    (home / "team.py").write_text(PACK)
    recipes = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
    (home / "recipe.py").write_text(recipes.rpartition("```py\n")[2].partition("```")[0])
    # For one actor, importing shimkit fails as it does on a node that lacks it.
    (home / "bare").mkdir()
    (home / "bare/shimkit.py").write_text("raise ModuleNotFoundError('shimkit')")
    variables = {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    # The new process namespace takes all of Ray down with it.
    isolated = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    with tempfile.TemporaryDirectory(prefix="ray") as short_path:
        command = ["sh", "-c", 'ip link set lo up && "$@"', "-", sys.executable, "cluster.py"]
        run(*isolated, *command, short_path, env=variables, cwd=home)
    nodes = {"nodes": (home / "nodes.txt").read_text()}
    return json.loads((home / "seen.json").read_text()) | nodes


def test_the_recipe_confirms_each_node(seen):
    assert seen["nodes"].split()[1:] == ["True"]


def test_verls_aggregation_is_cured_in_a_nested_actor(seen):
    assert seen["minimum"] == 2.0


def test_a_nested_actor_has_the_drivers_latest_settings_and_the_users_own(seen):
    assert seen["nested"] == {
        "armed": True,
        "SHIMKIT_ACTIVE": "1",
        "SHIMKIT_ENABLE": "datasets-exact-shuffle",
        "SHIMKIT_DISABLE": "verl-step-loss",
        "SHIMKIT_PACKS": "team",
        "SHIMKIT_STRICT": "no",
        "MINE_JOB": "j",
        "MINE_ACTOR": "a",
    }
    assert seen["mine"] == {"env_vars": {"MINE_JOB": "j", "SHIMKIT_STRICT": "no"}}


def test_a_pack_reaches_an_actor(seen):
    assert seen["outside"] == "patched"


def test_a_task_is_armed(seen):
    assert seen["task"]["armed"]
    assert seen["task"]["SHIMKIT_ENABLE"] == "datasets-exact-shuffle"


def test_a_worker_without_shimkit_still_starts(seen):
    assert seen["bare"]["SHIMKIT_ACTIVE"] == "1"
    assert not seen["bare"]["armed"]

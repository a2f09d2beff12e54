"""`shimkit inspect` on stored checkpoints, where none of the libraries that wrote them is."""

import json
import os
import pickle
import random
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from shimkit.cli import main
from support.docs import ROOT, assert_matches
from support.processes import run

SAMPLES = Path(__file__).parents[1] / "patches"


def sample(name, version=2):
    library = name.replace("fabric", "lightning")
    return SAMPLES / library / "checkpoints" / f"format-{version}" / name


@pytest.fixture
def inspect(capsys):
    def call(*words):
        code = main(["inspect", *map(str, words)])
        output = capsys.readouterr()
        return code, json.loads(output.out) if "--json" in words else " ".join(
            "".join(output).split()
        )

    return call


def trainers_checkpoint(folder, step):
    path = Path(shutil.copytree(sample("transformers"), Path(folder, f"checkpoint-{step}")))
    state = json.loads((path / "trainer_state.json").read_text())
    (path / "trainer_state.json").write_text(json.dumps(state | {"global_step": step}))
    return path


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", ["transformers", "accelerate", "lightning", "fabric"])
def test_the_samples_of_each_format(inspect, name, version):
    """Each was saved 16 batches into its second epoch, and other tests resume it."""
    code, (*_, resume) = inspect(sample(name, version), "--json")
    assert (code, resume["verdict"], resume["ok"]) == (0, "exact", True)
    assert {each["epoch"] for each in resume["positions"]} == {1}
    assert ("shimkit" in resume["versions"], bool(resume["patches"])) == (version == 2,) * 2
    if (name, version) != ("transformers", 1):  # That is in training_args.bin, which is not kept.
        assert sum(each["rows"] for each in resume["positions"]) == 64
    assert "shimkit 0." in inspect(sample(name, version))[1]


def test_the_table(inspect):
    text = inspect(sample("lightning"))[1]
    assert "Lightning, step 40 layout data-parallel ranks 2, workers 0, batch size 2" in text
    assert "rank epoch batches rows on resume 0-1 1 16 32 loads its state" in text


def test_a_runs_folder_names_the_newest_sound_checkpoint(inspect):
    for step in (9, 40, 100):
        trainers_checkpoint("out/run", step)
    shutil.copy("out/run/checkpoint-40/trainer_state.json", "out/run")
    assert inspect("out")[0] == 0
    os.truncate("out/run/checkpoint-100/optimizer.pt", 50)
    os.mkdir("out/run/checkpoint-200")
    code, text = inspect("out")
    assert code == 1
    assert "run/checkpoint-100 100 fails optimizer.pt is cut short" in text
    assert text.endswith("The newest sound checkpoint is run/checkpoint-40.")
    records = inspect("out/run", "--json")[1]
    assert [each["ok"] for each in records if each["check"] == "resume"] == [
        True,
        True,
        False,
        False,
    ]
    assert records[-1]["checkpoint"] == os.path.join("out", "run", "checkpoint-40")
    assert all({"check", "ok", "detail"} <= each.keys() for each in records)


def test_lightnings_log_folder(inspect):
    os.makedirs(folder := Path("out/lightning_logs/version_0/checkpoints"))
    shutil.copy(sample("lightning"), folder / "epoch=1-step=40.ckpt")
    (folder / "last.ckpt").touch()
    (folder.parent / "hparams.json").write_text("{")
    code, text = inspect("out")
    assert (code, "last.ckpt is empty" in text, "hparams" in text) == (1, True, False)
    assert text.endswith("epoch=1-step=40.ckpt.")


def test_paths_as_people_type_them(inspect, monkeypatch):
    folder = trainers_checkpoint("my run [é]", 40).resolve()
    monkeypatch.setenv("HOME", str(folder.parent))
    os.symlink(folder, "latest")
    typed = [f"{folder}/", f'"{folder}"', f" {folder}\r", "~/checkpoint-40", folder.as_uri()]
    typed += ["latest", folder / "trainer_state.json", folder / "model.safetensors"]
    for each in typed:
        assert inspect(each, "--json")[1][-1]["step"] == 40, each
    monkeypatch.chdir(folder)
    assert inspect(".", "--json")[1][-1]["step"] == 40


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("checkpoint-4", "does not exist. Did you mean checkpoint-40?"),
        ("", "the path is empty"),
        ("empty", "has none within"),
        ("notes.txt", "is no checkpoint"),
        ("config.json", "is no checkpoint"),
        ("archive.zip", "is no checkpoint"),
        ("dangling", "is a link to gone"),
        ("s3://bucket/run", "is not on this machine"),
        (os.devnull, "neither a file nor a folder"),
    ],
)
def test_what_is_no_checkpoint(inspect, typed, message):
    trainers_checkpoint(".", 40)
    os.mkdir("empty")
    os.symlink("gone", "dangling")
    Path("notes.txt").write_text("rows\n")
    Path("config.json").write_text('{"epoch": 1}')
    with zipfile.ZipFile("archive.zip", "w") as archive:
        archive.write("notes.txt")
    code, text = inspect(typed)
    assert (code, message in text) == (2, True), text


def test_a_later_format(inspect):
    file = trainers_checkpoint(".", 40) / "trainer_state.json"
    file.write_text(file.read_text().replace('"format": 2', '"format": 9'))
    code, text = inspect(file)
    assert (code, "Upgrade shimkit" in text) == (1, True)


def test_any_damage_gets_a_verdict_or_a_message(inspect):
    whole, rng = sample("fabric").read_bytes(), random.Random(0)
    with zipfile.ZipFile(sample("accelerate") / "dl_state_dict.bin") as archive:
        pickled = archive.read(archive.namelist()[0])
    for _ in range(20):
        Path("cut.ckpt").write_bytes(whole[: rng.randrange(4, len(whole))])
        code, text = inspect("cut.ckpt")
        assert (code, "cut short or damaged" in text) == (1, True)
    codes = set()
    for _ in range(150):
        at = rng.randrange(len(pickled))
        Path("state.pkl").write_bytes(pickled[:at] + bytes([pickled[at] ^ 1]) + pickled[at + 1 :])
        codes.add(inspect("state.pkl")[0])
    assert codes >= {0, 1}


class _MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


STREAM = {"examples_iterable": {"shard_idx": 0, "shard_example_idx": 3}, "epoch": 0}


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_it_runs_no_code_from_a_pickle(inspect, protocol):
    Path("state.pkl").write_bytes(pickle.dumps({"hook": _MakesAFolder(), "data": STREAM}, protocol))
    assert "holds a position" in inspect("state.pkl")[1]
    assert os.listdir() == ["state.pkl"]
    pickle.loads(Path("state.pkl").read_bytes())
    assert os.path.isdir("made")


def test_a_name_stays_text(inspect):
    Path("state.json").write_text(json.dumps({"\x1b[2J": STREAM}))
    text = inspect("state.json")[1]
    assert ("\x1b" in text, r"\x1b[2J" in text) == (False, True)


class _Sparse:
    """A file in which long runs of zeros take no room."""

    def __init__(self, file):
        self.tell, self.seek, self.flush, self._file = file.tell, file.seek, file.flush, file

    def write(self, data):
        return self.seek(len(data), os.SEEK_CUR) if len(data) > 1 << 20 else self._file.write(data)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_it_loads_no_weights():
    with (
        zipfile.ZipFile(sample("lightning")) as small,
        open("large.ckpt", "wb") as file,
        zipfile.ZipFile(_Sparse(file), "w") as large,
    ):
        for name in small.namelist():
            large.writestr(name, bytes(256 << 20) if name.endswith("data/0") else small.read(name))
    code = """
        from shimkit.cli import main
        main(["inspect", "large.ckpt"])
        print(dict(line.split(": ") for line in open("/proc/self/io"))["rchar"])
    """
    output = run(sys.executable, "-c", code).stdout
    assert "EXACT" in output
    assert int(output.split()[-1]) < os.path.getsize("large.ckpt") / 10


def test_the_manuals_example(capsys):
    os.mkdir("run")
    shutil.copy(sample("lightning"), "run/last.ckpt")
    page = (ROOT / "docs/reference.md").read_text()
    command, shown = re.search(
        r"```sh\nshimkit (inspect .*)\n```\s+```text\n([^`]*)", page
    ).groups()
    assert main(command.split()) == 0
    assert_matches(capsys.readouterr().out, shown)


def test_a_stray_file_is_not_the_newest_checkpoint(inspect):
    trainers_checkpoint("run", 40)
    Path("run/notes.pt").touch()
    assert inspect("run")[0] == 0


def test_verls_ppo_checkpoint_needs_its_actor(inspect):
    """The layout is that of verl's source. What is inside the files does not matter here."""
    for step in (3, 6):
        os.makedirs(f"run/global_step_{step}")
        Path(f"run/global_step_{step}/data.pt").write_bytes(pickle.dumps({"position": step}))
    os.mkdir("run/global_step_6/actor")
    weights = sample("accelerate") / "optimizer.bin"
    shard = shutil.copy(weights, "run/global_step_6/actor/model_world_size_1_rank_0.pt")
    code, text = inspect("run/global_step_3")
    assert (code, "actor is missing" in text) == (1, True)
    for part in (shard, "run/global_step_6/actor"):
        code, text = inspect(part)
        assert (code, "verl, step 6" in text, "only resume_from_path" in text) == (0, True, True)

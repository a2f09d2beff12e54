import pytest
from hypothesis import given
from hypothesis import strategies as st

import shimkit
from shimkit._core.registry import REGISTRY
from shimkit._core.settings import select

STATES = "import shimkit; print(*(record.state for record in shimkit.status()))"


@pytest.mark.parametrize(
    ("disable", "enable", "states"),
    [
        ("", "", "opt-in pending"),
        ("toy-fix", "toy-extra", "pending disabled"),
        ("'TOY_FIX';", ' "Toy_*" ', "pending disabled"),
        ("[toy-fix, toy-extra]", "", "disabled disabled"),
        ("ALL", "all", "disabled disabled"),
        ("1", "", "disabled disabled"),
        ("off", "0", "opt-in pending"),
    ],
)
def test_variables(toy, disable, enable, states):
    assert toy.output(STATES, SHIMKIT_DISABLE=disable, SHIMKIT_ENABLE=enable) == states.split()


@given(
    data=st.data(),
    ids=st.lists(st.sampled_from(sorted(REGISTRY.known_ids())), min_size=1, max_size=3),
)
def test_any_hand_typed_spelling_names_the_same_patches(data, ids):
    text = ""
    for patch_id in ids:
        spelt = data.draw(st.sampled_from([str, str.upper, str.title]))(patch_id)
        quote = data.draw(st.sampled_from(["", "'", '"']))
        text += quote + spelt.replace("-", data.draw(st.sampled_from("-_"))) + quote
        text += data.draw(st.text(",; \t\r\n\xa0", min_size=1, max_size=3))
    assert select([text]) == set(ids)


def test_a_typo_in_a_variable_warns_once_for_the_whole_job(toy):
    code = f"{STATES}; import subprocess, sys; subprocess.run([sys.executable, '-c', {STATES!r}])"
    finished = toy.python("-c", code, SHIMKIT_DISABLE="toy-fxi,toy-extra")
    assert finished.stdout.split() == ["disabled", "pending"] * 2
    assert finished.stderr.count("no patch matches 'toy-fxi'; did you mean 'toy-fix'?") == 1


@pytest.mark.parametrize(
    ("value", "raises"), [("1", True), ("'Yes'", True), (" ON", True), ("no", False), ("", False)]
)
def test_strict_mode_raises_what_would_warn(toy, value, raises):
    finished = toy.python("-c", STATES, check=False, SHIMKIT_STRICT=value, SHIMKIT_ENABLE="nope")
    assert finished.returncode == raises
    assert "ShimkitWarning" in finished.stderr


def test_a_strict_typo_cannot_hide_behind_the_start_up_hook(toy):
    variables = {"SHIMKIT_ACTIVE": "1", "SHIMKIT_STRICT": "1", "SHIMKIT_ENABLE": "nope"}
    assert toy.output("print('unrelated')", **variables) == ["unrelated"]
    assert "no patch matches" in toy.python("-c", "import toy", check=False, **variables).stderr


def test_an_unreadable_flag_warns(toy):
    assert "use 1/true/yes/on" in toy.python("-c", STATES, SHIMKIT_STRICT="maybe").stderr


def test_a_call_outranks_the_variables(toy):
    code = f"import shimkit; shimkit.enable('toy-extra'); {STATES}"
    assert toy.output(code, SHIMKIT_DISABLE="all") == ["pending", "disabled"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (["verl-*", "datasets-state-relnk"], ValueError, "did you mean 'datasets-state-relink'"),
        (["datasets"], ValueError, r"did you mean 'datasets-\*'"),
        (["relink"], ValueError, "did you mean 'datasets-state-relink'"),
        ([], ValueError, "at least one"),
        ([["verl-*"]], TypeError, "as a string"),
    ],
)
def test_a_bad_call_raises_and_changes_nothing(arguments, error, message, monkeypatch):
    with pytest.raises(error, match=message):
        shimkit.disable(*arguments)
    assert "SHIMKIT_DISABLE" not in shimkit._core.settings.os.environ


def test_a_deleted_patchs_id_stays_accepted(toy):
    toy.append("shimkit/patches/__init__.py", 'RETIRED["toy-old"] = "Fixed in toy 0.5."')
    code = f"import shimkit; shimkit.disable('toy-old'); shimkit.enable('TOY_OLD'); {STATES}"
    variables = {"SHIMKIT_DISABLE": "toy-old", "SHIMKIT_ENABLE": "toy-old", "SHIMKIT_STRICT": "1"}
    assert toy.output(code, **variables) == ["opt-in", "pending"]
    assert "Fixed in toy 0.5." in toy.cli("explain", "toy-old").stdout


@pytest.mark.parametrize(
    ("name", "value", "says"),
    [
        ("SHIMKIT_ENABLED", "all", "SHIMKIT_ENABLED is ignored; did you mean SHIMKIT_ENABLE?"),
        ("SHIMKIT_DISABLED", "all", "did you mean SHIMKIT_DISABLE?"),
        ("shimkit_strict", "1", "did you mean SHIMKIT_STRICT?"),
        ("SHIMKIT_PACK", "team", "did you mean SHIMKIT_PACKS?"),
        ("SHIMKIT_ENABLE", "1", "the default patches are on without it"),
        ("SHIMKIT_ENABLE", "zzz", "`shimkit explain all` lists them"),
    ],
)
def test_a_misused_variable_warns_once_for_the_whole_job(toy, name, value, says):
    code = f"{STATES}; import subprocess, sys; subprocess.run([sys.executable, '-c', {STATES!r}])"
    finished = toy.python("-W", "error", "-c", code, **{name: value})
    assert finished.stdout.split() == ["opt-in", "pending"] * 2
    assert finished.stderr.count(says) == 1


def test_the_users_own_variables_are_left_alone(toy):
    code = "import os, shimkit; print(os.environ['SHIMKIT_VERSION'])"
    assert toy.output(code, SHIMKIT_VERSION="0.2", SHIMKIT_HOME="/", SHIMKIT_STRICT="1") == ["0.2"]


def test_a_group_is_valid_wherever_a_pattern_is(toy):
    toy.patch("extra", 'opt_in=True, group="exact-resume"')
    assert toy.output(STATES, SHIMKIT_ENABLE="Exact_Resume") == ["pending", "pending"]
    assert toy.output(STATES, SHIMKIT_ENABLE="all", SHIMKIT_DISABLE="exact-resume")[0] == "disabled"
    assert toy.output(f"import shimkit; shimkit.enable('exact-resume'); {STATES}")[0] == "pending"
    assert toy.cli("explain", "exact-resume").stdout.startswith("toy-extra\n")
    assert "1 fixed" in toy.cli("check", "exact-resume").stdout


def test_a_variable_loads_nothing_heavy(toy):
    code = "import sys; old = set(sys.modules); import shimkit; print(*sys.modules.keys() - old)"
    loaded = toy.output(code, SHIMKIT_ENABLE="exact-resume", SHIMKIT_DISABLE="toy-fix")
    assert [name for name in loaded if not name.startswith("shimkit")] == []

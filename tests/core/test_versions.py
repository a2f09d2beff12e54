import json
import shutil

import pytest

from shimkit._core.window import Window

STATES = """
    import shimkit
    print(shimkit.status()[1].state)
    from toy import core
    print(shimkit.status()[1].state, shimkit.status()[1].version, core.answer())
"""


@pytest.mark.parametrize(
    ("version", "placement"),
    [
        ("4.8.5", "before"),
        ("4.8.6.dev0", "before"),
        ("5.0.0.dev0", "unsure"),
        ("5.0.0rc1", "unsure"),
        ("5.0", "inside"),
        ("v5.0.0.post1", "inside"),
        ("5.0.0+fork", "unsure"),
        ("5.0.1.dev0", "unsure"),
        ("5.0.1", "after"),
        ("5.0.1+fork", "after"),
        ("5.0.2.dev0", "after"),
        ("0.0.0+unknown", "unsure"),
        ("main", "unsure"),
        (None, "unsure"),
    ],
)
def test_placing_a_version(version, placement):
    assert Window("5.0.0", "5.0.0", fixed="5.0.1").place(version, "5.2.0") == placement


def test_open_and_cut_off_windows():
    assert [Window("1").place(version, "2") for version in "23"] == ["inside", "unsure"]
    assert [Window("1", "2").place(version, "2") for version in "23"] == ["inside", "after"]


@pytest.mark.parametrize(
    ("version", "before", "after"),
    [
        ("0.9", "not-affected", "not-affected"),
        ("1.0", "pending", "applied"),
        ("2.0", "fixed-upstream", "fixed-upstream"),
        ("2.0.dev0", "pending", "applied"),
        ("nightly", "pending", "applied"),
        (None, "pending", "applied"),
    ],
)
def test_only_an_affected_or_unknown_version_is_patched(toy, version, before, after):
    toy.release(version)
    answer = "wrong+fix" if after == "applied" else "wrong"
    assert toy.output(STATES) == [before, after, str(version), answer]


@pytest.mark.parametrize(("version", "state"), [("2.0.dev0", "fixed-upstream"), ("1.0", "applied")])
def test_a_probe_decides_only_where_the_number_cannot(toy, version, state):
    toy.patch("fix", 'window=Window("1.0", "1.9", fixed="2.0"), probe=lambda module: False')
    toy.release(version)
    assert toy.output(STATES)[1] == state


def write_metadata(toy, folder, version):
    toy.write(f"{folder}/toy-{version}.dist-info/METADATA", f"Name: toy\nVersion: {version}\n")


def test_the_imported_copy_outranks_metadata(toy):
    write_metadata(toy, ".", "2.0")
    assert toy.output(STATES)[1:3] == ["applied", "1.5"]


def test_metadata_counts_only_for_the_copy_that_it_describes(toy):
    toy.release(None)
    write_metadata(toy, "elsewhere", "2.0")
    path = {"PYTHONPATH": f"{toy.folder}:{toy.folder / 'elsewhere'}"}
    assert toy.output(STATES, **path)[1:3] == ["applied", "None"]
    editable = {"url": toy.folder.resolve().as_uri(), "dir_info": {"editable": True}}
    toy.write("elsewhere/toy-2.0.dist-info/direct_url.json", json.dumps(editable))
    assert toy.output(STATES, **path)[1:3] == ["fixed-upstream", "2.0"]
    write_metadata(toy, ".", "0.5")
    assert toy.output(STATES, **path)[1:3] == ["not-affected", "0.5"]


def test_a_data_folder_of_the_same_name_is_not_the_library(toy):
    shutil.rmtree(toy.folder / "toy")
    toy.write("toy/rows.csv", "")
    assert toy.output("import shimkit, toy; print(shimkit.status()[1].state)") == ["not-installed"]


def test_a_users_own_package_of_the_same_name_draws_no_warning(toy):
    shutil.rmtree(toy.folder / "toy")
    toy.write("toy/__init__.py", "")
    assert toy.output("import shimkit, toy; print(shimkit.status()[1].state)") == ["not-installed"]


def test_a_version_file_outranks_the_attribute(toy):
    toy.append("shimkit/patches/__init__.py", 'LIBRARIES[0].version_file = "../assets/version.txt"')
    toy.write("assets/version.txt", "\ufeff2.0\n")
    assert toy.output(STATES) == ["fixed-upstream", "fixed-upstream", "2.0", "wrong"]


@pytest.mark.parametrize("text", ["{", "[]", '{"dir_info": 3}'])
def test_damaged_metadata_only_hides_the_version(toy, text):
    toy.release(None)
    write_metadata(toy, "elsewhere", "2.0")
    toy.write("elsewhere/toy-2.0.dist-info/direct_url.json", text)
    path = f"{toy.folder}:{toy.folder / 'elsewhere'}"
    assert toy.output(STATES, PYTHONPATH=path) == ["pending", "applied", "None", "wrong+fix"]


@pytest.mark.parametrize(
    ("version", "reason"),
    [("0.4", "the fault came with 0.5"), ("0.5", "not covered before 1.0; the fault may be there")],
)
def test_a_fault_that_is_older_than_its_patch(toy, version, reason):
    toy.patch("fix", 'window=Window("1.0", fault_is_older=True, fault_since="0.5")')
    toy.release(version)
    assert toy.output("import shimkit; print(shimkit.status()[1].reason)") == reason.split()

"""Random programs, run with the patches off and on: what was right without them must stay right."""

import copy
import itertools
import json
import os
import pickle
import random
import signal

import pytest
from datasets.fingerprint import Hasher

from support import streams
from support.oracle import EVERYTHING, ROW_PATCHES, Pipeline, only, plain

STEPS = ["map", "map-batched", "filter", "numpy", "take", "concatenate", "interleave", "shuffle"]
AS_UNPATCHED = object()  # Whatever the unpatched run sees is right.


def tagged(row):
    return {"tag": 1}


class Program:
    """Each action returns what it saw, and what is right. The last step is a map, to be edited."""

    def __init__(self, pipeline, whole):
        self.pipeline, self.whole = pipeline, whole
        self.stream = pipeline.build()
        self.rows, self.spares = iter(self.stream), []
        self.start = self.position = 0
        self.is_edited = self.is_disturbed = False
        self.read(1)

    def read(self, count):
        expected = self._rest()[:count]
        self.position += len(expected)
        return plain(list(itertools.islice(self.rows, len(expected)))), expected

    def save(self, _):
        return self._resumed_from(self.stream)

    def resume(self, count):
        state, self.stream = self.stream.state_dict(), self.pipeline.build()
        self.stream.load_state_dict(state)
        self.rows, self.start = iter(self.stream), self.position
        self.is_edited, self.is_disturbed = False, True
        return self.read(count - 1)

    def start_again(self, count):
        self.spares.append(self.rows)
        self.rows, self.position = iter(self.stream), self.start
        return self.read(count)

    def make_a_spare_iterator(self, _):
        self.spares.append(iter(self.stream))
        return self._resumed_from(self.stream)

    def read_a_derived_stream(self, count):
        self.is_disturbed = True
        rows = [row["i"] for row in plain(list(self.stream.take(count)))]
        return rows, [row["i"] for row in self.whole[:count]]

    def deep_copy(self, _):
        return self._resumed_from(copy.deepcopy(self.stream))

    def pickle(self, _):
        return self._resumed_from(pickle.loads(pickle.dumps(self.stream)))

    def hash(self, _):
        # A resume or a derived stream leaves upstream's own position wrong.
        return self.is_disturbed or Hasher.hash(self.stream), AS_UNPATCHED

    def dump_private_state(self, _):
        text = json.dumps(self.stream._state_dict)
        return self.is_disturbed or text, AS_UNPATCHED

    def edit(self, count):
        self.stream._ex_iterable.function, self.is_edited = tagged, True
        return self.read(count)

    def fork(self, count):
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            try:
                signal.alarm(120)
                os.write(
                    writer, pickle.dumps(tuple(zip(self.read(count), self.save(0), strict=True)))
                )
            finally:
                os._exit(0)
        os.close(writer)
        with open(reader, "rb") as pipe:
            sent = pipe.read()
        os.waitpid(child, 0)
        return pickle.loads(sent)

    def _rest(self):
        return [
            row | (tagged(row) if self.is_edited else {}) for row in self.whole[self.position :]
        ]

    def _resumed_from(self, stream):
        return self.pipeline.read(None, stream.state_dict())[0], self.whole[self.position :]


ACTIONS = [name for name in vars(Program) if not name.startswith("_")]


def random_program(seed):
    rng = random.Random(seed)
    steps = (*rng.sample(STEPS, rng.randrange(3)), "map")
    pipeline = Pipeline(rng.choice(["generator", "table", "parquet"]), steps, shards=2, rows=40)
    # From 5.0 on these read ahead in threads, which neither survive a fork nor stand still.
    has_threads = streams.RELEASE.major >= 5 and {"interleave", "shuffle"} & set(steps)
    unsafe = {"fork", "hash", "dump_private_state", "pickle", "deep_copy"} if has_threads else set()
    if pipeline.source == "parquet":  # So does its reader, on any release.
        unsafe.add("fork")
    actions = rng.choices([each for each in ACTIONS if each not in unsafe], k=8)
    return pipeline, [(action, rng.randint(1, 4)) for action in actions]


def run(pipeline, whole, actions):
    program = Program(pipeline, whole)
    for action, count in actions:
        try:
            yield getattr(program, action)(count)
        except Exception as error:  # noqa: BLE001 - upstream has its own ways to fail
            yield error, None
            return


# A program may resume a state that upstream has already spoilt, by reading a derived stream.
@pytest.mark.filterwarnings("ignore:This shuffle cannot be resumed exactly")
@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_PROGRAMS", "40"))))
def test_what_was_right_without_the_patches_is_the_same_with_them(seed):
    pipeline, actions = random_program(seed)
    whole = pipeline.reference()
    with only(ROW_PATCHES):
        if pipeline.source == "parquet":  # Upstream fills in the builder that all builds share.
            list(run(pipeline, whole, actions))
        without = list(run(pipeline, whole, actions))
    with only(EVERYTHING):
        patched = list(run(pipeline, whole, actions))
    assert len(patched) >= len(without)
    for index, ((theirs, right), (ours, _)) in enumerate(zip(without, patched, strict=False)):
        if right is AS_UNPATCHED or theirs == right:
            assert ours == theirs, (str(pipeline), actions[: index + 1])

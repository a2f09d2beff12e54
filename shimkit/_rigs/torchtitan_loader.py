"""Builds torchtitan's real loader over a few JSON files, for the reproducer and the tests."""

import importlib
import json
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

Filter = Callable[[dict[str, str]], bool]


class Bytes:
    """Stands in for a model's tokenizer."""

    eos_id = 1

    def encode(self, text: str, **options: bool) -> list[int]:
        return [0, *text.encode(), 1]

    def apply_chat_template(self, messages: list[dict[str, str]], **options: bool) -> str:
        return "".join(message["content"] for message in messages)


def uses_grain() -> bool:
    return find_spec("torchtitan.components.data") is not None


def text_module() -> Any:
    is_new = find_spec("torchtitan.hf_datasets")
    name = "hf_datasets.text_datasets" if is_new else "datasets.hf_datasets"
    return importlib.import_module(f"torchtitan.{name}")


def import_loader() -> None:
    importlib.import_module("torchtitan.components.data") if uses_grain() else text_module()


def write_files(files: Sequence[Sequence[str]]) -> list[str]:
    paths = [Path(f"part-{index}.jsonl").resolve() for index in range(len(files))]
    for path, texts in zip(paths, files, strict=True):
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return [str(path) for path in paths]


def _is_kept(row: dict[str, str]) -> bool:
    return row["text"] != "drop"


def build_loader(
    paths: list[str],
    rank: int,
    *,
    streaming: bool = True,
    endless: bool = True,
    length: int = 8,
    is_kept: Filter = _is_kept,
    **options: Any,
) -> Any:
    """Return the loader of one of two ranks, with samples of `length` tokens."""
    if uses_grain():
        return _grain_loader(paths, rank, length, is_kept, options)
    import datasets
    from torchtitan.components.dataloader import ParallelAwareDataloader

    def load(path: str) -> Any:
        rows = datasets.load_dataset("json", data_files=paths, split="train", streaming=streaming)
        return rows.filter(is_kept)

    module = text_module()
    module.DATASETS["shimkit"] = module.DatasetConfig("local", load, lambda row: row["text"])
    text_dataset = getattr(module, "HuggingFaceTextDataset", None) or module.HuggingFaceDataset
    dataset = text_dataset("shimkit", None, Bytes(), length, rank, 2, endless)
    return ParallelAwareDataloader(dataset, rank, 2, batch_size=1, **options)


def _grain_loader(
    paths: list[str], rank: int, length: int, is_kept: Filter, options: dict[str, Any]
) -> Any:
    from torchtitan.components import data
    from torchtitan.components.data.text_datasets import TextProcessor

    source = data.HuggingFaceStreamingSource.Config(
        path="json", split="train", load_dataset_kwargs={"data_files": paths}
    )
    rows = data.SingleDatasetConfig(
        source=source, pre_filters=(is_kept,), processor=TextProcessor.Config()
    )
    config = data.GrainDataLoader.Config(
        dataset=data.ConcatThenSplitPackingConfig(dataset=rows),
        **{"shuffle": False} | options,
    )
    return config.build(
        dp_world_size=2,
        dp_rank=rank,
        tokenizer=Bytes(),
        max_context_length=length,
        num_tokens_per_microbatch=length,
    )

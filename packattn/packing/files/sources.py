"""The files of a folder, a split or a data set on the Hub. `datasets` knows their layouts."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from packattn.packing.files.formats import BATCH, read_batches, read_file
from packattn.packing.files.rows import Reading, Row, need

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIX = re.compile(r"\.(jsonl?|ndjson|[ct]sv|txt|parquet|arrow|npy|gz|bz2|xz|zst)$", re.I)
_NO_DATA = re.compile(
    r"(readme|licen[cs]e|dataset_infos?|_success|_(common_)?metadata)(\.|$)", re.I
)
# `datasets`' own words for each split. They are here since a list of text files needs no extra.
_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_NAMED = 5  # files in a warning


class Source(NamedTuple):
    """One file, or one split that `datasets` reads. Nothing is read before its rows are."""

    name: str
    rows: Iterator[Row]


def find_sources(
    paths: Sequence[Path], reading: Reading, split: str | None = None, subset: str | None = None
) -> list[Source]:
    sources = [source for path in paths for source in _sources(path, reading, split, subset)]
    splits = {_split_in_name(path): path for path in paths if path.is_file()}
    if "train" in splits and (other := splits.get("test") or splits.get("validation")):
        reading.warn(f"{other} is read with {splits['train']}, though its name is another split's")
    return sources


def read_rows(path: Path, reading: Reading, split: str | None = None) -> Iterator[Row]:
    return itertools.chain.from_iterable(x.rows for x in find_sources([path], reading, split))


def _sources(path: Path, reading: Reading, split: str | None, subset: str | None) -> list[Source]:
    is_saved = any((path / name).is_file() for name in ("state.json", "dataset_dict.json"))
    if subset is not None and (is_saved or path.is_file()):
        raise ValueError(f"{path} has no subset {subset!r}; only a folder with a card has subsets")
    if is_saved:
        datasets = need("datasets", path)
        data = datasets.load_from_disk(str(path), keep_in_memory=False)
        splits = data if isinstance(data, datasets.DatasetDict) else {None: data}
        return [_table(str(path), splits[_choose(path, splits, split, reading)])]
    if path.is_dir():
        return [_file(file, reading) for file in _files_of(path, reading, split, subset)]
    if path.exists():
        _choose(path, [None], split, reading)
        return [_file(path, reading)]
    name = path.as_posix()
    if not _HUB_ID.fullmatch(name) or _FILE_SUFFIX.search(name) or path.parent.exists():
        raise FileNotFoundError(f"{path} does not exist")
    builder = _builder(name, subset, f"{name} is no file or folder, and the Hub did not give it")
    _name_other_subsets(name, builder, subset, reading)
    split = _choose(name, builder.config.data_files, split, reading)
    return [_table(f"{name}, split {split}", builder.as_streaming_dataset(split))]


def _file(path: Path, reading: Reading) -> Source:
    return Source(str(path), read_file(path, reading))


def _table(name: str, data: Any) -> Source:
    def rows() -> Iterator[Row]:
        try:
            yield from read_batches(name, data.with_format("arrow").iter(BATCH))
        except Exception as error:  # of the network, or of a format that `datasets` reads
            raise ValueError(f"{name} could not be read: {error}") from None

    return Source(name, rows())


def _files_of(folder: Path, reading: Reading, split: str | None, subset: str | None) -> list[Path]:
    card = folder / "README.md"
    has_card = card.is_file() and b"data_files:" in card.read_bytes()
    splits: dict[Any, list[Path]] = {}
    if subset is None and not has_card and (shards := sorted(folder.glob("*.parquet"))):
        # These are the data whatever lies beside them, where `datasets` would go by a majority.
        for shard in shards:
            splits.setdefault(_split_in_name(shard), []).append(shard)
        if "train" not in splits and None in splits:
            splits["train"] = splits.pop(None)
        splits.pop(None, None)
    else:
        builder = _builder(str(folder.resolve()), subset, f"{folder} holds no data set")
        _name_other_subsets(folder, builder, subset, reading)
        for name, files in builder.config.data_files.items():
            splits[str(name)] = [_inside(folder, Path(file)) for file in files]
    chosen = splits[_choose(folder, splits, split, reading)]
    known = {file for files in splits.values() for file in files}
    others = [x for x in sorted(folder.rglob("*")) if x not in known and _may_be_data(x, folder)]
    if others and split is None and "train" not in splits:
        raise ValueError(
            f"{folder} has only the split {next(iter(splits))}, which leaves out {others[0]}. Name "
            "the files, or choose that split with --split"
        )
    if others:
        more = f", and {len(others) - _NAMED:,} more" if len(others) > _NAMED else ""
        reading.warn(f"not read: {', '.join(map(str, others[:_NAMED]))}{more}")
    return chosen


def _builder(name: str, subset: str | None, failure: str) -> Any:
    datasets = need("datasets", name)
    try:
        return datasets.load_dataset_builder(name, subset)
    except Exception as error:  # of the network, a card, or the layout
        raise ValueError(f"{failure}: {error}") from None


def _name_other_subsets(name: object, builder: Any, subset: str | None, reading: Reading) -> None:
    others = [other for other in builder.builder_configs if other != builder.config.name]
    if others and subset is None:
        reading.warn(
            f"{name}: reading the subset {builder.config.name}, and not {', '.join(others)}"
        )


def _choose(name: object, splits: Collection[Any], split: str | None, reading: Reading) -> Any:
    """The split that was asked for, or the only one, or else train."""
    names = ", ".join(str(other) for other in splits if other is not None)
    if split is None and len(splits) == 1:
        return next(iter(splits))
    if split is None and "train" in splits:
        reading.warn(f"{name} has the splits {names}; reading train alone")
        return "train"
    if split is None:
        raise ValueError(f"{name} has the splits {names}; choose one with --split")
    if split not in splits:
        raise ValueError(f"{name} has no split {split!r}" + (f", only {names}" if names else ""))
    return split


def _split_in_name(path: Path) -> str | None:
    name = path.name.lower()
    for split, words in _SPLIT_WORDS.items():
        if re.search(rf"(^|[-._ \d])({words})[-._ \d]", name):
            return split
    return None


def _inside(folder: Path, file: Path) -> Path:
    root = folder.resolve()
    return folder / file.relative_to(root) if file.is_relative_to(root) else file


def _may_be_data(path: Path, folder: Path) -> bool:
    is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
    return path.is_file() and not is_hidden and not _NO_DATA.match(path.name)

"""The files of a folder, or of a data set on the Hub.

`datasets` says which files make a split. It does not read them, since it would take "007" for 7.0
and "N/A" for nothing, and could not name a line.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from packattn.packing.files.formats import BATCH, read_batches, read_file
from packattn.packing.files.rows import Reading, Row, need
from packattn.packing.files.splits import choose_split, group_by_name, kind_of, warn_of_mixing

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIX = re.compile(r"\.(jsonl?|ndjson|[ct]sv|txt|parquet|arrow|npy|gz|bz2|xz|zst)$", re.I)
_NO_DATA = re.compile(r"(^|/)(\.|(readme|licen[cs]e|dataset_infos?|_success|_\w*metadata)(\.|$))")
_READER_OPTIONS = ("sample_by", "field", "columns", "column_names", "names", "skiprows", "filters")
_NAMED = 5  # files in a warning


class Source(NamedTuple):
    """One file, or one saved split. Nothing is read or downloaded before its rows are."""

    name: str
    rows: Iterator[Row]


class _Repository(NamedTuple):
    name: str
    location: str  # as `datasets` takes it
    files: list[str]  # relative to its top
    has_card: bool  # that may name its files
    fetch: Callable[[str], Any]  # gives a file's local path


def find_sources(
    paths: Sequence[Path], reading: Reading, split: str | None = None, subset: str | None = None
) -> list[Source]:
    sources = [source for path in paths for source in _sources(path, reading, split, subset)]
    warn_of_mixing((Path(source.name) for source in sources), reading)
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
        table = splits[choose_split(path, splits, split, reading)].with_format("arrow")
        return [Source(str(path), read_batches(path, table.iter(BATCH)))]
    if path.exists() and not path.is_dir():
        choose_split(path, [None], split, reading)
        return [Source(str(path), read_file(path, reading))]
    repository = _folder(path) if path.is_dir() else _on_the_hub(path)

    def rows(file: str) -> Iterator[Row]:
        yield from read_file(Path(repository.fetch(file)), reading)

    return [Source(str(path / x), rows(x)) for x in _files_of(repository, reading, split, subset)]


def _folder(path: Path) -> _Repository:
    files = [file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()]
    has_card = "README.md" in files and b"data_files:" in (path / "README.md").read_bytes()
    return _Repository(str(path), str(path.resolve()), sorted(files), has_card, path.joinpath)


def _on_the_hub(path: Path) -> _Repository:
    name = path.as_posix()
    if not _HUB_ID.fullmatch(name) or _FILE_SUFFIX.search(name):
        raise FileNotFoundError(f"{path} does not exist")
    if path.parent.exists():
        raise FileNotFoundError(f"{path} does not exist, and is no Hub id here: {path.parent} does")
    hub = need("huggingface_hub", name)
    try:
        files = hub.list_repo_files(name, repo_type="dataset")
    except Exception as error:  # of the network, or the Hub
        raise ValueError(f"{name} does not exist, and the Hub did not give it: {error}") from None
    fetch = partial(hub.hf_hub_download, name, repo_type="dataset")
    return _Repository(name, name, sorted(files), "README.md" in files, fetch)


def _files_of(
    repository: _Repository, reading: Reading, split: str | None, subset: str | None
) -> list[str]:
    name, splits = repository.name, _splits_of(repository, reading, subset)
    chosen = splits[which := choose_split(name, splits, split, reading)]
    known = {file for files in splits.values() for file in files}
    others = [x for x in repository.files if x not in known and not _NO_DATA.search(x.lower())]
    alike = [x for x in others if PurePosixPath(x).suffix == PurePosixPath(chosen[0]).suffix]
    if alike and split is None and kind_of(which) in ("test", "validation"):
        raise ValueError(
            f"{name} has only the split {which}, which leaves out {alike[0]}. Name the files, or "
            "choose that split with --split"
        )
    if others:
        more = f", and {len(others) - _NAMED:,} more" if len(others) > _NAMED else ""
        reading.warn(f"{name}: not read: {', '.join(others[:_NAMED])}{more}")
    return chosen


def _splits_of(
    repository: _Repository, reading: Reading, subset: str | None
) -> dict[str, list[str]]:
    name, location = repository.name, repository.location
    # These are the data whatever lies beside them, where `datasets` would go by a majority.
    shards = [file for file in repository.files if re.fullmatch(r"[^/.][^/]*\.parquet", file)]
    if shards and subset is None and not repository.has_card:
        return group_by_name(shards)
    datasets = need("datasets", name)
    try:
        builder = datasets.load_dataset_builder(location, subset)
    except Exception as error:  # of the network, a card, or the layout
        cause = str(error).partition(" with any supported")[0].partition("\nExample of usage")[0]
        if not (shards and subset is None and isinstance(error, FileNotFoundError)):
            advice = ". Choose with --subset" if "pick one" in cause else ""
            raise ValueError(f"{name} gives no data set: {cause}{advice}") from None
        reading.warn(f"{name}: its card is not followed: {cause}")
        return group_by_name(shards)
    config = builder.config
    if subset is None and (others := [x for x in builder.builder_configs if x != config.name]):
        reading.warn(f"{name}: reading the subset {config.name}, and not {', '.join(others)}")
    for option in _READER_OPTIONS:
        if getattr(config, option, None) != getattr(type(config), option, None):
            reading.warn(f"{name}: its card sets {option}, which is not followed")
    top = re.compile(rf"^(hf://datasets/)?{re.escape(Path(location).as_posix())}(@[^/]*)?/", re.I)
    splits = {str(key): [top.sub("", x) for x in urls] for key, urls in config.data_files.items()}
    # It also misses such names as Test.jsonl and testset.csv, and would merge those into train.
    is_unsplit = list(splits) == ["train"] and not repository.has_card
    named = group_by_name(splits["train"]) if is_unsplit and "/" not in splits["train"][0] else {}
    return named if len(named) > 1 else splits

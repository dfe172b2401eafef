# SPDX-License-Identifier: MIT
"""From an experiment file's text, and the keys that are set beside it, to an experiment."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from timecapsule.cli.experiment.file import Experiment, parse_experiment
from timecapsule.errors import UserError

MAX_FILE_BYTES = 1 << 20
PATH_KEYS = ("ssh_config", "modules", "recorder", "sign_key", "sign_cert")


def split_key(key: str) -> list[str]:
    """A dotted key as in TOML. Raises ValueError."""
    nested: Any = tomllib.loads(f"{key}=0")
    keys = []
    while isinstance(nested, dict):
        ((name, nested),) = nested.items()
        keys.append(name)
    return keys


def parse_setting(text: str) -> tuple[list[str], Any]:
    """KEY=VALUE as in TOML, except that text needs no quotes."""
    try:
        key, written = text.split("=", 1)
        keys = split_key(key)
    except ValueError:
        raise UserError(f"--set {text}: write KEY=VALUE, as in workload.size=1400") from None
    try:
        return keys, tomllib.loads(f"value = {written}")["value"]
    except tomllib.TOMLDecodeError:
        return keys, written.strip()


def set_key(data: dict[str, Any], keys: list[str], value: Any, source: str) -> None:
    *tables, last = keys
    place: Any = data
    for depth, key in enumerate(tables):
        if isinstance(place, list) and key.isdecimal() and 0 < int(key) <= len(place):
            place = place[int(key) - 1]
        elif isinstance(place, dict):
            if tables[:depth] == ["nodes"] and isinstance(place.get(key), str):
                place[key] = {"ssh": place[key]}
            place = place.setdefault(key, {})
        else:
            place = None
    if not isinstance(place, dict):
        raise UserError(f"{source}: the file has no table {'.'.join(tables)}; [[tables]] count from 1")
    place[last] = value


def read_tables(path: Path, settings: Sequence[str] = ()) -> dict[str, Any]:
    """Read a file, and change it by each KEY=VALUE."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
        if len(raw) > MAX_FILE_BYTES:
            raise UserError(f"{path}: larger than 1 MiB, so not an experiment file; check the name")
        data = tomllib.loads(raw.decode("utf-8-sig"))
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}; `timecapsule init HOST...` writes a first file") from None
    except UnicodeDecodeError:
        raise UserError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path}: not valid TOML: {error}; text and durations need quotes") from None
    for setting in settings:
        keys, value = parse_setting(setting)
        if len(keys) == 1 and keys[0] in PATH_KEYS and isinstance(value, str):
            value = str(Path(value).expanduser().absolute())
        set_key(data, keys, value, f"--set {setting}")
    return data


def source_of(path: Path, settings: Sequence[str]) -> str:
    return f"{path} with the options given" if settings else str(path)


def experiment_from(data: dict[str, Any], source: str, folder: Path) -> Experiment:
    """Paths are relative to `folder`, which is the file's."""
    experiment = parse_experiment(data, source)
    for key in PATH_KEYS:
        if value := getattr(experiment, key):
            setattr(experiment, key, (folder / value.expanduser()).absolute())
    return experiment


def load_experiment(path: Path, settings: Sequence[str] = ()) -> Experiment:
    return experiment_from(read_tables(path, settings), source_of(path, settings), path.parent)

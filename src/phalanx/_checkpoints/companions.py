"""The settings and tokeniser beside a model's weights. A setting such as LoRA's alpha can poison
a model as well as a weight can, so only what most inputs share is kept."""

import contextlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from phalanx._checkpoints.reading import INDEX
from phalanx._updates.intake import commonest
from phalanx.errors import warn

_SUFFIXES, _LARGEST = (".json", ".txt", ".model", ".jinja"), 1 << 26
"""Code and pickles are never copied."""


def voted(
    documents: Sequence[Mapping[str, Any]], voters: int, disputed: list[str]
) -> dict[str, Any]:
    """The entries that more than half of the voters hold. PEFT writes lists of names in any order,
    so their order does not count."""

    def ballot(value: Any) -> str:
        names = isinstance(value, list) and all(isinstance(item, str) for item in value)
        return json.dumps(sorted(value) if names else value, sort_keys=True)

    result = {}
    for key in dict.fromkeys(key for document in documents for key in document):
        values = [document[key] for document in documents if key in document]
        winner, votes = Counter(map(ballot, values)).most_common(1)[0]
        nested = [value for value in values if isinstance(value, dict)]
        if 2 * votes > voters:
            forms = [json.dumps(value) for value in values if ballot(value) == winner]
            result[key] = json.loads(commonest(forms))
        elif 2 * len(nested) > voters:
            result[key] = voted(nested, voters, disputed)
        elif 2 * len(values) > voters:
            disputed.append(key)
    return result


def agreed(folders: Sequence[Path]) -> dict[str, bytes]:
    copies: dict[str, list[Path]] = {}
    for path in (path for folder in folders for path in sorted(folder.iterdir())):
        wanted = path.suffix in _SUFFIXES and not path.name.endswith(INDEX)
        if wanted and path.is_file() and path.stat().st_size < _LARGEST:
            copies.setdefault(path.name, []).append(path)
    files = {}
    for name, paths in copies.items():
        if 2 * len(paths) <= len(folders):
            continue
        contents = [path.read_bytes() for path in paths]
        content, votes = Counter(contents).most_common(1)[0]
        if 2 * votes > len(folders):
            files[name] = content
            continue
        documents, disputed = [], list[str]()
        for content in contents:
            with contextlib.suppress(ValueError, RecursionError):
                if isinstance(document := json.loads(content), dict):
                    documents.append(document)
        if 2 * len(documents) > len(folders):
            files[name] = json.dumps(voted(documents, len(folders), disputed), indent=2).encode()
        if disputed or name not in files:
            what = f"{', '.join(disputed[:8])} in {name}" if disputed else name
            warn(f"No majority of the inputs agrees on {what}, so that is left out. Give --base.")
    return files

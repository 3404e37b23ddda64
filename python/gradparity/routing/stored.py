"""A run's choices in its capture, for a replay."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from ..capture.reader import RankFile
from .choices import Choice, Pass, Share, Source

_KIND = "routing"


def entries(stage: int, microbatch: int, rows: int, share: Share) -> Iterator[tuple[str, Tensor, dict[str, Any]]]:
    for number, choice in enumerate(share.choices):
        fields = {"rows": rows, "length": share.length, "positions": share.positions, "experts": choice.experts}
        yield f"{_KIND}/{microbatch}/{stage}/{number}", choice.table, fields


def sources_in(files: Sequence[RankFile]) -> list[Source]:
    """Of all rows, data rank by data rank and microbatch by microbatch. Empty if the run chose no experts."""
    # By pass, then by the place among the ranks that share its rows, then by stage and number.
    found: dict[Any, dict[Any, dict[tuple[int, int], tuple[Choice, dict[str, Any]]]]] = {}
    for file in files:
        place = tuple(axis["index"] for axis in file.header["mesh"] if axis["role"] in ("context", "tensor"))
        for key, (entry, *_) in file.entries.items():
            kind, _, rest = key.partition("/")
            if kind == _KIND:
                microbatch, stage, number = map(int, rest.split("/"))
                share = found.setdefault((file.data_place(), microbatch), {}).setdefault(place, {})
                share[stage, number] = Choice(entry["experts"], file.load(entry)), entry
    sources = []
    for _, places in sorted(found.items()):
        shares = []
        for _, own in sorted(places.items()):
            entry = own[min(own)][1]
            positions = entry["positions"] and tuple(entry["positions"])
            shares.append(Share([own[key][0] for key in sorted(own)], entry["length"], positions))
        origin = Pass(entry["rows"], shares)
        sources += [Source(origin, row) for row in range(origin.rows)]
    return sources

"""A small map of the error, in ASCII."""

from __future__ import annotations

from gpuemu_core.base.text import visible
from gpuemu_core.model.explanation import Picture
from gpuemu_core.pictures.levels import ABSENT, STEPS, graded
from gpuemu_core.pictures.overview import Overview, Scale, overview

_HEIGHT, _WIDTH, _LINE = 12, 64, 72
_TICK = 16  # cells between the numbers above the map
_WORST = "@"
_MEANINGS = {  # one for each level
    "?": "not judged",
    ".": "right",
    "O": f">{STEPS[0]}x",
    "X": f">{STEPS[1]}x",
    "W": f">{STEPS[2]}x",
    "N": "NaN or inf",
}


def drawn(picture: Picture) -> list[str]:
    comparison = picture.comparison
    head = visible(f"{comparison.name}{list(comparison.actual.shape)}, {picture.title}")
    if not comparison.actual.size:
        return [f"{head}: no elements"]
    view = overview(graded(comparison), picture.axes, _HEIGHT, _WIDTH)
    rows = _rows(view)
    labels = [str(row * view.rows.step) if view.rows else "" for row in range(len(rows))]
    margin = max(map(len, labels))
    layout = [visible(part) for part in view.layout]
    lines = [head, *(["; ".join(layout)] if 0 < len("; ".join(layout)) <= _LINE else layout)]
    lines += [f"{'':{margin}}  {_ruler(view.columns, len(rows[0]))}"] if view.columns else []
    lines += [f"{label:>{margin}} |{row}|" for label, row in zip(labels, rows, strict=True)]
    return [*lines, _legend("".join(rows), int(view.grid.levels[view.worst]) if view.worst else None)]


def _rows(view: Overview) -> list[str]:
    marks = {ABSENT: " ", **dict(enumerate(_MEANINGS))}
    rows = [
        [marks[level].lower() if is_sparse else marks[level] for level, is_sparse in zip(*row, strict=True)]
        for row in zip(view.grid.levels.tolist(), view.grid.is_sparse.tolist(), strict=True)
    ]
    if view.worst:
        rows[view.worst[0]][view.worst[1]] = _WORST
    return ["".join(row) for row in rows]


def _ruler(scale: Scale, cells: int) -> str:
    return "".join(f"{cell * scale.step:<{_TICK}}" for cell in range(0, cells, _TICK)).rstrip()


def _legend(cells: str, worst_level: int | None) -> str:
    parts = [f"{mark} {meaning}" for mark, meaning in _MEANINGS.items() if mark in cells.upper()]
    if worst_level is not None:
        mark, meaning = list(_MEANINGS.items())[worst_level]
        parts.append(f"{_WORST} worst" + f", {meaning}" * (mark not in cells.upper()))
    parts += ["lower case: at most half the cell"] * (cells != cells.upper())
    return "  ".join(parts).replace("x", "x budget", 1)

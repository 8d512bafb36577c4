"""The verdict as the page opens on it: each finding with the record that it leads to, and the models' layers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from capture._analysis.checks import judge
from capture._analysis.checks.rule import Finding, Rule, quoted_line
from capture._analysis.checks.verdict import ESSENTIAL, Findings, as_json, lines
from capture._analysis.page import Document, records
from capture._analysis.read.columns import PASSES, label
from capture._analysis.read.history import History
from capture._analysis.read.roles import Role
from capture._core.description import ModelDescription
from capture._core.errors import StoreError
from capture._core.record import Array
from capture._store.replay import Cause, Share, kept_steps, read_batch

_EXAMPLES_DRAWN, _TENSORS_DRAWN = 8, 4


def findings(history: History, rules: Sequence[Rule], ignored: Callable[[Finding], bool]) -> Findings:
    """A rule that meets damage is noted in `history`."""

    def note(rule: Rule, error: Exception) -> None:
        if not isinstance(error, StoreError):
            raise error
        history.unreadable[f"the check {rule.name}"] = str(error)

    return judge(history, rules, ignored, on_error=note)


def verdict(history: History, found: Findings) -> Document:
    """Make it last, since what could not be read was not judged, and a run with such a part is not healthy."""
    by_reason = defaultdict(list)
    for rule, why in found.unjudged.items():
        by_reason[why].append(rule)
    models = [model for model in history.run.models if model.label in found.models]
    return _judged(history, found) | {
        "unjudged": sorted(by_reason.items(), key=lambda item: set(item[1]).isdisjoint(ESSENTIAL)),
        "models": [_judged(history, found.models[model.label]) | _model(history, model) for model in models],
    }


def documents(history: History, found: Findings) -> list[Document]:
    """Each finding with the address of the record that it `opens`. That of a stored cause also has its `examples`."""
    made, cause = [], history.run.cause
    for finding, plain in zip(found, as_json(found)["findings"], strict=True):
        plain |= {"line": quoted_line(finding), "examples": []}
        if cause and finding.rule == ("cause" if cause.op else "loss-spike") and finding.step == cause.step:
            try:
                plain["examples"] = list(_examples(history, cause))
            except StoreError as error:
                history.unreadable["the kept batch"] = str(error)
        replica = next((example["replica"] for example in plain["examples"]), finding.replica)
        made.append(plain | _address(history, finding, replica))
    return made


def _judged(history: History, found: Findings) -> Document:
    if found.verdict == "healthy" and history.unreadable:
        return {"verdict": "unknown", "headline": "Unknown: no findings, but some values could not be read."}
    return {"verdict": found.verdict, "headline": next(lines(found))}


def _model(history: History, model: ModelDescription) -> Document:
    taps: dict[str, str] = {}
    for name in sorted(history.taps, key=lambda name: history.taps[name].role is not Role.ACTIVATION):
        if layer := model.layer_of(name):
            taps.setdefault(layer.path, name)
    keys = ("path", "type", "activation", "shape")
    layers = [
        {key: vars(layer)[key] for key in keys} | {"tap": taps.get(layer.path)} for layer in model.layers
    ]
    return {"label": model.label, "layers": layers}


def _address(history: History, finding: Finding, replica: int | None) -> Document:
    name = label(finding.name, min(finding.backward, PASSES - 1))
    if name not in history.taps and finding.rule in ("cause", "loss-spike", "non-finite"):
        name = _witness(history, finding) or name
    opens: Document = {
        "tap": name,
        "mode": finding.mode,
        "step": finding.step,
        "replica": replica,
        "call": finding.call or None,
        "backward": finding.backward if finding.backward >= PASSES else None,
    }
    if finding.rule == "overfitting" and (passes := history.trends.get((name, "eval"))) is not None:
        # Its step is one of training, and its evidence is the validation that followed that step.
        for point in np.flatnonzero(passes["at"] == finding.step)[:1]:
            opens |= {"mode": "eval", "step": int(passes["first_step"][point])}
    trend = history.trends.get((name, finding.mode))
    if finding.rule in ("loss-spike", "exploding-gradient") and replica is None and trend is not None:
        peak = "mean_high" if history.taps[name].is_loss else "l2_high"
        for point in np.flatnonzero(trend.extremes.step(peak) == finding.step)[: history.replicas > 1]:
            opens["replica"] = int(trend.extremes.replica(peak)[point])
    return {"name": name, "opens": opens}


def _witness(history: History, finding: Finding) -> str | None:
    """A replay names a layer or an op, and no tap. This is the tap of that step that shows its fault best."""
    query = history.run._query(None, {"mode": finding.mode, "step": finding.step})
    rows = history.run._catalog.table(query, ("name", "nonfinite", "seq")).to_pylist()
    prefix = next((model.prefix for model in history.run.models if model.label == finding.model), "")
    ranked = []
    for row in rows:
        if (name := row["name"]) in history.taps:
            own = finding.layer is not None and name.startswith(f"{prefix}{finding.layer}/")
            bad, loss = row["nonfinite"] == "found", history.taps[name].is_loss
            if own or bad or loss:
                ranked.append((not bad, not (own if bad else loss), row["seq"], name))
    return min(ranked)[-1] if ranked else None


def _examples(history: History, cause: Cause) -> Iterator[Document]:
    """A cause counts through the whole batch, and a record through its replica's share, so each gets both numbers."""
    catalog = history.run._catalog
    kept = kept_steps(catalog.files, catalog.shows, cause.mode) if cause.examples else {}
    keys = kept.get(cause.step) if cause.mode == "train" else next(iter(kept.values()), None)
    shares = read_batch(catalog.files, keys) if keys else []
    batches = list(map(_batched, shares))
    starts = np.cumsum([0, *(len(batch[0]) for batch in batches)]) if all(batches) else np.zeros(1)
    for place, example in enumerate(cause.examples):
        found: Document = {"example": example, "id": repr(cause.ids[place]) if cause.ids else None}
        if example >= starts[-1]:
            yield found | {"replica": None, "row": None, "tensors": []}
            continue
        replica = int(np.searchsorted(starts, example, "right")) - 1
        row = example - int(starts[replica])
        tensors = [
            {
                "dtype": "string" if tensor.dtype == object else tensor.dtype.name,
                "window": records.window(tensor[row : row + 1], [None] * tensor.ndim, Role.INPUT),
            }
            for tensor in batches[replica][: _TENSORS_DRAWN * (place < _EXAMPLES_DRAWN)]
        ]
        yield found | {"replica": replica if len(shares) > 1 else None, "row": row, "tensors": tensors}


def _batched(share: Share) -> list[Array]:
    """Those of a step's arguments that have a row for each example, told as `explain` tells them."""
    if "RAGGED_TENSOR_SPEC" in share.structure or "SPARSE_TENSOR_SPEC" in share.structure:
        return []  # the parts of these have no such rows
    tensors = [tensor for tensor in share.tensors if tensor.ndim]
    sizes = list(map(len, tensors))
    typical = max(tensors, key=lambda tensor: (sizes.count(len(tensor)), tensor.ndim > 1), default=())
    return [tensor for tensor in tensors if len(tensor) == len(typical)]

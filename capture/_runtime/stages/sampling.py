"""Keeps values only for the steps that are sampled for them, where the device could not reduce the others."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from capture._core.fingerprint import fingerprint
from capture._core.record import Block
from capture._core.spec import CaptureMode
from capture._core.statistics import SIDE, scan_block
from capture._runtime.stages import Drained, Stage, TapBlock


class ValueSampling(Stage):
    order = 20

    def process(self, drained: Drained) -> None:
        drained.blocks = [part for whole in drained.blocks for part in self._split(whole)]

    def _split(self, whole: TapBlock) -> Iterator[TapBlock]:
        form, wants_values = whole.spec.form(self.context.options), self.context.sampler.sampling.wants_values
        if not form.reduced or whole.block.values is None:
            yield whole
            return
        sampled = np.array([wants_values(step) for step in whole.block.keys["step"].tolist()])
        if not sampled.all():
            rest = whole.block.take(np.flatnonzero(~sampled)) if sampled.any() else whole.block
            yield whole._replace(block=_reduced(rest, form))
        if sampled.any():
            yield whole if sampled.all() else whole.take(np.flatnonzero(sampled))


def _reduced(block: Block, form: CaptureMode) -> Block:
    if form.keep == "fingerprint":
        digests = [fingerprint(block.record(row, 0).value) for row in range(len(block))]
        return dataclasses.replace(block, values=None, fingerprints=np.array(digests, np.uint64))
    stats, counts = scan_block(block, SIDE if form.histogram else 0)
    return dataclasses.replace(block, values=None, stats=stats, histograms=counts if form.histogram else None)

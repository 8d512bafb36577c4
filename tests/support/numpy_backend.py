"""The least that a back end does, with NumPy alone: `python numpy_backend.py RUN`. It taps "x" twice in each step."""

import sys

import numpy as np

from capture._core.options import parse
from capture._core.spec import TapSpec
from capture._runtime.diagnostics import Diagnostics
from capture._runtime.drain import Drain
from capture._runtime.sampler import Sampler
from capture._runtime.signals import DeferredSignals
from capture._runtime.steps import StepClock
from capture._runtime.writes import Entry, EntryType, ValueKind, WriteGroup
from capture._store.location import Destination
from capture._transport import connect

options, diagnostics = parse({"every": 2}), Diagnostics("raise")
transport = connect(Destination(sys.argv[1], via="local"), diagnostics.lost)
sampler, clock = Sampler(options), StepClock(transport.next_steps, lambda: False)
drain = Drain(
    options=options,
    worker=0,
    sampler=sampler,
    clock=clock,
    stages=[],
    transport=transport,
    signals=DeferredSignals(),
    diagnostics=diagnostics,
)
drain.start()

spec = TapSpec("x")
form = spec.form(options)
group = WriteGroup((Entry(spec, form, EntryType.VALUE, kind=ValueKind.DENSE, dtype="int64", values=(0,)),))
for step in range(5):
    span = clock.begin("train")
    for call in range(2) if sampler.is_open(form.rule(spec.every), span.mode, span.first) else ():
        value = np.array([step, call], np.int64)
        drain.write(span, 0, group, lambda value=value: [value], value.nbytes)
    clock.end(span, 1)

drain.stop()
drain.close(clean=True)
transport.close(clean=True)
diagnostics.raise_pending()
assert "tensorflow" not in sys.modules

"""Goes around each call of a compiled function that has taps, and runs a rewritten program in its place.

The function is traced once, with all its taps. The host chooses among them for each step, and each choice that comes up
is compiled once. The extra results go to the drain, which waits for them, so training doesn't.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from capture._core.sampling import SamplingRule, Schedule
from capture._hooks.attributes import Original
from capture._jax import internals
from capture._jax.internals import Array, Jaxpr
from capture._jax.payload import Keeping
from capture._jax.primitives import EFFECT, Mark, Site, sites_in, tap_p
from capture._jax.readback import CallResults, Node, Tokens, names_in
from capture._jax.rewriting import Body, Rewriting
from capture._keras import internals as keras_internals
from capture._runtime import Runtime
from capture._runtime.diagnostics import listing
from capture._runtime.drain import Event
from capture._runtime.expected import Progress
from capture._runtime.steps import StepSpan, step
from capture._runtime.writes import Entry

_AHEAD_OF_TIME = (
    "The taps {} are in a function that is compiled ahead of time or exported, and record nothing there. Call the "
    "jax.jit function itself."
)
_LATE_CLUSTER = (
    "jax.distributed.initialize was called after the session opened, so this process writes a run of its own, with "
    "only its own shards. To have all processes write one run, open the session after that call."
)
#: The rules that are open, and whether values are kept beside statistics.
_Choice = tuple[frozenset[SamplingRule], bool]


class MixedSteps(Exception):
    """A call's steps don't all record the same taps, so they must run one by one. Nothing has run yet."""


@dataclass
class _Program:
    jaxpr: Jaxpr | None
    nodes: list[Node]
    rewriting: Rewriting
    has_callbacks: bool
    #: Those of its latest call.
    events: list[Event] = field(default_factory=list)

    def __post_init__(self) -> None:
        #: Those that its loops' buffers were sized for.
        self.iterations = dict(self.rewriting.iterations)

    @functools.cached_property
    def names(self) -> set[str]:
        return set(names_in(self.nodes))


@dataclass
class _Function:
    sites: list[Site]
    rules: set[SamplingRule]
    is_sampled: bool
    trains: bool
    step_ends: int
    programs: dict[_Choice, _Program] = field(default_factory=dict)
    iterations: dict[Jaxpr, int] = field(default_factory=dict)


class Calls:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._sampler, self._clock = runtime, runtime.sampler, runtime.clock
        self._functions: weakref.WeakKeyDictionary[Jaxpr, _Function] = weakref.WeakKeyDictionary()
        self._rewritten: weakref.WeakSet[Jaxpr] = weakref.WeakSet()
        self._tokens: dict[int, Tokens] = defaultdict(Tokens)
        self._is_alone = internals.processes()[1] == 1
        #: Those that a rewriting has had to leave in.
        self._known: weakref.WeakSet[Site] = weakref.WeakSet()

    def call(self, run: Original, *args: Array, **params: Any) -> tuple[list[Array], Any, Any, Any]:
        """Around `internals.COMPILED_CALL`. With no executable among its results, C++ leaves the next call to us."""
        jaxpr = params["jaxpr"]
        if EFFECT not in jaxpr.effects or jaxpr in self._rewritten:
            return run(*args, **params)  # type: ignore[no-any-return]
        if (function := self._functions.get(jaxpr)) is None:
            function = self._functions[jaxpr] = self._describe(
                [site for one in jaxpr.eqns for site in sites_in(one)], _step_ends(jaxpr)
            )
        with step() if function.trains and self._clock.current() is None else contextlib.nullcontext():
            span = self._clock.current()
            program = self._program(function, jaxpr, self._choose(function, span))
            results = internals.call_compiled(args, internals.with_jaxpr(params, program.jaxpr))
            count = len(params["out_shardings"])
            self._hand(program, results[count:], span, function.step_ends)
        return results[:count], None, None, []

    def ran(self, site: Site, operands: Sequence[Array]) -> None:
        function, span = self._describe([site], int(site.mark is Mark.STEP_END)), self._clock.current()
        rewriting = self._rewriting(function, self._choose(function, span))
        body = Body(rewriting)
        body.tap(site, operands)
        # Copies, since the next step may be given these arrays to reuse.
        results = [jax.device_put(one, may_alias=False) for one in body.close()]
        program = _Program(None, body.nodes, rewriting, site.callback_group is not None)
        self._hand(program, results, span, function.step_ends)
        self._runtime.diagnostics.raise_pending()

    def lowered(self, site: Site) -> None:
        names = [entry.spec.name for entry in site.entries if entry.is_record]
        if names and site not in self._known and not keras_internals.is_idle():  # as `model.export` is
            self._runtime.diagnostics.warn(_AHEAD_OF_TIME.format(listing(names)))

    def close(self) -> None:
        self._functions.clear()

    def _describe(self, sites: list[Site], step_ends: int) -> _Function:
        entries = [entry for site in sites for entry in site.entries]
        rules = {entry.rule for entry in entries}
        self._sampler.rules |= rules
        self._known.update(sites)
        for entry in filter(lambda entry: entry.rule.schedule is not Schedule.ANY, entries):
            for spec in [entry.spec, *([entry.spec.gradient()] if entry.spec.grad else [])]:
                if self._runtime.expected.knows(spec.name):
                    self._runtime.expected.advance(spec.name, Progress.RAN)
        if self._is_alone and internals.processes()[1] > 1:
            self._runtime.diagnostics.warn(_LATE_CLUSTER)
        trains = any(site.mark is Mark.TRAINS for site in sites)
        return _Function(sites, rules, any(entry.form.sampled for entry in entries), trains, step_ends)

    def _choose(self, function: _Function, span: StepSpan | None) -> _Choice:
        sampler = self._sampler
        if (span is None or span.marked) and keras_internals.is_idle():  # as when a layer's `build` calls it
            return frozenset(), False
        if span is None:  # each tap counts its own steps, so the drain chooses
            due = function.rules if "other" in sampler.sampling.modes else ()
            return frozenset(rule for rule in due if rule.schedule is not Schedule.REPLAY), True
        done = span.finished.get(0, 0)
        choice, *others = {
            (
                frozenset(rule for rule in function.rules if sampler.is_open(rule, span.mode, number)),
                function.is_sampled and sampler.sampling.wants_values(number),
            )
            for number in map(span.number, range(done, done + max(function.step_ends, 1)))
        }
        if others:
            raise MixedSteps
        return choice

    def _rewriting(self, function: _Function, choice: _Choice) -> Rewriting:
        rules, sampled = choice

        def is_chosen(entry: Entry) -> bool:
            return entry.rule in rules

        # All processes must run one program, and none of them holds a whole value.
        on_host = jax.default_backend() == "cpu" and jax.process_count() == 1
        return Rewriting(
            is_chosen=is_chosen,
            keeping=Keeping.of(sampled=sampled, on_host=on_host),
            buffer=self._runtime.options.buffer,
            iterations=function.iterations,
        )

    def _program(self, function: _Function, jaxpr: Jaxpr, choice: _Choice) -> _Program:
        program = function.programs.get(choice)
        if program is not None and program.rewriting.may_outgrow:
            self._runtime.drain.wait_for(program.events)  # which tells whether a loop has
            if function.iterations != program.iterations:
                program = None
        if program is None:
            rewriting = self._rewriting(function, choice)
            has_callbacks = any(site.callback_group for site in function.sites)
            program = function.programs[choice] = _Program(*rewriting.of(jaxpr), rewriting, has_callbacks)
            self._rewritten.add(program.jaxpr)
        return program

    def _hand(self, program: _Program, results: list[Array], span: StepSpan | None, step_ends: int) -> None:
        nbytes, replicas = sum(one.nbytes for one in results), range(program.rewriting.replicas)
        for one in results if jax.default_backend() != "cpu" else ():
            one.copy_to_host_async()
        events: Iterable[Event] = (
            self._runtime.drain.add(
                span,
                replica,
                functools.partial(
                    CallResults,
                    nodes=program.nodes,
                    results=results,
                    replica=replica,
                    tokens=self._tokens[replica],
                    is_alone=self._is_alone,
                ),
                nbytes=nbytes // len(replicas),
                names=program.names,
                has_callbacks=program.has_callbacks,
            )
            for replica in replicas
        )
        program.events = list(events) if program.nodes else []
        for replica in replicas if span is not None and step_ends else ():
            assert span is not None
            span.finish(replica, step_ends)


def _step_ends(jaxpr: Jaxpr) -> int:
    """Keras has them in a `scan` of a compiled step."""
    count = 0
    for one in filter(lambda one: EFFECT in one.effects, jaxpr.eqns):
        if one.primitive is tap_p:
            count += one.params["site"].mark is Mark.STEP_END
        elif one.primitive.name in ("jit", "scan"):
            count += _step_ends(one.params["jaxpr"]) * one.params.get("length", 1)
    return count

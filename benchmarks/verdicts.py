"""How often the verdict names the fault of a public program, and how often it accuses a healthy one.

python benchmarks/verdicts.py FOLDER --set development|held-out [--step record|score|train] [--only ID ...]

FOLDER holds a checkout of each repository in the label files, under the repository's name, and one of
dennybritz/cnn-text-classification-tf. Without --step, the programs that have no run yet are recorded, and then all are
scored. `--step train` trains without capture and prints how well each program learned; with --edited, that shows
whether a finding's advice helps. These are other people's programs: run them with no network.

The rules were developed on the programs in verdicts-development.csv. Its faults and their fixes come from GUIDER and
DeepLocalize, and its other healthy programs are Keras's examples, and tutorials.

Those in verdicts-held-out.csv gave the figures in the docs, when the rules first saw them. One rule has since been
changed with their results in mind, so new figures need new programs. They are of three sorts:

- Public faults: the scripts of deepmufl, DeepFD, defect4ML, Theia's questions, UMLAUT and AutoTrainer that train a
  Keras model by themselves, don't crash by design, and are not in the development set.
- Healthy programs: of each repository, the first six scripts by the SHA-256 of their paths that train a Keras model,
  have at most three 2D convolutions, and name no download, game or further library.
- Planted faults: the healthy programs that count, and that `fit` a model of Keras's layers on one array, get
  the faults of PLANTED in turn, in the order of the label file.

Each program runs unedited on one thread, with seed 0 and stand-ins for `keras.datasets` (Debian's dataset-fashion-mnist
must be installed). It is stopped after the steps that took about 2 seconds when it was labelled: at least 60, unless it
ends sooner, and at most 500. Labels were decided by training without capture. An error of 1 is that of the best
constant prediction. A fault counts if a repair brings the error a tenth below both 1 and what it was. A healthy program
counts if its error falls below 0.9 or, where there are no plain targets to compare with, its loss falls by a tenth.

The label files have these columns.

id          the question or program, and after a dot the version. The part before the dot is in only one set
repository  on GitHub, with the tag after an @ where it is not the newest commit
path        the script. It runs in its own folder
keras       3, or 2 for tf-keras
steps       the training steps that it gets; several numbers if it trains several models
kind        `healthy`, or a key of KINDS; several keys if repairing either helps. Model-labelled
layers      those at fault, as places in `model.layers`; none for a fault of the optimizer
layers_by   who chose them: `GUIDER`, or `model` for model-labelled
planted     the fault that `_planted_faults` plants in it, if any
left_out    why the program doesn't count
note        the fault, and the errors without and with a repair
"""

from __future__ import annotations

import argparse
import collections
import csv
import dataclasses
import json
import multiprocessing
import os
import resource
import runpy
import shutil
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import capture

SETS = ("development", "held-out")

#: The rules that name each kind of fault. A rule that only says that training goes badly names none.
KINDS: dict[str, set[str]] = {
    "output": {"output-mismatch"},  # the last activation or width, the loss and the targets disagree
    "input-scale": {"input-scale"},
    "learning-rate": {"update-ratio"},
    "squashing": {"saturated-units", "vanishing-gradient"},  # a hidden sigmoid or tanh that should be neither
    "dead-relu": {"dead-units", "no-gradient"},  # a hidden ReLU that lets nothing through
    "initialization": {"poor-initialization"},
    "architecture": set(),  # a layer is missing, needless, too narrow or linear. No rule names that
}

#: The kind of each fault that is planted.
PLANTED = {
    "rate*1000": "learning-rate",
    "last=linear": "output",
    "inputs*255": "input-scale",
    "hidden=sigmoid": "squashing",
    "kernel=1": "initialization",
    "rate*0.001": "learning-rate",
    "last=relu": "output",
    "kernel=0": "initialization",
}

CPU_LIMIT = 180  # seconds, for a program that the adapter fails to stop


@dataclass(frozen=True)
class Program:
    id: str
    repository: str
    path: str
    keras: str = "3"
    steps: str = ""
    kind: str = ""
    layers: str = ""
    layers_by: str = ""
    planted: str = ""
    left_out: str = ""
    note: str = ""


@dataclass(frozen=True)
class Job:
    program: Program
    folder: Path  # of all the programs
    output: Path  # of this one: its run, its log and training.json
    record: bool  # or else train without capture
    edited: Path | None = None


def programs(name: str) -> list[Program]:
    found = {}
    for one in SETS:
        with Path(__file__).with_name(f"verdicts-{one}.csv").open(newline="") as file:
            found[one] = [Program(**row) for row in csv.DictReader(file)]
    first, second = ({program.id.partition(".")[0] for program in own} for own in found.values())
    if both := first & second:
        raise SystemExit(f"These are in both label files: {', '.join(sorted(both))}")
    return found[name]


def run_all(jobs: list[Job]) -> None:
    """TensorFlow takes one line of Keras for good as it is imported, so each line gets a process."""
    for line in sorted({job.program.keras for job in jobs}, reverse=True):
        os.environ.update(
            TF_USE_LEGACY_KERAS=str(int(line == "2")), KERAS_BACKEND="tensorflow", PYTHONHASHSEED="0"
        )
        os.environ.update(TF_NUM_INTRAOP_THREADS="1", OMP_NUM_THREADS="1", TF_CPP_MIN_LOG_LEVEL="2")
        share = [job for job in jobs if job.program.keras == line]
        server = multiprocessing.get_context("spawn").Process(target=_fork_each, args=[share])
        server.start()
        server.join()
        if server.exitcode:
            raise SystemExit(server.exitcode)


def _fork_each(jobs: list[Job]) -> None:
    """The imports take longer than most of the programs, so they are done once."""
    import _old_programs
    import sklearn.datasets
    import sklearn.model_selection

    _ = _old_programs.keras.Model, sklearn, capture.session, capture.watch, capture.check
    for job in jobs:
        shutil.rmtree(job.output, ignore_errors=True)
        job.output.mkdir(parents=True)
        child = multiprocessing.get_context("fork").Process(target=_run, args=[job])
        child.start()
        child.join()
        print(f"{job.program.id}: {_summary(_training(job.output))}", flush=True)


def _run(job: Job) -> None:
    from _old_programs import Progress, adapt
    from _planted_faults import plant

    resource.setrlimit(resource.RLIMIT_CPU, (CPU_LIMIT, CPU_LIMIT))
    with (job.output / "log.txt").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    original = job.folder / job.program.repository.partition("/")[2] / job.program.path
    os.chdir(original.parent)
    script = Path(shutil.copy(job.edited, original.with_suffix(".edited.py"))) if job.edited else original
    progress = Progress([int(steps) for steps in job.program.steps.split()], judge=not job.record)
    adapt(job.folder, script, progress)
    if job.program.planted:
        plant(job.program.planted)
    error = None
    try:
        if not job.record:
            sys.argv, sys.path[0] = [str(script)], str(script.parent)
            runpy.run_path(str(script), run_name="__main__")
        else:
            sys.argv = ["capture", "run", "-o", str(job.output / "run"), str(script)]
            runpy.run_module("capture", run_name="__main__")
    except SystemExit:
        pass
    except Exception as raised:
        traceback.print_exc()
        error = f"{type(raised).__name__}: {raised}".strip().splitlines()[0][:200]
    if job.edited:
        script.unlink()
    stages = [dataclasses.asdict(stage) for stage in progress.stages.values()]
    training = {"stages": stages, "error": error, "seconds": time.process_time()}
    (job.output / "training.json").write_text(json.dumps(training))


def _training(output: Path) -> dict[str, Any]:
    if not (output / "training.json").exists():
        return {"stages": [], "error": "it was killed, or has not been run", "seconds": 0}
    return json.loads((output / "training.json").read_text())


def _summary(training: dict[str, Any]) -> str:
    parts = []
    for stage in training["stages"]:
        parts.append(f"{stage['steps']} steps")
        if losses := stage["losses"]:
            tenth = -(-len(losses) // 10)
            parts.append(f"loss {np.mean(losses[: min(tenth, 5)]):.3g} to {np.mean(losses[-tenth:]):.3g}")
        parts += [f"{name} {error:.2f}" for name, error in stage["errors"].items()]
    return ", ".join([*parts, f"{training['seconds']:.0f} s", *filter(None, [training["error"]])])


@dataclass(frozen=True)
class Outcome:
    """What capture said of one program. A recording that broke is a miss, or a false alarm."""

    program: Program
    layers: list[str]  # the names in `model.layers`
    verdict: str  # or "broke"
    said: str
    rule: str | None = None  # these two are the first finding's
    layer: str | None = None

    @property
    def guilty(self) -> list[str]:
        return [self.layers[int(place)] for place in self.program.layers.split() if self.layers]

    @property
    def right_layer(self) -> bool:
        return self.layer is not None and not set(self.layer.split("/")).isdisjoint(self.guilty)

    @property
    def right(self) -> bool:
        if self.program.kind == "healthy":
            return self.verdict in ("healthy", "unknown")
        named = any(self.rule in KINDS[kind] for kind in self.program.kind.split())
        return named and (self.right_layer or not self.program.layers)


def judge(program: Program, output: Path) -> Outcome:
    """Checks the stored run with today's rules."""
    training = _training(output)
    layers = training["stages"][0]["layers"] if training["stages"] else []
    if training["error"]:
        return Outcome(program, layers, "broke", training["error"])
    if [str(stage["steps"]) for stage in training["stages"]] != program.steps.split():
        return Outcome(program, layers, "broke", f"it did not take its {program.steps} steps")
    try:
        findings = capture.check(output / "run")
    except (capture.CaptureError, OSError) as error:
        return Outcome(program, layers, "broke", str(error))
    if not findings:
        return Outcome(program, layers, findings.verdict, f"no finding ({findings.verdict})")
    first = findings[0]
    return Outcome(program, layers, "faulty", f"{first.rule} in {first.layer}", first.rule, first.layer)


def print_scores(title: str, outcomes: list[Outcome]) -> None:
    if not outcomes:
        return
    healthy = [one for one in outcomes if one.program.kind == "healthy"]
    faulty = [one for one in outcomes if one.program.kind != "healthy"]
    placed = [one for one in faulty if one.program.layers]
    blind = [
        dataclasses.replace(one, rule="output-mismatch", layer="".join(one.layers[-1:])) for one in faulty
    ]
    by_kind = collections.defaultdict(list)
    for one in faulty:
        by_kind[one.program.kind.split()[0]].append(one.right)
    rows = {
        "First finding has the right layer and kind": [one.right for one in faulty],
        **{f"... where the kind is `{kind}`": by_kind[kind] for kind in KINDS},
        "... always saying `output-mismatch` in the last layer": [one.right for one in blind],
        "First finding has the right layer": [one.right_layer for one in placed],
        "... always blaming the last layer": [one.right_layer for one in blind if one.program.layers],
        'Faulty programs called "healthy"': [one.verdict == "healthy" for one in faulty],
        'Faulty programs called "unknown"': [one.verdict == "unknown" for one in faulty],
        "False alarms on healthy programs": [not one.right for one in healthy],
        'Healthy programs called "unknown"': [one.verdict == "unknown" for one in healthy],
        "Recordings that broke, counted as wrong above": [one.verdict == "broke" for one in outcomes],
    }
    print(f"\n| {title} | Programs | Share |\n|---|---|---|")
    for measure, results in rows.items():
        if results:
            print(f"| {measure} | {sum(results)} of {len(results)} | {np.mean(results):.0%} |")


def print_left_out(labelled: list[Program]) -> None:
    print("\n| Left out because | Faulty | Healthy |\n|---|---|---|")
    out = [program for program in labelled if program.left_out]
    for reason, count in collections.Counter(program.left_out for program in out).most_common():
        healthy = sum(program.left_out == reason and program.kind == "healthy" for program in out)
        print(f"| {reason} | {count - healthy} | {healthy} |")
    print(f"\n{len(out)} of {len(labelled)} programs were left out. Kinds are model-labelled.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--set", required=True, choices=SETS)
    parser.add_argument("--step", choices=["record", "score", "train"])
    parser.add_argument("--only", nargs="+", metavar="ID", help="these, even if left out; recorded anew")
    parser.add_argument("--again", action="store_true", help="record even the programs that have a run")
    parser.add_argument("--output", type=Path, help="where runs are kept; FOLDER/runs by default")
    parser.add_argument(
        "--edited", type=Path, help="with --step train and one id, a changed copy of its script"
    )
    options = parser.parse_args()

    folder = options.folder.resolve()
    output = (options.output or folder / "runs").resolve() / options.set
    labelled = programs(options.set)
    counted = [program for program in labelled if not program.left_out]
    if options.only:
        counted = [
            program for program in labelled if program.id in options.only and program.steps and program.kind
        ]
        if unknown := set(options.only) - {program.id for program in counted}:
            parser.error(f"this set has no steps and kind for: {', '.join(sorted(unknown))}")
    if options.edited and (options.step != "train" or len(counted) != 1):
        parser.error("--edited needs --step train, and --only with one id")
    if missing := {p.repository for p in counted if not (folder / p.repository.partition("/")[2]).is_dir()}:
        parser.error(f"check these out in {folder}, each under its name: {', '.join(sorted(missing))}")

    if options.step == "train":
        edited = options.edited and options.edited.resolve()
        run_all([Job(program, folder, output / "trained" / program.id, False, edited) for program in counted])
        return
    if options.step != "score":
        jobs = [Job(program, folder, output / program.id, True) for program in counted]
        anew = options.again or options.only
        run_all([job for job in jobs if anew or _training(job.output)["error"]])
    if options.step != "record":
        outcomes = [judge(program, output / program.id) for program in counted]
        for one in outcomes:
            label = " in ".join(filter(None, [one.program.kind, ", ".join(one.guilty)]))
            print(f"{'ok   ' if one.right else 'WRONG'} {one.program.id}: {label}; got {one.said}")
        print_scores("Public programs", [one for one in outcomes if not one.program.planted])
        print_scores("Planted faults", [one for one in outcomes if one.program.planted])
        print_left_out(labelled)


if __name__ == "__main__":
    main()

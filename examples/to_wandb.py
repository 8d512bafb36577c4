"""Puts a run's verdict and report into Weights & Biases: `python to_wandb.py RUN`. It needs no account or network."""

import os
import sys

import capture

os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # wandb reads this as it is imported

import wandb


def log_verdict(run, tracked):
    """Adds to `tracked`, which `wandb.init` returned. Call it once your session has closed."""
    findings = capture.check(run)
    tracked.summary["capture/verdict"] = findings.verdict
    tracked.summary["capture/findings"] = str(findings)
    report = capture.report(run, os.path.join(tracked.dir, "capture-report.html"))
    # The page has a style of its own, and needs none from wandb.
    tracked.log({"capture/report": wandb.Html(str(report), inject=False)})


if __name__ == "__main__":
    with wandb.init(project="capture", mode="offline") as tracked:
        log_verdict(sys.argv[1], tracked)

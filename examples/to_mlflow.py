"""Puts a run's verdict and report into MLflow: `python to_mlflow.py RUN`. It needs no server and no network."""

import os
import sys
import tempfile

import capture

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # MLflow reads this as it is imported

import mlflow


def log_verdict(run):
    """Adds to the MLflow run that is active. Call it once your session has closed."""
    findings = capture.check(run)
    causes = sorted({finding.rule for finding in findings if finding.cause is None})
    mlflow.set_tags({"capture.verdict": findings.verdict, "capture.causes": ", ".join(causes)})
    mlflow.log_text(str(findings), "capture/verdict.txt")
    with tempfile.TemporaryDirectory() as folder:
        mlflow.log_artifact(capture.report(run, f"{folder}/report.html"), "capture")


if __name__ == "__main__":
    mlflow.set_tracking_uri("sqlite:///mlflow.db")
    with mlflow.start_run():
        log_verdict(sys.argv[1])

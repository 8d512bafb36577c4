"""What a user's objects and URLs hold reaches no file and no message."""

import dataclasses
import functools
import os
import stat
import traceback
import warnings
from pathlib import Path

import fake_gcs
import faulty_proxy
import keras
import numpy as np
import pytest
import tensorflow as tf
from synthetic import writing

import capture
from capture._cli import main

SECRET = "hunter2"


@dataclasses.dataclass(frozen=True)
class Client:
    token: str

    def __call__(self, _):
        return None


def notify(run, token):
    yield capture.Finding("mine", "x", 0, "Look here.")


def unreachable(run, token):
    raise capture.StoreError("The store failed.")


def no_layer(layer, token):
    return False


@pytest.mark.parametrize("collection", [list, set, iter])
def test_only_the_names_of_a_users_functions_and_objects_are_stored(tmp_path, collection):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    checks = [functools.partial(notify, token=SECRET), Client(SECRET)]
    options = {
        "every": capture.log_spaced(3),
        "steps": range(9),
        "job": f"https://ci:{SECRET}@ci/7",
        "replay": [0],
    }
    with warnings.catch_warnings(record=True, action="always") as said:
        with capture.session(tmp_path / "run", checks=collection(checks), **options):
            with pytest.raises(ValueError, match="'no_layer' matches no layer") as refusal:
                capture.watch(model, functools.partial(no_layer, token=SECRET))
            capture.watch(model)
            model.fit(np.ones((2, 2)), np.ones(2), verbose=0)
            capture.tap("x", {"a": tf.ones(2), Client(SECRET): tf.ones(2), (1, "b"): tf.ones(2)})
        run = capture.open(tmp_path / "run")
        capture.report(
            run, tmp_path / "a.html", checks=[*checks, functools.partial(unreachable, token=SECRET)]
        )
    capture.export(run, tmp_path / "a.csv")

    assert sorted(run.options["checks"]) == ["Client", "notify"]
    assert (run.options["every"], run.options["steps"]) == ("log_spaced(3)", "range(0, 9)")
    assert [tap for tap in run.taps if tap.startswith("x/")] == ["x/(1, 'b')", "x/1", "x/a"]
    assert "the check unreachable" in (tmp_path / "a.html").read_text()
    assert any("Look here." in str(one.message) for one in said)
    assert SECRET not in str([refusal.value, *(one.message for one in said)])
    assert [
        file for file in tmp_path.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()
    ] == []


def test_an_object_is_no_name_for_a_job():
    with pytest.raises(TypeError, match="`job` must be text"):
        capture.session(job=Client(SECRET))


def refusal_of(action):
    """All that Python would print of the error."""
    with pytest.raises((ValueError, TypeError, OSError)) as caught:
        action()
    return "".join(traceback.format_exception(caught.value))


@pytest.fixture
def server(monkeypatch):
    """Stands for both clouds, so that a request that should not be made goes nowhere else."""
    with fake_gcs.running() as server:
        for name in ("AWS_SKIP_SIGNATURE", "AWS_EC2_METADATA_DISABLED", "GOOGLE_SKIP_SIGNATURE"):
            monkeypatch.setenv(name, "true")
        for name in ("AWS_ENDPOINT_URL", "GOOGLE_BASE_URL"):
            monkeypatch.setenv(name, server.endpoint)
        yield server


@pytest.mark.parametrize(
    "url",
    [
        f"s3://key:{SECRET}@bucket/run",
        f"s3://key:a/{SECRET}+b@bucket/run",
        f"gs://{SECRET}@bucket/run",
        f"s3://bucket/run?X-Amz-Signature={SECRET}",
        f"https://me:{SECRET}@127.0.0.1:1/run?token={SECRET}",
    ],
)
def test_a_url_with_a_password_or_a_token_is_refused_without_it(url, server, path, monkeypatch, capsys):
    with writing(path) as run:
        run.tap("x", 1)
    monkeypatch.chdir(path.parent)
    for given in (url, Path(url)):
        for action in (
            lambda place: capture.open(place),
            lambda place: capture.session(place).__enter__(),
            lambda place: capture.session(tensorboard=place),
            lambda place: capture.report(path, place),
            lambda place: capture.export(path, place, format="csv"),
            lambda place: capture.launch(print, place, address="no port"),
            lambda place: capture.launch(place, print),
            lambda place: capture.launch(print, "other", address=url),
        ):
            assert SECRET not in refusal_of(functools.partial(action, given))
    assert main(["ls", url]) == 2
    assert "s3://" in (printed := capsys.readouterr().err) or "gs://" in printed
    assert SECRET not in printed
    assert (os.listdir(), server.requests) == (["run"], [])


def test_a_buckets_errors_quote_no_credentials(server):
    with faulty_proxy.running(server.endpoint) as proxy:
        options = {"endpoint": proxy.endpoint.replace("//", f"//me:{SECRET}@"), "skip_signature": True}
        proxy.error = (
            f"<Error><Code>ExpiredToken</Code><Message>Too old.</Message><Token-0>{SECRET}</Token-0></Error>"
        )
        proxy.fail("400")
        message = refusal_of(lambda: capture.open("s3://bucket/me@home/run", storage_options=options))
        assert f"s3://bucket/me@home/run/zarr.json at {proxy.endpoint.replace('//', '//***@')}" in message
        assert "ExpiredToken: Too old." in message
        assert SECRET not in message

        options = {"service_account_key": f'"{SECRET}"', "base_url": server.endpoint}  # encoded twice
        assert SECRET not in refusal_of(lambda: capture.open("gs://bucket/run", storage_options=options))


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444, 0o666])
def test_a_file_that_is_replaced_keeps_its_permissions(path, tmp_path, mode):
    with writing(path) as run:
        run.tap("x", 1)
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    meanwhile = []

    def look(_):
        meanwhile.extend(stat.S_IMODE(file.stat().st_mode) for file in tmp_path.glob("*.part"))

    for file, write in (
        ("a.html", lambda: capture.report(path, tmp_path / "a.html", checks=look)),
        ("a.npz", lambda: capture.export(path, tmp_path / "a.npz")),
        ("a.parquet", lambda: capture.export(path, tmp_path / "a.parquet")),
        ("train/events.out.tfevents.0.capture", lambda: capture.export(path, tmp_path, format="tensorboard")),
    ):
        old = tmp_path / file
        old.parent.mkdir(exist_ok=True)
        old.touch()
        os.chown(old, *owner)
        os.utime(old, (0, 0))
        old.chmod(mode)
        write()
        new = old.stat()
        assert (stat.S_IMODE(new.st_mode), new.st_uid, new.st_gid) == (mode, *owner)
        assert min(new.st_size, new.st_mtime) > 0
    assert meanwhile == [0o600]

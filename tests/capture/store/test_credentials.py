"""Credentials that obstore needs a provider for. Every server is on loopback, and stands for the metadata one too."""

import json
import os
import pickle
import sys
import time

import fake_gcs
import faulty_proxy
import pytest
from private import open_files
from s3_fixtures import KEY, SECRET
from synthetic import writing

import capture


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A user with no credentials yet."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    (tmp_path / ".aws").mkdir()
    with fake_gcs.running() as empty:
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", empty.endpoint)
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
            monkeypatch.setenv(name, empty.endpoint.removeprefix("http://"))
        yield tmp_path
        assert not empty.requests


def round_trip(url, options=None):
    with writing(url, storage_options=options) as run:
        run.tap("x", 7)
    copied = pickle.loads(pickle.dumps(capture.open(url, storage_options=options)))
    return copied["x"].values.tolist()


@pytest.mark.parametrize("profile", ["default", "team"])
def test_an_aws_profile_gives_the_keys_the_region_and_the_endpoint(s3, home, monkeypatch, profile):
    keys = f"aws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    (home / ".aws/credentials").write_text(f"[{profile}]\n{keys}[other]\n{keys.replace(KEY, 'wrong')}")
    if profile != "default":
        monkeypatch.setenv("AWS_PROFILE", profile)
    with faulty_proxy.running(s3.endpoint) as proxy:
        section = "default" if profile == "default" else f"profile {profile}"
        (home / ".aws/config").write_text(
            f"[{section}]\nregion = eu-west-1\nendpoint_url = {proxy.endpoint}\n"
        )
        assert round_trip(s3.url) == [7]
        assert f"Credential={KEY}/" in proxy.authorization
        assert "/eu-west-1/" in proxy.authorization

        monkeypatch.setenv("AWS_REGION", "eu-west-2")
        capture.open(s3.url)
        assert "/eu-west-2/" in proxy.authorization


def test_keys_that_are_given_come_before_a_profile(s3, home, monkeypatch):
    (home / ".aws/credentials").write_text("[default]\naws_access_key_id = no\naws_secret_access_key = no\n")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", s3.endpoint)
    assert round_trip(s3.url, {"aws_access_key_id": KEY, "secret_access_key": SECRET}) == [7]
    with pytest.raises(capture.StoreError, match="403"):
        capture.open(s3.url)


def test_a_profiles_keys_are_renewed_before_they_expire(s3, home):
    """As those of single sign-on and of an assumed role are. Each of these lasts 5 minutes."""
    expiry = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 300))

    def issue(key):
        keys = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": SECRET, "Expiration": expiry}
        (home / "keys.json").write_text(json.dumps(keys))

    command = f"{sys.executable} -S -c \"print(open('{home}/keys.json').read())\""
    (home / ".aws/config").write_text(f"[default]\ncredential_process = {command}\n")
    issue("expiring")
    files = open_files(s3.url, {"endpoint": s3.endpoint})
    with pytest.raises(capture.StoreError, match="403"):
        files.write("a", b"1")
    issue(KEY)
    time.sleep(0.2)  # obstore asks at most ten times a second
    files.write("a", b"1")
    assert files.read("a") == b"1"


@pytest.mark.parametrize(
    ("profile", "words"), [("absent", "could not be found"), ("bare", "has no credentials")]
)
def test_a_profile_that_gives_no_keys_is_named(s3, home, monkeypatch, profile, words):
    (home / ".aws/config").write_text("[profile bare]\nregion = eu-west-1\n")
    monkeypatch.setenv("AWS_PROFILE", profile)
    with pytest.raises(capture.StoreError, match=f"credentials for {s3.url}.*{profile}.*{words}"):
        capture.open(s3.url, storage_options={"endpoint": s3.endpoint})


@pytest.mark.parametrize("named_by", ["environment", "option", "gcloud"])
def test_an_external_account_exchanges_its_token_for_googles(home, monkeypatch, named_by):
    file = home / (
        ".config/gcloud/application_default_credentials.json" if named_by == "gcloud" else "a.json"
    )
    file.parent.mkdir(parents=True, exist_ok=True)
    (home / "token").write_text("from-the-cluster")
    with fake_gcs.running() as server:
        server.token = "exchanged-from-the-cluster"
        account = {
            "type": "external_account",
            "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/a/providers/b",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"{server.endpoint}/token",
            "credential_source": {"file": str(home / "token")},
        }
        file.write_text(json.dumps(account))
        options = {"base_url": server.endpoint}
        if named_by == "option":
            options["application_credentials"] = str(file)
        elif named_by == "environment":
            monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(file))
        assert round_trip("gs://bucket/run", options) == [7]

        (home / "token").write_text("of-a-stranger")
        with pytest.raises(capture.StoreError, match="401"):
            capture.open("gs://bucket/run", storage_options=options)

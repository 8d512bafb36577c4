"""The credentials that obstore doesn't find by itself: AWS profiles, and Google's federated accounts.

Each function takes the user's `storage_options`, and returns more keyword arguments for obstore's store. The clouds'
own libraries read these credentials, and are imported only here, since that takes a while.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

_AWS_ENDPOINTS = ("endpoint_url_s3", "endpoint", "endpoint_url")
#: With any of these settings, obstore knows how to sign in.
_AWS_LOGINS = ("credential_provider", "access_key_id", "skip_signature", "web_identity_token_file")
_GOOGLE_LOGINS = (
    "credential_provider",
    "service_account",
    "service_account_path",
    "service_account_key",
    "bearer_token",
    "skip_signature",
)
_GOOGLE_TYPES_OF_OBSTORE = ("service_account", "authorized_user")
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"


def endpoint(scheme: str, options: Mapping[str, Any]) -> str | None:
    """The server that the options or the environment name in place of the cloud's own."""
    if scheme == "s3":
        return _setting("aws", _AWS_ENDPOINTS, options)
    return _setting("google", ("base_url",), options)


def of_aws_profile(options: Mapping[str, Any]) -> dict[str, Any]:
    """The keys, region and endpoint of `AWS_PROFILE` or of the default profile, unless other keys are given."""
    if _setting("aws", _AWS_LOGINS, options):
        return {}
    import boto3
    from botocore.config import Config
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = boto3.Session(region_name=os.environ.get("AWS_REGION"))  # which boto3 doesn't read
    if session.profile_name not in session.available_profiles:
        return {}
    if session.get_credentials() is None:
        raise ValueError(f"the AWS profile {session.profile_name!r} has no credentials")
    # obstore keeps keys for `ttl`, whenever they expire. boto3 renews them only 10 to 15 minutes before they do.
    found: dict[str, Any] = {
        "credential_provider": Boto3CredentialProvider(session, ttl=timedelta(minutes=1))
    }
    if endpoint("s3", options) is None:
        own, amazons = (
            session.client("s3", config=Config(ignore_configured_endpoint_urls=ignore)).meta.endpoint_url
            for ignore in (None, True)
        )
        found |= {"endpoint": own} if own != amazons else {}
    return found


def of_google_account(options: Mapping[str, Any]) -> dict[str, Any]:
    """A provider for application default credentials of a type that obstore refuses, such as `external_account`."""
    if _setting("google", _GOOGLE_LOGINS, options):
        return {}
    named = _setting("google", ("application_credentials",), options)
    path = Path(named or os.path.expanduser("~/.config/gcloud/application_default_credentials.json"))
    if not (named or path.exists()):
        return {}
    account = json.loads(path.read_bytes())
    if account.get("type") in _GOOGLE_TYPES_OF_OBSTORE:
        return {}
    import google.auth.credentials
    from obstore.auth.google import GoogleCredentialProvider

    # This is deprecated for accounts from strangers. `google.auth.default` does the same, but takes no path.
    # The scope comes afterwards: with one, loading would ask Google for the account's project.
    credentials, _ = google.auth.load_credentials_from_dict(account)
    scoped = google.auth.credentials.with_scopes_if_required(credentials, [_GOOGLE_SCOPE])
    return {"credential_provider": GoogleCredentialProvider(scoped)}


def _setting(cloud: str, names: tuple[str, ...], options: Mapping[str, Any]) -> str | None:
    """The first of these settings that is on. obstore takes each in any case, and with or without the cloud's name."""
    merged = {**options, **(options.get("config") or {})}
    given: dict[str, Any] = {key.lower().removeprefix(f"{cloud}_"): value for key, value in merged.items()}
    values = [*map(given.get, names), *(os.environ.get(f"{cloud}_{name}".upper()) for name in names)]
    return next((value for value in values if value and value not in ("false", "0")), None)

"""Keeps a script whose values are not real from publishing them. It can still download."""

import functools
import http.client
import os
import re
from concurrent.futures import Future
from typing import Any
from urllib.parse import urlsplit

from .._patches.patch import after_import, wrap

# Pushing calls these of the Hub's API. They seem to succeed, so that the script goes on.
_PUSHES = ("create_commit", "upload_file", "upload_folder", "upload_large_folder")
_PREPARATIONS = ("create_branch", "create_tag", "preupload_lfs_files")
# Many reads are POSTs too, so those that store something are known by their paths: the Hub's,
# git's, and those of Google's and Amazon's buckets.
_STORING_POST = re.compile(
    r"/api/(?:models|datasets|spaces|buckets|repos|collections)\b(?!.*/paths-info\b)"
    r"|/git-receive-pack|/upload/|\?uploads\b"
)


def _stores(method: str, url: str) -> bool:
    _, _, path, query, _ = urlsplit(url)
    if "xet-write-token" in path:
        return True
    if method == "POST":
        return bool(_STORING_POST.search(f"{path}?{query}"))
    # On AWS, the credentials for a download begin with a PUT.
    return method in ("PUT", "PATCH", "DELETE") and path != "/latest/api/token"


class Uploads:
    """Skips pushes to the Hugging Face Hub, and refuses any other upload by Python over HTTP."""

    def __init__(self) -> None:
        self.skipped: dict[str, None] = {}

    def install(self) -> None:
        after_import("huggingface_hub.hf_api", self._skip_pushes)
        # requests and boto3 end in the first of these.
        wrap(http.client.HTTPConnection, "putrequest", _check_arguments)
        after_import("aiohttp", lambda x: wrap(x.ClientSession, "_request", _check_arguments))
        for name in ("httpx", "httpx2"):
            after_import(name, _check_httpx)
        after_import("huggingface_hub.utils._xet", _check_xet)
        _take_the_hub_from_children()

    def notes(self) -> list[str]:
        note = (
            f"Values here may be placeholders, so nothing was pushed to {', '.join(self.skipped)}."
        )
        return [note] if self.skipped else []

    def _skip_pushes(self, hub: Any) -> None:
        def skip(name: str, _: Any, api: Any, *args: Any, **options: Any) -> Any:
            repository = str(options.get("repo_id") or args[0])
            self.skipped[repository] = None
            # The real call would add the user's name.
            url = f"{api.endpoint}/{repository if '/' in repository else f'preflight/{repository}'}"
            if name == "create_repo":
                return hub.RepoUrl(url, api.endpoint)
            if name in _PREPARATIONS:
                return None
            commit = hub.CommitInfo(
                f"{url}/commit/{'0' * 40}", "", "", "0" * 40, _endpoint=api.endpoint
            )
            if not options.get("run_as_future"):
                return commit
            future: Future[Any] = Future()
            future.set_result(commit)
            return future

        for name in ("create_repo", *_PUSHES, *_PREPARATIONS):
            if hasattr(hub.HfApi, name):
                wrap(hub.HfApi, name, functools.partial(skip, name))
                setattr(hub, name, getattr(hub.api, name))


def _check(method: str, url: object) -> None:
    if _stores(method.upper(), str(url)):
        raise PermissionError(
            f"Values here may be placeholders, so preflight refuses to upload: {method} "
            f"{urlsplit(str(url)).path}. Stop before that with --steps, or leave it out."
        )


def _check_arguments(send: Any, client: Any, method: str, *args: Any, **options: Any) -> Any:
    _check(method, args[0] if args else options.get("url", options.get("str_or_url")))
    return send(client, method, *args, **options)


def _check_httpx(httpx: Any) -> None:
    def check(send: Any, client: Any, request: Any, **options: Any) -> Any:
        _check(request.method, request.url)
        return send(client, request, **options)

    for client in (httpx.Client, httpx.AsyncClient):
        wrap(client, "send", check)


def _check_xet(xet: Any) -> None:
    """Xet uploads in native code, with a token from the address that this function gives."""

    def check(address_of: Any, *args: Any, **options: Any) -> Any:
        _check("GET", address := address_of(*args, **options))
        return address

    wrap(xet, "xet_connection_info_refresh_url", check)


def _take_the_hub_from_children() -> None:
    """A child process has none of these patches, so it is told that the Hub is offline."""
    asked = os.environ.get("HF_HUB_OFFLINE")
    # A spelling of its own tells this setting from one that the script makes.
    os.environ["HF_HUB_OFFLINE"] = ours = "On"

    def undo_here(constants: Any) -> None:
        if os.environ.get("HF_HUB_OFFLINE") == ours:
            offline = asked or os.environ.get("TRANSFORMERS_OFFLINE")
            constants.HF_HUB_OFFLINE = constants._is_true(offline)

    after_import("huggingface_hub.constants", undo_here)

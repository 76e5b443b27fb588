"""The parts of a URI such as `s3://bucket/key`, and its text without the credentials."""

import re
from typing import NamedTuple, Self
from urllib.parse import quote

STORES = ("s3", "gs", "gcs", "abfs", "abfss", "hdfs", "viewfs")
"""The schemes of PyArrow's own file systems."""

_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]+"
# A secret may hold a slash or an at sign. Only the stores that have hosts have ports.
_LOGIN = r"[^/:@\s]*:{}[^@]*(?:@[^/@\s]*)*"
_NO_PORT = r"(?!\d+(?:[/?]|$))"
_BUCKETS = ("s3", "gs", "gcs")
_OPTIONS = re.compile(r"\?(\w+=.*)", re.DOTALL)  # any other question mark is a glob's
_COLLAPSED = re.compile(rf"^({'|'.join(STORES)}):/(?!/)")
_HARMLESS = {"region", "scheme", "endpoint_override", "enable_tls", "project_id", "credential_kind"}


class Uri(NamedTuple):
    """`scheme://login@host/key?options`. The key is literal: no escape in it is decoded."""

    scheme: str
    login: str
    host: str
    key: str
    options: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """None for a local path. The slash that `pathlib` takes out of `s3://` is put back."""
        found = re.match(rf"({_SCHEME})://(.*)", _COLLAPSED.sub(r"\1://", text), re.DOTALL)
        if not found:
            return None
        scheme = found[1].lower()
        rest = found[2]
        login = ""
        if given := re.match(f"({_LOGIN.format('' if scheme in _BUCKETS else _NO_PORT)})@", rest):
            login = given[1]
            rest = rest[given.end() :]
        place, *options = _OPTIONS.split(rest)
        host, _, key = place.partition("/")
        key = "/".join(filter(None, key.split("/")))
        return cls(scheme, login, host, key, tuple(options[0].split("&")) if options else ())

    def whole(self) -> str:
        """With the credentials. This text is for opening the store, and never to be shown."""
        login = quote(self.login, safe=":%") + "@" if self.login else ""
        options = "?" + "&".join(self.options) if self.options else ""
        return f"{self.scheme}://{login}{self.host}/{self.key}{options}"

    def public(self) -> str:
        """Without a login, and with only those options that are known to be no secret."""
        options = tuple(one for one in self.options if one.partition("=")[0] in _HARMLESS)
        host = self.host.partition(":")[0] if self.scheme in _BUCKETS else self.host
        return self._replace(login="", host=host, options=options).whole()


def redacted(text: str) -> str:
    """A message in which every URI is in its public form."""

    def public(found: re.Match[str]) -> str:
        uri = Uri.parse(found[0])
        return uri.public() if uri and (uri.login or uri.options) else found[0]

    return re.sub(rf"{_SCHEME}://[^\s'\"()]+", public, text)

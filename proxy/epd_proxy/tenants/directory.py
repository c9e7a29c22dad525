"""Reads who holds which key, from all the files that say so."""

from collections import deque
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from epd_core.tenants import DEFAULT, POD_FORWARD_KEY_FILE, Listed, Terms, parse_tenants
from epd_proxy.errors import UsageError
from epd_proxy.tenants.keys import WatchedFile, digest, parse_keys

Keys = tuple[bytes, ...]
# A longer list's files are looked at in turn, since a thousand take a hundredth of a core.
_FILES_AT_ONCE = 200


@dataclass(frozen=True, slots=True)
class Directory:
    terms: dict[str, Terms] = field(default_factory=dict)
    # Each key's digest has its tenant's name.
    holders: dict[bytes, str] = field(default_factory=dict)
    # The first is the one to send.
    forward_keys: Keys = ()
    # Each is a log message and its reason.
    complaints: frozenset[tuple[str, str]] = frozenset()


class DirectoryReader:
    """A list that becomes unreadable stays as it was. A tenant's own file takes its keys along."""

    def __init__(self, api_keys: Path | None, tenants: Path | None, forward: Path | None) -> None:
        self._api_key_file = api_keys and WatchedFile(api_keys, parse_keys)
        self._tenants_file = tenants and WatchedFile(tenants, parse_tenants)
        self._forward_file = forward and WatchedFile(forward, parse_keys)
        self._key_files: dict[str, WatchedFile[Keys]] = {}
        # Each listed tenant has its keys here, and what was wrong with its file.
        self._found: dict[str, tuple[Keys, str | None]] = {}
        self._turns: deque[Listed] = deque()
        self._api_keys: Keys = ()
        self._listed: list[Listed] = []
        self._last: tuple[object, Directory] | None = None

    def read_first(self) -> Directory:
        complaints = self._read_lists()
        if complaints:
            raise UsageError(complaints[0][1])
        if self._api_key_file and not self._api_keys:
            raise UsageError(f"--api-key-file {self._api_key_file.path} holds no key")
        if self._tenants_file and not self._listed:
            raise UsageError(f"--tenants {self._tenants_file.path} lists no tenant")
        # A pod gets its forward key only once there is an endpoint.
        if (forward := self._forward_file) and forward.path != Path(POD_FORWARD_KEY_FILE):
            try:
                if not forward.read():
                    raise UsageError(f"--forward-key-file {forward.path} holds no key")
            except ValueError as error:
                raise UsageError(f"--forward-key-file {forward.path}: {error}") from None
        return self.read()

    def read(self) -> Directory:
        """Returns the same object for as long as nothing changes."""
        complaints = self._read_lists()
        for tenant in islice(self._turns, _FILES_AT_ONCE):
            self._found[tenant.name] = self._keys_of(tenant)
        self._turns.rotate(-_FILES_AT_ONCE)
        try:
            forward_keys = self._forward_file.read() if self._forward_file else ()
        except ValueError:
            forward_keys = ()
        source = self._listed, self._api_keys, dict(self._found), forward_keys, tuple(complaints)
        if not self._last or self._last[0] != source:
            keys = [(DEFAULT, self._api_keys)]
            keys += [(name, own) for name, (own, _) in self._found.items()]
            complaints += [
                ("tenant's keys not read", why) for _, why in self._found.values() if why
            ]
            terms = {each.name: each.terms for each in self._listed}
            holders = _holders(keys, complaints)
            self._last = source, Directory(terms, holders, forward_keys, frozenset(complaints))
        return self._last[1]

    def _read_lists(self) -> list[tuple[str, str]]:
        complaints = []
        if keys := self._api_key_file:
            try:
                self._api_keys = keys.read()
            except ValueError as error:
                complaints.append(("API keys not reloaded", f"--api-key-file {keys.path}: {error}"))
        if tenants := self._tenants_file:
            try:
                listed = tenants.read()
            except ValueError as error:
                complaints.append(("tenants not reloaded", f"--tenants {tenants.path}: {error}"))
            else:
                if listed is not self._listed:
                    self._listed, paths = listed, {each.key_file for each in listed}
                    self._key_files = {
                        path: WatchedFile(tenants.path.parent / path, parse_keys)
                        for path in filter(None, paths)
                    }
                    self._found = {each.name: self._keys_of(each) for each in listed}
                    self._turns = deque(each for each in listed if each.key_file)
        return complaints

    def _keys_of(self, tenant: Listed) -> tuple[Keys, str | None]:
        keys = tuple(key.strip().encode() for key in tenant.keys if key.strip())
        if tenant.key_file:
            file = self._key_files[tenant.key_file]
            try:
                keys += file.read()
            except ValueError as error:
                return keys, f"{tenant.name}: {file.path}: {error}"
        return keys, None


def _holders(keys: list[tuple[str, Keys]], complaints: list[tuple[str, str]]) -> dict[bytes, str]:
    """A key that two tenants have admits neither, or one could take the other's requests."""
    holders: dict[bytes, str] = {}
    shared = set()
    for name, own in keys:
        for key in map(digest, own):
            holder = holders.setdefault(key, name)
            # A key is moved from the common file to a tenant by adding it there first.
            if holder == DEFAULT:
                holders[key] = name
            elif holder != name:
                shared.add(key)
                complaints.append(("key admits nobody", f"both {holder} and {name} have it"))
    return {key: name for key, name in holders.items() if key not in shared}

"""Which cached prefixes a running stream uses. Sharing one of those takes no more KV memory."""

from collections.abc import Hashable, Mapping

from epd_proxy.scheduler.prefix_index import Hashes, Prompt, shared_depth

# A shorter prefix saves too little memory to matter.
_MIN_TOKENS = 512


class LivePrefixes:
    """Prompts are filed under their opening, so only those that share one are ever compared."""

    def __init__(self) -> None:
        self._streams: dict[tuple[str, int], dict[Hashable, Hashes]] = {}

    def add(self, user: Hashable, engine_id: str, prompt: Prompt) -> None:
        if (opening := _opening(prompt)) is not None:
            self._streams.setdefault((engine_id, opening), {})[user] = prompt.hashes

    def remove(self, user: Hashable, engine_id: str, prompt: Prompt) -> None:
        if (opening := _opening(prompt)) is not None:
            streams = self._streams.get((engine_id, opening), {})
            if streams.pop(user, None) is not None and not streams:
                del self._streams[engine_id, opening]

    def match(self, prompt: Prompt, cached_tokens: Mapping[str, int]) -> dict[str, int]:
        """Gives the part of each engine's cached tokens that is in use there."""
        live: dict[str, int] = {}
        if not self._streams or (opening := _opening(prompt)) is None:
            return live
        ours, block_tokens = prompt.hashes, prompt.block_tokens
        for engine_id, cached in cached_tokens.items():
            if cached >= _MIN_TOKENS and (streams := self._streams.get((engine_id, opening))):
                depth, most = 0, min(len(ours), cached // block_tokens)
                for theirs in streams.values():
                    # Most engines hold only the system prompt, and their first stream has it all.
                    if len(theirs) >= most and theirs[most - 1] == ours[most - 1]:
                        depth = most
                        break
                    depth = shared_depth(ours, theirs, 1, depth, most)
                live[engine_id] = depth * block_tokens
        return live


def _opening(prompt: Prompt) -> int | None:
    """Gives the hash of the shortest prefix that counts."""
    last = (_MIN_TOKENS - 1) // prompt.block_tokens
    return prompt.hashes[last] if last < len(prompt.hashes) else None

"""One model's way of turning each route's body into tokens."""

from dataclasses import dataclass
from functools import cached_property

from epd_proxy.prompt.allowance import Allowance
from epd_proxy.prompt.blocks import BLOCK_TOKENS, chain, pack
from epd_proxy.prompt.chat import Json, NotTokenizableError
from epd_proxy.prompt.dialects import chat_from_messages, chat_from_responses
from epd_proxy.prompt.encoder import Encoder
from epd_proxy.prompt.history import MIN_CHAT_BYTES, History
from epd_proxy.prompt.template import ChatTemplate
from epd_proxy.scheduler.prefix_index import Prompt


@dataclass(frozen=True)
class ModelTokenizer:
    encoder: Encoder
    template: ChatTemplate | None
    content_as_parts: bool

    @cached_property
    def history(self) -> History | None:
        if self.template is None:
            return None
        return History(self.encoder, self.template, self.content_as_parts)

    def hash_body(self, path: str, body: Json, root: int, allowance: Allowance) -> Prompt:
        """The body's messages are still JSON, and its other fields are decoded."""
        if path != "/v1/messages" and body.get("tools") == []:
            del body["tools"]
        if (messages := body.pop("messages", None)) is not None:
            history = self.history
            is_plain_chat = path == "/v1/chat/completions" and not body.get("add_special_tokens")
            if is_plain_chat and len(messages) >= MIN_CHAT_BYTES and history and history.enabled:
                return history.hash_chat(body, messages, root, allowance)
            body["messages"] = allowance.decode(messages)
        allowance.check_messages(body.get("messages", body.get("input")))
        text, add_special_tokens = self.text_of(path, body)
        return self.encoder.hash_text(text, root, add_special_tokens, allowance.new_bytes)

    def text_of(self, path: str, body: Json) -> tuple[str, bool]:
        """Return the text that the engine tokenizes, and whether it adds special tokens to it."""
        if path == "/v1/responses":
            body = chat_from_responses(body)
        elif path == "/v1/messages":
            body = chat_from_messages(body, bool(self.template and self.template.merges_system))
        if path == "/v1/completions" or "messages" not in body:
            text = single_prompt(body)
            if not isinstance(text, str):
                raise NotTokenizableError
            return text, body.get("add_special_tokens", True)
        if self.template is None:
            raise NotTokenizableError
        if path == "/v1/embeddings":
            body = {"add_generation_prompt": False, **body}
        text = self.template.render(body, self.content_as_parts)
        return text, body.get("add_special_tokens", False)


def single_prompt(body: Json) -> object:
    """Return the text or token ids of a request that is not a chat, out of any list of one."""
    prompt = body.get("prompt", body.get("input"))
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        return prompt[0]
    return prompt


def hash_token_ids(body: Json, root: int) -> Prompt | None:
    """Hash a prompt of token ids, which needs no tokenizer. Return None for any other."""
    ids = single_prompt(body)
    if not isinstance(ids, list) or not ids or not isinstance(ids[0], int):
        return None
    return Prompt(len(ids), chain(root, pack(ids)), BLOCK_TOKENS)

"""Request bodies: the fields that the simulation acts on or vLLM checks. Others are let through."""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal, TypeVar

from aiohttp import web
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, field_validator

from epd_lab.engine.api.errors import from_validation, malformed
from epd_lab.engine.sequence import Json

TokenId = Annotated[int, Field(ge=0, lt=2**63)]
Prompts = list[TokenId] | list[list[TokenId]] | str | list[str]


class Body(BaseModel):
    model_config = ConfigDict(defer_build=True)

    model: str | None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class Sampling(Body):
    max_tokens: int | None = None
    min_tokens: int = 0
    n: int | None = 1
    temperature: float | None = None
    top_p: float | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    response_format: Json | None = None
    structured_outputs: Json | None = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    priority: int = 0
    request_id: str | None = None
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    return_token_ids: bool | None = None
    kv_transfer_params: Json | None = None
    vllm_xargs: Json | None = None

    @property
    def transfer_params(self) -> Json:
        """`vllm_xargs` feeds the same dictionary inside vLLM."""
        params = self.kv_transfer_params or (self.vllm_xargs or {}).get("kv_transfer_params")
        return params if isinstance(params, dict) else {}


class Conversation(BaseModel):
    messages: list[Json] = []
    tools: list[Json] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    chat_template_kwargs: Json | None = None
    tool_choice: Literal["none", "auto", "required"] | Json | None = None
    include_reasoning: bool = True

    @field_validator("messages")
    @classmethod
    def _order_calls(cls, messages: list[Json]) -> list[Json]:
        """vLLM's validation reorders a call's fields, which shows where a template prints them."""
        for message in messages:
            with suppress(KeyError, TypeError, AttributeError):
                for call in message["tool_calls"]:
                    call["function"] = dict(sorted(call["function"].items()))
        return messages

    def template_variables(self) -> Json:
        variables = self.model_dump(include={"add_generation_prompt", "continue_final_message"})
        if self.reasoning_effort:
            variables["reasoning_effort"] = self.reasoning_effort
            variables["enable_thinking"] = self.reasoning_effort != "none"
        return variables | (self.chat_template_kwargs or {})


class Completion(Sampling):
    prompt: Prompts | None = None
    max_tokens: int | None = 16
    echo: bool | None = False
    add_special_tokens: bool = True


class Chat(Sampling, Conversation):
    messages: list[Json]
    max_completion_tokens: int | None = None
    echo: bool = False
    return_prompt_text: bool | None = None


class Responses(Sampling):
    input: str | list[Json]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[Json] = []
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    text: Json | None = None
    include_reasoning: bool = True
    chat_template_kwargs: Json | None = None
    previous_response_id: str | None = None
    store: bool | None = True
    background: bool | None = False


class CountTokens(Body):
    model: str
    messages: list[Json]
    system: str | list[Json] | None = None
    tools: list[Json] | None = None
    tool_choice: Json | None = None
    output_config: Json | None = None
    thinking: Json | None = None
    chat_template_kwargs: Json | None = None


class Messages(CountTokens):
    max_tokens: Annotated[int, Field(gt=0)]
    min_tokens: int = 0
    stop_sequences: list[str] | None = None
    stream: bool | None = False
    cache_salt: str | None = None
    kv_transfer_params: Json | None = None


class Embeddings(Body):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(gt=0, le=8192)] | None = None


class Score(Body):
    queries: str | list[str] = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: str | list[str] = Field(
        validation_alias=AliasChoices("documents", "items", "text_2", "data_2")
    )


class Rerank(Body):
    query: str
    documents: str | list[str]
    top_n: Annotated[int, Field(ge=0)] = 0
    return_documents: bool | None = True


class Tokenize(Body, Conversation):
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = False


class Detokenize(Body):
    tokens: list[TokenId]


_Body = TypeVar("_Body", bound=Body)


async def read_json(request: web.Request) -> Any:
    try:
        return json.loads(await request.read())
    except (ValueError, RecursionError) as error:
        problem = {
            "type": "json_invalid",
            "loc": f"body.{getattr(error, 'pos', 0)}",
            "msg": "JSON decode error",
            "input": "<dict of 0 items>",
            "ctx": {"error": getattr(error, "msg", str(error))},
        }
        raise malformed([problem]) from None


async def read_body(request: web.Request, shape: type[_Body]) -> _Body:
    try:
        return shape.model_validate(await read_json(request))
    except ValidationError as error:
        raise from_validation(error) from None

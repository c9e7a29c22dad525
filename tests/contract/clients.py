"""Streams an answer with the official client of each route, which also puts it together."""

import anthropic
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.contract.stack import TIMEOUT_S
from tests.contract.traffic import ROUTES

COMPLETIONS, CHAT, RESPONSES, MESSAGES = ROUTES
# The clients have no argument for these.
EXTRA = ("temperature", "cache_salt", "chat_template_kwargs")


class Reading:
    """Reads one answer. A test may watch how far it has come."""

    def __init__(self, url, route, body):
        self.deltas, self.placement = 0, None
        self._url, self._route = url, route
        self._arguments = {name: value for name, value in body.items() if name not in EXTRA}
        self._arguments["extra_body"] = {name: body[name] for name in EXTRA if name in body}

    async def answer(self):
        """Returns all that the client makes of the stream, apart from ids and cache hits."""
        options = {"api_key": "none", "max_retries": 0, "timeout": TIMEOUT_S}
        if self._route == MESSAGES:
            async with anthropic.AsyncAnthropic(base_url=self._url, **options) as client:
                return await self._message(client)
        read = {COMPLETIONS: self._completion, CHAT: self._chat, RESPONSES: self._response}
        async with openai.AsyncOpenAI(base_url=f"{self._url}/v1", **options) as client:
            return await read[self._route](client)

    async def _chunks(self, api):
        usage, chunks = {"include_usage": True}, []
        async with await api.create(**self._arguments, stream=True, stream_options=usage) as stream:
            self.placement = stream.response.headers.get("x-epd-placement")
            async for chunk in stream:
                chunks.append(chunk)
                self.deltas += 1
        assert len({chunk.id for chunk in chunks}) == 1
        assert [chunk for chunk in chunks if chunk.usage] == chunks[-1:]
        return chunks, chunks[-1].usage.model_dump(exclude={"prompt_tokens_details"})

    async def _completion(self, client):
        chunks, usage = await self._chunks(client.completions)
        choices = [choice for chunk in chunks for choice in chunk.choices]
        endings = [choice.finish_reason for choice in choices if choice.finish_reason]
        return {"text": "".join(choice.text for choice in choices), "end": endings, "usage": usage}

    async def _chat(self, client):
        chunks, usage = await self._chunks(client.chat.completions)
        state = ChatCompletionStreamState()
        for chunk in chunks:
            state.handle_chunk(chunk)
        (choice,) = state.current_completion_snapshot.choices
        message = choice.message.model_dump(exclude={"tool_calls": {"__all__": {"id"}}})
        return {"message": message, "end": choice.finish_reason, "usage": usage}

    async def _response(self, client):
        events = []
        async with await client.responses.create(**self._arguments, stream=True) as stream:
            self.placement = stream.response.headers.get("x-epd-placement")
            async for event in stream:
                events.append(event)
                self.deltas += event.type.endswith(".delta")
        assert [event.sequence_number for event in events] == list(range(len(events)))
        response, texts = events[-1].response, {}
        assert response.id == events[0].response.id
        for event in events:
            if event.type.endswith(".delta"):
                texts[event.item_id] = texts.get(event.item_id, "") + event.delta
        assert list(texts) == [item.id for item in response.output]
        return {
            "events": [event.type for event in events if not event.type.endswith(".delta")],
            "streamed": list(texts.values()),
            "output": [item.model_dump(exclude={"id", "call_id"}) for item in response.output],
            "limit": response.max_output_tokens,
            "usage": response.usage.model_dump(
                include={"input_tokens": True, "output_tokens": True, "total_tokens": True}
                | {"output_tokens_details": {"reasoning_tokens"}}
            ),
        }

    async def _message(self, client):
        async with client.messages.stream(**self._arguments) as stream:
            self.placement = stream.response.headers.get("x-epd-placement")
            async for event in stream:
                self.deltas += event.type == "content_block_delta"
            message = await stream.get_final_message()
        usage = message.usage
        cached = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
        return {
            "content": [block.model_dump(exclude={"id", "signature"}) for block in message.content],
            "end": (message.stop_reason, message.stop_sequence),
            "usage": (usage.input_tokens + cached, usage.output_tokens),
        }

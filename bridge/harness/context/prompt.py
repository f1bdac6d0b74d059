"""Sends a task's prompt to its model, and compacts it first if it is too long."""

from functools import partial

from msgspec.structs import replace

from codriver.bridge.harness import events
from codriver.bridge.harness.context import messages
from codriver.bridge.harness.context.compaction import Compactor
from codriver.bridge.harness.hooks import TaskHooks
from codriver.bridge.harness.profile import ModelProfile
from codriver.bridge.harness.state import TaskState
from codriver.bridge.models.protocol import (
    ContextOverflow,
    Message,
    Model,
    ModelResponse,
)

MAX_OVERFLOW_RETRIES = 4


class PromptSender:
    def __init__(self, model: Model, compactor: Compactor, hooks: TaskHooks) -> None:
        self._model, self._compactor, self._hooks = model, compactor, hooks
        self._counter = messages.TokenCounter()
        # Lowered when the server rejects a prompt that the estimate allowed.
        self._max_prompt_tokens: int | None = None

    async def request_response(self, state: TaskState, profile: ModelProfile) -> ModelResponse:
        return await profile.generate_response(state, partial(self._send_prompt, state, profile))

    async def _send_prompt(
        self, state: TaskState, profile: ModelProfile, examples: list[Message]
    ) -> ModelResponse:
        prefix = profile.build_preamble() + examples
        prefix_tokens = messages.estimate_tokens(prefix)
        await self._compact_messages(state, profile, prefix_tokens)
        retry_count = 0
        while True:
            prompt = prefix + state.messages
            prompt_tokens = prefix_tokens + self._counter.count_tokens(state.messages)
            try:
                response = await self._model.generate_response(
                    prompt if profile.uses_native_calls else messages.convert_to_text(prompt),
                    tools=profile.get_native_tools(),
                    max_tokens=profile.max_response_tokens,
                    on_text=lambda text: self._hooks.emit_event(events.ModelStreamed(text)),
                    with_log_probability=profile.uses_log_probability,
                )
                return _fill_usage(response, prompt_tokens)
            except ContextOverflow:
                self._max_prompt_tokens = prompt_tokens * 2 // 3
                retry_count += 1
                if retry_count > MAX_OVERFLOW_RETRIES:
                    raise
                if not await self._compact_messages(state, profile, prefix_tokens):
                    raise

    async def _compact_messages(
        self, state: TaskState, profile: ModelProfile, prefix_tokens: int
    ) -> bool:
        """Returns whether the messages exceeded the budget and became shorter."""

        async def request_summary(prompt: list[Message], max_tokens: int) -> ModelResponse:
            response = await self._model.generate_response(prompt, max_tokens=max_tokens)
            state.add_usage(_fill_usage(response, messages.estimate_tokens(prompt)))
            return response

        token_budget = (self._max_prompt_tokens or profile.get_message_budget()) - prefix_tokens
        tokens_before = self._counter.count_tokens(state.messages)
        if tokens_before <= token_budget:
            return False
        compaction = await self._compactor.compact_messages(
            state, token_budget, None if profile.is_basic else request_summary
        )
        if (tokens_after := messages.estimate_tokens(compaction.messages)) >= tokens_before:
            return False
        state.messages, state.history = compaction.messages, compaction.history
        sizes = prefix_tokens + tokens_before, prefix_tokens + tokens_after
        self._hooks.emit_event(events.Compacted(*sizes, state.history.summary))
        return True


def _fill_usage(response: ModelResponse, prompt_tokens: int) -> ModelResponse:
    """Estimates the usage if the server reports none, so that a token budget still applies."""
    if response.prompt_tokens or response.reply_tokens:
        return response
    reply = Message("assistant", response.text, response.tool_calls)
    reply_tokens = messages.estimate_tokens([reply])
    return replace(response, prompt_tokens=prompt_tokens, reply_tokens=reply_tokens)

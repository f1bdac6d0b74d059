"""Model requests outside a task: questions, advice and warm-up."""

from collections.abc import Sequence

from codriver.bridge.harness.context.messages import quote_chat_history
from codriver.bridge.harness.profile import RunConfig
from codriver.bridge.harness.tools.base import Tool
from codriver.bridge.models.protocol import Message, Model, ModelError
from codriver.prompts import render_prompt

MAX_ANSWER_TOKENS = 1024


async def answer_question(
    model: Model,
    text: str,
    chat_history: Sequence[str] = (),
    advice: bool = False,
    notes: Sequence[str] = (),
) -> str:
    question = render_prompt("loop.question", text=text, talk=quote_chat_history(chat_history))
    messages = [
        Message("system", render_prompt("loop.answer", advice=advice)),
        Message("user", "\n\n".join([*notes, question])),
    ]
    response = await model.generate_response(messages, max_tokens=MAX_ANSWER_TOKENS)
    if not (answer := response.text.strip()):
        raise ModelError(f"the model {model.name} returned an empty answer")
    return f"{answer}\n[answer cut at the length limit]" if response.is_truncated else answer


async def warm_up_model(model: Model, config: RunConfig, tools: Sequence[type[Tool]] = ()) -> None:
    """Loads the model, and fills its cache with the part of the prompt that never changes."""
    profile = config.select_profile(await model.get_capabilities(), 0)
    profile.add_tools(tools)
    await model.warm_up(profile.build_preamble(), profile.get_native_tools())

"""Builds the harness configuration. This is the only importer of the small-model profile."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from codriver.bridge.calibration import load_thresholds
from codriver.bridge.config import Settings
from codriver.bridge.harness.profile import RunConfig
from codriver.bridge.harness.small_model.profile import is_small_model, select_profile
from codriver.bridge.harness.task import read_instructions
from codriver.bridge.models.base_model import BaseModel
from codriver.bridge.models.factory import create_model
from codriver.bridge.models.protocol import Model
from codriver.bridge.models.server_address import resolve_server_url

REVIEW_KEY_VARIABLE = "CODRIVER_REVIEW_API_KEY"


def build_run_config(settings: Settings) -> RunConfig:
    return RunConfig(
        select_profile=partial(
            select_profile, setting=settings.profile, thresholds=load_thresholds(settings.home)
        ),
        max_turns=settings.max_turns or 0,
        max_tokens=settings.max_tokens,
        instructions=read_instructions(settings.instructions),
        open_reviewer=partial(open_reviewer, settings),
        timeout=settings.timeout,
        max_timeout=max(settings.max_timeout, settings.timeout),
    )


@asynccontextmanager
async def open_reviewer(settings: Settings, task_model: Model) -> AsyncIterator[Model | None]:
    """Yields None if `review` is off, or if it is auto and the reviewer is a small model."""
    if settings.review == "off":
        yield None
        return
    async with AsyncExitStack() as stack:
        reviewer = task_model
        if settings.review_model or settings.review_model_url:
            reviewer = create_reviewer(settings)
            stack.push_async_callback(reviewer.close)
        is_forced_small = (
            reviewer is task_model and settings.profile == "small" and settings.review == "auto"
        )
        yield reviewer if await may_review(settings, reviewer) and not is_forced_small else None


async def may_review(settings: Settings, reviewer: Model) -> bool:
    is_small = is_small_model(await reviewer.get_capabilities())
    return settings.review == "on" or not is_small


def create_reviewer(settings: Settings) -> BaseModel:
    """The API key and the options of the task's server apply to no other server."""
    name = settings.review_model or settings.model
    url = settings.review_model_url or settings.model_url
    timeout = settings.model_timeout
    if resolve_server_url(url) == resolve_server_url(settings.model_url):
        return create_model(name, settings.model_url, settings.context, timeout, settings.model_api)
    return create_model(name, url, timeout=timeout, key_variable=REVIEW_KEY_VARIABLE)

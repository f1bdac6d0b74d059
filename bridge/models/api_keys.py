"""Selects the API key for a server. A provider's own variable goes only to that provider."""

import os
from urllib.parse import urlsplit

from codriver.errors import UsageError

DEFAULT_KEY_VARIABLE = "CODRIVER_API_KEY"
KEY_VARIABLES_BY_HOST = {
    "api.openai.com": "OPENAI_API_KEY",
    "api.anthropic.com": "ANTHROPIC_API_KEY",
    "generativelanguage.googleapis.com": "GEMINI_API_KEY",
    "api.deepseek.com": "DEEPSEEK_API_KEY",
    "api.groq.com": "GROQ_API_KEY",
    "api.mistral.ai": "MISTRAL_API_KEY",
    "openrouter.ai": "OPENROUTER_API_KEY",
}
# The providers' SDKs send each key to the URL in the matching variable, if that is set.
URL_VARIABLES = {
    "OPENAI_API_KEY": "OPENAI_BASE_URL",
    "ANTHROPIC_API_KEY": "ANTHROPIC_BASE_URL",
    "AZURE_OPENAI_API_KEY": "AZURE_OPENAI_ENDPOINT",
}


def select_key_variable(url: str, general_variable: str) -> str:
    """Return `general_variable` if it is set, or if no provider's variable belongs to `url`."""
    if _read_variable(general_variable):
        return general_variable
    for variable, url_variable in URL_VARIABLES.items():
        base_url = _read_variable(url_variable).rstrip("/")
        if base_url and _read_variable(variable) and f"{url}/".startswith(f"{base_url}/"):
            return variable
    parts = urlsplit(url)
    own_variable = KEY_VARIABLES_BY_HOST.get(parts.netloc) if parts.scheme == "https" else None
    if not own_variable or _read_variable(URL_VARIABLES.get(own_variable, "")):
        return general_variable
    return own_variable


def read_api_key(variable: str) -> str | None:
    key = _read_variable(variable)
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{variable} contains non-ASCII or control characters; copy it again")
    return key or None


def _read_variable(name: str) -> str:
    return os.environ.get(name, "").strip()

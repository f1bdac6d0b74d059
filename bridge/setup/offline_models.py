"""The models that setup can import from Hugging Face if Ollama's library is unreachable."""

from msgspec import Struct

from codriver.bridge.models.ollama import SMOLLM2_MODEL, SMOLLM3_MODEL

# ChatML. Only the next message closes a turn, so the model continues a final assistant message.
SMOLLM2_TEMPLATE = """\
{{- $last := "" }}
{{- range .Messages }}
{{- if $last }}<|im_end|>
{{ end }}<|im_start|>{{ .Role }}
{{ .Content }}
{{- $last = .Role }}
{{- end }}
{{- if ne $last "assistant" }}<|im_end|>
<|im_start|>assistant
{{ end }}"""
# The format of the model's own chat template, with reasoning off and without the current date.
SMOLLM3_TEMPLATE = """\
{{- $assistant := "<|im_start|>assistant\\n<think>\\n\\n</think>\\n" -}}
<|im_start|>system
## Metadata

Knowledge Cutoff Date: June 2025
Reasoning Mode: /no_think

## Custom Instructions

{{ .System }}

{{ with .Tools }}### Tools

Call functions to do the task. These are their signatures:

<tools>
{{ range . }}{{ .Function }}
{{ end }}</tools>

Write each call as a JSON object within <tool_call></tool_call> tags:
<tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call>

{{ end }}<|im_end|>
{{ range .Messages }}
{{- if eq .Role "assistant" }}{{ $assistant }}{{ .Content }}
{{- if .ToolCalls }}{{ range .ToolCalls }}<tool_call>
{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
</tool_call>{{ end }}{{ end }}<|im_end|>
{{ else if ne .Role "system" }}<|im_start|>user
{{ .Content }}<|im_end|>
{{ end }}
{{- end }}{{ $assistant }}"""


class OfflineModel(Struct, frozen=True, kw_only=True):
    name: str
    repository: str
    shards: tuple[str, ...]
    template: str
    pre_tokenizer: str
    # The GGUF type that the converter writes, and the one to which the server then quantizes it.
    tensor_type: str
    quantization: str | None = None
    download_gigabytes: float
    installed_gigabytes: float
    # The peak disk usage during the import.
    import_gigabytes: float


SMOLLM2 = OfflineModel(
    name=SMOLLM2_MODEL,
    repository="HuggingFaceTB/SmolLM2-1.7B-Instruct",
    shards=("model.safetensors",),
    template=SMOLLM2_TEMPLATE,
    pre_tokenizer="smollm",
    tensor_type="Q8_0",
    download_gigabytes=3.4,
    installed_gigabytes=1.8,
    import_gigabytes=5.5,
)
SMOLLM3 = OfflineModel(
    name=SMOLLM3_MODEL,
    repository="HuggingFaceTB/SmolLM3-3B",
    shards=("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"),
    template=SMOLLM3_TEMPLATE,
    pre_tokenizer="smaug-bpe",
    tensor_type="F16",
    quantization="q4_K_M",
    download_gigabytes=6.2,
    installed_gigabytes=1.9,
    import_gigabytes=16.5,
)
OFFLINE_MODELS = {model.name: model for model in (SMOLLM3, SMOLLM2)}

"""The names under which OpenTelemetry exporters write a model call. docs/audit.md lists their versions."""

import re

_GEN_AI, _DETAILS = "gen_ai.usage.", "gen_ai.usage.details."
_LANGFUSE, _MLFLOW = "langfuse.observation.usage_details.", "mlflow.chat.tokenUsage."
_LANGSMITH = "gen_ai.usage.input_token_details."
CLAUDE_CODE = "claude_code."  # Ours, put before its attributes: a bare `input_tokens` could mean anything.

# For each prefix, what the names after it count. "input" may include the cached tokens, and "uncached" never
# does. "5m" and "1h" are parts of "written". None is a count that others include.
_COUNTS: dict[str, dict[str, str | None]] = {
    _GEN_AI: {
        # The conventions: Anthropic's SDK, Pydantic AI, OpenLLMetry, OpenLIT, Logfire, Strands, Vercel AI 7.
        "input_tokens": "input",
        "output_tokens": "output",
        "total_tokens": "total",
        "cache_read.input_tokens": "read",
        "cache_write.input_tokens": "written",
        "cache_creation.input_tokens": "written",
        # Earlier releases of those.
        "prompt_tokens": "input",
        "completion_tokens": "output",
        "cache_read_input_tokens": "read",
        "cache_write_input_tokens": "written",
        "cache_creation_input_tokens": "written",
        # OpenLIT, for OpenAI's shape of response.
        "prompt_tokens_details.cached_tokens": "read",
        "prompt_tokens_details.cache_creation_tokens": "written",
        # Sentry.
        "input_tokens.cached": "read",
        "input_tokens.cache_write": "written",
    },
    "anthropic.usage.": {  # Anthropic's SDK. Its other counts leave a compaction out.
        "cache_creation.ephemeral_5m_input_tokens": "5m",
        "cache_creation.ephemeral_1h_input_tokens": "1h",
        "compaction.input_tokens": "extra input",
        "compaction.output_tokens": "extra output",
    },
    _DETAILS: {  # Pydantic AI. Its other counts include a compaction.
        "cache_read_tokens": "read",
        "cache_write_tokens": "written",
        "cache_read_input_tokens": "read",
        "cache_creation_input_tokens": "written",
        "ephemeral_1h_input_tokens": "1h",
        "web_search_requests": "searches",
        "compaction_input_tokens": "compaction uncached",
        "compaction_output_tokens": "compaction output",
        "compaction_cache_read_input_tokens": "compaction read",
        "compaction_cache_creation_input_tokens": "compaction written",
        "compaction_ephemeral_1h_input_tokens": "compaction 1h",
        "input_tokens": None,
        "output_tokens": None,
    },
    "pydantic_ai.cache.": {"established_tokens": None, "missed_tokens": None},
    "llm.token_count.": {  # OpenInference, as used by Phoenix.
        "prompt": "input",
        "completion": "output",
        "total": "total",
        "prompt_details.cache_read": "read",
        "prompt_details.cache_write": "written",
    },
    "ai.usage.": {  # The Vercel AI SDK, 5 and 6.
        "inputTokens": "input",
        "promptTokens": "input",
        "outputTokens": "output",
        "completionTokens": "output",
        "totalTokens": "total",
        "cachedInputTokens": "read",
        "inputTokenDetails.noCacheTokens": "uncached",
        "inputTokenDetails.cacheReadTokens": "read",
        "inputTokenDetails.cacheWriteTokens": "written",
        "outputTokenDetails.textTokens": None,
    },
    _LANGSMITH: {
        "cache_read": "read",
        "cache_creation": "written",
        "ephemeral_5m_input_tokens": "5m",
        "ephemeral_1h_input_tokens": "1h",
    },
    _LANGFUSE: {
        "input": "uncached",
        "output": "output",
        "input_cache_read": "read",
        "input_cache_creation": "written",
        "input_ephemeral_5m_input_tokens": "5m",
        "input_ephemeral_1h_input_tokens": "1h",
        "cache_read_input_tokens": "read",
        "cache_creation_input_tokens": "written",
    },
    _MLFLOW: {
        "input_tokens": "input",
        "output_tokens": "output",
        "cache_read_input_tokens": "read",
        "cache_creation_input_tokens": "written",
        "cache_creation_input_tokens_above_1hr": "1h",
    },
    CLAUDE_CODE: {
        "input_tokens": "uncached",
        "output_tokens": "output",
        "cache_read_tokens": "read",
        "cache_creation_tokens": "written",
        "cache_creation_5m_tokens": "5m",
        "cache_creation_1h_tokens": "1h",
    },
}
COUNTS = {prefix + name: meaning for prefix, names in _COUNTS.items() for name, meaning in names.items()}
# Attributes that hold several counts, as the text of an object.
PACKED = tuple(prefix.removesuffix(".") for prefix in (_LANGFUSE, _MLFLOW, _LANGSMITH))
# Any other number under a name like the first of these is a count that we do not understand.
LIKE_A_COUNT = re.compile(r"(?i)token|usage_details")
NOT_BILLED = re.compile(
    r"(?i)total|reasoning|thinking|max|limit|budget|cost|time|per_|PerSecond|_ms|[._]usage$|aggregated"
)

# Whether "input" includes the cached tokens, by how the name of the instrumentation scope begins.
INCLUDES_CACHE = {
    "com.anthropic.": True,
    "langsmith": True,
    "logfire": True,
    "mlflow": True,
    "openinference.instrumentation.anthropic": True,
    "opentelemetry.instrumentation.anthropic": True,
    "pydantic-ai": True,
    "strands": True,
    "openlit.instrumentation.anthropic": False,
}

# Attributes that hold the API's own response as JSON, with the path to the object that has its `usage`.
RESPONSES = {"output.value": (), "mlflow.spanOutputs": (), "ai.response.providerMetadata": ("anthropic",)}
RAW_USAGE = "gen_ai.usage.raw"  # Logfire.

MODEL = (
    "gen_ai.response.model",
    "ai.response.model",
    "llm.response.model_name",
    "llm.model_name",
    "langfuse.observation.model.name",
    "mlflow.llm.model",
    "gen_ai.request.model",
    "ai.model.id",
    "model",
)
RESPONSE_ID = ("gen_ai.response.id", "ai.response.id")
CONVERSATION = ("gen_ai.conversation.id", "session.id")
KIND = (
    "gen_ai.operation.name",
    "openinference.span.kind",
    "ai.operationId",
    "langfuse.observation.type",
    "mlflow.spanType",
    "span.type",
)
# The kinds of span that are one call to a model. Any other that has counts holds the sum of several.
ONE_CALL = re.compile(
    r"(?i)chat|chat_model|text_completion|generate_content|generation|llm|llm_request|.*\.do(Generate|Stream)"
)

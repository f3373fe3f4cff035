// `node vercel_ai.mjs TTL`: three calls through the Vercel AI SDK, traced into vercel_ai.jsonl.
import { appendFileSync } from "node:fs";
import { createAnthropic } from "@ai-sdk/anthropic";
import { JsonTraceSerializer } from "@opentelemetry/otlp-transformer";
import { BasicTracerProvider, SimpleSpanProcessor } from "@opentelemetry/sdk-trace-base";
import { generateText, streamText } from "ai";

const toFile = {
  export(spans, done) {
    appendFileSync("vercel_ai.jsonl", Buffer.from(JsonTraceSerializer.serializeRequest(spans)) + "\n");
    done({ code: 0 });
  },
  async shutdown() {},
};
const provider = new BasicTracerProvider({ spanProcessors: [new SimpleSpanProcessor(toFile)] });
const anthropic = createAnthropic({ baseURL: `${process.env.ANTHROPIC_BASE_URL}/v1` });
const cacheControl = { type: "ephemeral", ttl: process.argv[2] };
const call = {
  model: anthropic("claude-sonnet-5-6"),
  maxOutputTokens: 500,
  system: { role: "system", content: "Answer plainly.", providerOptions: { anthropic: { cacheControl } } },
  prompt: "Hello",
  experimental_telemetry: { isEnabled: true, tracer: provider.getTracer("ai") },
};

await generateText(call);
await streamText(call).consumeStream();
await generateText(call);
await provider.shutdown();

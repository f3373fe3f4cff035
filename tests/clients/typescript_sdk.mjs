// `node typescript_sdk.mjs SYSTEM...`: one streamed tool loop for each system prompt.
import Anthropic from "@anthropic-ai/sdk";

const client = new Anthropic();
const input_schema = { type: "object", properties: { city: { type: "string" } }, required: ["city"] };

for (const text of process.argv.slice(2)) {
  const messages = [{ role: "user", content: "What is the weather in Oslo?" }];
  while (true) {
    const reply = await client.messages
      .stream({
        model: "claude-sonnet-5-6",
        max_tokens: 500,
        system: [{ type: "text", text, cache_control: { type: "ephemeral" } }],
        tools: [{ name: "weather", description: "The weather in a city.", input_schema }],
        messages,
      })
      .finalMessage();
    const calls = reply.content.filter((block) => block.type === "tool_use");
    if (calls.length === 0) {
      console.log(reply.content[0].text);
      break;
    }
    for (const call of calls) console.log(`looked up ${call.input.city}`);
    const results = calls.map((call) => ({ type: "tool_result", tool_use_id: call.id, content: "Snow." }));
    messages.push({ role: "assistant", content: reply.content }, { role: "user", content: results });
  }
}

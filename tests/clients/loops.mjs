// As loops.py, in Vercel's AI SDK. Node reads it from stdin, in the folder that has the packages.
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const baseURL = `${process.argv[2]}/v1`;
const providers = { OpenAI: createOpenAI({ baseURL }), Anthropic: createAnthropic({ baseURL }) };

for (const [name, provider] of Object.entries(providers)) {
  const outcome = { client: `AI SDK, ${name}`, pieces: [], cities: [] };
  const get_weather = tool({
    description: "Get the current weather in a city.",
    inputSchema: z.object({ city: z.string() }),
    execute: ({ city }) => {
      outcome.cities.push(city);
      return "Sunny, 21 degrees";
    },
  });
  const { textStream } = streamText({
    model: provider("any"),
    prompt: "What is the weather in Paris?",
    tools: { get_weather },
    stopWhen: stepCountIs(3),
    onError: ({ error }) => (outcome.error = String(error.message)),
  });
  for await (const piece of textStream) outcome.pieces.push(piece);
  console.log(JSON.stringify(outcome));
}

"""One streamed tool loop in each Python client: `python loops.py URL`. A line of JSON for each.

This runs in the clients' own environment. No client is given more than it demands.
"""

import asyncio
import json
import os
import sys
import traceback

URL, MODEL = sys.argv[1], "any"
QUESTION = "What is the weather in Paris?"
MESSAGES = [{"role": "user", "content": QUESTION}]
os.environ |= {"OPENAI_BASE_URL": f"{URL}/v1", "ANTHROPIC_BASE_URL": URL}
cities = []


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    cities.append(city)
    return "Sunny, 21 degrees"


async def openai_agents():
    from agents import Agent, Runner, function_tool

    run = Runner.run_streamed(Agent("a", model=MODEL, tools=[function_tool(get_weather)]), QUESTION)
    async for event in run.stream_events():
        if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
            yield event.data.delta


async def pydantic_ai(provider):
    from pydantic_ai import Agent

    async with Agent(f"{provider}:{MODEL}", tools=[get_weather]).run_stream(QUESTION) as run:
        async for piece in run.stream_text(delta=True, debounce_by=None):
            yield piece


async def anthropic_sdk():
    from anthropic import Anthropic, beta_tool

    for stream in Anthropic().beta.messages.tool_runner(
        model=MODEL, max_tokens=300, messages=MESSAGES, tools=[beta_tool(get_weather)], stream=True
    ):
        for piece in stream.text_stream:
            yield piece


async def langchain(provider, **options):
    from langchain.agents import create_agent
    from langchain.chat_models import init_chat_model

    agent = create_agent(init_chat_model(f"{provider}:{MODEL}", **options), [get_weather])
    for chunk, origin in agent.stream({"messages": MESSAGES}, stream_mode="messages"):
        if origin["langgraph_node"] == "model" and chunk.text:
            yield str(chunk.text)


async def lite_llm(provider):
    import litellm

    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": get_weather.__doc__, "parameters": schema}
    tools, messages = [{"type": "function", "function": function}], list(MESSAGES)
    for _ in range(3):
        chunks = list(litellm.completion(f"{provider}/{MODEL}", messages, tools=tools, stream=True))
        for chunk in chunks:
            if chunk.choices and chunk.choices[0].delta.content:
                yield chunk.choices[0].delta.content
        messages.append(said := litellm.stream_chunk_builder(chunks).choices[0].message)
        if not said.tool_calls:
            return
        for call in said.tool_calls:
            result = get_weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


LOOPS = {
    "openai-agents": openai_agents(),
    "pydantic-ai, OpenAI": pydantic_ai("openai"),
    "pydantic-ai, Anthropic": pydantic_ai("anthropic"),
    "anthropic": anthropic_sdk(),
    "LangChain, chat": langchain("openai"),
    "LangChain, Responses": langchain("openai", use_responses_api=True),
    "LangChain, Anthropic": langchain("anthropic"),
    "LiteLLM, chat": lite_llm("openai"),
    "LiteLLM, Responses": lite_llm("openai/responses"),
    "LiteLLM, Anthropic": lite_llm("anthropic"),
}


async def main():
    for client, loop in LOOPS.items():
        cities.clear()
        try:
            outcome = {"pieces": [piece async for piece in loop], "cities": cities}
        except Exception:
            outcome = {"error": traceback.format_exc(limit=-3)}
        print(json.dumps({"client": client} | outcome), flush=True)


asyncio.run(main())

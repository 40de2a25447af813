"""Agent frameworks on their defaults. Each function runs a tool loop, and returns a typed result.

They find the server through the environment variables that their own docs give.
"""

import asyncio
import json
import sys

from pydantic import BaseModel

QUESTION = "What is the weather in Lima?"


class Weather(BaseModel):
    """The weather in a city."""

    city: str
    celsius: int


def weather_tool(asked):
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        return "18 degrees Celsius"

    return get_weather


def openai_agents(tool, *, streamed):
    import agents

    agent = agents.Agent(name="Forecaster", model="m", tools=[agents.function_tool(tool)], output_type=Weather)

    async def run():
        if not streamed:
            return (await agents.Runner.run(agent, QUESTION)).final_output
        result = agents.Runner.run_streamed(agent, QUESTION)
        assert [event async for event in result.stream_events()]
        return result.final_output

    return asyncio.run(run())


def _pydantic_ai(model):
    def run(tool, *, streamed):
        import pydantic_ai

        agent = pydantic_ai.Agent(model, tools=[tool], output_type=Weather)

        async def stream():
            async with agent.run_stream(QUESTION) as result:
                return await result.get_output()

        return asyncio.run(stream()) if streamed else asyncio.run(agent.run(QUESTION)).output

    return run


def langchain(tool, *, streamed):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    agent = create_agent(ChatOpenAI(model="m"), [tool], response_format=Weather)
    question = {"messages": [QUESTION]}
    if not streamed:
        return agent.invoke(question)["structured_response"]
    events = list(agent.stream(question, stream_mode=["messages", "values"]))
    assert sum(mode == "messages" for mode, _ in events) > 3
    return [state for mode, state in events if mode == "values"][-1]["structured_response"]


def anthropic(tool, *, streamed):
    import anthropic

    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model="m",
        max_tokens=200,
        messages=[{"role": "user", "content": QUESTION}],
        tools=[anthropic.beta_tool(tool)],
        output_format=Weather,
        stream=streamed,
    )
    return runner.until_done().parsed_output


CLIENTS = {
    "OpenAI Agents SDK": openai_agents,
    "pydantic-ai, responses": _pydantic_ai("openai:m"),
    "pydantic-ai, chat": _pydantic_ai("openai-chat:m"),
    "pydantic-ai, messages": _pydantic_ai("anthropic:m"),
    "LangChain": langchain,
    "anthropic": anthropic,
}


if __name__ == "__main__":  # in a process of its own, as some keep a connection that is tied to one event loop
    asked = []
    result = CLIENTS[sys.argv[1]](weather_tool(asked), streamed=sys.argv[2] == "streamed")
    assert isinstance(result, Weather)
    print(json.dumps([asked, result.model_dump()]))

"""Libraries and an evaluation harness, with their defaults, on real Granite."""

import json

import pytest

import strata_triton as st
from strata_triton.options import Sampling
from tests.support.command import ROOT
from tests.support.serving import serving

pytestmark = pytest.mark.clients

GRANITE = ROOT / ".cache" / "granite-3.1-1b-a400m-instruct-IQ4_XS.gguf"
TOOL = '''
def get_weather(city: str) -> str:
    """Get the weather forecast for a city."""
    print("asked for", city)
    return "rain, 11 C"

question = "What is the weather in Paris?"
'''
AGENTS_SDK = """
from agents import Agent, Runner, function_tool
print(Runner.run_sync(Agent(name="forecaster", tools=[function_tool(get_weather)]), question).final_output)
"""
PYDANTIC_AI = """
from pydantic_ai import Agent
print(Agent("openai:any", tools=[get_weather]).run_sync(question).output)
"""
CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Spain": "Madrid"}


@pytest.fixture
def served():
    with st.load(GRANITE) as llm, serving(llm, Sampling(temperature=0, max_tokens=200)) as served:
        yield served


@pytest.mark.parametrize("program", [AGENTS_SDK, PYDANTIC_AI], ids=["agents-sdk", "pydantic-ai"])
def test_a_tool_round_trip(program, served, run_client):
    server = {"OPENAI_BASE_URL": f"{served.url}/v1", "OPENAI_API_KEY": "unused", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    asked, _, answer = run_client("python", "-c", TOOL + program, **server).partition("\n")
    assert asked == "asked for Paris" and "11" in answer


@pytest.mark.parametrize(
    ("model", "arguments"),
    [("local-completions", "model=any,tokenizer_backend=remote,base_url={}/v1/completions"), ("gguf", "base_url={}")],
)
def test_lm_eval_runs_a_multiple_choice_task(model, arguments, served, run_client):
    rows = [{"country": name, "answer": index} for index, name in enumerate(CAPITALS)]
    (run_client.project / "rows.json").write_text(json.dumps(rows))
    task = {
        "task": "capitals",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "rows.json"}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "description": f"A quiz for {model} on the geography of the world, with one word for each answer.\n",
        "doc_to_text": "Question: What is the capital of {{country}}?\nAnswer:",
        "doc_to_choice": list(CAPITALS.values()),
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (run_client.project / "capitals.yaml").write_text(json.dumps(task))
    before = [served.metric(f"{kind}_tokens_total") for kind in ("cached", "prompt")]
    run_client(
        *("lm_eval", "--model", model, "--model_args", arguments.format(served.url), "--tasks", "capitals"),
        *("--include_path", ".", "--output_path", "results"),
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
    )
    (results,) = run_client.project.glob("results/**/results*.json")
    assert json.loads(results.read_text())["results"]["capitals"]["acc,none"] == 1
    cached, prompt = (served.metric(f"{kind}_tokens_total") for kind in ("cached", "prompt"))
    assert cached - before[0] > (prompt - before[1]) / 2

import pytest

from perf.soak import soak
from tests.support.files import Contents
from tests.support.talking import TEMPLATES


@pytest.mark.slow
def test_a_thousand_mixed_requests_get_the_answers_that_they_get_alone(headed_models, tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    contents = Contents.read(headed_models("qwen4exp").gguf)
    contents.keys["tokenizer.chat_template"] = TEMPLATES["xml"]
    flags = ["--context", 2048, "--prefill", 128, "--threads", 1, "--prefix-cache", "3MiB", "--draft", "mtp"]
    print(result := soak([contents.write(tmp_path / "m.gguf"), *flags], 1000, 150))
    assert result["ok"] and set(result["outcomes"]) == {"equal", "refused", "abandoned"}
    assert all(result["counters"][name] for name in ("accepted", "cached_tokens", "swaps"))

import json
import sys

import psutil
import pytest

import strata_triton as st
from strata_triton.text import renderer
from strata_triton.text.renderer import Renderer

LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
DOUBLING = "{% set n = namespace(a=START, b=START) %}{% for i in range(99) %}{% set n.a = STEP %}{% endfor %}"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(renderer, "_SECONDS", 0.3)


@pytest.mark.parametrize(
    "source",
    [
        LOOPS,
        "{{ 9 ** (9 ** 9) }}",  # while it is compiled
        DOUBLING.replace("START", "1").replace("STEP", "(n.a, n.a)") + "{{ n.a in {} }}",  # one call, of 2 ** 99 steps
    ],
)
def test_a_template_cannot_run_for_ever(source, impatient):
    with pytest.raises(st.StrataError, match=r"more than 0\.3 seconds"):
        Renderer(source)({})


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_template_cannot_take_all_memory():
    render = Renderer("{{ 'a'.center(width) }}")
    for width, message in [(1 << 31, "too much memory"), (1 << 27, "writes 134217728 characters")]:
        with pytest.raises(st.StrataError, match=message):
            render({"width": width})
    assert render({"width": 3}) == " a "


def test_a_template_reaches_neither_python_nor_files():
    ways = [
        "{{ cycler.__init__.__globals__ }}",
        "{{ ('{0.__class__}' | attr('format'))(1) }}",
        "{{ self._TemplateReference__context }}",
        "{{ lipsum['__globals__'] }}",
        f"{{% include {__file__!r} %}}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
    ]
    render = Renderer("".join(f"{{% if way == {index} %}}{way}{{% endif %}}" for index, way in enumerate(ways)))
    assert render({"way": None}) == ""
    for index in range(len(ways)):
        with pytest.raises(st.StrataError, match=r"forbidden attribute|no loader|recursion"):
            render({"way": index})


def test_the_process_comes_back_after_a_failure_and_goes_with_close(impatient, monkeypatch):
    render = Renderer(f"{{% if hangs %}}{LOOPS}{{% endif %}}é")
    with pytest.raises(st.StrataError):
        render({"hangs": True})
    monkeypatch.undo()
    assert render({}) == "é"
    child = psutil.Process(render._child.pid)
    render.close()
    assert not child.is_running()


def test_the_callers_own_objects_reach_the_template(impatient):
    assert Renderer("{{ shout('a') }}")({"shout": lambda text: text.upper()}) == "A"
    with pytest.raises(st.StrataError, match="seconds"):
        Renderer(LOOPS)({"thing": object()})


def test_a_generation_block_is_its_body():
    assert Renderer("a{% generation %}{{ b }}{%- endgeneration %}c")({"b": 1}) == "a1c"


@pytest.mark.parametrize("name", ["template.jinja", "tokenizer_config.json"])
def test_chat_template_replaces_a_broken_one(name, contents, tmp_path, call):
    contents.keys["tokenizer.chat_template"], source = "{% broken", "é {{ messages[0].content }}"
    path, messages = contents.write(tmp_path / "broken.gguf"), [{"role": "user", "content": "the fox"}]
    text = json.dumps({"chat_template": source}) if name.endswith(".json") else source + "\r\n"
    (template := tmp_path / name).write_bytes(text.encode("utf-8-sig"))
    with pytest.raises(st.StrataError, match="replace it with chat_template"):
        st.generate(path, messages, device="cpu")
    expected = st.generate(path, "é the fox", device="cpu", temperature=0, max_tokens=5).text
    flags = ("--chat-template", template, "--device", "cpu", "--temperature", 0, "--max-tokens", 5)
    assert call("generate", path, "the fox", *flags)[1] == expected + "\n"


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("absent", None, "No such file"),
        ("a.jinja", b"\n{% if %}", "line 2"),
        ("a.jinja", b" ", "empty"),
        ("a.jinja", b"\xff", "utf-8"),
        ("a.json", b"{}", "key 'chat_template'"),
    ],
)
def test_a_bad_chat_template_is_refused_at_the_load(name, data, cause, tiny, tmp_path):
    if data:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(st.StrataError, match=cause):
        st.load(tiny.gguf, chat_template=tmp_path / name)

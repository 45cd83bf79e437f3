import json
import re

import pytest

from strata_triton.runtime.runner import Runner
from tests.support.serving import serving, wait_until
from tests.support.talking import Gate, make_say

expect = pytest.importorskip("playwright.sync_api").expect

MARKDOWN = "# Hi\n\n**bold** `x<y`\n\n3. a\n4. b\n\n```py\nif a < b:\n  c\n```\n\n| l | r |\n|-|-:|\n| 1 | 2 |"
HOSTILE = (
    "<img src=x onerror=alert(1)><script>alert(2)</script>\n\n"
    "![cat](http://127.0.0.1:9/c.png) [a](javascript:alert(3)) [b](/props) [ok](http://127.0.0.1:9/)"
)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def say(page, text):
    """Type a message, wait for its reply, and return the request."""
    page.get_by_label("Message", exact=True).fill(text)
    return answered(page, lambda: page.keyboard.press("Enter"))


def answered(page, action):
    with page.expect_request("**/v1/chat/completions") as request:
        action()
    expect(button(page, "Retry")).to_be_visible()
    return request.value.post_data_json


def texts(request):
    return [message["content"] for message in request["messages"]]


def tab_to(page, name):
    for _ in range(30):
        page.keyboard.press("Shift+Tab")
        if page.evaluate("document.activeElement.textContent") == name:
            return
    raise AssertionError(f"the keyboard does not reach {name}")


def test_a_reply_is_markdown_with_its_thinking_folded_and_its_speeds_below(visit, served, monkeypatch):
    make_say(monkeypatch, served.llm, f"<think>let me see</think>{MARKDOWN}")
    page = visit(served, permissions=["clipboard-read", "clipboard-write"])
    say(page, "hello")
    reply = page.locator("article.assistant")
    for selector, text in {"h1": "Hi", "strong": "bold", "p code": "x<y", "ol[start='3'] li": ["a", "b"]}.items():
        expect(reply.locator(selector)).to_have_text(text)
    expect(reply.locator("td").last).to_have_css("text-align", "right")
    expect(reply.locator(".figures")).to_have_text(re.compile(r"\d+ tokens at [\d.,]+/s · prompt: \d+ at [\d.,]+/s"))
    expect(reply.get_by_text("let me see")).to_be_hidden()
    reply.locator("summary").click()
    expect(reply.get_by_text("let me see")).to_be_visible()
    reply.locator(".code button").click()
    assert page.evaluate("navigator.clipboard.readText()") == "if a < b:\n  c\n"


def test_a_models_and_a_users_text_stays_text(visit, served, monkeypatch):
    make_say(monkeypatch, served.llm, f"<think><b>x</b></think>{HOSTILE}")
    page = visit(served)
    say(page, "<i>me</i>")
    for _ in ("streamed", "from the storage"):
        expect(page.locator(".markdown p").first).to_have_text(HOSTILE.partition("\n")[0])
        expect(page.locator("article.user .text, #conversations .title")).to_have_text(["<i>me</i>"] * 2)
        assert page.locator("#chat-view :is(img, script, b, i)").count() == 0
        links = page.locator(".markdown a").evaluate_all("links => links.map(a => [a.textContent, a.href, a.rel])")
        assert links == [
            ["[image: cat]", "http://127.0.0.1:9/c.png", "noopener noreferrer"],
            ["ok", "http://127.0.0.1:9/", "noopener noreferrer"],
        ]
        page.reload()
    assert page.evaluate("() => { try { document.body.innerHTML = 'x' } catch (e) { return e.name } }") == "TypeError"


def test_progress_streaming_and_stop(visit, served, monkeypatch):
    make_say(monkeypatch, served.llm, "one two three " * 9)
    page, gate, jobs = visit(served), Gate(monkeypatch, Runner, "run"), served.server.app.jobs
    try:
        page.get_by_label("Message", exact=True).fill("Qz " * 50)
        page.keyboard.press("Enter")
        gate.let_through(1)
        expect(page.locator(".figures")).to_have_text(re.compile(r"Reading the prompt: [1-9]\d* of \d+ tokens"))
        assert 0 < page.locator("progress").evaluate("bar => bar.value") < 1
        gate.let_through(10)
        expect(page.locator(".markdown")).to_contain_text("one")
        expect(button(page, "Stop")).to_be_visible()
        page.keyboard.press("Escape")
        wait_until(lambda: all(job.is_abandoned for job in jobs.open))
    finally:
        gate.let_through()
    expect(page.locator(".figures")).to_have_text("stopped")
    kept = page.locator(".markdown").inner_text()
    assert 3 <= len(kept) < 100 and texts(say(page, "go on"))[1].strip() == kept


def test_settings_retry_and_edit_by_keyboard_alone(visit, served, monkeypatch):
    make_say(monkeypatch, served.llm, "yes")
    page = visit(served)
    keyboard = page.keyboard
    expect(page.get_by_label("Temperature")).to_have_attribute("placeholder", "0.7")
    tab_to(page, "Settings")
    keyboard.press("Enter")
    keyboard.type("Be brief.")
    keyboard.press("Tab")
    keyboard.type("0\n")
    expect(page.locator("#settings")).to_be_hidden()
    page.reload()
    keyboard.type("a")
    keyboard.press("Shift+Enter")
    first = answered(page, lambda: keyboard.type("b\n"))
    assert (texts(first), first["temperature"], "top_k" in first) == (["Be brief.", "a\nb"], 0, False)
    second = answered(page, lambda: keyboard.type("c\n"))
    tab_to(page, "Retry")
    assert answered(page, lambda: keyboard.press("Enter")) == second and texts(second)[2:] == ["yes", "c"]
    tab_to(page, "Edit")
    tab_to(page, "Edit")
    keyboard.press("Enter")
    keyboard.press("ControlOrMeta+a")
    assert texts(answered(page, lambda: keyboard.type("new\n"))) == ["Be brief.", "new"]
    expect(page.locator("article")).to_have_count(2)


def test_conversations_are_kept_and_shared_by_tabs(visit, served, monkeypatch):
    make_say(monkeypatch, served.llm, "yes")
    page = visit(served)
    released = {"version": 1, "changed": 1, "messages": [{"role": "user", "content": "old"}]}
    items = {"1": json.dumps(released), "later": json.dumps(released | {"version": 2}), "damaged": "{"}
    page.evaluate("items => { for (const id in items) localStorage['strata_triton.chat.' + id] = items[id] }", items)
    say(page, "first")
    other = page.context.new_page()
    other.goto(served.url)
    say(other, "second")
    expect(page.locator("article")).to_have_count(4)
    assert texts(say(page, "third")) == ["first", "yes", "second", "yes", "third"]
    button(page, "New chat").click()
    assert texts(say(page, "another")) == ["another"]
    page.on("dialog", lambda dialog: dialog.accept())
    button(page, "Delete: first").click()
    page.reload()
    expect(page.locator("#conversations .title")).to_have_text(["another", "old"])
    assert page.evaluate("localStorage['strata_triton.chat.later']") == items["later"]


def test_errors_are_shown_and_lose_no_text(visit, served, monkeypatch):
    make_say(monkeypatch, served.llm, "yes")
    page = visit(served)
    say(page, "?" * (served.llm.context + 1))
    expect(page.locator(".error")).to_contain_text("prompt is too long")
    button(page, "New chat").click()
    page.route("**/completions", lambda route: route.abort(), times=1)
    page.evaluate("Storage.prototype.setItem = () => { throw new DOMException('', 'QuotaExceededError') }; 0")
    say(page, "hello")
    expect(page.locator(".error")).to_have_text("The server cannot be reached.")
    expect(page.locator("#notice")).to_contain_text("storage is full")
    assert texts(answered(page, button(page, "Retry").click)) == ["hello"]
    expect(page.locator(".markdown")).to_have_text("yes")


def test_it_asks_for_the_key(visit, talkers, monkeypatch):
    make_say(monkeypatch, talkers("granite"), "yes")
    with serving(talkers("granite"), api_key="sesame", alias="<b>mine</b>") as served:
        page = visit(served)
        for key, hint in [("wrong", "kept until this tab is closed"), ("sesame", "That key was refused")]:
            expect(page.locator("#key-hint")).to_contain_text(hint)
            expect(page.locator("h1")).to_have_text("strata_triton")
            page.keyboard.type(key + "\n")
        expect(page.locator("h1")).to_have_text("<b>mine</b>")
        page.reload()
        say(page, "hello")
        expect(page.locator(".markdown")).to_have_text("yes")
        assert "sesame" not in page.evaluate("JSON.stringify(localStorage)")


def test_a_phone_in_light_and_dark(visit, served, monkeypatch):
    make_say(monkeypatch, served.llm, f"{'w' * 90}\n\n```\n{'c' * 90}\n```")
    page = visit(served, viewport={"width": 320, "height": 600}, is_mobile=True, has_touch=True, color_scheme="dark")
    overflows = (
        "[...document.querySelectorAll('html, main, #scroller, dialog')].some(e => e.scrollWidth > e.clientWidth)"
    )
    page.get_by_label("Message", exact=True).fill("q" * 80)
    answered(page, button(page, "Send").tap)
    assert not page.evaluate(overflows)
    button(page, "History").tap()
    expect(button(page, "New chat")).to_be_in_viewport()
    page.get_by_role("link", name="Monitor").tap()
    expect(page.locator("#legend")).to_have_text("10 in RAM")
    button(page, "Settings").tap()
    assert not page.evaluate(overflows)
    expect(page.locator("body")).to_have_css("background-color", "rgb(22, 24, 29)")
    page.get_by_label("Theme").select_option("light")
    button(page, "Save").tap()
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")

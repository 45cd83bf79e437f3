import socket
import sys

from strata_triton.server import listening


def test_a_port_in_use_is_reported_before_the_load(call):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, err = call("serve", "absent.gguf", "--port", taken.getsockname()[1])
    assert code == 2 and "choose another --host or --port" in err


def test_binding_elsewhere_without_a_key_warns(call, monkeypatch):
    assert "warning" not in call("serve", "absent.gguf", "--port", 0)[2]
    monkeypatch.setattr(listening, "is_local", lambda listener: False)
    assert "warning" not in call("serve", "absent.gguf", "--port", 0, "--api-key", "key")[2]
    assert "set --api-key" in call("serve", "absent.gguf", "--port", 0)[2]


def test_without_the_extra_it_says_what_to_install(call, monkeypatch):
    monkeypatch.delitem(sys.modules, "strata_triton.server.running", raising=False)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert call("serve", "absent.gguf") == (
        2,
        "",
        "error: serve needs uvicorn; install it with pip install 'strata-triton[server]'\n",
    )

import base64
import socket
import subprocess

import pytest

from ppl_bandits.errors import InputError
from ppl_bandits.server import access, running
from ppl_bandits.server.access import Tokens
from tests.server.processes import COMMAND, environment

CLIENT, ADMIN = b"c" * 16, b"a" * 16
NONE, BOTH = Tokens(b"", b""), Tokens(CLIENT, ADMIN)


def status(tokens, line, **headers):
    given = {"host": "localhost:8000"} | {k.replace("_", "-"): x for k, x in headers.items()}
    found = access.refusal(
        tokens, *line.split(), {k.encode(): x.encode() for k, x in given.items()}
    )
    return found.status if found else 200


def bearer(token):
    return f"Bearer {token.decode()}"


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.test", "127.1"])
def test_any_address_but_loopback_needs_a_long_token(host, run, monkeypatch):
    monkeypatch.delenv(access.TOKEN, raising=False)
    monkeypatch.setattr(running, "_free_port", lambda *_: pytest.fail("It went on to listen."))
    code, _, error = run("serve", "bernoulli", "--host", host)
    assert code == 2 and access.TOKEN in error
    for tokens in Tokens(b"", ADMIN), Tokens(b"short", b""), Tokens(CLIENT, CLIENT):
        with pytest.raises(InputError, match="PPL_BANDITS_"):
            tokens.check(host)
    BOTH.check(host)
    assert "ccc" not in repr(BOTH)


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        *((x, 200) for x in ["localhost", "LOCALHOST:1", "127.0.0.1:8000", "[::1]:8000"]),
        *((x, 403) for x in ["", "other.test", "localhost.other.test", "127.0.0.1.other.test:1"]),
    ],
)
def test_with_no_token_the_host_header_must_name_loopback(host, expected):
    assert status(NONE, "GET /summary", host=host) == expected
    assert status(BOTH, "GET /summary", host=host, authorization=bearer(CLIENT)) == 200


def test_another_site_may_only_link_to_it():
    for origin in "https://other.test", "null", "http://localhost:3000":
        assert status(NONE, "POST /decide", origin=origin) == 403
        assert status(BOTH, "GET /summary", origin=origin, authorization=bearer(CLIENT)) == 403
    assert status(NONE, "POST /decide", origin="http://localhost:8000") == 200
    for site in "cross-site", "same-site":
        assert status(NONE, "GET /", sec_fetch_site=site, sec_fetch_dest="document") == 200
        assert status(NONE, "GET /", sec_fetch_site=site, sec_fetch_dest="iframe") == 403
        assert status(NONE, "POST /decide", sec_fetch_site=site, sec_fetch_dest="document") == 403


@pytest.mark.parametrize(
    ("tokens", "sent", "deciding", "changing"),
    [
        (NONE, b"", 200, 200),
        (Tokens(CLIENT, b""), CLIENT, 200, 403),
        (Tokens(CLIENT, b""), b"", 401, 403),
        (Tokens(b"", ADMIN), b"", 200, 401),
        (BOTH, b"", 401, 401),
        (BOTH, CLIENT[:-1], 401, 401),
        (BOTH, CLIENT, 200, 403),
        (BOTH, ADMIN, 200, 200),
    ],
)
def test_what_each_token_allows(tokens, sent, deciding, changing):
    for header in bearer(sent), f"Basic {base64.b64encode(b'user:' + sent).decode()}":
        assert status(tokens, "POST /decide", authorization=header) == deciding
        assert status(tokens, "DELETE /arms/a", authorization=header) == changing
    assert status(BOTH, "GET /", authorization="Basic é") == 401


def test_a_port_in_use_is_refused(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, error = run("serve", "bernoulli", "--port", taken.getsockname()[1])
    assert code == 2 and "in use" in error


def test_workers_that_cannot_start_say_why_once_and_without_the_password(tmp_path):
    storage = f"postgresql://user:open-sesame@/name?host={tmp_path}"
    ended = subprocess.run(
        [*COMMAND, "bernoulli", "--port", "0", "--workers", "2"],
        env=environment(tmp_path, PPL_BANDITS_STORAGE=storage),
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 2 and ended.stderr.count("cannot be reached") == 1
    assert "sesame" not in ended.stderr + ended.stdout and "Traceback" not in ended.stderr

"""The routes and the pages of one real process."""

import http.server
import json
import os
import socket
import threading
from urllib.parse import quote

import pytest
from playwright.sync_api import expect, sync_playwright

from ppl_bandits.server.bodies import MAX_BODY, MAX_SLATE
from tests.server.conftest import ADMIN_TOKEN, MARKUP, TOKEN
from tests.server.processes import PATIENCE, serving, until

VISITOR = {"country": "de", "age": 0.3}
JSON = {"Content-Type": "application/json"}
AS_ADMIN = {"Authorization": f"Bearer {ADMIN_TOKEN}"}


def counts(server):
    found = server.client.get("/summary").json()
    return found["decisions"], found["waiting"], {x["arm"]: x["pulls"] for x in found["arms"]}


def test_a_decision_and_its_reward_count_once_however_often_they_are_sent(shop):
    decisions, waiting, pulls = counts(shop)
    status, made = shop.post("/decide", context=VISITOR, id="first")
    assert status == 200 and made.keys() == {"id", "arm", "probability"}
    assert made["id"] == "first" and 0.03 <= made["probability"] <= 1
    for learnt in True, False:
        assert shop.post("/decide", context=VISITOR, id="first") == (200, made)
        assert shop.post("/reward", id="first", reward=1) == (200, {"learnt": learnt})
    assert shop.post("/decide", context=VISITOR | {"age": 1}, id="first")[0] == 409
    assert shop.post("/reward", id="never made", reward=1)[0] == 404
    assert counts(shop) == (decisions + 1, waiting, pulls | {made["arm"]: pulls[made["arm"]] + 1})


def test_each_arm_of_a_slate_gets_its_own_reward(shop):
    asked = {"context": VISITOR, "k": 2, "among": ["red", "blue"], "id": 7}
    made = shop.post("/decide", **asked)[1]
    assert sorted(made["arms"]) == ["blue", "red"] and len(made["probabilities"]) == 2
    assert shop.post("/decide", **asked) == (200, made)
    status, refused = shop.post("/reward", id=7, reward=1)
    assert status == 422 and "slate" in refused["detail"]
    learnt = [shop.post("/reward", id=7, reward=1, arm=x)[1] for x in ("red", "red", "blue")]
    assert [x["learnt"] for x in learnt] == [True, False, True]


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("/decide", '{"context": ', 400, "not valid JSON"),
        ("/decide", b'{"id": "\xff"}', 400, "not valid JSON"),
        ("/decide", r'{"id": "\ud800"}', 400, "not valid JSON"),
        ("/decide", '{"context": ' + "[" * 5000, 400, "not valid JSON"),
        ("/decide", [VISITOR], 422, "object"),
        ("/decide", {"contxt": VISITOR}, 422, "'contxt'"),
        ("/decide", {}, 422, "context"),
        ("/decide", {"context": {"country": "de"}}, 422, "'age'"),
        ("/decide", {"context": VISITOR | {"age": "old"}}, 422, "'age'"),
        ("/decide", {"context": VISITOR | {"age": [1, 2]}}, 422, "'age'"),
        ("/decide", {"context": VISITOR | {"age": 10**400}}, 422, "'age'"),
        ("/decide", {"context": VISITOR, "among": ["pink"]}, 422, "'pink'"),
        ("/decide", {"context": VISITOR, "k": MAX_SLATE + 1}, 422, str(MAX_SLATE)),
        ("/decide", {"context": VISITOR, "id": "x" * 201}, 422, "200"),
        ("/decide", {"context": VISITOR, "id": True}, 422, "'id'"),
        ("/reward", {"id": "open"}, 422, "'reward'"),
        ("/reward", {"id": "open", "reward": 0.5}, 422, "reward"),
        ("/reward", {"id": "open", "reward": None}, 422, "reward"),
        ("/reward", {"id": "open", "reward": "yes"}, 422, "reward"),
        ("/reward", {"id": "open", "reward": {"a": 1, "b": 0}}, 422, "reward"),
        ("/reward", '{"id": "open", "reward": NaN}', 422, "reward"),
        ("/reward", {"id": "open", "reward": 1, "arm": "pink"}, 422, "'pink'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_told_its_cause_and_changes_nothing(shop, route, body, status, cause):
    shop.post("/decide", context=VISITOR, id="open")
    before, text = counts(shop), body if isinstance(body, str | bytes) else json.dumps(body)
    response = shop.client.post(route, content=text, headers=JSON)
    assert response.status_code == status and cause in response.json()["detail"]
    assert counts(shop) == before


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_long_body_is_refused_before_it_has_ended(shop, is_chunked):
    head = f"POST /decide HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n"
    if is_chunked:
        rest = f"Transfer-Encoding: chunked\r\n\r\n{MAX_BODY + 1:x}\r\n{' ' * (MAX_BODY + 1)}"
    else:
        rest = f"Content-Length: {10**12}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", shop.port), PATIENCE) as connection:
        connection.sendall((head + rest).encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_only_json_is_read(shop):
    text = json.dumps({"context": VISITOR})
    for headers in {}, {"Content-Type": "text/plain"}:
        assert shop.client.post("/decide", content=text, headers=headers).status_code == 415


def test_changing_arms_needs_its_own_token_and_may_be_repeated(shop):
    def change(method, body=None, headers=AS_ADMIN, label="sale/50% é"):
        response = shop.client.request(method, f"/arms/{quote(label)}", json=body, headers=headers)
        return response.status_code, response.json().get("changed")

    assert change("PUT", {"price": 3}, headers={}) == (403, None)
    assert change("PUT") == change("PUT", {"price": "high"}) == (422, None)
    assert [change("PUT", {"price": 3}) for _ in range(2)] == [(200, True), (200, False)]
    assert change("PUT", {"price": 4}) == change("PUT", {"price": "high"}) == (409, None)
    made = shop.post("/decide", context=VISITOR, among=["sale/50% é"], id="on sale")
    assert [change("DELETE") for _ in range(2)] == [(200, True), (200, False)]
    assert change("DELETE", label="pink") == (404, None)
    assert shop.post("/decide", context=VISITOR, among=["sale/50% é"], id="on sale") == made
    assert shop.post("/reward", id="on sale", reward=1) == (200, {"learnt": True})
    assert counts(shop)[2].keys() == {"red", "blue", MARKUP}


def test_all_but_health_needs_the_token(shop):
    for route in "/", "/summary", "/metrics", "/docs", "/openapi.json", "/decide", "/health":
        response = shop.client.get(route, headers={"Authorization": "Bearer a guess"})
        assert response.status_code == (200 if route == "/health" else 401)
    assert shop.client.get("/openapi.json").json()["security"] == [{"token": []}]


def test_clients_text_stays_text_in_the_metrics_and_the_log(shop):
    for level in "fr", "it", "\nINFO forged\x1b[2J":
        visitor = VISITOR | {"country": level}
        made = shop.post("/decide", context=visitor, among=[MARKUP])[1]
        shop.post("/reward", id=made["id"], reward=1)
    shop.client.get("/a-clients-path")
    until(lambda: "forged" in shop.log)
    assert "\nINFO forged" not in shop.log and "\x1b" not in shop.log
    found = shop.metrics()
    assert found["decisions_total", MARKUP] >= 3 and found["other_warnings_total",] >= 1
    assert "a-clients-path" not in str(found)


@pytest.fixture(scope="module")
def browser():
    if not (path := os.environ.get("PPL_BANDITS_TEST_CHROMIUM")):
        pytest.skip("no browser: run the tests under .ci/with-chromium")
    expect.set_options(timeout=1000 * PATIENCE)
    with sync_playwright() as playwright:
        # It can then reach nothing but loopback.
        flags = ["--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=path, args=[*flags, "--no-proxy-server"])


def new_page(browser, **options):
    """With a list of the addresses that it asks for, and one of its scripts' errors."""
    page, asked, errors = browser.new_page(**options), [], []
    page.set_default_timeout(1000 * PATIENCE)
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", errors.append)
    return page, asked, errors


def test_the_page_refreshes_itself_behind_a_token_and_fits_a_phone(shop, browser):
    phone, password = {"width": 360, "height": 740}, {"username": "any", "password": TOKEN}
    page, asked, errors = new_page(browser, viewport=phone, http_credentials=password)
    shop.post("/decide", context=VISITOR)
    page.clock.install()
    page.goto(shop.url)
    assert sorted(page.locator(".arms tbody th").all_text_contents()) == [MARKUP, "blue", "red"]
    expect(page.locator("#arms")).to_contain_text("averages over the latest")

    shop.post("/decide", context=VISITOR)
    page.clock.fast_forward("10:00")
    expect(page.locator("#decisions")).to_have_text(str(counts(shop)[0]))
    assert page.evaluate("document.documentElement.scrollWidth") <= phone["width"]
    assert page.evaluate("window.hacked") is None and not page.locator("img").count()

    page.context.set_offline(True)
    page.clock.fast_forward("10:00")
    expect(page.locator("#stale")).to_be_visible()
    assert not errors and all(url.startswith(shop.url) for url in asked)


def test_the_api_page_works_with_no_internet(shop, browser):
    page, asked, errors = new_page(browser, http_credentials={"username": "", "password": TOKEN})
    page.goto(f"{shop.url}/docs")
    page.get_by_role("button", name="/decide").first.click()
    page.get_by_role("button", name="Try it out").click()
    page.locator("textarea").fill(json.dumps({"context": VISITOR, "id": "from the page"}))
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text('"probability"')
    assert not errors and all(url.startswith((shop.url, "data:", "blob:")) for url in asked)


class _Blank(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()


def test_another_sites_page_can_neither_post_nor_read(tmp_path, browser):
    attempts = """async (url) => {
        await fetch(url + "/decide", {method: "POST", mode: "no-cors"}).catch(() => {});
        const json = {method: "POST", body: "{}", headers: {"Content-Type": "application/json"}};
        const tries = [fetch(url + "/summary"), fetch(url + "/decide", json)];
        return (await Promise.allSettled(tries)).map((outcome) => outcome.status);
    }"""
    other = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Blank)
    threading.Thread(target=other.serve_forever, daemon=True).start()
    with other, serving(tmp_path, "bernoulli") as server:
        page = new_page(browser)[0]
        page.goto(f"http://127.0.0.1:{other.server_port}")
        assert page.evaluate(attempts, server.url) == ["rejected", "rejected"]
        page.set_content(f'<form method="post" action="{server.url}/decide"><button>Go</button>')
        with page.expect_response("**/decide") as posted:
            page.get_by_role("button").click()
        assert posted.value.status == 403
        # A name of another's that stands for this machine, as after DNS rebinding.
        assert page.goto(f"http://rebound.test:{server.port}/summary").status == 403

        assert page.goto(server.url).status == 200
        expect(page.locator("#overview")).to_contain_text("No data yet")
        assert page.evaluate(attempts, server.url) == ["fulfilled", "fulfilled"]
        assert counts(server)[0] == 2
        other.shutdown()

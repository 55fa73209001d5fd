"""The status and docs pages in Chromium. Not in the suite, which needs no browser: `make browser-test`."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from playwright.sync_api import expect, sync_playwright
from tests.server.soak import APP
from tests.servers import serve

from abreast import submit

FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture
def page():
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert browser, "install Chromium"
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=browser, args=FLAGS).new_page()


def test_the_page_asks_for_the_key_and_then_shows_batching(page, tmp_path):
    asked, problems = [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", lambda error: problems.append(error))
    state = page.get_by_role("status")
    with serve(APP, ABREAST_API_KEY="open sesame") as server, ThreadPoolExecutor() as threads:
        page.goto(server.url)
        expect(state).to_have_text("This server needs its API key")
        for key, outcome in (("wrong", "That key is wrong"), ("open sesame", "Workers up: ")):
            page.get_by_label("API key").fill(key)
            page.get_by_role("button").click()
            expect(state).to_contain_text(outcome)
        busy, idle = (page.locator("section", has_text=name) for name in ("affine", "negate"))
        expect(busy).to_contain_text("tier: plan")

        job = submit("affine", iter(lambda: [1, 2, 3], None), server.url, api_key="open sesame")
        draining = threads.submit(lambda: sum(1 for _ in job))
        try:
            expect(busy.locator(".verdict")).to_have_text("Batching")
            page.wait_for_timeout(3000)
            page.screenshot(path=tmp_path / "status.png")
            plots = busy.locator("path").evaluate_all("paths => paths.map(path => path.getBBox().width)")
        finally:
            job.cancel()
            draining.exception()
        assert [width > 0 for width in plots] == [True] * 4
        expect(idle.locator(".verdict")).to_have_text("Idle")
        server.call("negate", text="no number")
        expect(idle).to_contain_text("1 errors")
        signs = torch.tensor([1.0, -1.0])
        submit(lambda x: x if x > 0 else -x, signs, server.url, api_key="open sesame").result()
        assert server.metric("abreast_errors_total", code="guard_miss")
        expect(page.locator("section", has_text="(submitted)")).to_contain_text("3 examples, 0 errors")
    expect(state).to_have_text("The server does not answer")
    assert not problems
    assert {url.removeprefix(server.url) for url in asked} == {"/", "/metrics"}


def test_the_docs_list_the_functions_once_given_the_key(page, tmp_path):
    # Swagger UI comes from npm, so that the test reaches no CDN.
    fetch = "npm pack --silent swagger-ui-dist@5 && tar xf swagger-ui-dist-*.tgz"
    subprocess.run(fetch, shell=True, cwd=tmp_path, check=True, timeout=120)

    def answer_here(route):
        file = tmp_path / "package" / route.request.url.rpartition("/")[2]
        route.fulfill(path=file) if file.exists() else route.abort()

    def authorize(key):
        page.locator(".auth-wrapper > button").click()
        if page.get_by_text("Logout").count():
            page.get_by_text("Logout").click()
        page.locator(".auth-container input").fill(key)
        with page.expect_response(lambda reply: key in reply.request.headers.get("authorization", "")):
            page.locator(".auth-container button.authorize").click()
        page.get_by_text("Close", exact=True).click()

    page.route(lambda url: not url.startswith("http://127.0.0.1:"), answer_here)
    hint, negate = page.get_by_text("To see this server's"), page.locator(".opblock", has_text="/negate")
    with serve(APP, ABREAST_API_KEY="open sesame") as server:
        page.goto(f"{server.url}/docs")
        authorize("wrong")
        expect(hint).to_be_visible()
        expect(negate).to_have_count(0)
        authorize("open sesame")
        negate.click()
        expect(hint).to_have_count(0)
        negate.get_by_text("Try it out").click()
        negate.get_by_text("Execute").click()
        expect(negate.locator(".live-responses-table")).to_contain_text('"result": "-12"')

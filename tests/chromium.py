"""A browser that can reach nothing but this machine's loopback."""

import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

from playwright.sync_api import expect, sync_playwright

PATIENCE = 90_000


@contextmanager
def browser_page(width, height):
    """Yields a page, and the list of other hosts' addresses that it has been refused."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert chromium, "needs Chromium on the PATH"
    refused = []

    def refuse(route):
        refused.append(route.request.url)
        route.abort()

    with sync_playwright() as playwright:
        no_names = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=chromium, args=[no_names, "--no-proxy-server"])
        page = browser.new_page(viewport={"width": width, "height": height})
        page.route(lambda url: urlsplit(url).hostname not in (None, "127.0.0.1"), refuse)
        page.set_default_timeout(PATIENCE)
        expect.set_options(timeout=PATIENCE)
        yield page, refused
        browser.close()

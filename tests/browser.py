"""Fixtures for tests in a real browser: one JupyterLab and one Chromium for the whole run."""

import shutil
import sys

import pytest
from lab_server import serving
from playwright.sync_api import expect, sync_playwright

from ctxlab.commands.notebooks import find

PATIENCE = 180_000
_KERNEL = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
_NOTEBOOK = "window.jupyterapp.shell.currentWidget"


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    with serving([sys.executable, "-m", "ctxlab"], tmp_path_factory.mktemp("lab") / "lessons") as running:
        yield running


@pytest.fixture(scope="session")
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert path, "needs Chromium on the PATH"
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path)
        yield browser
        browser.close()


@pytest.fixture
def page(chromium):
    # Tall, because JupyterLab draws only the cells that are in view.
    opened = chromium.new_page(viewport={"width": 1_200, "height": 20_000})
    opened.set_default_timeout(PATIENCE)
    yield opened
    opened.close()


@pytest.fixture
def reader(page, lab):
    person = Reader(page, lab)
    yield person
    if page.url.startswith(lab.address):
        page.evaluate("() => window.jupyterapp.serviceManager.sessions.shutdownAll()")


class Reader:
    """What a person does with a lesson."""

    def __init__(self, page, lab):
        self.page, self.lab = page, lab

    def run(self, name):
        """Open a fresh copy of a lesson and run all its cells."""
        shutil.copy(find(name), self.lab.folder)
        self.open(name)
        self.command("notebook:run-all-cells")
        errors = self.page.locator("[data-mime-type='application/vnd.jupyter.stderr']")
        assert errors.all_inner_texts() == []

    def open(self, name):
        self.page.goto(self.lab.url(f"doc/tree/{find(name).name}"))
        self.wait()

    def wait(self):
        self.page.wait_for_function(f"() => {_KERNEL}?.status === 'idle'")

    def command(self, name):
        self.page.evaluate("async name => { await window.jupyterapp.commands.execute(name) }", name)
        self.wait()

    def restart_kernel(self):
        self.page.evaluate(f"async () => {{ await {_KERNEL}.restart() }}")

    def edit(self, old, new):
        """Replace text in the first code cell that has it, and run that cell."""
        script = f"""([old, replacement]) => {{
            const notebook = {_NOTEBOOK}.content;
            const index = notebook.widgets.findIndex(
                cell => cell.model.type === "code" && cell.model.sharedModel.getSource().includes(old));
            const model = notebook.widgets[index].model.sharedModel;
            model.setSource(model.getSource().replace(old, () => replacement));
            notebook.deselectAll();
            notebook.activeCellIndex = index;
        }}"""
        self.page.evaluate(script, [old, new])
        self.command("notebook:run-cell")

    def cell(self, text):
        """The code cell whose source or output has this text."""
        return self.page.locator(".jp-CodeCell").filter(has_text=text).last

    def set(self, **values):
        """Type into each named box, or choose from each named menu, of the last control that has them all."""
        labels = {name.replace("_", " "): str(value) for name, value in values.items()}
        cell = self.page.locator(".jp-CodeCell")
        for label in labels:
            cell = cell.filter(has=self.page.get_by_label(label, exact=True))
        for label, value in labels.items():
            field = cell.last.get_by_label(label, exact=True)
            if field.evaluate("element => element.tagName") == "SELECT":
                field.select_option(label=value)
            else:
                field.fill(value)
                field.press("Enter")
        return cell.last.locator(".widget-html-content").last

"""The notebooks' 3D views in a real JupyterLab, in headless Chromium."""

import io
import os
import secrets
import socket
import subprocess
import sys
import time

import matplotlib.pyplot as plt
import nbformat
import numpy as np
import pytest
from matplotlib.colors import rgb_to_hsv
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

from opengf_lib.study import runner

pytestmark = pytest.mark.slow
VIEW = "create_3d_widget("
WITH_VIEWS = [path for path in sorted(runner.NOTEBOOKS.glob("*.ipynb")) if VIEW in path.read_text(encoding="utf-8")]
assert WITH_VIEWS, f"No notebook calls {VIEW}"


@pytest.fixture
def lab_url(tmp_path):
    """The URL of a JupyterLab on loopback, as a format string that takes a file name."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    token = secrets.token_hex()
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}", "--expose-app-in-browser"]
    options += ["--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    environment = os.environ | {"JUPYTER_TOKEN": token, "JUPYTERLAB_WORKSPACES_DIR": str(tmp_path / "workspaces")}
    with subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=tmp_path, env=environment) as server:
        for _ in range(120):
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}/lab/tree/{{}}?token={token}"
        server.terminate()


def rotate_view(browser, canvas):
    """Wait for points on the canvas, drag it, and wait for them to move."""
    wait = WebDriverWait(browser, 60)
    wait.until(lambda _: find_coloured_pixels(canvas).mean() > 0.05)
    before = find_coloured_pixels(canvas)
    webdriver.ActionChains(browser).drag_and_drop_by_offset(canvas, 120, 60).perform()
    wait.until(lambda _: np.mean(find_coloured_pixels(canvas) != before) > 0.05)


def find_coloured_pixels(canvas):
    return rgb_to_hsv(plt.imread(io.BytesIO(canvas.screenshot_as_png))[..., :3])[..., 1] > 0.5


@pytest.mark.parametrize("path", WITH_VIEWS, ids=lambda path: path.name[:2])
def test_create_3d_widget_renders_and_rotates(path, lab_url, browser, tmp_path):
    notebook = nbformat.read(path, 4)
    nbformat.write(notebook, tmp_path / path.name)
    browser.get(lab_url.format(path.name))
    wait = WebDriverWait(browser, 300)
    panel = "window.jupyterapp?.shell.currentWidget"
    wait.until(lambda _: browser.execute_script(f"return {panel}?.sessionContext?.session?.kernel?.status === 'idle'"))
    browser.execute_script("jupyterapp.commands.execute('notebook:run-all-cells').then(() => window.finished = true)")
    wait.until(lambda _: browser.execute_script("return window.finished"))
    cells = browser.execute_script(f"return {panel}.model.toJSON().cells")
    assert "error" not in [output["output_type"] for cell in cells for output in cell.get("outputs", [])]
    for index in (index for index, cell in enumerate(notebook.cells) if VIEW in cell.source):
        browser.execute_script(f"return {panel}.content.scrollToItem({index}, 'center')")
        find = f"return {panel}.content.widgets[{index}].node.querySelector('canvas')"
        rotate_view(browser, WebDriverWait(browser, 60).until(lambda _, find=find: browser.execute_script(find)))
        browser.save_screenshot(tmp_path / f"view_{index}.png")

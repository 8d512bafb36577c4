"""The example notebook in a real kernel, and then cells that are interrupted or run twice."""

import os
import threading
import time
from pathlib import Path

import nbformat
import numpy as np
import pytest
from jupyter_client import KernelManager
from nbclient import NotebookClient
from private import environment

import capture

EXAMPLE = Path(__file__).parents[2] / "examples/notebook.ipynb"


class Notebook:
    def __init__(self, client, folder):
        self.client, self.folder = client, folder

    def run(self, source, *, fails=False):
        """Runs a new cell, and returns its outputs."""
        cell = nbformat.v4.new_code_cell(source, metadata={"tags": ["raises-exception"] * fails})
        self.client.nb.cells.append(cell)
        return self.client.execute_cell(cell, len(self.client.nb.cells) - 1).outputs

    def value(self, source):
        return self.run(source)[-1].data["text/plain"]


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    folder, document = tmp_path_factory.mktemp("notebook"), nbformat.read(EXAMPLE, 4)
    client = NotebookClient(document, timeout=300, startup_timeout=300, kernel_manager_class=KernelManager)
    with client.setup_kernel(cwd=folder, env=environment() | {"IPYTHONDIR": os.fspath(folder)}):
        for number, cell in enumerate(document.cells):
            client.execute_cell(cell, number)
        yield Notebook(client, folder)


def test_the_example_finds_the_fault_and_shows_everything_in_place(notebook):
    cells = [cell for cell in notebook.client.nb.cells if cell.cell_type == "code"]
    shown = [output.data for cell in cells for output in cell.outputs if "data" in output]
    session, faulty, peeked, healthy, report = [one["text/html"] for one in shown if "text/html" in one][:5]
    assert ": recording<" in session
    for text in ("Faulty: 1 cause", "output-mismatch", "Dense(1, activation, name=&quot;head&quot;)"):
        assert text in faulty
    assert ("head/output" in peeked, "(512, 16)" in peeked, "Healthy" in healthy) == (True, True, True)
    assert report.startswith("<iframe")
    figures = [one[kind] for one in shown for kind in one if "plotly" in kind]
    assert [figure["data"][0]["type"] for figure in figures] == ["scatter", "heatmap", "heatmap"]
    assert not [output for cell in cells for output in cell.outputs if "CaptureWarning" in str(output)]


def test_a_cell_that_is_run_twice_leaves_true_runs(notebook):
    start = "session = capture.session({}).start()"
    watch, train = "capture.watch(model, 'head')", "model.fit(x, y, batch_size=256, verbose=0);"
    for cell in (start.format("'first'"), watch, watch, train):
        notebook.run(cell)
    (error,) = notebook.run(start.format("'first'"), fails=True)
    assert (error.ename, 'if_exists="overwrite"' in error.evalue) == ("FileExistsError", True)
    notebook.run(train)
    assert notebook.value("session.start()").endswith("first: recording, after training step 3>")
    assert "first is now closed" in notebook.run(start.format("'second'"))[0].text
    for cell in (watch, train, "session.close()", "session.close()"):
        notebook.run(cell)
    for name, steps in (("first", [0, 1, 2, 3]), ("second", [0, 1])):
        run = capture.open(notebook.folder / name)
        assert (run.complete, run.index()["step"].tolist()) == (True, steps)


def test_an_interrupted_cell_leaves_a_true_run_and_a_working_model(notebook):
    notebook.run(
        "model = build(None); session = capture.session('cut').start(); capture.watch(model, 'head', 'weight')"
    )
    mark = "keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: open('training', 'w').close())"

    def interrupt(pause):
        while not (notebook.folder / "training").exists():
            time.sleep(0.01)
        time.sleep(pause)
        notebook.client.km.interrupt_kernel()

    for pause in (0, 0.03, 0.1):
        (thread := threading.Thread(target=interrupt, args=[pause], daemon=True)).start()
        outputs = notebook.run(f"model.fit(x, y, epochs=10**6, verbose=0, callbacks=[{mark}])", fails=True)
        thread.join()
        (notebook.folder / "training").unlink()
        assert outputs[-1].ename == "KeyboardInterrupt"
    # The kernel has put Python's own handler back before this cell, and an interrupt must still wait for a drain.
    ours = "import signal; session.flush(); signal.getsignal(signal.SIGINT) is not signal.default_int_handler"
    assert notebook.value(ours) == "True"
    notebook.run(
        "np.save('bias', model.layers[-1].bias); model.fit(x, y, batch_size=512, verbose=0); session.close()"
    )
    run = capture.open(notebook.folder / "cut")
    biases = run["head/bias"]
    assert (run.complete, len(biases)) == (True, int(notebook.value("int(model.optimizer.iterations)")))
    assert (np.diff(biases.step) > 0).all()
    np.testing.assert_array_equal(biases[-1], np.load(notebook.folder / "bias.npy"))

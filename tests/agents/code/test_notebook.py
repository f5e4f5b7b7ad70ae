import os

import nbformat
from nbclient import NotebookClient

from tests.support.cli import coding_server

SETUP = """
import asyncio
import pandas as pd
from codeagent import CodeAgent

async def rate() -> float:
    await asyncio.sleep(0)
    return 2.0

agent = CodeAgent(symbols={"df": pd.DataFrame({"city": ["<b>Oslo"], "fare": [1.25]}), "rate": rate})
assert asyncio.get_running_loop().is_running()
"""


def test_a_result_renders_in_a_real_kernel(tmp_path):
    sources = [SETUP, "agent.answer('Fares?')", "await agent.answer_async('Fares?')"]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    with coding_server("df.plot()\nresult = df.assign(fare=df.fare * rate())") as server:
        own_folders = dict.fromkeys(["IPYTHONDIR", "JUPYTER_RUNTIME_DIR"], str(tmp_path))
        client = NotebookClient(notebook, kernel_name="python3", startup_timeout=100)
        client.execute(env=os.environ | server.env | own_folders, cwd=tmp_path)
    for cell in notebook.cells[1:]:
        [output] = cell.outputs
        html = output.data["text/html"]
        for part in ("Fares?</h1>", "<td>&lt;b&gt;Oslo</td>", ">2.5</td>", "data:image/png;base64,", "100 in, 20 out"):
            assert part in html
        assert "<html" not in html and "<meta" not in html
        assert output.data["text/plain"].startswith("CodeResult(status=SUCCESS")

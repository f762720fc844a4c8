"""The examples in the docs, docstrings and notebooks run as written."""

import ast
import inspect
import os
import re
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import lemjax as lj

ROOT = Path(__file__).parents[1]
PACKAGE = Path(lj.__file__).parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
DOCSTRING_IMPORTS = "import jax, jax.numpy as jnp, numpy as np, lemjax as lj\n"


def extract_examples(text):
    blocks = re.findall(r"```python(\n.*?)```", text, re.DOTALL)
    return "\n".join(map(inspect.cleandoc, blocks))


def find_docstring_examples():
    for path in sorted(PACKAGE.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            is_definition = isinstance(node, ast.ClassDef | ast.FunctionDef)
            if is_definition and (code := extract_examples(ast.get_docstring(node) or "")):
                yield pytest.param(DOCSTRING_IMPORTS + code, id=f"{path.stem}.{node.name}")


def find_page_examples():
    for page in PAGES:
        if code := extract_examples(page.read_text(encoding="utf-8")):
            yield pytest.param(code, id=page.relative_to(ROOT).as_posix())


@pytest.mark.parametrize("code", [*find_page_examples(), *find_docstring_examples()])
def test_an_example_runs(code, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    exec(compile(code, request.node.name, "exec"), {"__name__": __name__})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_link_targets_exist(page):
    text = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    links = re.findall(r"\]\((?!http)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_plots(path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=600).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    plot_count = sum("image/png" in output.get("data", {}) for output in outputs)
    assert plot_count == sum("plt.show()" in cell.source for cell in notebook.cells) > 0


def test_the_reference_lists_every_public_name():
    text = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/reference/*.md"))
    listed = set(re.findall(r"^::: lemjax\.(\w+)", text, re.MULTILINE))
    assert set(lj.__all__) - listed == set()


def test_every_public_callable_documents_its_parameters():
    modules = lj, lj.analysis, lj.problems, lj.problems.water, lj.problems.coil
    undocumented = []
    for public in (getattr(module, name) for module in modules for name in module.__all__):
        if inspect.isfunction(public) and public not in (lj.maximize, lj.least_squares):
            names = [name for name in inspect.signature(public).parameters if name[0] != "_"]
            docstring = inspect.getdoc(public) or ""
            undocumented += [(public.__name__, name) for name in names if name not in docstring]
    assert undocumented == []

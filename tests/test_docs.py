import doctest
import importlib
import inspect
import pkgutil
import re
from enum import Enum
from pathlib import Path

import jax
import nbclient
import nbformat
import pytest

import jaxdag as jd

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = [
    module.name
    for module in pkgutil.walk_packages(jd.__path__, "jaxdag.")
    if not module.name.endswith("__main__")
]


def list_public_names(namespace, prefix="jd"):
    """Yield each public function and class of `namespace` and of its submodules."""
    local_names = [
        name
        for name, value in vars(namespace).items()
        if getattr(value, "__module__", None) == namespace.__name__ and not name.startswith("_")
    ]
    for name in getattr(namespace, "__all__", local_names):
        value = getattr(namespace, name)
        if inspect.ismodule(value):
            yield from list_public_names(value, f"{prefix}.{name}")
        elif callable(value):
            yield pytest.param(value, id=f"{prefix}.{name}")


def get_section(text, *titles):
    """Return the indented lines of the docstring sections named in `titles`."""
    return "".join(re.findall(rf"^(?:{'|'.join(titles)}):\n((?:    .*\n|\n)+)", text + "\n", re.M))


@pytest.mark.parametrize("public", list(list_public_names(jd)))
def test_a_public_name_documents_its_arguments_its_result_and_an_example(public):
    text = inspect.cleandoc(public.__doc__ or "")
    is_class = inspect.isclass(public)
    # Enums and exceptions have no documented arguments. Result fields are under Attributes.
    has_no_arguments = is_class and issubclass(public, Enum | BaseException)
    arguments = [] if has_no_arguments else inspect.signature(public).parameters
    documented = re.findall(r"^    \**(\w[\w, ]*):", get_section(text, "Args", "Attributes"), re.M)
    missing = [name for name in arguments if name not in re.findall(r"\w+", " ".join(documented))]
    if not is_class and not get_section(text, "Returns"):
        missing.append("Returns:")
    if ">>> " not in get_section(text, "Example"):
        missing.append("Example:")
    assert not missing, f"its docstring lacks {', '.join(missing)}"


def list_docstring_examples():
    for name in MODULES:
        for test in doctest.DocTestFinder().find(importlib.import_module(name), globs={}):
            if test.examples:
                yield pytest.param(test, id=test.name.removeprefix("jaxdag."))


@pytest.mark.parametrize("example", list(list_docstring_examples()))
def test_a_docstring_example_runs(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example.globs["__name__"] = "__main__"
    report = []
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    with jax.numpy_rank_promotion("allow"):  # as users have it
        assert not runner.run(example, out=report.append).failed, "".join(report)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for code in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M):
        exec(compile(code, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for target in re.findall(r"\]\((?!http)([^)#\s]+)", page.read_text()):
        assert (page.parent / target).exists()


def test_every_public_name_is_in_the_api_page():
    text = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in jd.__all__ if not re.search(rf"`{name}\b", text)] == []


@pytest.mark.slow
@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_has_figures_and_runs(path, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXDAG_QUICK", "1")  # The study of the exact homotopy takes long.
    notebook = nbformat.read(path, as_version=4)
    assert "image/png" in path.read_text()
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)

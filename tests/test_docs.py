"""The manual's code runs, its table of back ends is true, and the public names stay as they are."""

import importlib.util
import inspect
import re

import pytest

import jkv
from jkv.backends.cpu import library
from jkv.encodings import Encoding
from jkv.encodings.base import divide, peak, stored_gain
from tests.support import HAS_GPU_KERNELS, ROOT, make_spec, needs, slow

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WITH_CODE = [page for page in PAGES if "```python" in page.read_text("utf-8")]


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8")) if anchor else []
            anchors = [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]
            assert target.exists() and anchor in (*anchors, ""), (page.name, path, anchor)


@pytest.mark.parametrize("page", [WITH_CODE[0], *map(slow, WITH_CODE[1:])], ids=lambda page: page.name)
def test_code_blocks_run(page, tiny_folder, tmp_path, monkeypatch):
    text = page.read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jkv.saving.registry._REGISTERED", {})
    code = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    code = code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_folder.as_posix())
    exec(compile(code, str(page), "exec"), {"__name__": __name__})


def test_the_table_of_back_ends():
    def encoded(*encodings, dims=(64, 128)):
        formats = [jkv.Format("bfloat16", encoding) for encoding in encodings]
        return [make_spec(jkv.Full(8), dim=dim, key_format=f, value_format=f) for f in formats for dim in dims]

    cases = {
        "`Dense`, `Fp8`, `RotatedInt`": encoded(jkv.Dense(), jkv.Fp8(), *map(jkv.RotatedInt, (2, 3, 4, 5, 6, 8))),
        "`Affine`": encoded(*map(jkv.Affine, (2, 3, 4, 5, 6, 8))),
        "`TurboQuantPolar` at 2 to 4 bits": encoded(*map(jkv.TurboQuantPolar, (2, 3, 4))),
        "`TurboQuantPolar(8)`": encoded(jkv.TurboQuantPolar(8)),
        "dims that are multiples of 16, up to 256": encoded(jkv.RotatedInt(4), dims=(16, 80, 96, 192, 256)),
        "other dims, up to 512": encoded(jkv.RotatedInt(4), dims=(72, 512)),
        "a latent of 576 and 512": [
            make_spec(jkv.Full(8), preset, dim=576, value_dim=512, latent=True) for preset in jkv.PRESETS
        ],
    }
    table = (ROOT / "docs/backends.md").read_text("utf-8")
    rows = {m[0]: m[1:] for m in re.findall(r"^\| (.+) \|" + r" (yes|no) \|" * 4 + "$", table, re.MULTILINE)}
    assert rows.keys() == cases.keys()
    for name, specs in cases.items():
        for backend, answer in zip(["xla", "cpu", "tpu", "gpu"][: 3 + HAS_GPU_KERNELS], rows[name]):
            for spec in specs if backend != "cpu" or not library.missing() else ():
                try:
                    runs = jkv.plan(spec, 1, backend=backend).total_bytes > 0
                except jkv.KVCacheError:
                    runs = False
                assert runs == (answer == "yes"), (name, backend)


def public_signatures():
    def signature(function):
        parameters = inspect.signature(function).parameters.values()
        text = str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))
        return re.sub(r"<class '[\w.]*?(\w+)'>", r"\1", text)

    for module in (jkv, jkv.flax, jkv.mlx, jkv.models, jkv.sglang):
        for name in sorted(module.__all__):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            # These are made by jkv or by Flax, not by calling the class with a signature of ours.
            if not callable(value) or name in ("KVCache", "MemoryPlan", "LinenAttention", "Generation"):
                yield path
            else:
                yield path + signature(value.__init__ if inspect.isclass(value) else value)
            has_methods = inspect.isclass(value) and not issubclass(value, Encoding)
            for member, function in vars(value).items() if has_methods else ():
                if (member[0] != "_" or member == "__call__") and isinstance(function, property | classmethod):
                    yield f"{path}.{member}"
                elif (member[0] != "_" or member == "__call__") and inspect.isfunction(function):
                    yield f"{path}.{member}{signature(function)}"
    for helper in (divide, peak, stored_gain):
        yield f"jkv.encodings.base.{helper.__name__}{signature(helper)}"


def test_public_names_and_signatures():
    """A line may be added to the snapshot, or gain an optional argument. None may go."""
    assert list(public_signatures()) == (ROOT / "tests/data/public_api.txt").read_text().splitlines()


@pytest.mark.notebooks
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_run_and_are_committed_with_their_outputs(path, tmp_path, monkeypatch):
    needs(importlib.util.find_spec("nbclient"), "nbclient")
    import nbclient
    import nbformat

    monkeypatch.delenv("XLA_FLAGS", raising=False)
    notebook = nbformat.read(path, as_version=4)
    assert any("image/png" in out.get("data", ()) for cell in notebook.cells for out in cell.get("outputs", ()))
    nbclient.execute(notebook, cwd=tmp_path, timeout=900)

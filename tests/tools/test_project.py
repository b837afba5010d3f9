"""The shape of the project: includes point down, and an installed copy can be used."""

import ast
import graphlib
import re
import shutil

import pytest
from programs import BUILD, ROOT, run

import warpmill

# A folder may include those in the lines above its own.
LAYERS = [
    ["kernels/shared"],
    ["kernels/ptx", "src/base"],
    ["kernels/parts", "src/cpu", "src/driver", "src/plan"],
    ["kernels/gemm", "kernels/conv", "kernels/moe", "kernels/attention", "kernels/quantize", "src/jit", "src/families"],
    ["src/exec"],
    ["src/ops"],
    ["src/shapes"],
]
HEIGHTS = {ROOT / name: height for height, layer in enumerate(LAYERS) for name in layer}


def includes_of(path):
    names = re.findall(r'^#include "(.*)"', path.read_text(), re.MULTILINE)
    places = path.parent, ROOT / "src", ROOT / "kernels", ROOT / "cli"
    return {place / name for name in names for place in places if (place / name).is_file()}


def folder_of(path):
    return ROOT.joinpath(*path.relative_to(ROOT).parts[:2])


def test_includes_point_down():
    assert {path for top in ("src", "kernels") for path in (ROOT / top).iterdir()} == set(HEIGHTS)
    for folder, height in HEIGHTS.items():
        files = list(folder.rglob("*.*"))
        used = {folder_of(header) for path in files for header in includes_of(path)} - {folder}
        assert all(HEIGHTS[other] < height for other in used), folder
        may_use = {"src": ("src", "shared"), "kernels": ("kernels",)}[folder.parent.name]
        assert all(other.parent.name in may_use or other.name in may_use for other in used), folder
        assert any("<cuda.h>" in path.read_text() for path in files) == (folder.name == "driver"), folder
    assert all(
        header.parent.name == "binding" for path in ROOT.glob("python/binding/*.c") for header in includes_of(path)
    )


def assert_no_cycle(graph):
    assert sum(map(len, graph.values())) > len(graph)
    graphlib.TopologicalSorter(graph).prepare()


def test_no_cycle_of_includes():
    tops = "src", "kernels", "cli", "python/binding"
    assert_no_cycle({path: includes_of(path) for top in tops for path in (ROOT / top).rglob("*.h")})


def test_no_cycle_of_imports():
    """Those inside functions count too."""
    paths = (ROOT / "python").glob("warpmill/**/*.py")
    modules = {
        ".".join(p.relative_to(ROOT / "python").with_suffix("").parts).removesuffix(".__init__"): p for p in paths
    }

    def imports_of(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in {*modules, "warpmill._core"} else node.module for name in names)

    assert_no_cycle({name: set(imports_of(path)) & set(modules) for name, path in modules.items()})


def test_only_a_family_names_a_family_that_does_a_gemm():
    """But for `general`, which the rest falls back on."""
    files = {path.stem: path.read_text() for path in ROOT.glob("src/families/*.c")}
    names = {name for name, text in files.items() if ".complete = " in text} - {"general"}
    assert len(names) > 5
    for path in (path for top in ("src", "cli", "emit") for path in (ROOT / top).rglob("*.[ch]")):
        if "families" not in path.parts:
            assert not names & set(re.findall(r"wm_(\w+)_family\b", path.read_text())), path


def test_one_version():
    """The header states it. The drop-in package repeats it, as it is built without the header."""
    pattern = re.search(r"(?m)^regex = '(.*)'", (ROOT / "pyproject.toml").read_text())[1]
    assert ".".join(re.search(pattern, (ROOT / "include/warpmill.h").read_text()).groups()) == warpmill.__version__
    assert re.findall(r"\d+\.\d+\.\d+", (ROOT / "drop-in/pyproject.toml").read_text()) == [warpmill.__version__] * 2
    assert re.search(r"(?m)^## (.*)", (ROOT / "CHANGELOG.md").read_text())[1] in ("Unreleased", warpmill.__version__)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", BUILD, "--prefix", folder)
    return folder


@pytest.mark.parametrize("target", ["warpmill", "warpmill_static"])
def test_find_package(prefix, tmp_path, target):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.21)
        project(client C)
        find_package(warpmill 0.1 REQUIRED)
        add_executable(client "{ROOT}/examples/grouped_gemm.c")
        target_link_libraries(client warpmill::{target})
    """)
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path / "build")
    assert "in FP8" in run(tmp_path / "build/client")


def test_pkg_config(prefix, tmp_path):
    if not shutil.which("pkg-config"):
        pytest.skip("needs pkg-config")
    (description,) = prefix.glob("**/warpmill.pc")
    flags = run("pkg-config", "--cflags", "--libs", description).split()
    run("cc", "-std=c11", "-Wall", "-Werror", ROOT / "examples/grouped_gemm.c", *flags, "-o", tmp_path / "client")
    assert "in FP8" in run(tmp_path / "client", LD_LIBRARY_PATH=description.parents[1])

"""What a program written against the first release relies on is still there.

tests/data/first_release has its header, and the names and examples in its docs. A peer sets its own arguments.
tests/c/test_first_release.c runs such a program. test_bundle.py and test_tuning.py open that release's files.
"""

import importlib
import inspect
import re

import torch
from programs import BUILD, ROOT, blocks_of, cli, run

import warpmill

FROZEN = ROOT / "tests/data/first_release"
MODULES = ["", ".nn", ".distributed", ".flashinfer", ".deep_gemm", ".deep_gemm.utils", ".deep_gemm.testing"]


def functions_in(header):
    return set(re.findall(r"^WM_API .*?(\w+)\(", header.read_text(), re.MULTILINE))


def test_the_exported_symbols():
    exported = set(re.findall(r" [A-Z] (\w+)", run("nm", "--dynamic", "--defined-only", BUILD / "libwarpmill.so")))
    assert exported == functions_in(ROOT / "include/warpmill.h")
    assert functions_in(FROZEN / "warpmill.h") <= exported


def test_constants_and_fields_have_not_moved(tmp_path):
    text = re.sub(r"/\*.*?\*/", "", (FROZEN / "warpmill.h").read_text(), flags=re.DOTALL)
    facts = [*re.findall(r"\b(WM_\w+) =", text), "sizeof(wm_tensor)", "sizeof(wm_gemm_problem)"]
    for body, name in re.findall(r"^typedef struct {(.*?)^} (\w+);", text, re.DOTALL | re.MULTILINE):
        for field in re.findall(r"(\w+)(?:\[\w+\])?[,;]", re.sub(r"{.*}", "", body, flags=re.DOTALL)):
            facts += [f"offsetof({name}, {field})", f"sizeof((({name} *)0)->{field})"]
    assert len(facts) > 400
    lines = "".join(f'printf("{fact} %ld\\n", (long)({fact}));\n' for fact in facts)
    (tmp_path / "facts.c").write_text(f'#include <stdio.h>\n#include "warpmill.h"\nint main(void) {{{lines}}}')

    def by_header_in(folder):
        run("cc", "-I", folder, tmp_path / "facts.c", "-o", tmp_path / "facts")
        return run(tmp_path / "facts").splitlines()

    assert by_header_in(ROOT / "include") == by_header_in(FROZEN)


def python_interface():
    """Each public name, and each argument with its place and its default."""
    for module in (importlib.import_module(f"warpmill{suffix}") for suffix in MODULES):
        for name in getattr(module, "__all__", [name for name in vars(module) if not name.startswith("_")]):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            is_ours = callable(value) and value.__module__.startswith("warpmill")
            if hasattr(module, "__all__") or is_ours:
                yield path
            for place, p in enumerate(inspect.signature(value).parameters.values() if is_ours else []):
                default = "" if p.default is p.empty else f"={p.default!r}"
                if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
                    yield f"{path}({'*' if p.kind == p.KEYWORD_ONLY else place}, {p.name}{default})"
    for kind, keywords in ("setting", warpmill._settings.Settings), ("convolution", warpmill._conv.ConvOptions):
        yield from (f"{kind} {name}" for name in keywords.__annotations__)


def command_line():
    return re.findall(r"--[a-z][a-z0-9-]*|warpmill [a-z]+", cli("--help"))


def with_todays_default(line):
    """Paged logits are cleaned unless the caller says not to, and sgl-deep-gemm lets `k_alignment` be left out."""
    return line.replace("(7, clean_logits=False)", "(7, clean_logits=True)").replace(
        "k_alignment)", "k_alignment=None)"
    )


def test_python_names_and_arguments_and_the_command_line():
    promised = set(map(with_todays_default, (FROZEN / "names.txt").read_text().splitlines()))
    assert promised - {*python_interface(), *command_line()} == set()


def test_its_python_examples(device):
    """They hold their own assertions."""
    examples = blocks_of("python", FROZEN / "examples.md")
    assert len(examples) == 15
    with torch.device(device):
        exec("\n".join(examples), {})

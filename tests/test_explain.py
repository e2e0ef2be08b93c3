"""Every operation has words, source and formulas that come to its counts."""

import inspect
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest
from support import ROOT, fixture

from cutaway import engine, trace
from cutaway.engine.kernels import reference
from cutaway.trace.names import KIND_OF, KINDS, NAMES, PHASES
from cutaway.viz import palette
from cutaway.viz.explain import SYMBOLS, cost, explain, source, sub_steps

SUB_STEPS = [f"{kind}.{value}" for kind, values in reference.INNER_VALUES.items() for value in values]
EVERYTHING = [*NAMES, *KINDS, *SUB_STEPS]
RUNNABLE = [name for name in EVERYTHING if name not in ("ffn_gelu", "gelu")]


def test_everything_is_explained():
    for name in EVERYTHING:
        about = explain(name)
        assert all(about), name
        assert about.sentence.endswith(".") and ". " not in about.sentence, name
        assert set(re.findall("[A-Za-z]", about.flops + about.bytes)) <= {*SYMBOLS, *palette.DIMENSIONS}, name
    assert [step for name in reference.INNER_VALUES for step in sub_steps(name)] == SUB_STEPS
    with pytest.raises(trace.TraceError, match=r"There are: token_embd, .*attention\.weights"):
        explain("attn_z")


def test_the_source_is_the_kernel_that_runs():
    assert not hasattr(reference, "gelu") and "never run" in source("ffn_gelu").text
    for name in RUNNABLE:
        lines, first = inspect.getsourcelines(getattr(reference, KIND_OF.get(name.partition(".")[0], name)))
        shown = source(name)
        assert (shown.text, shown.first_line) == ("".join(lines).rstrip(), first)
        if name in SUB_STEPS:
            assert f'tap("{name.partition(".")[2]}"' in lines[shown.marked[-1] - first]


def test_the_source_shows_from_a_wheel_without_the_engine_loaded(tmp_path):
    tree = tmp_path / "tree"  # a copy, so that the build leaves nothing in the checkout
    shutil.copytree(
        ROOT, tree, ignore=shutil.ignore_patterns(".*", "tests", "build", "*.egg-info", "__pycache__", "*venv")
    )
    pip = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, tree]
    build = subprocess.run(pip, capture_output=True, text=True)
    assert build.returncode == 0, build.stderr
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    check = (
        "import sys; from cutaway.viz import explain; import cutaway.viz.stepper.transcript;"
        f"assert all(explain.source(name).text.startswith('def ') for name in {RUNNABLE});"
        "assert 'cutaway.engine' not in sys.modules; print(explain.__file__)"
    )
    path = os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib"), sysconfig.get_path("platlib")])
    result = subprocess.run(  # -S leaves out an editable install
        [sys.executable, "-S", "-c", check],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert result.stdout.startswith(str(tmp_path / "site")), result.stderr


@pytest.mark.parametrize("name", ["qwen2-qkv", "gemma3", "granitemoe", "qwen35moe-mtp", "llama256-q4_k_m"])
def test_the_filled_in_formulas_come_to_the_counts(name):
    model = engine.load(fixture(f"{name}.gguf"), "reference")
    run = model.generate(list(range(5, 55)), 4, chunk=32, ignore_end=True, draft="mtp" if model.mtp else None).trace
    for done in run:
        cache = done.written_bytes if done.kind == "cache_write" else done.cache_bytes
        for working, counted in zip(cost(done, run.shape), (done.flops, done.weight_bytes, cache), strict=True):
            if working is None:
                assert counted == 0, done
            elif working.formula != "n":
                assert eval(working.numbers.replace("·", "*").replace("−", "-")) == counted, (done, working)


def test_numbers_that_miss_the_count_are_not_shown():
    done = trace.Operation(0, "decode", 0, "ffn_swiglu", "swiglu", "", 2, 0, 10, 0, 0, 160, 80, 120, 0, 0)
    assert str(cost(done).flops) == "6·n = 6·20 = 120"
    assert str(cost(done._replace(flops=121)).flops) == "6·n = 121"


def luminance(colour):
    channels = [
        c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4
        for c in (b / 255 for b in bytes.fromhex(colour[1:]))
    ]
    return 0.2126 * channels[0] + 0.7152 * channels[1] + 0.0722 * channels[2]


def test_the_palette_covers_everything_legibly():
    for dark in (False, True):
        assert len({palette.phase_colour(phase, dark) for phase in PHASES}) == len(PHASES)
        assert {palette.kind_colour(kind, dark) for kind in KINDS} == set(palette.series(dark))
        ramp = [luminance(palette.heat(step / 20, dark)) for step in range(21)]
        assert ramp == sorted(ramp, reverse=not dark)  # so it reads without colour too
    paper = luminance(palette.colour("paper", dark=True))
    assert min((luminance(hue) + 0.05) / (paper + 0.05) for hue in palette.series(dark=True)) >= 4.5  # WCAG's for text

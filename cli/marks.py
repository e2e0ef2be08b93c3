"""How an exercise went, as text and as data."""

from collections.abc import Mapping, Sequence
from textwrap import indent
from typing import Any

import numpy as np

from ..engine.exercises import Difference, Fault, Mark, Trial

_NEIGHBOURS = 6  # values to show around the first wrong one


def listing(exercises: Sequence[Mapping[str, str]]) -> str:
    lines = [f"{each['name']:<12}{each['title']:<41}lesson: {each['lesson']}" for each in exercises]
    return "\n".join([*lines, "", f"Start one with: cutaway exercise {exercises[0]['name']}"])


def _numbers(values: np.ndarray) -> list[str]:
    return [f"{value + 0:.5g}" for value in values.tolist()]


def _input_text(value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return f"{value:g}"
    if value.size > 18:
        return f"{value.dtype} {list(value.shape)}"
    each = {"all": lambda number: f"0x{number:02X}" if value.dtype == np.uint8 else f"{number + 0:.4g}"}
    return " ".join(np.array2string(value, separator=", ", formatter=each).split())  # pyright: ignore[reportArgumentType]


def _problem_text(problem: Difference | Fault) -> str:
    if isinstance(problem, Fault):
        return str(problem)
    *row, column = problem.place
    first = max(0, min(column - 2, problem.expected.shape[-1] - _NEIGHBOURS))
    shown = (*row, slice(first, first + _NEIGHBOURS))
    yours, expected = _numbers(problem.yours[shown]), _numbers(problem.expected[shown])
    width = 2 + max(map(len, yours + expected))
    rows = {"yours": yours, "expected": expected, "": [*[""] * (column - first), "^"]}
    heading = f"First difference at {problem.result}{list(problem.place)}"
    lines = [f"  {label:<8}" + "".join(cell.rjust(width) for cell in cells) for label, cells in rows.items()]
    return "\n".join([f"{heading} ({problem.wrong:,} of {problem.expected.size:,} values differ):", *lines])


def cases_text(marks: Sequence[Mark], total: int) -> str:
    lines = [f"{'FAIL' if m.problem else 'ok':<6}{place}/{total}  {m.case.title}" for place, m in enumerate(marks, 1)]
    case, inputs, problem = marks[-1]
    if problem:
        details = [f"{name} = {_input_text(value)}" for name, value in inputs.items()]
        details += [_problem_text(problem), *([f"Hint: {case.hint}"] if isinstance(problem, Difference) else [])]
        lines.append(indent("\n".join(details), " " * 6))
    return "\n".join(lines)


def _place(trial: Trial) -> str:
    if trial.site is None:
        return "while choosing a token"
    name, layer, _, phase, position, _ = trial.site
    return f"in {name}{f' of layer {layer}' if layer >= 0 else ''}, in the {phase} pass from position {position}"


def trial_text(trial: Trial, model: str, show_difference: bool) -> str:
    if not trial.calls:
        lines = [f"{model} never needed your function for this answer. Try a larger -n, or -m pocket."]
    else:
        verdict = f"first goes wrong {_place(trial)}" if trial.problem else "was right every time"
        lines = [f"{model} called your function {trial.calls:,} time{'s' * (trial.calls > 1)}. It {verdict}."]
    if trial.problem and (show_difference or isinstance(trial.problem, Fault)):
        lines.append(indent(_problem_text(trial.problem), "  "))
    yours = trial.yours + (f" [stopped: {trial.stopped}]" if trial.stopped else "")
    answers = {"with yours": yours.strip(), "as usual": trial.usual.strip()}
    lines += [f"  {label + ':':<12}" + text.replace("\n", "\\n") for label, text in answers.items()]
    if not trial.problem and trial.yours != trial.usual:
        lines.append("The answers part where two tokens were so close that rounding chose between them.")
    return "\n".join(lines)


def _problem_data(problem: Difference | Fault | None) -> dict[str, Any] | None:
    if problem is None or isinstance(problem, Fault):
        return problem and {"error": str(problem)}
    yours = float(problem.yours[problem.place])
    return {
        "result": problem.result,
        "index": list(problem.place),
        "yours": yours if np.isfinite(yours) else None,
        "expected": float(problem.expected[problem.place]),
    }


def as_data(marks: Sequence[Mark], trial: Trial | None) -> dict[str, Any]:
    return {
        "cases": [{"title": each.case.title, "problem": _problem_data(each.problem)} for each in marks],
        "model": trial
        and {
            "calls": trial.calls,
            "problem": _problem_data(trial.problem),
            "site": trial.site and trial.site._asdict(),
            "text": trial.yours,
            "usual_text": trial.usual,
            "stopped": trial.stopped,
        },
    }

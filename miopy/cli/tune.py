"""The `tune` command."""

from typing import Annotated

from typer import Option

from miopy import finding
from miopy.cli import output
from miopy.cli.selection import Selection
from miopy.problem import ConvProblem
from miopy.search.candidates import FindResult
from miopy.search.strategies import STRATEGIES


def tune(
    selection: Selection,
    budget: Annotated[float, Option(help="Seconds for each problem.")] = 30,
    strategy: Annotated[str, Option(help=f"One of: {', '.join(STRATEGIES)}.")] = "guided",
    solver: Annotated[str | None, Option(help="Tune only this solver.")] = None,
    seed: int = 0,
    launcher: Annotated[str, Option(help="opencl, or cuda for the calls on CUDA tensors.")] = "opencl",
) -> None:
    """Search the solvers' configs, and store the best."""
    layers, handle = selection.layers(), selection.handle
    rankings: list[tuple[ConvProblem, list[FindResult]]] = []
    with output.progress_bar() as bar:

        def progress(doing: str, share: float) -> None:
            bar(f"layer {len(rankings) + 1} of {len(layers)}: {doing}", (len(rankings) + share) / len(layers))

        for problem in (layer.problem for layer in layers):
            ranking = finding.tune(
                problem, budget, strategy, solver=solver, seed=seed, launcher=launcher, handle=handle, progress=progress
            )
            rankings.append((problem, ranking))
    if selection.as_json:
        output.print_json(
            [
                {
                    "problem": problem.model_dump(),
                    "ranking": [vars(each) | {"config": dict(each.config)} for each in ranking],
                }
                for problem, ranking in rankings
            ]
        )
        return
    for problem, ranking in rankings:
        output.print_ranking(problem, ranking)

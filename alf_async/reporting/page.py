"""What goes on the page, and what stands in for a figure whose data is missing."""

import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jinja2
from matplotlib.figure import Figure

from alf_async.config.settings_text import conf_files
from alf_async.core.errors import ConfError
from alf_async.reporting import run_figures
from alf_async.reporting.comparison import comparison
from alf_async.reporting.drawing import as_svg
from alf_async.reporting.groups import INTERVAL, Group, ranked_by
from alf_async.reporting.history import EVALUATION, POLICY_RETURN, QUEUE_FILL, REWARD
from alf_async.reporting.lineage_figure import lineage_figure
from alf_async.reporting.run import Run
from alf_async.reporting.template import TEMPLATE
from alf_async.reporting.verdict import judge
from alf_async.reporting.words import counted, number, printable, short_time
from alf_async.storage.lineage import read_lineage
from alf_async.training.ranking import ReturnName
from alf_async.training.wording import duration

MOST_RUNS_DRAWN = 6  # each takes about a second and 300 kB
_MOST_KEYS_DRAWN = 24


class Section(NamedTuple):
    title: str
    text: str
    figure: Figure | None = None
    table: list[list[str]] | None = None  # with its heading


def render_page(runs: list[Run], groups: list[Group]) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["svg"] = as_svg
    ranks = {run: rank for rank, group in enumerate(groups, 1) for run in group.runs}
    is_drawn = len(runs) <= MOST_RUNS_DRAWN
    return environment.from_string(TEMPLATE).render(
        title=printable(runs[0].name) if len(runs) == 1 else counted(len(runs), "run"),
        made=time.strftime("%Y-%m-%d %H:%M %Z"),
        overview=_overview(groups) if len(runs) > 1 else None,
        lineages=_lineages(runs),
        runs=[_describe(run, ranks.get(run), is_drawn) for run in runs],
    )


def _overview(groups: list[Group]) -> Section:
    columns: dict[str, ReturnName] = {"Final return": "mean_return"}
    if is_evaluated := ranked_by(groups) == "eval_return":
        columns = {"Last evaluation": "eval_return", **columns}
    table = [["Group", "Runs", *columns, "Clock held in"]]
    for rank, group in enumerate(groups, 1):
        finals = [_with_margin(group.final(figure)) for figure in columns.values()]
        outcomes = [judge(run).outcome for run in group.runs]
        judged = len(outcomes) - outcomes.count("unjudged")
        held = f"{outcomes.count('held')} of {judged}" if judged else "-"
        unfinished = sum(run.status != "done" for run in group.runs)
        size = f"{len(group.runs)}" + (f" ({unfinished} not done)" if unfinished else "")
        table.append([f"{rank}. {group.label}", size, *finals, held])
    text = (
        "Runs that differ only in their seed form a group, labelled by what sets it apart. The final return "
        f"is the mean over its runs of their last 10 episodes, with the {INTERVAL}. Once some of a group's "
        "runs are done, only those count in the table. Groups are ranked by their "
        f"{'last greedy evaluation' if is_evaluated else 'final return'}, as far as the learned policy "
        "earned it without help."
    )
    has_curve = any(len(run.curve.steps) for group in groups for run in group.runs)
    return Section("Learning curves", text, comparison(groups) if has_curve else None, table)


def _lineages(runs: list[Run]) -> Iterator[Section]:
    """Of each population that a run is a member of."""
    for folder in dict.fromkeys(run.path.parent for run in runs):
        title = f"Lineage of {printable(folder.resolve().name)}"
        try:
            lineage = read_lineage(folder)
        except ConfError as error:
            yield Section(title, printable(str(error)))
            continue
        if lineage and lineage.rounds and lineage.first_settings:
            table = [["Member", "At step", "Took the weights of", "Settings from then on"]]
            for each in lineage.rounds:
                for name, parent in each.parents.items():
                    setting = ", ".join(f"{key} = {value}" for key, value in each.settings[name].items())
                    table.append([*map(printable, (name, f"{each.env_steps:,}", parent, setting))])
            text = "An arrow leads from a member to one that took its weights. The settings are below."
            figure = lineage_figure(lineage, max(run.steps for run in runs if run.path.parent == folder))
            yield Section(title, text, figure, table if len(table) > 1 else None)


def _with_margin(final: tuple[float, float] | None) -> str:
    mean, margin = final or (None, math.nan)
    return number(mean) + ("" if math.isnan(margin) else f" ± {number(margin, 3)}")


def _describe(run: Run, rank: int | None, is_drawn: bool) -> dict[str, Any]:
    seed = run.figure("random_seed")
    figures = {
        "Env steps": f"{run.steps:,}",
        "Wall time": duration(run.seconds),
        "Return": number(run.mean_return),
        "Episodes": number(run.figure("episodes")),
        "Updates": number(run.figure("updates")),
    }
    if run.rate_asked and run.rate:
        figures["Rate"] = f"{run.rate:,.2f} Hz"
    if run.rate_asked and run.lateness:
        figures["p99 lateness"] = short_time(run.lateness.quantile(0.99))
    return {
        "name": printable(run.name),
        "group": rank or "-",
        "seed": "-" if seed is None else seed,
        "status": run.status,
        "cause": run.summary.get("cause"),
        "verdict": judge(run),
        "figures": figures,
        "notes": run.notes,
        "sections": _sections(run) if is_drawn and run.steps else [],
        "is_cut_short": bool(run.steps) and not is_drawn,
        "conf": conf_files(run.conf) if run.conf else [],
    }


def _sections(run: Run) -> Iterator[Section]:
    """Lazily, so that only one figure is in memory at a time."""
    if len(run.curve.steps) or len(run.history[EVALUATION].steps):
        text = "Where episodes are too many to show, a bar spans their returns."
        yield Section("Learning curve", text, run_figures.learning_curve(run))
    elif len(run.history[REWARD].steps):
        text = "No episode has ended, so this is the mean reward of a step."
        yield Section("Learning curve", text, run_figures.reward_curve(run))
    else:
        yield Section("Learning curve", "No episode has ended, so there is no return to show.")

    if any(tag.startswith(POLICY_RETURN) for tag in run.history.own_tags):
        text = "The mean over the recent episodes of a policy's agents. Diamonds are greedy evaluations."
        yield Section("Return of each policy", text, run_figures.policy_curves(run))

    info_tags = [tag for tag in run.history.own_tags if tag.startswith(("info/", "eval_info/"))]
    keys = sorted({tag.partition("/")[2].rpartition("/")[0] for tag in info_tags})
    for key in keys[:_MOST_KEYS_DRAWN]:
        text = (
            "Its mean on the last steps of 10 episodes is on the left, and that over all steps on the right."
        )
        yield Section(f"info: {printable(key)}", text, run_figures.own_figure(run, key))
    if more := keys[_MOST_KEYS_DRAWN:]:
        yield Section("More of info", f"TensorBoard also has {printable(', '.join(more))}.")

    text = "Each dot and mark sums up a 400th of the run. A reset runs off the clock, and is no missed tick."
    yield Section("Timeline", text, run_figures.timeline(run))

    if not (run.rate_asked and run.has_deadlines):
        yield Section(
            "Lateness", "The unroller did not pace the env, so there is no deadline to be late for."
        )
    elif not run.lateness:
        yield Section("Lateness", "No tick is on record.")
    else:
        text = "How long after its deadline each tick began. From half a tick on, a deadline is skipped."
        if not run.rows.durations["lateness"]:
            text += " This is from TensorBoard's histograms, whose buckets double and count each env."
        yield Section("Lateness", text, run_figures.lateness_distribution(run, 1 / run.rate_asked))

    title = "Where a tick's time goes"
    if run.rows.durations["env_step_time"]:
        text = (
            "Observation age runs from the env's answer until the action on it leaves. In sync mode, the "
            "rest of a step's time includes learning."
        )
        yield Section(title, text, run_figures.tick_time(run), _times(run))
    else:
        yield Section(title, "This needs stored experience.")

    title = "Policy lag and queue fill"
    if len(run.history[QUEUE_FILL].steps):
        text = (
            "Lag is how many versions the acting weights were behind the newest, on average over the last "
            "4,096 steps. The queue holds the steps that the trainer has yet to take. It is sampled, so a "
            "short peak may not show."
        )
        yield Section(title, text, run_figures.lag_and_queue(run))
    else:
        yield Section(title, "No TensorBoard summary is on record.")


def _times(run: Run) -> list[list[str]]:
    table = [["Duration", "Mean", "Median", "p99", "Worst"]]
    names = run_figures.TIME_NAMES | ({"lateness": "Lateness"} if run.has_deadlines else {})
    for name, label in names.items():
        if times := run.rows.durations[name]:
            seconds = (times.mean, times.quantile(0.5), times.quantile(0.99), times.worst)
            table.append([label, *map(short_time, seconds)])
    return table

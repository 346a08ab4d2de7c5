"""Builds the page: it chooses the sections for each run, and says so where a figure's data is missing."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jinja2
from matplotlib.figure import Figure

from alf_async.config.settings_text import conf_files
from alf_async.core.errors import ConfError
from alf_async.runs.lineage import read_lineage
from alf_async.runs.ranking import ReturnName
from alf_async.tools.report import run_figures
from alf_async.tools.report.comparison import INTERVAL, SeedGroup, comparison, ranked_by
from alf_async.tools.report.drawing import as_svg, counted, number, printable, short_time
from alf_async.tools.report.history import EVALUATION, POLICY_RETURN, QUEUE_FILL, REWARD
from alf_async.tools.report.motors import motor_tables
from alf_async.tools.report.run import ReportedRun
from alf_async.tools.report.verdict import judge
from alf_async.training.wording import duration, safeguard_counts

MOST_RUNS_DRAWN = 6  # Drawing a run takes about a second and 300 kB.
_MOST_KEYS_DRAWN = 24


class Section(NamedTuple):
    title: str
    text: str
    figure: Figure | None = None
    table: list[list[str]] | None = None  # The first row is the heading.


def render_page(runs: list[ReportedRun], groups: list[SeedGroup]) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["svg"] = as_svg
    ranks = {run: rank for rank, group in enumerate(groups, 1) for run in group.runs}
    is_drawn = len(runs) <= MOST_RUNS_DRAWN
    return environment.from_string(_TEMPLATE).render(
        title=printable(runs[0].name) if len(runs) == 1 else counted(len(runs), "run"),
        made=time.strftime("%Y-%m-%d %H:%M %Z"),
        overview=_overview(groups) if len(runs) > 1 else None,
        lineages=_lineages(runs),
        runs=[_describe(run, ranks.get(run), is_drawn) for run in runs],
    )


def _overview(groups: list[SeedGroup]) -> Section:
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


def _lineages(runs: list[ReportedRun]) -> Iterator[Section]:
    """Yields a section for each population that one of the runs is a member of."""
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
            figure = run_figures.lineage_figure(
                lineage, max(run.steps for run in runs if run.path.parent == folder)
            )
            yield Section(title, text, figure, table if len(table) > 1 else None)


def _with_margin(final: tuple[float, float] | None) -> str:
    mean, margin = final or (None, math.nan)
    return number(mean) + ("" if math.isnan(margin) else f" ± {number(margin, 3)}")


def _describe(run: ReportedRun, rank: int | None, is_drawn: bool) -> dict[str, Any]:
    seed = run.summary_number("random_seed")
    figures = {
        "Env steps": f"{run.steps:,}",
        "Wall time": duration(run.seconds),
        "Return": number(run.mean_return),
        "Episodes": number(run.summary_number("episodes")),
        "Updates": number(run.summary_number("updates")),
    }
    with contextlib.suppress(AttributeError, TypeError, ValueError):  # summary.json may be anybody's.
        counts = safeguard_counts(run.summary)
        figures |= {printable(label[0].upper() + label[1:]): count for label, count in counts.items()}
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


def _sections(run: ReportedRun) -> Iterator[Section]:
    """Yields a run's sections one by one, so that only one figure is in memory at a time."""
    if len(run.curve.steps) or len(run.history[EVALUATION].steps):
        text = "Where episodes are too many to show, a bar spans their returns."
        yield Section("Learning curve", text, run_figures.learning_curve(run))
    elif len(run.history[REWARD].steps):
        text = "No episode has ended, so this is the mean reward of a step."
        yield Section("Learning curve", text, run_figures.reward_curve(run))
    else:
        yield Section("Learning curve", "No episode has ended, so there is no return to show.")

    if any(tag.startswith(POLICY_RETURN) for tag in run.history.extra_tags):
        text = "The mean over the recent episodes of a policy's agents. Diamonds are greedy evaluations."
        yield Section("Return of each policy", text, run_figures.policy_curves(run))

    info_tags = [tag for tag in run.history.extra_tags if tag.startswith(("info/", "eval_info/"))]
    keys = sorted({tag.partition("/")[2].rpartition("/")[0] for tag in info_tags})
    for key in keys[:_MOST_KEYS_DRAWN]:
        text = (
            "Its mean on the last steps of 10 episodes is on the left, and that over all steps on the right."
        )
        yield Section(f"info: {printable(key)}", text, run_figures.info_curves(run, key))
    if more := keys[_MOST_KEYS_DRAWN:]:
        yield Section("More of info", f"TensorBoard also has {printable(', '.join(more))}.")

    tables = [Section(title, text, table=table) for title, text, table in motor_tables(run.summary)]
    yield from tables or [Section("Motors", "summary.json does not say how hard the motors worked.")]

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


def _times(run: ReportedRun) -> list[list[str]]:
    table = [["Duration", "Mean", "Median", "p99", "Worst"]]
    names = run_figures.TIME_NAMES | ({"lateness": "Lateness"} if run.has_deadlines else {})
    for name, label in names.items():
        if times := run.rows.durations[name]:
            seconds = (times.mean, times.quantile(0.5), times.quantile(0.99), times.worst)
            table.append([label, *map(short_time, seconds)])
    return table


_TEMPLATE = """\
{% macro show_section(section, level) %}
<section>
<h{{ level }}>{{ section.title }}</h{{ level }}>
{% if section.figure %}
<figure role="img" aria-label="{{ section.title }}">{{ section.figure | svg | safe }}</figure>
{% endif %}
<p class="quiet">{{ section.text }}</p>
{% if section.table %}
<div class="wide"><table>
<tr>{% for cell in section.table[0] %}<th>{{ cell }}</th>{% endfor %}</tr>
{% for row in section.table[1:] %}
<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}
</table></div>
{% endif %}
</section>
{% endmacro %}

{% macro show_run(run, level) %}
<p class="quiet">Status: <b class="status">{{ run.status }}</b>. Seed: {{ run.seed }}.</p>
{% if run.cause %}
<pre class="cause">{{ run.cause }}</pre>
{% endif %}
<div class="verdict {{ run.verdict.outcome }}">
<strong>{{ run.verdict.headline }}</strong>
{{ run.verdict.reasons | join(" ") }}
</div>
<dl>
{% for name, value in run.figures.items() %}
<div><dt>{{ name }}</dt><dd>{{ value }}</dd></div>
{% endfor %}
</dl>
{% for note in run.notes %}
<p class="note">{{ note }}</p>
{% endfor %}
{% if run.is_cut_short %}
<p class="quiet">For this run's own figures, report on its folder alone.</p>
{% endif %}
{% for section in run.sections %}
{{ show_section(section, level) }}
{% endfor %}
<section>
<h{{ level }}>Conf</h{{ level }}>
{% for name, text in run.conf %}
<p class="quiet">{{ name }}</p>
<pre>{{ text }}</pre>
{% else %}
<p class="quiet">No conf is on record.</p>
{% endfor %}
</section>
{% endmacro %}
<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{{ title }} - alf_async report</title>
<style>
body { max-width: 1000px; margin: 24px auto; padding: 0 20px; color: #222; background: #fff;
  font: 15px/1.45 system-ui, sans-serif; overflow-wrap: break-word }
h1 { font-size: 24px; margin: 0 }
h2, h3 { font-size: 18px; margin: 22px 0 0 }
p { margin: 4px 0 10px }
figure { margin: 4px 0 0 }
/* On a narrow screen they scroll sideways, where shrinking would make them unreadable. */
figure, .wide { overflow-x: auto }
svg { display: block; width: 100%; min-width: 840px; height: auto }
pre { margin: 0 0 12px; padding: 10px 14px; background: #f5f5f5; font-size: 13px; white-space: pre-wrap }
table { width: 100%; margin: 10px 0; border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 4px 10px; border-bottom: 1px solid #e4e4e4; text-align: right; white-space: nowrap }
th:first-child, td:first-child { min-width: 9em; text-align: left; white-space: normal;
  overflow-wrap: anywhere }
dl { display: flex; flex-wrap: wrap; gap: 8px 44px; margin: 14px 0 }
dd { margin: 0; font-size: 20px }
dt, .quiet { color: #595959; font-size: 14px }
.verdict, .note { padding: 10px 16px; border-left: 5px solid #8a8a8a; background: #f5f5f5 }
.verdict strong { display: block; font-size: 19px }
.verdict.held { border-color: #009e73; background: #e9f7f2 }
.verdict.missed { border-color: #d55e00; background: #fcefe6 }
td.missed { color: #b34700; font-weight: bold }
.note { padding-block: 6px; border-color: #e69f00; background: #fdf6e5; font-size: 14px }
details { padding: 8px 0; border-bottom: 1px solid #e4e4e4 }
summary { cursor: pointer; font-weight: bold }
</style>
</head>
<body>
<h1>{{ title }}</h1>
{% if overview %}
{{ show_section(overview, 2) }}
{% for section in lineages %}{{ show_section(section, 2) }}{% endfor %}
<h2>Runs</h2>
<div class="wide"><table>
<tr><th>Run</th><th>Group</th><th>Seed</th><th>Status</th><th>Env steps</th><th>Wall time</th><th>Return</th>
<th>Clock</th></tr>
{% for run in runs %}
<tr><td><a href="#run-{{ loop.index }}">{{ run.name }}</a></td><td>{{ run.group }}</td><td>{{ run.seed }}</td>
<td>{{ run.status }}</td>
{% for name in ["Env steps", "Wall time", "Return"] %}<td>{{ run.figures[name] }}</td>{% endfor %}
<td class="{{ run.verdict.outcome }}">
{{- {"held": "held", "missed": "did not hold", "unjudged": "-"}[run.verdict.outcome] -}}
</td></tr>
{% endfor %}
</table></div>
<h2>Each run</h2>
{% for run in runs %}
<details><summary>{{ run.name }}</summary>
<div id="run-{{ loop.index }}">{{ show_run(run, 3) }}</div></details>
{% endfor %}
{% else %}
{{ show_run(runs[0], 2) }}
{% endif %}
<p class="quiet">Made by alf_async on {{ made }}.</p>
</body>
</html>
"""

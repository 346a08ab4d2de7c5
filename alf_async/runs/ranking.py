"""The figure by which both a sweep and the report rank settings."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

ReturnName = Literal["eval_return", "mean_return"]


def ranking_figure(summaries: Iterable[Mapping[str, Any]]) -> ReturnName:
    """Evaluations leave exploration out, but cannot be compared with the returns of training."""
    have_one = [summary.get("eval_return") is not None for summary in summaries]
    return "eval_return" if have_one and all(have_one) else "mean_return"


def credited(summary: Mapping[str, Any]) -> Mapping[str, Any]:
    """Replaces the returns and `info` with those that the policy earned by itself, if they are known."""
    own = summary.get("credited")
    return {**summary, **own} if isinstance(own, Mapping) else summary

"""The tables of what each of the trainer's features requires or excludes.

The rules among the unroller's options are in `unroll/options.py`, since the plain API needs them too. Each
`config` here has the algorithm's defaults filled in.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from alf_async.algorithms.algorithm import OffPolicyAlgorithm, OnPolicyAlgorithm
from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.errors import Rule

_DEFAULTS = {field.name: field.default for field in dataclasses.fields(TrainerConfig)}


def has_built_in_algorithm(config: TrainerConfig) -> bool:
    return getattr(config.algorithm_ctor, "__module__", "").startswith("alf_async.algorithms")


def rules_among_settings(config: TrainerConfig, is_on_policy: bool) -> list[Rule]:
    """A conf that breaks one of these is refused before an env opens."""
    unroll, least_rows = config.unroll, config.mini_batch_length or 0
    has_base, has_chunks = unroll.base_policy is not None, unroll.chunk_length is not None
    is_in_background = unroll.is_in_background and not has_base  # Otherwise it is the base that goes there.
    return [
        _rule(
            "unroll_nodes",
            unroll.nodes and not config.async_unroll,
            "needs async_unroll = True. To open the env here, set it to ()",
        ),
        _rule(
            "eval_on_same_env",
            config.eval_on_same_env and not config.evaluate,
            "needs TrainerConfig.evaluate = True",
        ),
        _rule(
            "eval_level_seeds",
            config.eval_level_seeds is not None and config.eval_on_same_env,
            "needs an evaluator of its own. Unset eval_on_same_env",
        ),
        _rule(
            "replay_buffer_length",
            config.replay_buffer_length and config.replay_buffer_length < least_rows,
            f"must be at least mini_batch_length, {least_rows}",
        ),
        _rule(
            "unroll_chunk_length" if has_chunks else "unroll_inference",
            is_in_background and is_on_policy,
            "puts the policy in the background, so its probabilities are not those of the steps that are "
            "taken. Use an off-policy algorithm, such as XqcAlgorithm",
        ),
        _rule(
            "unroll_chunk_length",
            has_chunks and not has_base and has_built_in_algorithm(config),
            "needs a base_policy or an algorithm of your own that gives chunks. The built-in ones give one "
            "action, for which there is TrainerConfig.unroll_inference = 'background'",
        ),
        _rule(
            "reward_from",
            config.reward_from and config.reward_function,
            "and TrainerConfig.reward_function both say what the reward is. Unset one",
        ),
        _rule(
            "reward_from",
            config.reward_from not in (None, "marks") and unroll.step_interval and not config.async_unroll,
            "is a classifier, whose corrections would hold up a paced plant. Set async_unroll = True",
        ),
        _rule(
            "reward_from",
            config.reward_from and config.evaluate and not config.eval_on_same_env,
            "gives no marks to a second env. Set TrainerConfig.eval_on_same_env, or unset evaluate",
        ),
        _rule(
            "pretrain_updates",
            config.pretrain_updates and not _uses_prior_data(config),
            "needs prior_data, and a prior_data_share above 0",
        ),
    ]


def rules_of_the_algorithm(config: TrainerConfig, kind: type) -> Iterator[Rule]:
    """These hold before an env opens too, and again for the instance, since a function hides its class."""
    name = kind.__name__
    if issubclass(kind, OnPolicyAlgorithm):
        yield Rule(
            "TrainerConfig.priority_replay",
            config.priority_replay,
            f"{name} is on-policy and has no replay. Unset TrainerConfig.priority_replay.",
        )
        yield Rule(
            "base_policy",
            config.unroll.base_policy is not None,
            f"{name} is on-policy, and cannot learn a correction that is phased in. Unset "
            "TrainerConfig.base_policy, or use XqcAlgorithm, SacAlgorithm or Td3Algorithm.",
        )
        yield Rule(
            "TrainerConfig.prior_data",
            _uses_prior_data(config),
            f"{name} is on-policy and learns only from its own recent steps. "
            "Unset TrainerConfig.prior_data, or choose an off-policy algorithm such as SacAlgorithm.",
        )
        yield _rule("keep_progress", config.keep_progress, f"needs an off-policy algorithm, and not {name}.")
    if issubclass(kind, OffPolicyAlgorithm):
        yield _rule(
            "pretrain_updates",
            config.pretrain_updates and kind.imitation_loss is OffPolicyAlgorithm.imitation_loss,
            f"needs {name} to define imitation_loss(batch).",
        )
        yield _rule(
            "priority_replay_initial",
            config.priority_replay_initial == "td_error" and kind.td_error is OffPolicyAlgorithm.td_error,
            f"= 'td_error' needs {name} to define td_error(batch), as DqnAlgorithm does.",
        )
        yield _rule(
            "mini_batch_length",
            config.mini_batch_length == 1,
            f"is 1, but {name} needs two rows for a transition. Set it to n + 1 for n-step returns.",
        )
        yield Rule(
            "TrainerConfig.max_policy_lag",
            config.max_policy_lag is not None,
            f"{name} is off-policy and learns from steps of any age. Unset TrainerConfig.max_policy_lag.",
        )


def rules_of_effect(config: TrainerConfig) -> Iterator[Rule]:
    """A setting that breaks one of these only has no effect, so the run warns of it and goes on."""
    unroll = config.unroll
    needs = [
        ("eval_interval num_eval_episodes eval_level_seeds", "evaluate = True", config.evaluate),
        (
            "priority_replay_alpha priority_replay_beta priority_replay_initial",
            "priority_replay = True",
            config.priority_replay,
        ),
        ("prior_data_share prior_data_features prior_data_final_reward", "prior_data", config.prior_data),
        (
            "residual_scale base_episodes residual_phase_in_steps residual_floor",
            "a base_policy",
            unroll.base_policy,
        ),
        ("self_play_interval self_play_current_share", "a self_play_pool", config.self_play_pool),
        ("imitation_steps", "pretrain_updates", config.pretrain_updates),
        ("experience_budget_gb", "save_experience = True", config.save_experience),
        ("max_unroll_length", "an unroll_length of 0", not config.unroll_length),
        ("unroll_spin_time", "an unroll_step_interval", unroll.step_interval),
        ("unroll_chunk_stride unroll_on_no_action", "a policy in the background", unroll.is_in_background),
        ("unroll_action_timeout", "a policy in the background", unroll.is_in_background or unroll.is_unsafe),
        ("unroll_link_timeout unroll_on_lost_node", "unroll_nodes", unroll.nodes),
        (
            "unroll_max_restarts unroll_priority unroll_lock_memory",
            "async_unroll = True",
            config.async_unroll,
        ),
    ]
    for names, need, is_met in needs:
        for name in names.split():
            is_idle = not is_met and getattr(config, name) != _DEFAULTS[name]
            yield _rule(name, is_idle, f"has no effect without {need}.")
    yield _rule(
        "unroll_inference",
        unroll.inference == "server" and not config.async_unroll,
        "= 'server' has no effect without async_unroll = True.",
    )
    yield _rule(
        "residual_scale",
        unroll.base_policy is not None and not np.any(unroll.residual_scale),
        "is 0, so the base acts alone and no correction is tried. alf_async.collect needs no learner.",
    )
    yield _rule(
        "num_env_steps",
        0 < config.num_env_steps < (config.initial_collect_steps or 0),
        "ends the run before initial_collect_steps are taken.",
    )


def _uses_prior_data(config: TrainerConfig) -> bool:
    return bool(config.prior_data and config.prior_data_share)


def _rule(name: str, is_broken: object, complaint: str) -> Rule:
    """Makes a rule whose message begins with the setting's name."""
    return Rule(f"TrainerConfig.{name}", is_broken, f"TrainerConfig.{name} {complaint}")

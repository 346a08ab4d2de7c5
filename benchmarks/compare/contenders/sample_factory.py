"""Sample Factory's APPO, with the command line that its `train_gym_env` example gives for CartPole-v1.

That makes a worker with 20 envs on each core. The networks are changed to ours: separate 64x64 tanh layers
for actor and critic, in place of one shared 512x512. It has a venv of its own, since it pins an old
gymnasium, and that gets the same torch as ours.
"""

import subprocess
import sys
from importlib.metadata import distributions, version
from pathlib import Path

from compare.envs import stamped_env
from compare.stamps import trial_folder

_REQUIREMENT = "sample-factory==2.1.1"
_EXAMPLE = (
    "--algo=APPO --use_rnn=False --num_envs_per_worker=20 --policy_workers_per_policy=2 --recurrence=1 "
    "--with_vtrace=False --batch_size=512 --reward_scale=0.1 --save_every_sec=10 "
    "--experiment_summaries_interval=10"
)
_OUR_NETWORKS = "--encoder_mlp_layers 64 64 --nonlinearity=tanh --actor_critic_share_weights=False"


def ensure_venv(venv: Path) -> bool:
    """Installs it unless it is there. False if that fails."""
    places = [str(path) for path in venv.glob("lib/python*/site-packages")]
    if any(distributions(name="sample_factory", path=places)):
        return True
    print(f"Installing Sample Factory in {venv}", flush=True)
    torch = f"torch=={version('torch').partition('+')[0]}"
    install = [venv / "bin/python", "-m", "pip", "install", "--quiet", torch]
    commands = [[sys.executable, "-m", "venv", venv], install, [*install, _REQUIREMENT]]
    return not any(subprocess.call(each) for each in commands)


def command(venv: Path, device: str, seed: int) -> list[str]:
    flags = [f"--device={'gpu' if device.startswith('cuda') else 'cpu'}", f"--seed={seed}"]
    return [str(venv / "bin/python"), "-m", __name__, *_EXAMPLE.split(), *_OUR_NETWORKS.split(), *flags]


def make_env(name, cfg=None, env_config=None, render_mode=None):
    return stamped_env(name)


if __name__ == "__main__":
    from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
    from sample_factory.envs.env_utils import register_env
    from sample_factory.train import run_rl

    register_env("CartPole", make_env)
    argv = [*sys.argv[1:], "--env=CartPole", f"--train_dir={trial_folder()}", "--with_wandb=False"]
    sys.exit(run_rl(parse_full_cfg(parse_sf_args(argv)[0], argv)))

"""The loading of confs, and the settings that they fill."""

# ruff: noqa: F401
from alf_async.config import gin_syntax
from alf_async.config.conf import Conf, load_conf
from alf_async.config.environment import EnvironmentConfig
from alf_async.config.gin_syntax import Macro, Reference
from alf_async.config.loader import LOADER
from alf_async.config.settings_text import read_settings
from alf_async.config.texts import ConfTexts, decode
from alf_async.config.trainer_config import TrainerConfig

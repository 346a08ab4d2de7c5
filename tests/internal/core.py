"""Rows, nests and spaces, which need no torch."""

# ruff: noqa: F401
from alf_async.core.agents import CURRENT, LEARNER, AgentRows, agent_column, assign_policies
from alf_async.core.description import PlantDescription
from alf_async.core.errors import StorageError
from alf_async.core.folders import StartFolder, private_folder
from alf_async.core.layout import Layout, join_rows
from alf_async.core.nest import leaves, leaves_with_paths, map_nest, path_name, pick
from alf_async.core.spaces import (
    ArraySpec,
    decode_space,
    describe_spaces,
    encode_space,
    is_image,
    require_same_spaces,
    space_nest,
)
from alf_async.core.transitions import NO_ROW, PredecessorFinder, TransitionPairer
from alf_async.core.validation import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    UnitFloat,
    check_fields,
    checked,
    nearest,
)

"""Speaks DDS as a ROS 2 node does, and finds out why a topic has no partner."""

import time
from collections.abc import Iterator
from typing import Any

from cyclonedds import builtin, idl
from cyclonedds.domain import DomainParticipant
from cyclonedds.pub import DataWriter
from cyclonedds.qos import Policy, Qos
from cyclonedds.sub import DataReader
from cyclonedds.topic import Topic as DdsTopic
from rosbags.interfaces import Nodetype

from alf_async.core.validation import nearest
from alf_async.integrations.ros2.messages import MessageTypes
from alf_async.integrations.ros2.topics import Reading, Topic

PARTIAL_MESSAGES = 16  # These many are kept of a topic whose joints may come from several publishers.
_CLOCK_DRIFT = 1e-3  # A publisher's clock may run this much slower than ours.
_POLICIES = {2: "durability", 4: "deadline", 6: "ownership", 8: "liveliness", 11: "reliability"}  # DDS's ids
_IDL_TYPES = {"bool": bool, "string": str, "char": idl.types.uint8}  # The others have the same names.
_ACKNOWLEDGE_NANOSECONDS = 500_000_000


def wire_type(name: str) -> str:
    return "{}::{}::dds_::{}_".format(*name.split("/"))


class Domain:
    """Our participant in a DDS domain. DDS is told the true types, and rosbags does the quicker encoding."""

    def __init__(self, number: int, types: MessageTypes) -> None:
        self.participant, self.types = DomainParticipant(number), types
        self._structs: dict[str, Any] = {}
        self._publishers = builtin.BuiltinDataReader(self.participant, builtin.BuiltinTopicDcpsPublication)
        self._subscribers = builtin.BuiltinDataReader(self.participant, builtin.BuiltinTopicDcpsSubscription)

    def struct(self, name: str) -> Any:
        """Returns the class of samples, which only carry their bytes as `raw`."""
        if name not in self._structs:
            fields = {field: self._annotation(*kind) for field, kind in self.types.fields(name).items()}
            struct: Any = idl.make_idl_struct(name.rpartition("/")[2], wire_type(name), fields)
            struct.serialize = lambda sample, **_: sample.raw
            struct.deserialize = classmethod(_carrying)
            self._structs[name] = struct
        return self._structs[name]

    def _annotation(self, node: Nodetype, detail: Any) -> Any:
        kinds: Any = idl.types
        if node == Nodetype.NAME:
            return self.struct(detail)
        if node == Nodetype.BASE:
            name, bound = detail
            return kinds.bounded_str[bound] if bound else _IDL_TYPES.get(name) or getattr(kinds, name)
        element, length = self._annotation(*detail[0]), detail[1]
        if node == Nodetype.ARRAY:
            return kinds.array[element, length]
        return kinds.sequence[element, length] if length else kinds.sequence[element]

    def endpoint(self, kind: Any, name: str, type_name: str, *policies: Any) -> Any:
        # Since Iron, ROS 2 looks for the type's hash here.
        type_hash = Policy.Userdata(f"typehash={self.types.store.hash_rihs01(type_name)};".encode())
        topic = DdsTopic(self.participant, f"rt{name}", self.struct(type_name))
        return kind(self.participant, topic, Qos(type_hash, *policies))

    def doubts(self, name: str, type_name: str, role: str, refused_policy: int) -> str:
        """Says why no publisher or subscriber, as `role` has it, matches our end of that topic."""
        others = (self._publishers if role == "publisher" else self._subscribers).read(10_000)
        others = [
            each for each in others if each.sample_info.valid_data and each.sample_info.instance_state == 16
        ]
        names = sorted({each.topic_name[2:] for each in others if each.topic_name.startswith("rt/")})
        types = {each.type_name for each in others if each.topic_name == f"rt{name}"}
        if not types:
            listing = (
                f" Topics with one: {', '.join(names[:20])}."
                if names
                else " Check ROS_DOMAIN_ID and the network."
            )
            return f"The topic {name} has no {role}.{nearest(name, names)}{listing}"
        if wire_type(type_name) not in types:
            theirs = types.pop().replace("::dds_::", "/").replace("::", "/").removesuffix("_")
            return f"The {role} of {name} has the type {theirs}, and the conf says {type_name}."
        if policy := _POLICIES.get(refused_policy):
            fix = (
                "Remove 'reliable' from the conf."
                if policy == "reliability"
                else f"Give the {role} ROS 2's default."
            )
            return f"The {role} of {name} has a QoS whose {policy} does not fit ours. {fix}"
        return f"The {role} of {name} does not match ours. Is its definition of {type_name} another?"


def _carrying(struct: Any, raw: bytes) -> Any:
    sample = object.__new__(struct)
    sample.raw = raw
    return sample


class Subscription:
    """It is polled in the tick, since a callback would take Python's lock from that at any time."""

    def __init__(self, domain: Domain, topic: Topic) -> None:
        self._domain, self.topic, self.reading = domain, topic, Reading(topic)
        self._depth = PARTIAL_MESSAGES if topic.is_by_name else 1
        reliability = (
            Policy.Reliability.Reliable(0) if topic.settings.reliable else Policy.Reliability.BestEffort
        )
        # ROS 2's own builds of a type differ in the names of its members.
        coercion = Policy.TypeConsistency.AllowTypeCoercion(True, True, True, False, False)
        policies = reliability, Policy.History.KeepLast(self._depth), coercion
        self._reader = domain.endpoint(DataReader, topic.name, topic.type, *policies)
        self._offsets: dict[int, float] = {}  # by publisher

    def poll(self) -> None:
        store, name = self._domain.types.store, self.topic.type
        self.reading.update([*self._arrivals()], lambda raw: store.deserialize_cdr(raw, name))

    def start_afresh(self) -> None:
        """Drops what has come, and what is known of the publishers' clocks, which may have been set since."""
        self.poll()
        self._offsets.clear()

    def _arrivals(self) -> Iterator[tuple[float, bytes]]:
        """A publisher's clock is set against ours by its quickest message, so the two need not agree."""
        samples, now = self._reader.take(self._depth), time.monotonic()
        for sample in (each for each in samples if each.sample_info.valid_data):
            sent = sample.sample_info.source_timestamp * 1e-9 * (1 + _CLOCK_DRIFT)
            publisher = sample.sample_info.publication_handle
            self._offsets[publisher] = offset = min(self._offsets.get(publisher, now - sent), now - sent)
            yield sent + offset, sample.raw

    def complaint(self, now: float) -> str:
        if self._reader.get_subscription_matched_status().current_count:
            return self.reading.complaint(now)
        policy = self._reader.get_requested_incompatible_qos_status().last_policy_id
        return self._domain.doubts(self.topic.name, self.topic.type, "publisher", policy)


class Publication:
    """It is reliable, which suits every subscriber, and keeps one message, so no old command is resent."""

    def __init__(self, domain: Domain, name: str, type_name: str) -> None:
        self._domain, self._name, self._type = domain, name, type_name
        policies = Policy.Reliability.Reliable(0), Policy.History.KeepLast(1)
        self._writer = domain.endpoint(DataWriter, name, type_name, *policies)

    def publish(self, message: Any) -> None:
        raw = bytes(self._domain.types.store.serialize_cdr(message, self._type))
        self._writer.write(_carrying(self._domain.struct(self._type), raw))

    @property
    def is_heard(self) -> bool:
        return bool(self._writer.get_publication_matched_status().current_count)

    def wait_until_received(self) -> bool:
        return bool(self._writer.wait_for_acks(_ACKNOWLEDGE_NANOSECONDS))

    def complaint(self) -> str:
        policy = self._writer.get_offered_incompatible_qos_status().last_policy_id
        return self._domain.doubts(self._name, self._type, "subscriber", policy)

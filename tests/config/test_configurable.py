import dataclasses
import errno
import pickle
import threading

import gin
import pytest
from config.toys import Kitchen, Oven, bake, count_guests, plain_toaster
from internal.config import load_conf

from alf_async import ConfError, configurable, get_config_value
from alf_async.config import config


def test_the_caller_beats_the_conf_which_beats_the_default():
    config("Oven", degrees=200)
    assert (Oven().degrees, Oven(90).degrees, Oven(degrees=80).degrees, Oven().fan) == (200, 90, 80, False)


def test_a_configurable_can_be_given_a_name():
    config({"headcount.result": 9})
    assert count_guests() == 9


def test_a_frozen_dataclass_can_be_replaced_and_pickled():
    config("Kitchen", guests=5)
    kitchen = dataclasses.replace(Kitchen(), dish="pie")
    assert pickle.loads(pickle.dumps(kitchen)) == Kitchen(guests=5, dish="pie")


def test_a_subclass_takes_its_own_bindings_then_those_of_its_base():
    class Plain(Oven):
        pass

    @configurable
    class Inheriting(Oven):
        pass

    @configurable
    class Forwarding(Oven):
        def __init__(self, steam: bool = False, **kwargs):
            super().__init__(**kwargs)
            self.steam = steam

    config("Oven", degrees=200, fan=True)
    config("Inheriting", degrees=100)
    config("Forwarding", steam=True, degrees=3e2)
    assert vars(Plain()) == {"degrees": 200, "fan": True}
    assert vars(Inheriting()) == {"degrees": 100, "fan": True}
    assert vars(Forwarding()) == {"degrees": 300, "fan": True, "steam": True}
    assert get_config_value("Inheriting.fan") is get_config_value("Forwarding.fan") is True
    with pytest.raises(ConfError, match="Did you mean 'degrees'"):
        config("Forwarding", degres=1)


@pytest.mark.parametrize("error", [ConfError("as it was"), OSError(errno.ENOSPC, "full")])
def test_an_error_passes_through_as_itself(error):
    @configurable
    def explode():
        raise error

    for function in (explode, gin.get_configurable("some_scope/explode")):
        with pytest.raises(type(error)) as caught:
            function()
        assert caught.value is error


def test_a_required_parameter_without_a_value_is_named():
    with pytest.raises(ConfError, match=r"No value for bake\.dough"):
        bake()


def test_each_call_gets_fresh_containers_but_the_same_objects():
    lock = threading.Lock()
    config("Kitchen", extras={"lock": lock, "list": []})
    Kitchen().extras["list"].append(1)
    assert Kitchen().extras == {"lock": lock, "list": []}


def test_plain_gin_shares_the_store(write, refusal):
    load_conf(write("plain_toaster.slices = 4e0\nplain_toaster.oven = @Oven()\nOven.degrees = 50"))
    slices, oven = plain_toaster()
    assert (repr(slices), oven.degrees) == ("4", 50)
    gin.parse_config("Kitchen.oven_ctor = @Oven\nKitchen.guests = @headcount()")
    assert Kitchen() == Kitchen(oven_ctor=Oven, guests=4)
    assert "> 0" in refusal(write("plain_toaster.slices = 0"))


def test_decorators_in_the_wrong_order_are_refused(write, refusal):
    conf = """
        import dataclasses
        @dataclasses.dataclass
        @configurable
        class Upside:
            x: int = 1
        config("Upside", x=2)
    """
    assert "above its @dataclass" in refusal(write(conf, "main.py"))

import pytest
from torch import nn

from flwr_vfl import VflError
from flwr_vfl.plugins import Reference


def stored(reference):
    return Reference.model_validate(reference.model_dump(mode="json"))


@pytest.mark.parametrize("use", ["torch.nn:Linear", "torch:nn.Linear", "dense", nn.Linear])
def test_a_factory_gets_the_arguments_and_its_settings_also_after_a_save(use):
    reference = stored(Reference(use=use, settings={"bias": False}))
    layer = reference.build(nn.Module, 2, 3, built_in={"dense": nn.Linear})
    assert (layer.weight.shape, layer.bias) == ((3, 2), None)


def test_an_instance_is_copied():
    layer = nn.Linear(2, 3)
    built = Reference(use=layer).build(nn.Module, 5, 5)
    assert built.weight.equal(layer.weight)
    assert built.weight is not layer.weight


@pytest.mark.parametrize("use", [nn.Linear(2, 3), lambda: nn.Linear(2, 3)])
def test_an_object_without_a_name_must_be_passed_again(use):
    with pytest.raises(VflError, match="Pass it again"):
        stored(Reference(use=use)).build(nn.Module)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        ("dens", "Unknown name 'dens'. Use 'dense', 'module:attribute'"),
        ("no_such_module:Net", "Cannot import 'no_such_module:Net'.*PYTHONPATH"),
        ("torch.nn:Lineer", "Cannot import.*Lineer"),
        ("torch.nn:Linear", "Cannot build torch.nn:Linear.*0 positional"),
        ("builtins:dict", "gave a dict, not a Module"),
    ],
)
def test_what_cannot_be_built_is_explained(use, message):
    with pytest.raises(VflError, match=message):
        Reference(use=use).build(nn.Module, built_in={"dense": nn.Linear})

import pytest

from ipuverify import Case, Layer, Operand

GAIN = Layer(
    "gain",
    reference=lambda x, gain: x * gain,
    operands=lambda hidden: {"x": Operand((4, hidden)), "gain": Operand((hidden,), "gain")},
    graphs={"popxl": "troubles:build"},
    dtypes=["float32"],
)
pytestmark = pytest.mark.layer(GAIN)


@pytest.mark.parametrize("trouble", ["crash", "hang", "wrong", "none"])
def test_third_input(verify, trouble):
    verify(Case({"hidden": 16, "trouble": trouble, "at": 3}))


@pytest.mark.parametrize("hidden", [8, 9, 10, 11])
def test_sharing(verify, hidden):
    verify(Case({"hidden": hidden, "shards": 2, "trouble": "alone"}))


@pytest.mark.parametrize("widths", [(1, 16), (1,)], ids=["some", "all"])
def test_refusals(verify, widths):
    for hidden in widths:
        verify(Case({"hidden": hidden, "trouble": "refused" if hidden == 1 else "none"}))


@pytest.mark.finding("the gain is added")
def test_mended(verify):
    verify(Case({"hidden": 16}))

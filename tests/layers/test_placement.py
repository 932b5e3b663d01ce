import pytest
import torch

from ipuverify import Split, UsageError
from ipuverify._spec.placement import gather, owners, scatter

MESH = {"a": 2, "b": 3, "c": 2}
WHOLE = torch.arange(72).view(6, 12)


def test_the_last_mesh_axis_varies_fastest_and_unnamed_axes_hold_copies():
    pieces = scatter(WHOLE, Split("c", "a"), MESH)
    for replica, piece in enumerate(pieces):
        a, c = replica // 6, replica % 2
        assert torch.equal(piece, WHOLE[3 * c : 3 * c + 3, 6 * a : 6 * a + 6])
    assert len(pieces) == 12


def test_a_stacked_dimension_is_left_out_of_each_piece():
    pieces = scatter(WHOLE, Split(("a", "b"), stacked=1), MESH)
    assert torch.equal(pieces, WHOLE.repeat_interleave(2, 0))


@pytest.mark.parametrize(
    ("split", "copies"),
    [
        (Split(), 12),
        (Split("b"), 4),
        (Split(None, ("c", "a")), 3),
        (Split("b", ("a", "c")), 1),
        (Split(("b", "c"), "a", stacked=1), 1),
    ],
)
def test_gathering_gives_back_every_copy(split, copies):
    gathered = gather(scatter(WHOLE, split, MESH), split, MESH)
    assert torch.equal(gathered, WHOLE.expand(copies, 6, 12))


@pytest.mark.parametrize("replica", range(12))
def test_a_change_on_any_replica_shows_and_is_traced_to_it(replica):
    split = Split("c", "a")
    pieces = scatter(WHOLE, split, MESH)
    pieces[replica, 1, 2] = -1
    changed = gather(pieces, split, MESH) == -1
    assert owners(pieces, split, MESH)[changed].tolist() == [replica]
    assert WHOLE.min() == 0


@pytest.mark.parametrize(
    ("split", "message"),
    [
        (Split("d"), "names 'd', but the mesh has only a, b, c"),
        (Split(("a", "c")), "4 replicas do not divide a dimension of 6"),
        (Split("a", "b", "c"), "cuts 3 dimensions, but the tensor has 2"),
        (Split("a", "a"), "names 'a' twice"),
        (Split("a", stacked=1), "must have one entry for each"),
    ],
)
def test_a_split_that_does_not_fit_is_refused(split, message):
    with pytest.raises(UsageError, match=message):
        scatter(WHOLE, split, MESH)

"""What the SDK documents as supported, so that the suites draw nothing else on its devices."""

from ipuverify import _targets


def takes_group(replicas: int, stride: int, group_size: int) -> bool:
    """Whether the running test's target is to get a core collective over this grouping.

    popxl's guide to replication allows a stride above 1 only in groups that span all replicas.
    popxl-addons' strided collectives take any grouping, as they avoid GCL for the others.
    """
    on_sdk = _targets.running is not None and _targets.running.scarce
    return not on_sdk or 1 in (stride, group_size) or stride * group_size == replicas

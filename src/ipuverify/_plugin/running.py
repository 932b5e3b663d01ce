"""Where tests run, in the main process or an xdist worker: targets, search settings, results."""

import json
import shlex
import zlib
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any, Self

import hypothesis
import pytest
from hypothesis.database import DirectoryBasedExampleDatabase

from ipuverify import _targets, suites
from ipuverify._budget import Tolerances
from ipuverify._diagnosis.failure import explain, failure_text
from ipuverify._errors import Mismatch, UsageError
from ipuverify._jobs.suites.profiles import PROFILES
from ipuverify._jobs.suites.verifier import Verifier
from ipuverify._plugin.options import SDK_OPTIONS, as_arguments
from ipuverify._plugin.spreading import BACKEND, Spreading
from ipuverify._record.waivers import Waivers
from ipuverify._spec.case import Row
from ipuverify._targets.base import Target

VERIFIER = pytest.StashKey[Verifier]()
_NAME = "ipuverify-running"
# Whatever its seed, a run begins each test with the same cases. Reports compare those in pairs.
COMMON_CASES = 12


class Running:
    def __init__(self, config: pytest.Config) -> None:
        self.options = config.option
        self.tolerances = Tolerances.load(self.options.ipuverify_tolerances)
        self.waivers = Waivers.load(self.options.ipuverify_waivers)
        self.profile = PROFILES[self.options.ipuverify_profile]
        if examples := self.options.ipuverify_examples:
            self.profile = replace(self.profile, examples=examples, shapes=examples)
        self._targets: dict[str, Target] = {}

    @classmethod
    def of(cls, config: pytest.Config) -> Self:
        if not config.pluginmanager.has_plugin(_NAME):
            config.pluginmanager.register(cls(config), _NAME)
        running: Any = config.pluginmanager.get_plugin(_NAME)
        return running

    def verifier(self, request: pytest.FixtureRequest) -> Iterator[Verifier]:
        row: Row = request.param
        if row.target not in self._targets:
            self._targets[row.target] = _targets.open_target(row.target, self.options)
        target = self._targets[row.target]
        finding = request.node.get_closest_marker("finding")
        if finding:
            # A real SDK may have mended the defect.
            strict = row.target not in _targets.SDK_TARGETS
            request.applymarker(
                pytest.mark.xfail(reason=finding.args[0], raises=Mismatch, strict=strict)
            )
        verifier = request.node.stash[VERIFIER] = self.verifier_for(request.node, row, target)
        _targets.running = target
        yield verifier
        _targets.running = None
        target.close()
        del request.node.stash[VERIFIER]

    def verifier_for(self, test: pytest.Function, row: Row, target: Target) -> Verifier:
        """Also readies the test's search, so that it draws this row's cases."""
        finding = test.get_closest_marker("finding")
        verifier = Verifier(
            row,
            target,
            row.limits(self.tolerances),
            self.profile,
            test=name_of(test),
            offset=self.options.ipuverify_seed * 100,
            fixed=finding is not None,
            waiver=lambda entry: (
                None
                if finding
                else self.waivers.reason(entry, target.describe()["versions"].get("sdk"))
            ),
        )
        if hypothesis.is_hypothesis_test(test.function):
            self._set_search(test.function, verifier)
        return verifier

    def _set_search(self, test: Any, verifier: Verifier) -> None:
        """Applies the run's profile and seed to this test alone, and not to the project's others.

        Hypothesis can decorate a test only once, so its attributes are set here for each row.
        """
        row, scarce = verifier.row, verifier.target.scarce
        # Kept on the test, which outlives this run if pytest is called again in the process.
        own = vars(test).setdefault("_ipuverify_settings", test._hypothesis_internal_use_settings)
        examples = self.profile.shapes if scarce else self.profile.examples
        if getattr(test, "_hypothesis_internal_settings_applied", False) and not scarce:
            examples = self.options.ipuverify_examples or own.max_examples
        database = None
        if self.profile.seed is None:
            database = DirectoryBasedExampleDatabase(f".hypothesis/ipuverify/{row.id}")
        # Neither target nor front end is part of the seed, so they all get the same cases.
        name = f"{test.__name__} {row.layer.name} {row.dtype} {row.partials}"
        common_seed = zlib.crc32(name.encode())
        seed = self.options.ipuverify_seed << 32 | common_seed
        hypothesis.seed(seed)(test)
        if own.backend == "hypothesis":
            common = min(COMMON_CASES, (examples - 1) // 2)
            Spreading.start(seed, common_seed=common_seed, common=common)
            verifier.is_common = Spreading.is_common
        test._hypothesis_internal_use_settings = hypothesis.settings(
            own,
            backend=BACKEND if own.backend == "hypothesis" else own.backend,
            max_examples=examples,
            database=database,
            deadline=None,
            derandomize=False,
            phases=[phase for phase in own.phases if phase is not hypothesis.Phase.explain],
            print_blob=False,
            report_multiple_bugs=False,
            suppress_health_check=list(hypothesis.HealthCheck),
        )

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        verifier = item.stash.get(VERIFIER, None)
        try:
            yield
        except Exception:
            if verifier is None or verifier.failure is None:
                raise
            raise Mismatch(self._conclude(item, verifier)) from None
        if verifier is not None:
            _require_a_comparison(verifier)
            finding = item.get_closest_marker("finding")
            if finding and verifier.row.target in _targets.SDK_TARGETS:
                for entry in verifier.entries:
                    entry |= {"status": "fixed", "reason": finding.args[0]}

    def _conclude(self, item: pytest.Item, verifier: Verifier) -> str:
        """Completes the entry of the smallest failure, and returns its message."""
        assert verifier.failure is not None
        entry = verifier.failure.entry
        entry["rerun"] = self._rerun(item, verifier.row)
        if finding := item.get_closest_marker("finding"):
            entry |= {"status": "known", "reason": finding.args[0]}
        else:
            explain(verifier.failure.check, verifier.failure.outcome, entry)
        return failure_text(entry)

    def _rerun(self, item: pytest.Item, row: Row) -> str:
        ours = self.options.ipuverify_suites and _is_built_in(item)
        words = ["ipuverify", "run", "-k", item.name] if ours else ["pytest", item.nodeid]
        given = {"target": row.target} | {
            name: getattr(self.options, f"ipuverify_{name}")
            for name in ("profile", "seed", "examples", "tolerances", "waivers", "like")
        }
        prefix = "--" if ours else "--ipuverify-"
        words += [f"{prefix}{name}={value}" for name, value in given.items() if value is not None]
        return shlex.join([*words, *as_arguments(self.options, SDK_OPTIONS)])

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        report = yield
        verifier = item.stash.get(VERIFIER, None)
        if verifier is not None and call.when == "call":
            # As text on the report, which xdist carries to the controller from any machine.
            report.ipuverify = json.dumps(verifier.finished_entries())
            if call.excinfo and call.excinfo.errisinstance((Mismatch, UsageError)):
                report.longrepr = str(call.excinfo.value)
        return report


def name_of(item: pytest.Item) -> str:
    """A test's name in records. A built-in one has the same, installed or in the checkout."""
    return f"{item.path.name}::{item.name}" if _is_built_in(item) else item.nodeid


def _is_built_in(item: pytest.Item) -> bool:
    return item.path.parent.samefile(suites.__path__[0])


def _require_a_comparison(verifier: Verifier) -> None:
    """A test passes only if a case did, and none was lost."""
    by_status = {entry["status"]: entry for entry in verifier.entries}
    if "lost" in by_status:
        pytest.skip(f"lost: {by_status['lost']['message'].splitlines()[0]}")
    if "waived" in by_status:
        pytest.xfail(f"waived: {by_status['waived']['reason']}")
    if "pass" not in by_status:
        last = verifier.entries[-1]["message"] if verifier.entries else "no case was given"
        pytest.skip(last.splitlines()[0])

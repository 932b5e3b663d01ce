"""Settings, sources, waiting and the cache."""

import argparse
import os
import time

import pytest

from ipuverify._device import emulator
from ipuverify._device.worker import cache, devices
from ipuverify._device.worker.program import Program
from ipuverify._errors import DeviceError, UsageError
from ipuverify._plugin.options import SDK_OPTIONS, add_sdk_options, as_arguments
from ipuverify._targets import sources
from ipuverify._targets.settings import Settings


def parsed(*words):
    parser = argparse.ArgumentParser()
    add_sdk_options(parser)
    return parser.parse_args(words)


def test_the_command_line_beats_the_environment_which_beats_the_file(host, monkeypatch):
    (host.project / "pytest.ini").write_bytes(
        b"[pytest]\r\nipuverify_sdk_python = env/bin/python\r\nipuverify_max_ipus = 4\r\n"
        b"ipuverify_sdk_wait = 5\r\nipuverify_sdk_enable =\r\n  a b.sh\r\n\r\n  ~/c.sh\r\n"
    )
    (host.project / "below").mkdir()
    monkeypatch.chdir(host.project / "below")
    monkeypatch.setenv("IPUVERIFY_MAX_IPUS", " 8 ")
    monkeypatch.setenv("IPUVERIFY_SDK_WAIT", "6")
    monkeypatch.setenv("IPUVERIFY_SDK_PYTHON", "")
    assert Settings.of(parsed("--sdk-wait=7")) == Settings(
        sdk_python=str(host.project / "env/bin/python"),
        sdk_enable=(str(host.project / "a b.sh"), os.path.expanduser("~/c.sh")),
        max_ipus=8,
        sdk_wait=7,
    )


def test_paths_on_another_host_are_left_as_they_are(host, monkeypatch):
    monkeypatch.setenv("IPUVERIFY_SDK_HOST", "ipu-host")
    monkeypatch.setenv("IPUVERIFY_SDK_ENABLE", "~/a.sh:sdk/b.sh:")
    assert Settings.of(None).sdk_enable == ("~/a.sh", "sdk/b.sh")


@pytest.mark.parametrize(
    ("name", "value"),
    [("MAX_IPUS", "0"), ("MAX_MINUTES", "nan"), ("SDK_TIMEOUT", "1h"), ("SDK_SOURCE", "/absent")],
)
def test_a_bad_setting_is_named_with_its_value(host, monkeypatch, name, value):
    monkeypatch.setenv(f"IPUVERIFY_{name}", value)
    with pytest.raises(UsageError, match=f"IPUVERIFY_{name}: .*{value}"):
        Settings.of(None)


def test_options_survive_being_written_out():
    options = parsed("--sdk-enable", "a b", "--sdk-enable=c", "--max-minutes=1.5", "--max-ipus=2")
    assert parsed(*as_arguments(options, SDK_OPTIONS)) == options


def test_only_sources_are_sent(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "LARGEST_FILE", 10)
    kept = ["config/tiny.yml", "layer.py"]
    for name in [*kept, ".git/HEAD", ".env", "env/pyvenv.cfg", "env/x.py", "__pycache__/a.pyc"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("text")
    (tmp_path / "weights.bin").write_bytes(bytes(11))
    (tmp_path / "config/loop").symlink_to(tmp_path)
    (tmp_path / "dangling").symlink_to("absent")
    assert sources.read_sources(str(tmp_path)) == dict.fromkeys(kept, b"text")
    monkeypatch.setattr(sources, "LARGEST_FOLDER", 5000)
    with pytest.raises(UsageError, match="name its source folders"):
        sources.read_sources(str(tmp_path))


def test_only_a_device_that_stays_busy_is_given_up(monkeypatch):
    emulator.activate()
    import popart

    def acquire(patience, *answers, seconds=0.0):
        left = list(answers)
        monkeypatch.setattr(devices, "patience", patience)
        monkeypatch.setattr(
            popart.DeviceManager,
            "tryAcquireAvailableDevice",
            lambda manager, ipus: time.sleep(seconds) or left.pop(0),
        )
        return devices.acquire(2)

    assert acquire(600, None, "device") == "device"
    assert acquire(0.01, "slow to attach", seconds=0.05) == "slow to attach"
    with pytest.raises(DeviceError, match="busy"):
        acquire(0.01, None, seconds=0.05)


def test_each_sdk_and_program_has_its_own_cache(host, monkeypatch):
    def folder(version, key, theirs=""):
        monkeypatch.setenv("POPXL_CACHE_DIR", theirs)
        monkeypatch.setenv("POPART_CACHE_DIR", "")
        cache.Cache(version).select(key)
        assert os.environ.get("POPART_CACHE_DIR") == os.environ.get("POPXL_CACHE_DIR")
        return os.environ.get("POPXL_CACHE_DIR")

    ours, theirs = host.folder / "cache/ipuverify/executables", host.folder / "theirs"
    assert folder("3.3 (a/b)", "one") == f"{ours}/3.3_a_b_/one"
    assert folder("3.4", "two") == f"{ours}/3.4/two"
    assert folder("3.4", "two", str(theirs)) == f"{theirs}/3.4/two"
    assert folder("3.4", None, str(theirs)) is None
    assert folder("3.4", "two", str(host.enable)) is None


def test_whatever_the_sdk_leaves_out_of_its_cache_key_is_in_ours(host):
    def key(builder="troubles:build", eps=1e-7, **options):
        program = Program("popxl", builder, {"eps": eps}, 1, {}, ("y",), **options)
        return sources.CacheKeys([str(host.project)]).key(program)

    built_in = "ipuverify._device.graphs.norms:rms_norm"
    first, ours = key(), key(built_in)
    assert first == key()
    keys = {first, ours, key(eps=1e-12), key(rounding="stochastic")}
    (host.project / "config.yml").write_text("scale: 2")
    assert len(keys | {key()}) == 5
    assert key(built_in) == ours
    assert key("installed.elsewhere:build") is None


def test_the_cache_drops_its_oldest_executables(tmp_path):
    for age, name in enumerate(["new/1.popef", "old/1.popef", "other/notes.txt"]):
        path = tmp_path / "3.4" / name
        path.parent.mkdir(parents=True)
        path.write_bytes(bytes(10))
        os.utime(path, (100 - age, 100 - age))
    cache.trim(tmp_path, 15)
    assert {path.name for path in (tmp_path / "3.4").iterdir()} == {"new", "other"}

"""The file that `opforge tune` writes: when it is followed, and when it is set aside."""

import json
import logging
from contextlib import contextmanager
from pathlib import Path

import machines
import pytest
import torch
import torch.nn.functional as F
from forking import run_forked

import opforge
from opforge import jit
from opforge.dispatch import costs
from opforge.runtime import machine, stored_profiles
from opforge.runtime.stored_profiles import Measurements

FIXTURE = Path(__file__).parents[1] / "stored" / "profile-v1.json"
TUNING = {
    "fast_kinds": {"int16": ("avxvnni",)},
    "avoided": ("vpdpbusd",),
    "streams": True,
    "kc": 200,
    "l2_eighths": 3,
    "wake_work": 1 << 22,
}
STANDINGS = {
    "products": {"linear": "faster", "linear: a few rows": "no faster", "general": "slower"},
    "convolutions": {},
    "recurrences": {"fused training: medium steps": "no faster"},
}


def measured(**changes):
    release = stored_profiles.this_release()
    own = Measurements(machine.identity(), release, "avx2", TUNING, {2: STANDINGS})
    return own._replace(**changes)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.delenv("OPFORGE_PROFILE", raising=False)
    monkeypatch.setenv("OPFORGE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(machine, "_has_reported", False)
    return stored_profiles.path_for(machine.identity())


@contextmanager
def logged():
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("opforge").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("opforge").removeHandler(handler)


def started():
    """Returns the machine as a new process would find it, and what that logs as it routes."""
    machine._has_reported = False
    with logged() as messages:
        found = machine._with_stored_profile(machines.ZEN_3)
        assert found.profile_in_use() is found.profile_in_use()
    return found, messages


def explained(described, function, *args):
    with machine.use(described), opforge.accelerate(), opforge.explain() as calls:
        function(*args)
    return calls


def test_routing_and_kernels_follow_a_stored_profile(path):
    assert started() == (machines.ZEN_3, [])
    stored_profiles.write(measured(), path)
    tuned, messages = started()
    assert stored_profiles.read(path) == measured() and not messages
    tunings = {name: target.tuning for name, target in jit.targets_of(tuned).items()}
    assert tunings["avx2"]._asdict().items() >= TUNING.items() and tunings["generic"].kc == 128

    weight, bias = torch.randn(512, 512), torch.randn(512)
    few, many = (explained(tuned, F.linear, torch.randn(n, 512), weight, bias) for n in (8, 99))
    assert (few[0].reason, many[0].reason) == (costs.EVEN, "supported")
    assert f"Profile: tuned here with 2 threads ({path})" in str(few)
    # Where our product is far behind, not even an operator of ours relies on it.
    assert explained(tuned, opforge.ops.npu_linear, weight, weight)[0].reason == costs.BEHIND
    layer, x = torch.nn.LSTM(128, 128), torch.randn(5, 8, 128)
    assert ("lstm", "torch", costs.LEVEL) in explained(tuned, layer, x)
    assert explained(tuned, torch.no_grad()(layer), x) == [("lstm", "cpu", "supported")]


def test_another_number_of_threads_gets_the_built_in_verdicts_and_one_message(path):
    stored_profiles.write(measured(), path)
    tuned, _ = started()
    arguments = F.linear, torch.randn(8, 512), torch.randn(512, 512)
    torch.set_num_threads(3)
    with logged() as messages:
        calls = [explained(tuned, *arguments) for _ in range(2)]
    (message,) = messages
    assert "with 2 threads and torch now has 3" in message and calls[1][0].backend == "cpu"
    assert str(calls[1]).endswith(f"Profile: AMD with AVX2. {message}")
    torch.set_num_threads(2)
    assert explained(tuned, *arguments)[0].backend == "torch"


DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[:300],
    "edited": lambda data: data.replace(b"200", b"201"),
    "not text": lambda data: bytes(range(256)),
    "a list": lambda data: b"[1]",
    "nested too deeply": lambda data: b"[" * 100_000,
    "without a checksum": lambda data: data.replace(b"checksum", b"check"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_set_aside(path, damage):
    stored_profiles.write(measured(), path)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    found, (message,) = started()
    assert found.profile_in_use() is machines.ZEN_3.profile and f"{path} is damaged" in message


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"tuning": TUNING | {"kc": 0}}, "is damaged"),
        ({"standings": {2: STANDINGS | {"products": {"linear": "quick"}}}}, "is damaged"),
        ({"release": {"opforge": "0.1.0"}}, r"another release (opforge: 0.1.0 there"),
        ({"machine": machine.identity() | {"CPU": "Z80"}}, "another machine (CPU: Z80 there"),
    ],
)
def test_a_whole_file_that_does_not_fit_is_set_aside(path, changes, words):
    stored_profiles.write(measured(**changes), path)
    found, (message,) = started()
    assert (
        found.profile_in_use() is machines.ZEN_3.profile
        and words in message
        and "`opforge tune`" in message
    )


def test_machines_that_share_a_folder_keep_their_own_files(path):
    other = machine.identity() | {"instruction set": "sve"}
    stored_profiles.write(measured(machine=other), stored_profiles.path_for(other))
    assert "instruction set: sve there" in started()[1][0]
    stored_profiles.write(measured(), path)
    assert started()[0].tuned and len(list(path.parent.iterdir())) == 2


def test_naming_the_best_instruction_set_changes_nothing(monkeypatch):
    monkeypatch.delenv("OPFORGE_ISA", raising=False)
    unnamed = machine.identity()
    monkeypatch.setenv("OPFORGE_ISA", next(iter(jit.host_targets())))
    assert machine.identity() == unnamed


def test_the_variable_names_a_file_or_turns_them_off(path, monkeypatch, tmp_path):
    stored_profiles.write(measured(), path)
    monkeypatch.setenv("OPFORGE_PROFILE", "built-in")
    assert started() == (machines.ZEN_3, [])
    monkeypatch.setenv("OPFORGE_PROFILE", str(tmp_path / "absent.json"))
    assert "absent.json does not exist" in started()[1][0]


def test_a_new_process_reads_the_file(tmp_path):
    stored_profiles.write(measured(instruction_set=jit.target().name), tmp_path / "own.json")
    program = "import opforge.jit\nassert opforge.jit.target().tuning.kc == 200"
    run_forked(code=program, OPFORGE_PROFILE=tmp_path / "own.json")


def test_version_1_is_read_whole_and_a_later_one_is_from_another_release(path):
    found = stored_profiles.read(FIXTURE)
    assert (found.tuning, found.standings) == (TUNING, {2: STANDINGS})
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(json.loads(FIXTURE.read_text()) | {"version": 2}))
    assert "is from another release" in started()[1][0]

"""`opforge tune`, with a clock that the tests control. The kernels and the checks are real."""

import itertools

import machines
import pytest
import torch

from opforge import jit
from opforge.backends.cpu.gemm.microkernels.table import rival_instructions
from opforge.cli import main
from opforge.cli import tune as command
from opforge.dispatch import explaining, routing
from opforge.jit import targets
from opforge.runtime import machine, stored_profiles
from opforge.tune import kernels, probes, standings

NAMES = "linear 28x512x512", "linear 120x320x320", "1x1 to 40, NHWC"
FEW_ROWS, MEDIUM = "linear: a few rows", "linear: medium"


@pytest.fixture
def tune(tmp_path, monkeypatch, capsys):
    """Runs the command on three probes. `ours` gives our times in turn, where PyTorch takes 1."""
    path = tmp_path / "profile.json"
    chosen = [probe for probe in probes.all_probes() if probe.name in NAMES]
    monkeypatch.setenv("OPFORGE_PROFILE", str(path))
    monkeypatch.setattr(machine, "built_in", machines.ZEN_3)
    monkeypatch.setattr(targets, "_current", jit.target())
    monkeypatch.setattr(command, "keep_freed_pages", lambda: None)
    monkeypatch.setattr(probes, "all_probes", lambda: chosen)
    monkeypatch.setattr(kernels, "STEPS", [lambda tuning: tuning._replace(kc=192)])

    def tune(*arguments, ours=(1,), seconds=None, is_loaded=lambda: False):
        times = itertools.cycle(ours)
        seconds = seconds or (lambda _: next(times) if explaining.is_accelerated else 1)
        monkeypatch.setattr(standings, "least_seconds", seconds)
        for module in standings, command:
            monkeypatch.setattr(module, "is_loaded", is_loaded)
        status = main(["tune", *arguments])
        return status, capsys.readouterr(), path.exists() and stored_profiles.read(path)

    return tune


def test_it_stores_its_verdicts_and_prints_what_changed(tune):
    status, output, stored = tune(ours=(0.5, 1.1, 0.5))
    tables = stored.standings[2]
    assert (status, stored.tuning["kc"], stored.machine) == (0, 192, machine.identity())
    assert [tables["products"][name] for name in (FEW_ROWS, MEDIUM, "linear", "general")] == [
        *("faster", "no faster", "no faster"),
        machines.ZEN_3.profile.products["general"],
    ]
    assert tables["convolutions"]["forward: channels-last narrow 1 x 1"] == "faster"
    changes = [" ".join(line.split()) for line in output.out.splitlines() if " now " in line]
    assert f"products, {MEDIUM} 0.91x 0.91x now PyTorch" in changes
    assert not [line for line in changes if FEW_ROWS in line]
    assert "Of 2 classes of products, opforge takes 1, at 2.00 times" in output.out
    assert "192 (was" in output.out and "Tuning: 100%" in output.err


def test_each_run_adds_its_numbers_of_threads_and_reset_deletes_them(tune):
    tune("--threads", "2", ours=[2])
    stored = tune("--threads", "1", "--blank", ours=[0.5])[2].standings
    assert [stored[threads]["products"][MEDIUM] for threads in (1, 2)] == ["faster", "slower"]
    assert stored[1]["products"]["general"] == "unmeasured"
    assert tune("--reset")[::2] == (0, False)


@pytest.mark.parametrize(("options", "kept"), [((), "faster"), (["--blank"], "unmeasured")])
def test_noise_keeps_the_built_in_verdict(tune, monkeypatch, options, kept):
    def seconds(run):
        is_noisy = explaining.is_accelerated and run().shape == (120, 320)
        return next(times) if is_noisy else 1 + (not explaining.is_accelerated)

    times = itertools.cycle([1, 4])
    _, output, stored = tune(*options, seconds=seconds)
    assert [stored.standings[2]["products"][name] for name in (FEW_ROWS, MEDIUM)] == [
        "faster",
        kept,
    ]
    assert "Noise left 2 open" in output.out


@pytest.mark.parametrize(
    ("ratios", "expected"),
    [
        ([[1.5] * 5, [1.0] * 5], "faster"),
        ([[3.0] * 5, [0.97] * 5], "no faster"),
        ([[1.3] * 5], "no faster"),  # too little for one probe to speak for its class
        ([[0.7] * 5, [0.8] * 5], "slower"),
        ([[2, 3, 4, 5, 9]] * 2, "faster"),  # noisy, but clear
        ([[0.7, 0.8, 1.2, 1.5, 1.6]] * 2, None),
        ([[1.6] * 5, [0.96, 0.97, 0.99, 1.02, 1.03]], "faster"),  # close, but quiet
        ([[1.3] * 5, []], None),
    ],
)
def test_a_class_is_ours_if_no_probe_loses_beyond_doubt(ratios, expected):
    outcomes = [standings.Outcome(None, "general", own) for own in ratios]
    assert standings.verdict("general", outcomes, was_ours=False) == expected


def test_a_class_that_was_ours_stays_so_without_a_margin():
    outcomes = [standings.Outcome(None, "general", [1.02] * 5)]
    assert standings.verdict("general", outcomes, was_ours=True) == "faster"


@pytest.mark.parametrize("quiet_checks", [0, 9], ids=["from the start", "later"])
def test_a_busy_machine_leaves_the_stored_profile_alone(tune, quiet_checks):
    before = tune(ours=[0.5])[2]
    checks = itertools.count()
    status, output, after = tune(ours=[2], is_loaded=lambda: next(checks) >= quiet_checks)
    assert (status, after) == (1, before) and "nothing was stored" in output.out


def test_a_wrong_answer_stops_it(tune, monkeypatch):
    matmul = routing.cpu().matmul
    monkeypatch.setattr(routing.cpu(), "matmul", lambda a, b, bias, out: matmul(a, b, None, out))
    status, output, stored = tune()
    assert (status, stored) == (1, False) and "linear 28x512x512 has a relative" in output.out


def test_it_gives_up_soon_if_the_machine_becomes_busy(tune, monkeypatch):
    monkeypatch.setattr(probes, "all_probes", lambda chosen=probes.all_probes(): chosen[:1] * 400)  # noqa: B008
    checks = itertools.count()
    assert tune(is_loaded=lambda: next(checks) >= 9)[0] == 1 and next(checks) == 9 + 5


def test_an_interrupt_and_too_many_threads_get_a_sentence(tune):
    def interrupted(run):
        raise KeyboardInterrupt

    status, output, stored = tune(seconds=interrupted)
    assert (status, stored) == (130, False) and "Nothing was stored" in output.out
    status, output, _ = tune("--threads", "100000")
    assert status == 2 and "pass --threads 1024" in output.err


def test_it_refuses_to_replace_a_file_of_the_users(tmp_path, monkeypatch, capsys):
    (notes := tmp_path / "notes.json").write_text("{}")
    monkeypatch.setenv("OPFORGE_PROFILE", str(notes))
    assert main(["tune"]) == main(["tune", "--reset"]) == 2
    assert "is not a profile" in capsys.readouterr().err and notes.read_text() == "{}"
    notes.write_text("")  # as `mktemp` leaves it
    assert main(["tune", "--reset"]) == 0 and not notes.exists()


def test_kernels_change_only_for_a_clear_gain(monkeypatch):
    def seconds(run):
        tuning = jit.target().tuning
        is_best = (tuning.kc, tuning.l2_eighths) == (512, 2)
        return (0.9 if is_best else 1) * (0.9 if tuning.avoided else 1) * 0.99**tuning.streams

    monkeypatch.setattr(kernels, "_SHAPES", [(20, 600, 50)])
    monkeypatch.setattr(kernels, "least_streamed_bytes", lambda: 4096)
    monkeypatch.setattr(kernels, "least_seconds", seconds)
    monkeypatch.setattr(kernels, "is_loaded", lambda: False)
    tuning = start = jit.target().tuning._replace(streams=False)
    for step in kernels.STEPS[:-1]:
        tuning = step(tuning)
    avoided = tuple(rival_instructions(torch.int8)[:-1][:1])
    assert tuning == start._replace(kc=512, l2_eighths=2, avoided=avoided)


@pytest.mark.slow
def test_the_probes_reach_every_class_that_a_profile_can_take():
    with machines.forcing(int16=True), standings._taking_everything() as profile:
        outcomes = list(map(standings.Outcome, probes.all_probes()))
        for outcome in outcomes:
            standings._classified(outcome, profile)
    reached = set(standings.by_class(outcomes))
    tables = "products", "convolutions"
    missed = {
        name
        for table in tables
        for name in getattr(machines.ZEN_3.profile, table)
        if (table, name) not in reached and "small" not in name and "bf16" not in name
    }
    assert missed <= {"widened", "many phases", "serial linear vector"}

"""The paths that need GPUs. They are skipped without."""

import json
from pathlib import Path

import pytest
import torch
from helpers import HEADS, assert_same_run, command, last, rows, status_of, torchrun

from boxwright import export, models, train, utils, val

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")


@pytest.fixture
def gpu(tiny):
    return tiny | {"device": "0", "amp": "auto"}


@pytest.mark.parametrize("cfg", HEADS)
@pytest.mark.parametrize(
    "options", [{}, {"amp": "bf16"}, {"compile": True}, {"batch_size": -1, "multi_scale": True}], ids=str
)
def test_the_loss_falls(gpu, cfg, options):
    results = rows(train.run(**gpu | {"cfg": cfg, "epochs": 30} | options) / "results.csv")
    losses = [float(row["train/box_loss"]) for row in results if row["train/box_loss"]]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("cfg", HEADS)
def test_a_deterministic_resume_is_exact(gpu, cfg):
    options = gpu | {"cfg": cfg, "deterministic": True}
    command(**options, name="whole")
    command(**options, time=0)
    command(resume="runs/train/exp")
    assert_same_run("runs/train/exp", "runs/train/whole")


@pytest.mark.parametrize("cfg", HEADS)
def test_the_loss_is_the_cpus_and_never_waits_for_the_device(cfg):
    model = models.Detector(models.read_spec(cfg), "abc", 64)
    images = torch.rand(2, 3, 64, 64)
    targets = torch.tensor([[0, 1, 10.0, 10, 34, 34]])
    loss, outputs = models.build_loss(model, utils.Hyp()), [output.detach() for output in model(images)]
    expected, on_device = loss(outputs, targets).terms(), [output.cuda() for output in outputs]
    model.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        terms = loss(on_device, targets).terms()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(terms.cpu(), expected, rtol=1e-4, atol=1e-5)


def test_batches_that_are_copied_ahead_arrive_whole():
    pixels = [torch.full((64, 640, 640, 3), value, dtype=torch.uint8).pin_memory() for value in range(8)]
    batches = (utils.data.Batch(images, None, None, [], []) for images in pixels)
    ends = [
        batch.images.float().aminmax() for batch in utils.data.loader.copied_ahead(batches, torch.device("cuda", 0))
    ]
    assert [(low.item(), high.item()) for low, high in ends] == [(value, value) for value in range(8)]


def test_half_validation_and_export(trained):
    weights, expected = trained / "weights" / "best.pt", json.loads((trained / "metrics.json").read_text())["map"]
    assert val.run(weights=weights, device="0", half=True)["map"] == pytest.approx(expected, abs=0.02)
    Path("best.pt").write_bytes(weights.read_bytes())
    assert export.run(weights="best.pt", device="0", half=True).exists()


def test_ranks_that_outnumber_the_gpus_share_them(gpu):
    assert "share GPUs over gloo" in command(launcher=torchrun(2), **gpu, sync_bn=True)


@needs_two
def test_nccl_with_sync_bn_trains_the_model_of_one_gpu(gpu):
    options = gpu | {"amp": "off", "optimizer": "SGD", "epochs": 1}
    command(launcher=torchrun(2), **options | {"device": "0,1"}, sync_bn=True)
    pair, alone = (last(folder)["model"]["layers.1.conv.weight"] for folder in ("runs/train/exp", train.run(**options)))
    torch.testing.assert_close(pair, alone, rtol=0, atol=1e-2)


@needs_two
def test_data_parallel(gpu, capsys):
    assert (
        status_of(train.run(**gpu | {"device": "0,1"}))["state"] == "finished"
        and "DDP is faster" in capsys.readouterr().out
    )
    with pytest.raises(utils.InputError, match="torchrun"):
        train.run(**gpu | {"device": "0,1"}, sync_bn=True)


@needs_two
def test_a_search_runs_one_trial_a_device(gpu):
    command(**gpu | {"device": "0,1"}, evolve=4)
    assert [row["status"] for row in rows("runs/evolve/exp/evolve.csv")] == ["finished"] * 4

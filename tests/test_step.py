"""One optimizer step, its schedules and its optimizers."""

import copy
import math

import pytest
import torch
from census import Census
from helpers import HEADS

from boxwright import models, utils
from boxwright.utils import training
from boxwright.utils.training import batch_size, network, norms, optimizer

CPU, RATES = torch.device("cpu"), training.recipe.Rates(0.01, 0.01, 0.9)


def make_step(precision="off", scale=None, clip_norm=10.0, cfg=HEADS[1], optimizer="SGD"):
    torch.manual_seed(0)
    model, hyp = models.Detector(models.read_spec(cfg), "abc", 64), utils.Hyp(optimizer=optimizer)
    parts = (
        network.Network(model),
        models.build_loss(model, hyp),
        training.Optimizer(model, training.Recipe(hyp, 1, 2, 2), []),
    )
    step = training.Step(*parts, utils.World(), CPU, precision, clip_norm)
    if scale:  # a real scaler around fp32, so that nothing but the scale differs
        step.scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    return step, model


def make_batch(seed=0):
    pixels = torch.randint(0, 256, (2, 64, 64, 3), generator=torch.Generator().manual_seed(seed), dtype=torch.uint8)
    return utils.data.Batch(pixels, torch.tensor([[0, 1, 10.0, 10, 34, 34]]).numpy(), None, [], [])


def gradient(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def test_the_clipped_gradient_does_not_depend_on_the_loss_scale():
    gradients = []
    for scale in (None, 8.0, 65536.0):
        step, model = make_step(scale=scale, clip_norm=0.01)
        step.optimizer.parts[0].step = lambda: None  # SGD would add its momentum into the gradients
        assert step([make_batch()], RATES).gradient_norm > 0.05
        gradients.append(gradient(model))
        assert gradients[-1].norm() == pytest.approx(0.01, rel=1e-3)
        torch.testing.assert_close(gradients[-1], gradients[0])


def test_accumulated_batches_are_summed():
    separate = []
    for batches in ([make_batch(0)], [make_batch(1)], [make_batch(0), make_batch(1)]):
        step, model = make_step(clip_norm=0)
        step(batches, RATES)
        separate.append(gradient(model))
    torch.testing.assert_close(separate[0] + separate[1], separate[2])


@pytest.mark.parametrize(("value", "applied", "scale"), [(math.nan, True, 1024), (math.inf, False, 512)])
def test_the_hook_zeroes_nan_and_lets_the_scaler_back_off_on_inf(value, applied, scale):
    step, model = make_step(scale=1024.0)
    bias = model.layers[0].norm.bias
    bias.register_hook(lambda gradient: torch.full_like(gradient, value))
    step.zero_nans()
    outcome = step([make_batch()], RATES)
    assert (outcome.applied, outcome.overflow, step.scaler.get_scale(), int(step.zeroed)) == (
        applied,
        not applied,
        scale,
        8 * applied,
    )
    assert not bias.any()


@pytest.mark.parametrize("factor", [math.nan, 1e25], ids=["nan", "statistics overflow while the loss stays finite"])
@pytest.mark.parametrize("scale", [None, 1024.0])
def test_a_bad_forward_pass_leaves_no_trace(factor, scale):
    step, model = make_step(scale=scale)
    step.zero_nans()
    before = copy.deepcopy([list(model.parameters()), norms.statistics(model)])
    model.layers[1].conv.register_forward_hook(lambda _module, _inputs, output: output * factor)
    outcome = step([make_batch()], RATES)
    assert not outcome.applied and not outcome.overflow and step.scaler.get_scale() == (scale or 1)
    torch.testing.assert_close([list(model.parameters()), norms.statistics(model)], before, rtol=0, atol=0)


def test_the_scale_has_a_floor():
    step, model = make_step(scale=4.0)
    model.layers[0].norm.bias.register_hook(lambda gradient: gradient + math.inf)
    assert [step([make_batch()], RATES).overflow for _ in range(4)] == [True, True, False, False]
    assert step.scaler.get_scale() == 1


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_half_precisions_learn(precision):
    step, _ = make_step(precision)
    outcomes = [step([make_batch()], RATES) for _ in range(15)]
    assert outcomes[-1].applied and outcomes[-1].loss < outcomes[0].loss


@pytest.mark.parametrize("cfg", HEADS)
@pytest.mark.parametrize("optimizer", ["SGD", "Muon"])
def test_the_host_reads_the_device_once_a_step_and_the_work_does_not_grow_with_the_boxes(cfg, optimizer):
    (step, model), counts = make_step(cfg=cfg, optimizer=optimizer), []
    for boxes in (1, 1, 20):
        batch = make_batch()._replace(targets=make_batch().targets.repeat(boxes, 0))
        with Census([*model.parameters(), *model.buffers(), batch.images]) as census:
            assert step([batch], RATES).applied
        assert census.reads == ["tolist"]
        counts.append(census.operators)
    assert counts[1] == counts[2] > 100


def test_yolov5s_schedule():
    recipe = training.Recipe(utils.Hyp(), epochs=10, batch_size=16, image_count=1600)
    assert (recipe.accumulation, recipe.warmup_batches, recipe.weight_decay) == (4, 300, 0.0005)
    assert recipe.rates(0, 0) == (0, 0.1, 0.8)
    assert recipe.rates(1, 50) == pytest.approx((0.00901 / 2, (0.1 + 0.00901) / 2, (0.8 + 0.937) / 2))
    assert recipe.rates(5, 0) == recipe.rates(5, 99) == pytest.approx((0.00505, 0.00505, 0.937))
    assert training.Recipe(utils.Hyp(), 12, 16, 1600, cosine=True).rates(4, 0).weights == pytest.approx(
        0.01 * (1 - 0.99 / 4)
    )
    assert recipe.ema_decay(2000) == pytest.approx(0.9999 * (1 - 1 / math.e))
    assert training.Recipe(utils.Hyp(), 1, 24, 48).weight_decay == pytest.approx(0.0005 * 72 / 64)


@pytest.mark.parametrize("epoch", range(5))
def test_every_batch_counts_once_and_a_resume_groups_them_alike(epoch):
    recipe = training.Recipe(utils.Hyp(), epochs=5, batch_size=8, image_count=301)
    steps = list(recipe.steps(epoch, 0))
    assert [number for step in steps for number in step] == list(range(38))
    assert list(recipe.steps(epoch, steps[2].start)) == steps[2:]


def test_one_epoch_is_a_sensible_run_under_our_recipe():
    recipe = training.Recipe(utils.hyp.load_hyp(utils.TrainOptions())[0], 1, 8, 400)
    rates = [recipe.rates(0, batch).weights for batch in range(50)]
    assert min(rates) > 0 and max(rates) > 0.7 * recipe.hyp.lr0 > 5 * rates[-1]
    assert recipe.ema_decay(50) < 0.9


@pytest.mark.parametrize("shape", [(16, 8, 3, 3), (48, 16, 1, 1)])
def test_muon_is_close_to_torchs_on_the_flattened_kernel(shape):
    torch.manual_seed(0)
    kernel = torch.zeros(shape, requires_grad=True)
    matrix = torch.zeros(shape[0], math.prod(shape[1:]), requires_grad=True)
    ours = optimizer.Muon([{"params": [kernel], "lr": 0.01, "weight_decay": 0.1}])
    theirs = torch.optim.Muon([matrix], lr=0.01, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        kernel.grad = torch.randn(shape)
        matrix.grad = kernel.grad.flatten(1).clone()
        ours.step()
        theirs.step()
    assert (kernel.flatten(1) - matrix).norm() < 0.3 * matrix.norm()  # each is about a fifth from the exact one


@pytest.mark.parametrize("rows, columns, scale", [(32, 96, 1), (96, 32, 1e-4), (32, 32, 1e4)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_their_values(rows, columns, scale):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(rows, columns), full_matrices=False)
    matrices = torch.stack([left * torch.logspace(0, -1.8, 32) @ right * scale, torch.zeros(rows, columns)])
    result, of_zeros = optimizer.orthogonalise(matrices)
    values = left.T @ result @ right.T
    assert (values - torch.eye(32)).abs().max() < 0.29 and (values - values.diag().diag()).abs().max() < 0.01
    assert not of_zeros.any()


def test_only_kernels_decay():
    step, model = make_step()
    before = copy.deepcopy(dict(model.named_parameters()))
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    step.optimizer.step(RATES)
    assert all(
        torch.equal(parameter, before[name]) == (parameter.ndim == 1) for name, parameter in model.named_parameters()
    )


def test_the_memory_probe_scales_and_leaves_the_statistics_alone():
    _, model = make_step()
    before = copy.deepcopy(model.state_dict())
    small, large = (batch_size.fitting_images(model, CPU, "off", side, 10**9) for side in (320, 640))
    assert small / large == pytest.approx(4, rel=0.1)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

"""Putting a step together from a model and its loss."""

from torch import nn

from boxwright.utils.training import checkpoint
from boxwright.utils.training.ema import Ema
from boxwright.utils.training.graphs import Choice, Graphs
from boxwright.utils.training.loss import Loss
from boxwright.utils.training.network import Execution, build_network
from boxwright.utils.training.optimizer import Optimizer
from boxwright.utils.training.recipe import Recipe
from boxwright.utils.training.scaler import Scaler
from boxwright.utils.training.state import TrainingState
from boxwright.utils.training.step import Step


def build_step(
    model: nn.Module, loss: Loss, recipe: Recipe, execution: Execution, choice: Choice, precision: str
) -> tuple[TrainingState, Step]:
    """The state that training starts from, and the step that changes it. The model must be on its device."""
    world = execution.world
    if world.size > 1:  # a node may have another file under the name of --weights
        model.load_state_dict(world.decide(lambda: checkpoint.host_copy(model.state_dict())))
    hyp, outer_kernels = recipe.hyp, model.outer_kernels()  # type: ignore[operator]
    backbone = model.backbone
    rate_shares = dict.fromkeys(backbone.parameters(), hyp.backbone_lr) if isinstance(backbone, nn.Module) else None
    optimizer = Optimizer(model, hyp.optimizer, recipe.weight_decay, outer_kernels, hyp.muon_rows, rate_shares)
    state = TrainingState(model, Ema(model, optimizer), optimizer, Scaler(precision))
    network = build_network(model, loss, execution, replayed=choice.enabled)
    graphs = Graphs(execution.devices[0], world, choice.enabled, choice.required)
    is_optimised = execution.compile or choice.enabled
    return state, Step(network, optimizer, state.ema, state.scaler, graphs, hyp.clip_norm, is_optimised)

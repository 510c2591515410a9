"""Train and score the models of both papers.

    python train.py                                                  SGN-SHA on the built-in data
    python train.py --method sgn_sha --dataset ntu60 --split xview
    python train.py --method conmlp --loss ntxent --dataset ucla     pre-train, then probe
    python train.py --flops --method conmlp --dataset ntu60

    result = train(TrainConfig(method="conmlp", recipe="tuned", data=DataConfig("ucla"), overrides={"steps": 400}))
    print(result.metrics["top1"], result.model.predict("clip.json"))

    1. recipes     each paper's hyperparameters
    2. tables      schedules, optimizers, losses and methods: a new one is one row
    3. training    the loss, and one loop for cross-entropy, contrastive pre-training and the probe
    4. a run       train(): configure, train, probe, score, save
    5. a model     load it, score it, count its cost
    6. the command

    clips -> data.make_batch -> network -> logits -> cross-entropy                        (the SGNs)
                             -> network.encode -> head -> contrastive loss, then a probe  (ConMLP)

Axes: N clips in a dataset, B clips in a batch, D features, K classes.
Marks: [paper] stated there, [code] read in the authors' code, [ours] our reading.
"""

import argparse
import copy
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:
    import conmlp
    import data
    import losses
    import sgn_sha
    from support import UsageError, check_choice, cli, console, seeding, serialization, speed, stgcn
    from support.config import DataConfig, Recipe, ResolvedConfig, RuntimeConfig, SkeletonSpec, TrainConfig
    from support.datasets import inspection, splits
    from support.evaluation import metrics, report, scoring
    from support.formats import reader
    from support.inference import detector, ood, proposals
    from support.inference.model import TrainedModel
    from support.inference.predictor import Predictor, average_outputs
    from support.training import checkpoint, flops, muon, recipe_adaptation, run_directory, transfer
    from support.training.distributed import init_distributed, resolve_device
    from support.training.run_context import RunContext, TensorFn, open_run
else:  # installed, as nanoskel.train
    from . import conmlp, data, losses, sgn_sha
    from .support import UsageError, check_choice, cli, console, seeding, serialization, speed, stgcn
    from .support.config import DataConfig, Recipe, ResolvedConfig, RuntimeConfig, SkeletonSpec, TrainConfig
    from .support.datasets import inspection, splits
    from .support.evaluation import metrics, report, scoring
    from .support.formats import reader
    from .support.inference import detector, ood, proposals
    from .support.inference.model import TrainedModel
    from .support.inference.predictor import Predictor, average_outputs
    from .support.training import checkpoint, flops, muon, recipe_adaptation, run_directory, transfer
    from .support.training.distributed import init_distributed, resolve_device
    from .support.training.run_context import RunContext, TensorFn, open_run

# ---------------------------------------------------------------------------------------------
# 1. Recipes. support/config.py lists a Recipe's fields. A run prints each one that it adapts to the data.


def sgn_recipe(loss: str, dataset: str, split: str | None) -> Recipe:
    """All from SGN's code. Its only augmentation is a rotation, and a wider one if the test camera is new."""
    angle = 0.5 if split and "view" in split else 0.3
    view = data.View(frames=20, rotate=(angle, angle, angle))
    return Recipe(
        view, "adam", lr=0.001, weight_decay=0.0001, schedule="milestones", batch_size=64, epochs=120, smoothing=0.1
    )


def sha_recipe(loss: str, dataset: str, split: str | None) -> Recipe:
    """SGN-SHA 4.2. Where it is silent it inherits from SGN: sampling, augmentation and label smoothing [ours]."""
    # The learning rate is 0.001 on NTU and 0.01 on NW-UCLA [paper], which we take for any small dataset [ours].
    lr = 0.001 if dataset.startswith("ntu") else 0.01
    return replace(sgn_recipe(loss, dataset, split), lr=lr, weight_decay=0.0005, schedule="exponential")


def conmlp_recipe(loss: str, dataset: str, split: str | None) -> Recipe:
    """ConMLP 4.2. Its "5000 epochs" are 5,000 steps: an epoch there is one random batch [code]."""
    view = data.View(frames=300, num_persons=2, zero_pad=True)  # every frame of both persons, and then zeros [code]
    if LOSSES[loss].contrastive:  # the two augmentations of 3.1. The cross-entropy baseline has none (4.4)
        view = replace(view, shear=1.0, reverse=True)
    return Recipe(
        view, "sgd", lr=0.001, weight_decay=0.0005, schedule="cosine", batch_size=512, steps=5000, dropout=0.6
    )


# Neither paper says how its probe is trained [ours]. It reads standardized features, so one recipe fits all.
PROBE = Recipe(
    data.View(), "adamw", lr=0.01, weight_decay=0.01, schedule="cosine", batch_size=256, epochs=20, steps=1000
)

# The tuned recipe is not the papers': the same layers, with another input, augmentation and optimizer [ours].
# It was chosen on validation splits, and docs/results.md says what each part contributes.
TUNED = Recipe(
    data.TUNED_VIEW, "muon", lr=0.012, weight_decay=0.2, schedule="warmup_cosine", batch_size=32,
    steps=900, length_factor=16, smoothing=0.1, temperature=0.2, augment_probe=True, augment_decay=0.5,
)  # fmt: skip
# Given enough labeled clips, the SGNs learn more in less time from a richer input. On a few hundred they score lower.
MIN_LARGE_DATASET = 800
TUNED_LARGE = replace(
    TUNED, view=data.TOKEN_VIEW, steps=1200, length_factor=20, augment_decay=0.6, full_offset_epochs=100, dropout=0.0
)
TUNED_RESNET = replace(
    TUNED, view=replace(TUNED.view, frames=8, concat_persons=False, motion_sampling=0.0, trim_idle=False),
    optimizer="adamw", lr=0.004, epochs=120, steps=2000, length_factor=0.0, augment_decay=0.0,
)  # fmt: skip
TUNED_MLP = replace(
    TUNED_RESNET, view=replace(TUNED_RESNET.view, warp=0.4, motion_sampling=0.8, sorted_features=True),
    optimizer="muon", lr=0.006, weight_decay=0.3, batch_size=128, steps=900, dropout=0.0, normalize_input=True,
    mlp_head=True,
)  # fmt: skip


def get_paper_recipe(method: str, loss: str, dataset: str, split: str | None) -> Recipe:
    return METHODS[method].paper(loss, dataset, split)


def get_tuned_recipe(method: str, loss: str, dataset: str = "", split: str | None = None) -> Recipe:
    """It is the same on every dataset."""
    recipe = METHODS[method].tuned
    if not LOSSES[loss].contrastive:
        return recipe
    # The two views of a clip must differ enough that matching them takes a representation of the action.
    rotate = (0.3, 1.05 if LOSSES[loss].supervised else 3.14, 0.3)
    return replace(recipe, view=replace(recipe.view, rotate=rotate, motion_scale=0.4, joint_offset=0.12))


RECIPES = {"paper": get_paper_recipe, "tuned": get_tuned_recipe}

# ---------------------------------------------------------------------------------------------
# 2. Tables. A new schedule, optimizer, loss or model takes one row here: see docs/changing.md.


def get_cosine_factor(step: int, num_steps: int) -> float:
    return (1 + math.cos(math.pi * (step / num_steps))) / 2  # from 1 down to 0


# (step, the run's number of steps, steps per epoch) -> the factor on the recipe's learning rate.
SCHEDULES: dict[str, Callable[[int, int, int], float]] = {
    # SGN: x 0.1 after 60, 90 and 110 of its 120 epochs [code]; in a run of another length, after the same fractions.
    "milestones": lambda step, total, _: 0.1 ** sum(120 * step >= epoch * total for epoch in (60, 90, 110)),
    # SGN-SHA 4.2: 0.93^epoch. An epoch counts as at least NW-UCLA's 15 steps, or a dataset
    # of one batch would be left with no learning rate after a few dozen steps [ours].
    "exponential": lambda step, _, per_epoch: 0.93 ** (step // max(per_epoch, 15)),
    "cosine": lambda step, total, _: get_cosine_factor(step, total),  # ConMLP 4.2
    "constant": lambda *_: 1.0,  # ConMLP 4.5 compares the cosine with this
    # A linear warm-up over the first 5% of the steps [ours].
    "warmup_cosine": lambda step, total, _: get_cosine_factor(step, total) * min(1, (step + 1) / (0.05 * total)),
}

# Each is called with the named parameters, lr and weight_decay. Fused: one pass over the weights for an update.
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "sgd": partial(torch.optim.SGD, momentum=0.9, fused=True),  # ConMLP 4.2
    "adam": partial(torch.optim.Adam, fused=True),  # adds the weight decay to the gradient, as the SGNs have it
    "adamw": partial(torch.optim.AdamW, fused=True),  # shrinks the weights directly
    "muon": muon.Muon,  # the tuned recipe's
}


class Loss(NamedTuple):
    fn: Callable[[Tensor, Any, Recipe], Tensor]  # (outputs, labels, recipe) -> a scalar
    contrastive: bool  # the outputs are z (2B, 128) of two views of each clip, and not logits (B, K). A probe follows
    supervised: bool  # if not, `labels` is None, and every training clip is used even under --labels


def compute_cross_entropy(logits: Tensor, labels: Tensor, recipe: Recipe) -> Tensor:
    """The SGNs' loss. Label smoothing takes a fraction of the target from the true class, and spreads it over all K."""
    return F.cross_entropy(logits, labels, label_smoothing=recipe.smoothing)


def compute_nt_xent(z: Tensor, labels: None, recipe: Recipe) -> Tensor:
    """ConMLP Eq. 1: a clip's other view is its one positive."""
    z1, z2 = z.chunk(2)
    return losses.nt_xent(z1, z2, recipe.temperature)


def compute_supcon(z: Tensor, labels: Tensor, recipe: Recipe) -> Tensor:
    """ConMLP Eq. 2: every view of the same class is a positive."""
    return losses.supcon(z, labels, recipe.temperature)


LOSSES = {
    "ce": Loss(compute_cross_entropy, contrastive=False, supervised=True),
    "ntxent": Loss(compute_nt_xent, contrastive=True, supervised=False),
    "supcon": Loss(compute_supcon, contrastive=True, supervised=True),
}


class Method(NamedTuple):
    network: Callable[..., nn.Module]  # it has forward(), a linear `classifier`, and for a contrastive loss encode()
    loss: str  # unless --loss names another
    paper: Callable[[str, str, str | None], Recipe]
    tuned: Recipe
    demo_steps: int = 250  # on the built-in data, which is there only to show that the code works
    mlp_head: bool = False  # does its projection head have a hidden layer? ConMLP 4.3
    tuned_large: Recipe | None = None  # replaces `tuned` from MIN_LARGE_DATASET labeled clips on


METHODS = {
    "sgn_sha": Method(sgn_sha.SGNSHA, "ce", sha_recipe, TUNED, tuned_large=TUNED_LARGE),
    "sgn": Method(sgn_sha.SGN, "ce", sgn_recipe, TUNED, tuned_large=TUNED_LARGE),
    "conmlp": Method(conmlp.ConMLP, "ntxent", conmlp_recipe, TUNED_MLP, demo_steps=500),
    "resnet50": Method(conmlp.ResNet50, "ntxent", conmlp_recipe, TUNED_RESNET, demo_steps=50, mlp_head=True),
    # The baseline of both papers:
    "stgcn": Method(stgcn.STGCN, "ce", stgcn.stgcn_recipe, TUNED, demo_steps=50, tuned_large=TUNED_LARGE),
}


def get_learning_rate(recipe: Recipe, step: int, num_steps: int, steps_per_epoch: int) -> float:
    return recipe.lr * SCHEDULES[recipe.schedule](step, num_steps, steps_per_epoch)


def make_optimizer(module: nn.Module, recipe: Recipe, lr: float | Tensor, precision: str) -> torch.optim.Optimizer:
    optimizer = OPTIMIZERS[recipe.optimizer](module.named_parameters(), lr=lr, weight_decay=recipe.weight_decay)
    if isinstance(optimizer, muon.Muon) and precision == "bf16":
        optimizer.dtype = torch.bfloat16
    return optimizer


def make_network(config: ResolvedConfig, num_classes: int) -> Any:
    """A network's constructor names the arguments that it needs, out of these."""
    shape = config.input_shape  # (T, J, C), or (T, M, J, C) if the view has an axis of persons
    constructor_args = dict(
        num_classes=num_classes, shape=shape, frames=shape[0], num_joints=shape[-2], coords=shape[-1],
        edges=config.edges,  # (joint, parent) for each bone
        heads=config.heads,  # SGN-SHA's Table 3
        width=config.width,  # ConMLP's Table 8
        dropout=config.recipe.dropout, standardise=config.recipe.normalize_input,
    )  # fmt: skip
    constructor = METHODS[config.method].network
    names = inspect.signature(constructor).parameters
    if "edges" in names and not config.view.parents:
        raise UsageError(f"{config.method} needs the skeleton's edges: name the joint layout with --layout")
    network = constructor(**{name: value for name, value in constructor_args.items() if name in names})
    if not config.disable_fast_paths:
        speed.accelerate(network)  # faster kernels beneath nn.Linear, for the same sums
    return network


# ---------------------------------------------------------------------------------------------
# 3. Training


class TrainingModule(nn.Module):
    """The network as a loss sees it: ending in its classifier, or in a projection head (ConMLP 3.3)."""

    def __init__(self, network: Any, config: ResolvedConfig) -> None:
        super().__init__()
        self.net, self.head = network, None
        if LOSSES[config.loss].contrastive:  # the head serves pre-training only, and is not saved with the model
            hidden = METHODS[config.method].mlp_head or config.recipe.mlp_head
            self.head = conmlp.ProjectionHead(network.classifier.in_features, hidden)

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x) if self.head is None else self.head(self.net.encode(x))  # (B, K), or z (B, 128)


def compute_loss(
    forward: TensorFn, clips: data.Clips, config: ResolvedConfig, device: str, index: Tensor,
    strength: float | Tensor = 1.0,
) -> Tensor:  # fmt: skip
    """From a batch's indices (B,) to its loss: augment, encode, compare."""
    loss = LOSSES[config.loss]
    if loss.contrastive:
        index = index.repeat(2)  # ConMLP 3.1: each clip twice, and each copy with its own augmentation
    x = data.make_batch(clips, index, config.view, strength=strength)

    # Only the network may run in bfloat16. Batches do not: at 3 m from the camera, its resolution is 16 mm.
    with torch.autocast(device, torch.bfloat16, enabled=config.precision == "bf16"):
        outputs = forward(x).float()

    labels = clips.labels[index].to(outputs.device) if loss.supervised else None
    return loss.fn(outputs, labels, config.recipe)


def train_step(loss_fn: TensorFn, optimizer: torch.optim.Optimizer, index: Tensor) -> Tensor:
    loss = loss_fn(index)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def fit(
    name: str, module: nn.Module, loss_fn: Callable[..., Tensor], labels: Tensor, recipe: Recipe, run: RunContext,
    validate: Callable[[], float] | None = None,
) -> None:  # fmt: skip
    """The loop. Stages differ only in `loss_fn`, which takes a batch's indices into `labels` (N,) to its loss."""
    batch_size = min(recipe.batch_size, len(labels))
    steps_per_epoch = len(labels) // batch_size  # the few clips left over differ from epoch to epoch
    num_steps = recipe.get_num_steps(len(labels))
    lr = torch.tensor(recipe.lr, dtype=torch.float32, device=run.device)  # the optimizer reads it at each step
    optimizer = make_optimizer(module, recipe, lr, run.config.precision)
    strength = torch.ones((), device=labels.device)  # of the augmentation
    loss_fn = partial(loss_fn, strength=strength)
    module.train()
    step_fn = run.wrap_cuda_graph(partial(train_step, loss_fn, optimizer), optimizer, labels)  # on a CPU, a no-op

    # StageState logs progress and saves checkpoints. With --resume, stage.step is the first step to run.
    with run.open_stage(name, module, optimizer, num_steps, batch_size) as stage:
        permutation = None
        for step in range(stage.step, num_steps):
            # Shuffle once an epoch, and slice this step's batch from that permutation.
            epoch, batch = divmod(step, steps_per_epoch)
            if batch == 0 or permutation is None:
                run.set_seed(name, seeding.EPOCH, epoch)
                permutation = torch.randperm(len(labels), device=labels.device)
            index = permutation[batch * batch_size : (batch + 1) * batch_size]  # (B,)
            # Each step has its own seed, so a resumed run draws what an uninterrupted one would have.
            run.set_seed(name, step)
            lr.fill_(get_learning_rate(recipe, step, num_steps, steps_per_epoch))
            strength.fill_(1 - recipe.augment_decay * step / num_steps)

            stage.record_loss(step_fn(index))
            if validate and stage.is_at_decile:
                stage.validation.append((stage.step, validate()))
            stage.end_step()


def train_probe(name: str, model: TrainedModel, clips: data.Clips, features: Tensor, run: RunContext) -> None:
    """ConMLP 3.5: freeze the encoder, and train a linear classifier on its `features` (N, D) of `clips`.

    A linear layer can add little of its own, so its score measures the features.
    """
    run.set_seed(name)
    labels = clips.labels.to(features.device)
    if model.config.recipe.augment_probe:  # up to 20 views of each clip. The encoder is frozen: each is encoded once
        num_views = min(20, math.ceil(20_000 / len(clips)))
        index = torch.arange(len(clips)).repeat(num_views)
        features, labels = model.encode_augmented(clips.select(index)), labels[index]
    # Standardized features let one learning rate serve every encoder, whatever the scale of its outputs [ours].
    mean, std = features.mean(dim=0), features.std(dim=0) + 1e-6  # (D,)
    probe = nn.Linear(features.shape[1], len(model.classes)).to(features.device)

    def loss_fn(index: Tensor, strength: Tensor) -> Tensor:
        return F.cross_entropy(probe((features[index] - mean) / std), labels[index])

    fit(name, probe, loss_fn, labels, PROBE, run)
    # W (f - mean) / std + b is itself linear in f, so the model needs no layer for the standardization.
    weight = probe.weight / std
    model.network.classifier.load_state_dict({"weight": weight, "bias": probe.bias - weight @ mean})


def compute_metrics(probabilities: Tensor, targets: Tensor) -> dict[str, Any]:
    """Top-1 of probabilities (N, K): every test clip once, with the final weights.

    SGN's code reports its best epoch on the test set, and ConMLP's its best test batch [code]. Both are optimistic.
    """
    predictions, K = probabilities.argmax(dim=1), probabilities.shape[1]
    # SGN-SHA's Fig. 3: row i, column j counts the clips of class i that were predicted as class j.
    confusion = (targets * K + predictions).bincount(minlength=K * K).view(K, K)
    top1 = metrics.compute_accuracy(predictions, targets)
    return dict(top1=top1, correct=int(confusion.trace()), total=len(targets), confusion=confusion.tolist())


def validate_model(model: TrainedModel, clips: data.Clips, labeled: data.Clips, validation: data.Clips) -> float:
    """Top-1 on the validation set if training ended here. It works on a copy, so that training is unaffected."""
    model = replace(model, network=copy.deepcopy(model.network))
    model.update_batch_norm(clips)
    output = model.encode(validation)
    predictions = output.logits.argmax(dim=1)
    if LOSSES[model.config.loss].contrastive:  # there is no classifier yet
        predictions = metrics.predict_knn(model.encode(labeled).features, labeled.labels, output.features)
    return metrics.compute_accuracy(predictions, validation.labels) or 0.0


def evaluate_encoder(
    model: TrainedModel, labeled: data.Clips, test: data.Clips, features: Tensor, test_features: Tensor, run: RunContext
) -> dict[str, Any]:
    """Three checks of a probe's score [ours]: kNN, an untrained encoder, and collapse."""
    config = model.config
    knn_predictions = metrics.predict_knn(features, labeled.labels, test_features)

    # Baseline: the same probe on a randomly initialized encoder, reported as top1_untrained.
    torch.manual_seed(config.seed)
    untrained = replace(model, network=make_network(config, len(model.classes)).to(run.device))
    untrained.update_batch_norm(labeled)
    train_probe(seeding.UNTRAINED_PROBE, untrained, labeled, untrained.encode(labeled).features, run)
    untrained_predictions = untrained.encode(test).logits.argmax(dim=1)

    # If every clip has the same z, the loss is a constant: ln(2B - 1) for both of ConMLP's.
    collapsed_loss, history = math.nan, None
    if seeding.PRETRAIN in run.stages:
        history = run.stages[seeding.PRETRAIN].losses
        z = F.normalize(torch.ones(2 * run.stages[seeding.PRETRAIN].batch_size, 128))
        collapsed_loss = float(LOSSES[config.loss].fn(z, torch.zeros(len(z), dtype=torch.long), config.recipe))
    return dict(
        top1_knn=metrics.compute_accuracy(knn_predictions, test.labels),
        top1_untrained=metrics.compute_accuracy(untrained_predictions, test.labels),
        collapsed=metrics.has_collapsed(features, history, collapsed_loss),
    )


# ---------------------------------------------------------------------------------------------
# 4. A run


class TrainResult(NamedTuple):
    metrics: dict[str, Any]  # the content of result.json. Under torchrun it is empty, except on rank 0
    model: Predictor  # what load_model() returns. Its `network` is the nn.Module


def fill_defaults(config: TrainConfig, pretrained: TrainedModel | None = None, recipe_name: str = "") -> TrainConfig:
    """Name the method, loss, recipe and data that `config` leaves open, and check the request before any work."""
    if pretrained:
        config = transfer.inherit_train_config(config, pretrained)
    data_config, method = config.data.with_defaults(), config.method or "sgn_sha"
    recipe_name = config.recipe or recipe_name or ("tuned" if data_config.dataset in ("custom", "uiprmd") else "paper")
    check_choice("--method", method, METHODS)
    check_choice("--recipe", recipe_name, RECIPES)
    loss = config.loss or METHODS[method].loss
    check_choice("--loss", loss, LOSSES)
    config = replace(config, method=method, loss=loss, recipe=recipe_name, data=data_config)

    recipe = recipe_adaptation.apply_overrides(get_recipe(config), config.overrides)
    check_choice("--optimizer", recipe.optimizer, OPTIMIZERS)
    check_choice("--schedule", recipe.schedule, SCHEDULES)
    constructor_args = inspect.signature(METHODS[method].network).parameters
    recipe_adaptation.check_overrides(
        config, recipe, constructor_args, LOSSES[loss].contrastive, METHODS[method].mlp_head
    )
    return config


def get_recipe(config: TrainConfig) -> Recipe:
    return RECIPES[config.recipe](config.method, config.loss, config.data.dataset, config.data.split)


def resolve_config(
    config: TrainConfig, skeleton: SkeletonSpec, clips: data.Clips | None = None, pretrained: TrainedModel | None = None
) -> ResolvedConfig:
    """The named recipe, adapted to the training clips, with the overrides applied."""
    method, recipe = METHODS[config.method], get_recipe(config)
    is_large = len(clips) * config.label_fraction >= MIN_LARGE_DATASET if clips else config.data.dataset != "uiprmd"
    if method.tuned_large and recipe == method.tuned and is_large:
        print(f"recipe: the tuned one for {MIN_LARGE_DATASET} or more labeled clips")
        recipe = method.tuned_large
    recipe = recipe_adaptation.adapt_recipe(recipe, config, skeleton, clips, pretrained, method.demo_steps)
    return recipe_adaptation.make_resolved_config(config, recipe, skeleton, pretrained)


def train(config: TrainConfig) -> TrainResult:
    """One run. ConMLP's Fig. 1 has two stages; with cross-entropy, as in the SGNs, the first is the only one."""
    if config.data.folds and not config.data.fold:
        raise UsageError("train() runs one fold: set DataConfig.fold, or call run_experiment() for all of them")
    pretrained = load_pretrained(config)
    with open_run(config.runtime) as run:  # the device, torchrun's process group, the directory's lock, its checkpoint
        request = fill_defaults(config, pretrained, run.old_config.recipe_name if run.old_config else "")
        dataset = run.load_dataset(request.data, pretrained.config.skeleton if pretrained else None)
        if pretrained and config.data.folds:
            transfer.check_fold_is_unseen(pretrained, dataset, config.data.fold)
        if run.old_config:  # a run that an earlier release began continues with that release's recipe
            resolved = recipe_adaptation.make_resolved_config(
                request, run.old_config.recipe, dataset.skeleton, pretrained, run.old_config
            )
        else:
            resolved = resolve_config(request, dataset.skeleton, dataset.train.clips, pretrained)
        loss, is_frozen = LOSSES[resolved.loss], bool(config.probe)
        has_label = splits.sample_stratified(dataset.train.clips.labels, resolved.label_fraction, resolved.seed)

        torch.manual_seed(resolved.seed)
        network = make_network(resolved, len(dataset.classes))
        cost = flops.count_cost(network, resolved.input_shape)
        label_used = has_label & (loss.supervised and not is_frozen)
        model = transfer.init_model(network, resolved, request, dataset, label_used, pretrained).to(run.device)
        run.start(resolved, dataset, cost)
        if run.is_finished and run.directory:
            return TrainResult(serialization.load_result(run.directory / "result.json"), load_model(run.directory))
        all_clips, test = run.move_clips(dataset.train.clips), dataset.test.clips
        labeled = all_clips.select(has_label)

        # Stage 1: the encoder. A self-supervised loss reads no label, so it learns from every clip even under --labels.
        if not is_frozen:  # --probe brings an encoder that is already trained
            clips = labeled if loss.supervised else all_clips
            module = TrainingModule(network, resolved)
            loss_fn = partial(compute_loss, run.wrap_module(module), clips, resolved, run.device.type)
            is_validating = resolved.split_config.validate and run.distributed.rank == 0
            validate = partial(validate_model, model, clips, labeled, test) if is_validating else None
            name = seeding.PRETRAIN if loss.contrastive else seeding.TRAIN
            fit(name, module, loss_fn, clips.labels, resolved.recipe, run, validate)
            if run.distributed.rank > 0:  # under torchrun, what follows is fast and is left to one process
                return TrainResult({}, Predictor([model]))
            # BatchNorm's running averages start at variance 1, and lag behind the weights. A velocity's variance
            # is near 0.0001, so after a short run they are still wrong, and the score with them: recompute them [ours].
            model.update_batch_norm(clips)

        # Stage 2: an encoder that was trained without a classifier gets one.
        is_probed = is_frozen or loss.contrastive
        if is_probed:
            features = model.encode(labeled).features  # (N, D)
            train_probe(seeding.PROBE, model, labeled, features, run)

        # Two additions for inference [ours]; neither changes which class wins. The first scales down the probabilities
        # of a clip that is unlike any training clip, and the second detects actions in untrimmed recordings.
        run.set_seed(seeding.OOD_DETECTOR)
        model.ood_detector = ood.fit_ood_detector(labeled, resolved.view).to(run.device)
        recordings = dataset.train.recordings if has_label.all() else []  # their annotations are labels
        num_windows = proposals.get_window_budget(run.count_samples())
        annotations = detector.load_annotations(model, recordings)
        model.proposal_head = proposals.train_proposal_head(
            model, dataset.train.clips.select(has_label), annotations, num_windows
        )
        model.record_reference(labeled)

        # The score. A clip's logits are the mean over its views (data.scoring_views).
        output = model.encode(test)
        probabilities = average_outputs([output])  # (N, K)
        result = compute_metrics(probabilities, test.labels)
        if is_probed:
            result |= evaluate_encoder(model, labeled, test, features, output.features, run)

        result["labelled_clips"] = transfer.count_labeled_clips(dataset, has_label, pretrained)
        result |= scoring.describe_scoring(request.data, dataset, Predictor([model]), probabilities)
        return TrainResult(run.save_results(model, result, probabilities, dataset), Predictor([model]))


def run_experiment(config: TrainConfig, num_seeds: int = 1) -> dict[str, Any]:
    """One train() for each seed and fold. Returns the metrics of a single run, or the summary of several."""
    report.check_num_seeds(num_seeds, config.data)
    if num_seeds == 1 and not config.data.folds:
        return train(config).metrics
    seeds, results = range(config.seed, config.seed + num_seeds), {}
    with open_run(config.runtime, has_subruns=True) as experiment:
        report.check_summary_is_covered(experiment.directory, seeds)
        for seed in seeds:
            fold, num_folds = (1, 1) if config.data.folds else (0, 0)
            while fold <= num_folds:
                name = f"seed{seed}-fold{fold}" if fold else f"seed{seed}"
                runtime = replace(config.runtime, output_directory=experiment.directory and experiment.directory / name)
                results[name] = train(
                    replace(config, seed=seed, data=replace(config.data, fold=fold), runtime=runtime)
                ).metrics
                if fold:  # with one fold for each group, only the data can tell how many there are
                    num_folds = experiment.distributed.broadcast(results[name].get("num_folds", config.data.folds))
                fold += 1
        return report.save_summary(experiment.directory, results) if experiment.distributed.rank == 0 else {}


# ---------------------------------------------------------------------------------------------
# 5. A model


def load_trained_model(path: str | Path, plain: bool = False) -> TrainedModel:
    """On the CPU. `path` is a model.pt, or a run's directory."""
    payload = serialization.load_payload(Path(path, "model.pt") if Path(path).is_dir() else Path(path), "model")
    with serialization.report_code_mismatch(path):
        config = replace(ResolvedConfig.from_dict(payload["settings"]), disable_fast_paths=plain)
        with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random numbers as they were
            network = make_network(config, len(payload["classes"]))
        return TrainedModel.from_payload(payload, str(path), network, config)


def load_pretrained(config: TrainConfig) -> TrainedModel | None:
    """A frozen encoder needs the code that trained it. Fine-tuning may follow an edit."""
    if config.probe:
        return load_model(config.probe).models[0]
    return load_trained_model(config.finetune) if config.finetune else None


def load_model(*paths: str | Path, device: str | torch.device = "cpu", plain: bool = False) -> Predictor:
    """Open one model.pt (or a run's directory), or several as an ensemble. It has predict() and embed()."""
    if not plain:
        speed.raise_mmap_threshold()
    models = [load_trained_model(path, plain) for path in paths]
    for model in models:
        model.check_reference()
    return Predictor([model.to(device) for model in models])


def read_clip(path: str | Path, values: str = "") -> np.ndarray:
    """Any one clip that a user has -> float32 (T, M, J, C): gaps filled, not centered. `values` is --values."""
    return reader.read_path(path, reader.ReadOptions(values)).x


def evaluate(
    predictor: Predictor, data_config: DataConfig | None = None, runtime: RuntimeConfig | None = None
) -> dict[str, Any]:
    """--eval: score the test clips of the data that the model was trained with, unless `data_config` names others."""
    runtime = runtime or RuntimeConfig()
    data_config = transfer.inherit_data_config(data_config or DataConfig(), predictor.models[0]).with_defaults()
    with open_run(runtime) as run:
        dataset, outputs = scoring.encode_test_set(data_config, predictor, runtime.num_workers)
        probabilities = average_outputs(outputs)
        result = compute_metrics(probabilities, dataset.test.clips.labels)
        result |= scoring.describe_scoring(data_config, dataset, predictor, probabilities)
        result["checkpoints"] = [model.path for model in predictor.models]
        if run.directory:
            report.write_results(run.directory, result, probabilities, dataset)
            print(f"saved result.json and predictions.csv in {run.directory}")
    return result


def resolve_benchmark_config(config: TrainConfig) -> ResolvedConfig:
    """The config of a run on a benchmark, without reading its clips."""
    config = fill_defaults(config)
    _, M, J, C = data.BENCHMARKS[config.data.dataset].shape
    return resolve_config(config, SkeletonSpec(J, C, kinect=True, num_persons=M))


def print_costs(config: ResolvedConfig, num_classes: int) -> None:
    """SGN-SHA's Table 1 and ConMLP's Table 9. Each model counts its own layers by hand, in costs().

    One multiply-accumulate (MAC) is two FLOPs. ConMLP's paper counts FLOPs, and SGN-SHA's "GFLOPs" are MACs.
    """
    module = TrainingModule(make_network(config, num_classes), config)
    print(f"{config.method} on {config.dataset}: one view {config.input_shape}, {num_classes} classes.")
    # A hand count goes stale when its model is edited, so torch's counter must agree before it is printed.
    cost = flops.count_cost(module.net, config.input_shape)
    if cost.mismatch:
        flops.print_cost_table("total, by torch's counter", [("encoder + classifier", cost.params, cost.macs)])
        print(f"\nnote: {cost.mismatch}")
        return
    *encoder, classifier = module.net.costs()
    head = module.head.costs() if module.head else []
    flops.print_cost_table("layer", [*encoder, *head, classifier])

    # Pre-training runs the encoder and the head. Scoring runs the encoder and the classifier.
    parts = {"encoder": encoder, "encoder + head": encoder + head, "encoder + classifier": [*encoder, classifier]}
    if not head:
        del parts["encoder + head"]
    totals = [(name, sum(row[1] for row in rows), sum(row[2] for row in rows)) for name, rows in parts.items()]
    flops.print_cost_table("total", totals)
    flops.print_reported_costs(config.method)


# ---------------------------------------------------------------------------------------------
# 6. The command. These flags are the ones that the papers' tables vary; support/cli.py adds the rest.


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train, score and use SGN-SHA and ConMLP. No flag is needed.")
    split_names = dict.fromkeys(name for benchmark in data.BENCHMARKS.values() for name in benchmark.splits)
    add = parser.add_argument_group("what to train, and on which data").add_argument
    add("--method", choices=list(METHODS), help="default: sgn_sha")
    add("--loss", choices=list(LOSSES), help="default: ce for the SGNs, ntxent for the others")  # ConMLP's Table 4
    add("--recipe", choices=list(RECIPES), help="default: paper on ucla and NTU, tuned on any other data")
    add("--dataset", choices=[*data.BENCHMARKS, "custom"], help="default: uiprmd, which is built in")
    add("--split", help=f"{', '.join(split_names)} (default: xview for ucla, else xsub)")
    add("--data", nargs="+", metavar="PATH", help="directories, zips, or one file of clips (default: downloads/)")
    add("--flops", action="store_true", help="only print parameters, MACs and FLOPs per layer; needs no data")
    add = parser.add_argument_group("how (defaults come from the recipe)").add_argument
    add("--heads", type=int, help="attention heads of sgn_sha, 1 to 5")  # SGN-SHA's Table 3
    add("--lr", type=float)  # ConMLP's Table 5
    add("--temperature", type=float)  # Table 6
    add("--steps", type=int)  # Table 7
    add("--width", type=int, help="of conmlp's layers (default: 256)")  # Table 8
    add("--schedule", choices=list(SCHEDULES), help="of the learning rate")  # section 4.5
    add("--optimizer", choices=list(OPTIMIZERS))
    add("--epochs", type=int)
    add("--batch-size", type=int, help="clips a step, over all processes")
    add("--seed", type=int, help="default: 0")
    cli.add_flags(parser)
    args = parser.parse_args(argv)
    cli.check_flags(args)
    return args


def run_command(args: argparse.Namespace) -> dict[str, Any] | None:
    """Do what the flags say. Training and --eval return their metrics."""
    config = cli.make_train_config(args)
    if args.flops:
        resolved = resolve_benchmark_config(config)
        print_costs(resolved, data.BENCHMARKS[resolved.dataset].num_classes)
        return None
    if args.inspect:
        print(inspection.describe_path(config.data))
        return None
    if args.checkpoint:
        models = load_model(*args.checkpoint, device=resolve_device(args.device), plain=args.plain).models
        predictor = Predictor(models, config.data.format_spec)
        if args.predict:
            report.print_predictions(predictor, args.predict, args.segments, args.per_person)
            return None
        result = evaluate(predictor, config.data, config.runtime)
        report.print_report(result)
        return result
    with console.ignore_broken_pipe(), init_distributed(resolve_device(args.device)) as distributed:
        if not args.out:
            request = fill_defaults(config, load_pretrained(config))
            directory = distributed.broadcast(run_directory.get_default_output_directory(request, args.resume))
            config = replace(config, runtime=replace(config.runtime, output_directory=directory, resume=args.resume))
        result = run_experiment(config, 1 if args.seeds is None else args.seeds)
        if distributed.rank == 0:
            report.print_report(result)
        return result


def main() -> None:
    with console.exit_on_user_error(), checkpoint.handle_signals():
        args = parse_args()
        if not args.plain:
            speed.keep_freed_memory()
        run_command(args)


if __name__ == "__main__":
    main()

"""Checks of what the model learns from: its targets, its losses and its gradients."""

from __future__ import annotations

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from packattn.model_check.batch import LocatedBatch
from packattn.model_check.examples import Columns
from packattn.model_check.interface import SHIFTED_TARGETS, TARGETS, CallSpy
from packattn.model_check.probe import ModelProbe, ModelResult, random_objective
from packattn.model_check.report import Finding, NotTested
from packattn.model_check.sample import Sample
from packattn.model_check.tolerances import FLOAT32, gradient_error, relative_error
from packattn.packing.examples import IGNORE


class LossChecks:
    """`classes` is the width of the model's main output, and `training` the mode to run it in."""

    def __init__(self, probe: ModelProbe, sample: Sample, classes: int, training: bool) -> None:
        self._probe, self._sample, self._batch = probe, sample, sample.batch
        self._classes, self.training = classes, training
        self.notes: list[str] = []

    def backward(self) -> Finding:
        """Exact, where `gradient` would lose a leak at the ends of long documents in rounding."""
        objective = functools.partial(random_objective, index=1, seed=0)
        try:
            reached = self._probe.reaches(self._batch, objective, None, self.training)
        except RuntimeError:  # a reentrant checkpoint works only with a backward that fills .grad
            if not self.training:
                raise
            self.training = False
            return self.backward()
        reached[self._batch.places[1]] = False
        count = int(reached.sum())
        cause = f"One document's output sends a gradient to {count} of the tokens outside it"
        return Finding("backward", count, 0, cause=cause if count else None)

    def gradient(self) -> Finding:
        """Of a random sum over the outputs, which is a sum over documents whatever the loss is."""
        probe, indices = self._probe, range(len(self._sample.documents))

        def of_all(result: ModelResult) -> Tensor:
            return torch.stack([random_objective(result, i, seed=i) for i in indices]).sum()

        found = probe.gradients(self._batch, of_all, None, self.training)
        expected = dict.fromkeys(found, torch.zeros(()))
        for index in indices:
            of_one = functools.partial(random_objective, index=0, seed=index)
            alone = probe.gradients(self._sample.alone(index), of_one, None, self.training)
            expected = {name: total + alone[name] for name, total in expected.items()}
        return self._judge_gradients("gradient", found, expected)

    def targets(self) -> Finding | None:
        """Whether a document is trained to predict the first token of the next."""
        batch, given = self._batch, self._targets(self._batch)
        ids, segments = (
            batch.columns["input_ids"].cpu().view_as(batch.segment_ids),
            batch.segment_ids,
        )
        starts = F.pad(
            (segments.diff() != 0) & (segments[:, 1:] > 0) & (segments[:, :-1] > 0), (1, 0)
        )
        per_token = {name: x.cpu() for name, x in given.items() if x.shape == segments.shape}
        if not per_token:
            return None
        count, masked = 0, dict(given)
        for name, x in per_token.items():
            shift = -int(name in SHIFTED_TARGETS)
            crossing = starts.roll(shift, 1) & (x == ids.roll(shift, 1))
            count += int(crossing.sum())
            masked[name] = x.masked_fill(crossing, self._ignore_index)
        if count:  # the model may leave them out by itself
            without = self._probe.run(batch, masked, training=self.training).losses
            count *= any(not without[name].equal(x) for name, x in self._losses.items())
        cause = f"{count} targets are the next document's first token. Ignore those in collate"
        return Finding("targets", count, 0, cause=cause if count else None)

    def padding(self) -> Finding | None:
        padding = self._batch.segment_ids == 0
        if not (self._losses and padding.any()):
            return None
        counts = {}
        for name in self._losses:
            objective = functools.partial(_total, names=[name])
            targets = self._targets(self._batch)
            reached = self._probe.reaches(self._batch, objective, targets, self.training)
            if count := int((reached & padding).sum()):
                counts[name] = count
        count = max(counts.values(), default=0)
        cause = f"{count} tokens of padding get a gradient from {' and '.join(counts)}. Mask them"
        return Finding("padding", count, 0, cause=cause if count else None)

    def loss(self) -> Finding | None:
        if not self._expected_losses:
            return None
        expected, tolerance = self._expected_losses, self._probe.tolerances.loss
        error, name = max((relative_error(self._losses[k], x), k) for k, x in expected.items())
        cause = (
            f"{name} is {self._losses[name]:.5g}, and {expected[name]:.5g} with one document in "
            "each row. Take it over real tokens or by document, not by row"
        )
        return Finding("loss", error, tolerance, cause=cause if error > tolerance else None)

    def loss_gradient(self) -> Finding | None:
        if not self._expected_losses:
            return None
        objective = functools.partial(_total, names=list(self._expected_losses))
        found, expected = (
            self._probe.gradients(batch, objective, self._targets(batch), self.training)
            for batch in (self._batch, next(self._sample.padded(self._ignore_index)))
        )
        return self._judge_gradients("loss_gradient", found, expected)

    def _judge_gradients(
        self, name: str, found: dict[str, Tensor], expected: dict[str, Tensor]
    ) -> Finding:
        if not all(x.isfinite().all() for x in expected.values()):
            raise NotTested("gradients, which are not finite even without packing")
        tolerance = self._probe.tolerances.gradient
        # In 16 bits, rounding sends a few tokens to other experts, which may have had no others.
        together = self._probe.is_moe and self._probe.tolerances > FLOAT32
        error, parameter = gradient_error(found, expected, tolerance, together=together)
        return Finding(name, error, tolerance, parameter if error > tolerance else None)

    @functools.cached_property
    def _losses(self) -> dict[str, Tensor]:
        targets = self._targets(self._batch)
        losses = self._probe.run(self._batch, targets, training=self.training).losses
        if not targets:
            losses = {} if self._probe.always_targets else losses
            self.notes.append(
                "the loss on labels: the model takes none, or the batch has none that fit"
            )
        if self._probe.is_moe and len(losses) <= bool(targets):
            self.notes.append(
                "a balancing loss by itself: the model returned none. In transformers, pass "
                "output_router_logits=True"
            )
        return losses

    @functools.cached_property
    def _expected_losses(self) -> dict[str, Tensor]:
        """Those of a padded batch. One that changes with the pad id is no reference."""
        if not self._losses:
            return {}
        first, second = (
            self._probe.run(batch, self._targets(batch), training=self.training).losses
            for batch in self._sample.padded(self._ignore_index)
        )
        tolerance = self._probe.tolerances.loss / 10
        names = [k for k in self._losses if k in first]
        sound = {k: first[k] for k in names if relative_error(second[k], first[k]) <= tolerance}
        for name in sorted(self._losses.keys() - sound.keys()):
            self.notes.append(
                f"the value of {name}, which unpacked counts padding or is not finite"
            )
        return sound

    def _targets(self, batch: LocatedBatch) -> Columns:
        """The batch's targets, in the form that the model takes. Empty if it has none that fit."""
        interface, columns = self._probe.interface, batch.columns
        name = interface.targets_name
        if name is None or name not in self._batch.columns.keys() | SHIFTED_TARGETS:
            return {}
        if name in columns:
            given = {k: columns[k] for k in TARGETS if k in columns and interface.accepts(k)}
        elif "labels" in self._batch.columns and self._seen_ignore_index is not None:
            shifted = F.pad(columns["labels"][:, 1:], (0, 1), value=IGNORE)
            given = {name: shifted.masked_fill(shifted == IGNORE, self._ignore_index)}
        else:
            return {}
        # Collators make labels of the ids, which would be out of range for a tagger.
        classes = max(self._classes, 2)  # one logit stands for two
        return given if given[name].is_floating_point() or given[name].max() < classes else {}

    @property
    def _ignore_index(self) -> int:
        return IGNORE if self._seen_ignore_index is None else self._seen_ignore_index

    @functools.cached_property
    def _seen_ignore_index(self) -> int | None:
        name, alone = self._probe.interface.targets_name, self._sample.alone(0)
        if name not in SHIFTED_TARGETS:
            return None
        with (spy := CallSpy()):
            self._probe.run(alone, {name: torch.zeros_like(alone.columns["input_ids"])})
        return spy.ignore_index


def _total(result: ModelResult, names: list[str]) -> Tensor:
    return torch.stack([result.losses[name] for name in names]).sum()

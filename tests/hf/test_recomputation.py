"""What runs during the backward has the boundaries of its forward, or is refused."""

import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint

from packattn import Layout
from packattn.hf import UnsupportedError
from tests.hf import tiny
from tests.hf.test_models import (
    DOCUMENTS,
    assert_close,
    assert_same_gradients,
    flat,
    gradients,
    pair,
)


class Wrapped(transformers.LlamaForCausalLM):
    """Runs its backbone through `around`, and does not pass the boundaries on."""

    def forward(self, input_ids, position_ids=None, around=None):
        def backbone(x, entry="__call__"):
            return getattr(self.model, entry)(inputs_embeds=x, position_ids=position_ids)[0]

        return self.lm_head(around(backbone, self.model.embed_tokens(input_ids)))


def wrapped():
    return tiny.build_class(Wrapped, tiny.config("llama"), "packattn")


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("entry", ["__call__", "forward"])
def test_a_checkpoint_around_the_backbone(reentrant, entry):
    """Only the outer call sees the layout, and positions cannot show a shared prefix."""
    model, eager = wrapped(), tiny.model("llama", "eager")
    prefix, _, first, second = DOCUMENTS
    logits = model(
        torch.cat([prefix, first, second])[None],
        layout=Layout.from_groups([(7, [19, 12])]),
        around=lambda backbone, x: checkpoint(backbone, x, entry, use_reentrant=reentrant),
    )[0]
    whole = [tiny.alone(eager, [torch.cat([prefix, response])]) for response in (first, second)]
    expected = torch.cat([whole[0], whole[1][7:]])
    assert_same_gradients(gradients(model, logits), gradients(eager, expected))


def test_an_unknown_saved_tensor_hook_runs_and_is_named():
    def around(backbone, x):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            return backbone(x)

    with pytest.warns(UserWarning, match="cannot tell whether .* runs a part of"):
        logits = wrapped()(**flat("position_ids"), around=around)[0]
    assert_close(logits, tiny.alone(tiny.model("llama", "eager"), DOCUMENTS))


def during_backward(function):
    found, x = [], torch.zeros(1, requires_grad=True)
    x.register_hook(lambda _: found.append(function()))
    x.sum().backward()
    return found[0]


def test_a_model_that_first_runs_in_the_backward():
    model, eager = pair()
    logits = during_backward(lambda: model(**flat("position_ids")).logits[0])
    assert_close(logits, tiny.alone(eager, DOCUMENTS))
    with pytest.raises(UnsupportedError, match="arguments were not seen"):
        during_backward(lambda: model.model.forward(**flat("position_ids")))

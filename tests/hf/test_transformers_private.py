"""Each check fails loudly when the private detail of transformers behind it changes."""

from types import SimpleNamespace

import pytest
from transformers import PreTrainedModel, masking_utils

from packattn.hf import registration, transformers_private


def changed(detail):
    return pytest.raises(RuntimeError, match=rf"different in transformers \d.*{detail}")


def as_if_in_masking_utils(function, name):
    function.__module__, function.__qualname__ = masking_utils.__name__, f"{name}.<locals>.inner"
    return function


def test_the_config_names_its_attention_elsewhere(monkeypatch):
    monkeypatch.setattr(transformers_private, "PreTrainedConfig", SimpleNamespace)
    with changed("_attn_implementation"):
        registration.register()


@pytest.mark.parametrize("name", ["_call_impl", "__getstate__", "__setstate__"])
def test_a_method_that_someone_else_defined_is_not_replaced(monkeypatch, name):
    monkeypatch.setattr(PreTrainedModel, name, theirs := lambda *_: None)
    with changed(name):
        registration.register()
    assert getattr(PreTrainedModel, name) is theirs


def test_a_mask_function_has_gone(monkeypatch):
    monkeypatch.delattr(masking_utils, "chunked_causal_mask_function")
    with changed("chunked_causal_mask_function` should exist"):
        registration.register()


def test_a_closure_has_renamed_its_variable(monkeypatch):
    def overlay(width):
        return as_if_in_masking_utils(lambda b, h, q, k: k > q - width, "sliding_window_overlay")

    monkeypatch.setattr(masking_utils, "sliding_window_overlay", overlay)
    with changed("should hold `sliding_window`"):
        registration.register()


def test_a_window_has_changed_its_meaning(monkeypatch):
    def overlay(sliding_window):
        def one_key_wider(b, h, q, k):
            return k >= q - sliding_window

        return as_if_in_masking_utils(one_key_wider, "sliding_window_overlay")

    monkeypatch.setattr(masking_utils, "sliding_window_overlay", overlay)
    with changed("sliding_window_causal_mask_function` should give"):
        registration.register()


def test_an_unknown_part_of_a_mask_is_named():
    part = as_if_in_masking_utils(lambda b, h, q, k: k % 2 == 0, "dilated_overlay")
    mask = masking_utils.and_masks(masking_utils.causal_mask_function, part)
    assert transformers_private.read_mask_function(mask).overlay == "dilated_overlay"


def test_the_trainer_has_renamed_its_attributes():
    with changed("_signature_columns"):
        transformers_private.keep_dataset_columns(SimpleNamespace(), ["input_ids"])
    with changed("_train_batch_size"):
        transformers_private.train_batch_size(SimpleNamespace())
    with changed("_track_num_input_tokens"):
        transformers_private.count_input_tokens_as(SimpleNamespace, dict)
    with changed("_init_training_state"):
        transformers_private.let_trainer_choose_start(SimpleNamespace)
    with changed("neftune_hook_handle"):
        transformers_private.replace_neftune_hook(SimpleNamespace(), None, print)


def test_the_model_finds_its_loss_function_elsewhere():
    model = SimpleNamespace(loss_function=print)
    with changed("_loss_function"), transformers_private.loss_function_replaced(model, abs):
        pass
    assert vars(model) == {"loss_function": print}

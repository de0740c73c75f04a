"""The sweep over model classes, and the page and the list that it writes."""

import pytest
import transformers

from packattn.hf import heads, positions
from tests.hf import judge, pictures, sweep

pytestmark = pytest.mark.filterwarnings("ignore")
PAGE = sweep.read_page()


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(name for names in PAGE.values() for name in names))
def test_no_class_is_silently_wrong_or_crashes(name):
    verdicts = sweep.judge_type(name)
    assert not {key: found for key, found in verdicts.items() if found[0] in sweep.FAULTS}
    if f"With transformers {transformers.__version__} " in sweep.PAGE.read_text():
        assert name in PAGE[sweep.verdict_on_type(verdicts)], verdicts


@pytest.mark.slow
@pytest.mark.parametrize(("name", "listed"), sweep.read_image_results().items())
def test_no_type_is_silently_wrong_with_images(name, listed):
    verdict, detail = pictures.judge_type(name)
    assert verdict not in sweep.FAULTS, detail
    if f"With transformers {transformers.__version__} " in sweep.PAGE.read_text():
        assert verdict == listed, detail


def test_the_page_lists_the_types_that_give_no_warning():
    assert PAGE[judge.MATCHES] == sweep.LISTING.read_text().splitlines()[1:]
    assert not any(PAGE[fault] for fault in sweep.FAULTS)
    assert not {*sweep.read_image_results().values()} & {*sweep.FAULTS}


@pytest.mark.parametrize(
    ("module", "check", "name"),
    [
        (heads, "check_rows", "LlamaForSequenceClassification"),
        (heads, "labels_as_if_alone", "LlamaForCausalLM"),
        (positions, "as_if_alone", "GPT2Model"),
    ],
)
def test_the_sweep_sees_a_planted_fault(module, check, name, monkeypatch):
    kind = getattr(transformers, name)
    monkeypatch.setattr(module, check, lambda *_: {})
    verdict, detail = judge.judge(kind, sweep.tiny.whole_config(kind.config_class.model_type))
    assert verdict == judge.WRONG, detail

"""Tree workloads, and each form in which a contender runs one. No test asserts a speed."""

import sys
from functools import partial

import pytest
import torch
from torch.nn.attention import flex_attention

from bench import cases, contenders, counts, schedules
from packattn import compat
from packattn.bench import measurement, packs, results, table, tree_workloads
from packattn.bench.case import Case
from packattn.bench.ceilings import Ceilings
from packattn.bench.contenders import CONTENDERS, KERNELS, flex, ours, repeated, suited_to, varlen
from packattn.bench.contenders.base import Unavailable
from packattn.bench.forest import Forest
from packattn.cli import main

CPU = torch.device("cpu")
# Three levels with a sibling after a subtree, a plain document, and a pair.
LENGTHS, PARENTS = (9, 4, 1, 6, 3, 5, 2, 7, 3), (-1, 0, 1, 1, 0, -1, -1, 6, 6)
SMALL = ["bench", "--device", "cpu", "--seconds", "0", "--shapes", "2/1x8@96"]


def tree_case(dtype=torch.float32):
    shape = {"heads": 4, "kv_heads": 2, "head_dim": 16, "dtype": dtype, "device": CPU}
    return Case("trees", LENGTHS, parents=PARENTS, **shape)


def expected_mask():
    """From the definition: a query sees its ancestors, and its own segment up to itself."""
    segment = [index for index, length in enumerate(LENGTHS) for _ in range(length)]

    def lineage(index):
        return [index, *lineage(PARENTS[index])] if index >= 0 else []

    sees = [[key in lineage(query) for key in segment] for query in segment]
    return torch.tensor(sees).tril()


def checked(name, case):
    ceilings = Ceilings(1e10, 1e11)
    return measurement.measure(CONTENDERS[name], case, ceilings=ceilings, seconds=0, check=True)[0]


@pytest.fixture(autouse=True)
def no_cache_eviction(monkeypatch):
    monkeypatch.setattr("packattn.bench.timer._CPU_EVICTION_BYTES", 64)


@pytest.mark.parametrize("name", [*tree_workloads.DRAWN, "tree-40+3x20+2x5"])
@pytest.mark.parametrize("tokens", [2048, 16385])
def test_a_workload_fills_its_pack_with_valid_trees(name, tokens):
    case = cases.make_case(name, tokens, "1/1x8")
    assert case.tokens == tokens
    assert min(case.lengths) > 0
    assert int(case.layout().position_ids().max()) + 1 == case.summary()["longest"]
    assert case.summary()["repeated_tokens"] > tokens


@pytest.mark.parametrize(
    ("name", "children"), [("dpo", {0, 2}), ("grpo", {0, 8}), ("multi-turn", {0, 2, 4})]
)
def test_drawn_trees_have_their_shape_and_follow_the_seed(name, children):
    _, lengths, parents = pack = packs.named(name, 50_000)
    last_root = max(index for index, parent in enumerate(parents) if parent < 0)
    assert {parents.count(index) for index in range(last_root)} == children
    assert pack == packs.named(name, 50_000)
    assert lengths != packs.named(name, 50_000, seed=1).lengths


def test_an_exact_shape_is_repeated_and_the_last_tree_is_cut():
    assert tree_workloads.forest_of("tree-2048+16x256", 6144) == Forest(
        (2048, *[256] * 16), (-1, *[0] * 16)
    )
    assert tree_workloads.forest_of("tree-5+2x3+2x1", 22) == Forest(
        (5, 3, 1, 1, 3, 1, 1, 5, 2), (-1, 0, 1, 1, 0, 4, 4, -1, 7)
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tree-2048+16x256"], "at least 6144 tokens, got 96"),
        (["tree-8+0x4"], "+CHILDRENxLENGTH"),
        (["tree-8"], "+CHILDRENxLENGTH"),
        (["grpo"], "shares no token"),
        (["ppo"], "dpo, grpo, multi-turn"),
        (["tree-8+2x4", "--non-causal"], "only as causal"),
    ],
)
def test_a_bad_tree_workload_is_refused(capsys, arguments, message):
    assert main([*SMALL, "--workloads", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_the_floor_follows_the_visible_pairs_and_the_unique_tokens():
    case = tree_case()
    assert case.visible_pairs == expected_mask().sum()
    assert case.forward_cost.flops == 4 * 4 * 16 * case.visible_pairs
    assert case.forward_cost.bytes == case.with_documents([40]).forward_cost.bytes
    assert case.forest.repeated_lengths() == (14, 19, 12, 5, 9, 5)


def test_flex_attention_masks_by_tree():
    case = tree_case()
    mask = flex_attention.create_mask(flex.mask_mod(case), 1, 1, case.tokens, case.tokens, CPU)
    assert torch.equal(mask[0, 0], expected_mask())


def test_every_form_is_checked_timed_and_drawn_beside_plain_documents(tmp_path, capsys):
    files = ["--json", str(tmp_path / "run.json"), "--plot", str(tmp_path / "run.svg")]
    assert main([*SMALL, "--workloads", "fixed-32", "tree-20+2x10+2x7", *files]) == 0
    documents, trees = results.read(tmp_path / "run.json")["cases"]
    assert set(table.timed(documents)) <= set(KERNELS)
    assert set(table.timed(trees)) == {
        "packattn-torch", "packattn-torch-repeated", "packattn-torch-gathered", "sdpa-mask",
        "sdpa-loop-repeated", "sdpa-padded-repeated", "packattn-torch-gathered-fp32",
    }  # fmt: skip
    printed = capsys.readouterr().out
    assert "2 trees, 5 paths of up to 37, 176 tokens if repeated" in printed
    assert "sdpa-loop: unavailable on tree-20+2x10+2x7: it takes no trees" in printed
    assert "sdpa-loop-repeated: unavailable on fixed-32: it is for trees" in printed
    assert "packattn-torch-gathered" in (tmp_path / "run.svg").read_text()


@pytest.fixture
def stand_in_kernels(monkeypatch):
    for module in ours, varlen:
        monkeypatch.setattr(module, "require_gpu", lambda *_: None)
    monkeypatch.setattr(varlen, "_find", lambda function, *_: getattr(compat, function))


@pytest.mark.usefixtures("stand_in_kernels")
@pytest.mark.parametrize("form", ["repeated", "gathered", "gathered-fp32"])
@pytest.mark.parametrize("kernel", ["flash-attn-3", "torch-varlen"])
def test_a_varlen_peer_passes_the_check_in_either_form(kernel, form):
    record = checked(f"{kernel}-{form}", tree_case(torch.bfloat16))
    assert record["status"] == "ok", record


@pytest.mark.usefixtures("stand_in_kernels")
@pytest.mark.parametrize("name", sorted(set(KERNELS) - set(suited_to([tree_case()]))))
def test_no_kernel_takes_a_trees_segments_for_documents(name):
    with pytest.raises(Unavailable, match="takes no trees"):
        CONTENDERS[name](tree_case(torch.bfloat16))


def test_the_fp32_gather_rounds_the_sum_of_a_tokens_copies_once():
    """Sums in bfloat16 would stop growing at 256."""
    case = cases.make_case("tree-1+511x1", 512, "1/1x8")
    contender = CONTENDERS["packattn-torch-gathered-fp32"](case)
    k = case.inputs().k.requires_grad_()
    contender.gather(k, contender.set_up()[0]).sum().backward()
    assert k.grad[:, 0, 0].tolist() == [512, *[1] * 511]


def test_a_shared_tokens_d_out_counted_twice_fails_the_check(monkeypatch):
    monkeypatch.setattr(repeated.Repetition, "place_once", repeated.Repetition.repeat)
    record = checked("sdpa-loop-repeated", tree_case())
    assert (record["status"], record["reason"][:3]) == ("wrong", "dq[")


def test_the_other_forms_are_rivals_even_on_packattns_kernels():
    seconds = {
        "packattn-triton": 2, "packattn-cuda-repeated": 1, "flash-attn-3-repeated": 8,
        "flash-attn-3-gathered": 6, "flash-attn-3-gathered-fp32": 7,
    }  # fmt: skip
    rows = {name: {"status": "ok", "seconds": time} for name, time in seconds.items()}
    case = tree_case().summary() | {"contenders": rows}
    assert table.against_fastest_peer(case) == ("packattn-triton", "flash-attn-3-gathered", 3)
    assert table.tree_summary([case]).split()[-4:] == ["packattn-triton", "0.50", "3.00", "-"]


def test_the_repeated_form_of_a_stand_in_gpu_folds_back_to_the_tree():
    case = tree_case()
    on_torch = partial(contenders._ours, backend="torch")
    folded = list(contenders._repeated(on_torch, case, case.inputs()))
    torch.testing.assert_close(folded, list(on_torch(case, case.inputs())))


@pytest.mark.parametrize("name", ["flash-attn-2", "flash-attn-4"])
def test_flash_attention_on_the_emulator_refuses_a_tree(name):
    case = tree_case(torch.bfloat16)
    with pytest.raises(ValueError, match="takes no trees"):
        next(contenders.CONTENDERS[name](case, case.inputs()))


@pytest.mark.slow
@pytest.mark.parametrize("module", [counts, schedules], ids=["counts", "schedules"])
def test_the_emulators_commands_take_a_tree(module, tmp_path, monkeypatch, capsys):
    flags = "--arch sm_80 --workloads tree-128+4x32 --tokens 256 --shapes 2/1x64 --contenders"
    names, path = ["triton", "triton-repeated"], tmp_path / "run.json"
    monkeypatch.setattr(sys, "argv", ["", *flags.split(), "cuda", *names, "--json", str(path)])
    module.main()
    assert "cuda: it takes no trees" in capsys.readouterr().out
    (case,) = results.read(path)["cases"]
    assert (list(case["contenders"]), case["repeated_tokens"]) == (names, 640)

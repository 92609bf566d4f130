"""On two CPU ranks: a forward pass's memory, training in bf16, and what is done before a first window."""

import json
import platform

import pytest

from tests.distributed.start import on_two_ranks

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it reads glibc's heap")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    assert on_two_ranks("tests.distributed.warm_up_ranks", folder) == [0, 0]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("bf16", [False, True])
def test_what_is_alive_after_a_forward_pass_matches_the_estimate(ranks, bf16, checkpointed):
    for seen in ranks:
        memory = seen["memory"][f"{bf16} {checkpointed}"]
        assert 0.85 < memory["alive"] / memory["estimate"] < 1.15, memory
        assert memory["bf16 model"] > 0.4 * memory["estimate"] or not bf16  # so a copy of it would show


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mixtral"])
def test_in_bf16_the_gradient_is_fp32_and_near_that_of_one_process(ranks, architecture):
    for seen in ranks:
        gaps = seen["bf16"][architecture]
        assert gaps["type"] == "torch.float32"
        assert gaps["loss"] < 0.01 and 0 < gaps["gradient"] < 0.03, gaps


@pytest.mark.parametrize("role", ["Miner", "Validator"])
def test_no_rank_compiles_anything_in_its_first_windows(ranks, role):
    seen = ranks[0][role]
    assert seen["scored"] >= 1
    assert all(ready[1] > built[1] for built, ready in zip(seen["built"], seen["ready"], strict=True))
    assert seen["after"] == seen["ready"]


@pytest.mark.parametrize("role", ["Miner", "Validator"])
def test_a_sharded_node_says_whether_it_keeps_up(ranks, role):
    (line,) = ranks[0][role]["log"]
    assert line.startswith("This node") and "takes about" in line
